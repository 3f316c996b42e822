"""The limits that the kernels are held to."""

from collections.abc import Iterable
from dataclasses import dataclass

from . import hazards
from .assembly import Kernel, spills_in_main_loops
from .chips import CHIPS, LANES
from .figures import Figures
from .pipes import loaded_bytes

# Wave-instructions per token of aiter's hand-written 16-head fp8 loop (e4048607), from its disassembly.
AITER_INSTRUCTIONS = {"gfx942": 21.6, "gfx950": 10.9}


def _short(bar: str, limits: dict[str, float], targets: Iterable[str] = CHIPS) -> dict[tuple[str, str, str], float]:
    return {(target, config, bar): limit for target in targets for config, limit in limits.items()}


def _at_every_height(limits: dict[str, float]) -> dict[str, float]:
    return {name + rows: limit for name, limit in limits.items() for rows in ("", "-32-rows", "-64-rows")}


_BYTES, _IN_FLIGHT, _REPLAYED = "bytes read per token", "KiB in flight", "replayed clocks per token"

# Bars that are not met yet, by (target, config, bar), each with the figure that it must not fall behind.
SHORTFALLS = {
    # Neighbouring lanes of one load ask for the same scale, or the same half of a narrow plane.
    **_short(_BYTES, _at_every_height({"mxfp4": 312, "ds_v4-sparse": 584})),
    **_short(_BYTES, _at_every_height({"ds_v41-sparse": 544, "ds_v41_fp4-sparse": 320})),
    **_short(_BYTES, {"ds_v32-sparse-64-rows": 672}, ["gfx942"]),
    **_short(_BYTES, {"mxfp4": 308, "mxfp4-32-rows": 308, "fp8-256+32": 320}, ["gfx950"]),
    # The scheduler alone takes over 500.
    **_short("instructions before the first rows", {"bf16": 850, "fp8": 850, "fp8-fast": 850}),
    # Expanding and the products take longer than reading so few bytes.
    **_short(_REPLAYED, {"ds_v41-sparse": 72, "ds_v41_fp4-sparse": 78}, ["gfx942"]),
    **_short(_REPLAYED, {"ds_v41_fp4-sparse": 37}, ["gfx950"]),
    # Loads that go through registers have too few of them: at 64 rows, those for one stage.
    **_short(_IN_FLIGHT, {"fp8-other-64-rows": 14, "mxfp4-64-rows": 5.7, "ds_v4-sparse-64-rows": 14}),
    **_short(_IN_FLIGHT, {"ds_v41-sparse-64-rows": 12, "ds_v41_fp4-sparse-64-rows": 4.9}),
    **_short(_IN_FLIGHT, {"fp8-64-rows": 14, "fp8-sparse-any-page-64-rows": 14}, ["gfx942"]),
    **_short(_IN_FLIGHT, {"ds_v32-sparse-64-rows": 16}, ["gfx942"]),
    # Products in fp8 take half the time of the others, and their softmax as long.
    **_short("valu clocks per token", {"fp8-q-fast-64-rows": 19.5}, ["gfx950"]),
    # Expanding under an e4m3 scale takes longer than gfx950's products.
    **_short("valu clocks per token", {"ds_v41_fp4-sparse-64-rows": 35}, ["gfx950"]),
    # At 32 tokens the writes of expanded values meet in gfx950's banks.
    **_short(
        "lds clocks per token",
        {
            f"{name}-64-rows": 37.5
            for name in ("fp8-other", "mxfp4", "ds_v4-sparse", "ds_v41-sparse", "ds_v41_fp4-sparse")
        },
        ["gfx950"],
    ),
}


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    limit: float
    at_least: bool = False
    example: str = ""  # of what misses it

    def reaches(self, limit: float) -> bool:
        return self.value >= limit if self.at_least else self.value <= limit

    def __str__(self) -> str:
        side = "more" if self.at_least else "less"
        return f"{self.name} is {self.value:.4g}; the bar is {self.limit:.4g} or {side}\n  {self.example}".rstrip()


def of_resources(kernels: list[Kernel]) -> list[Bar]:
    fields = {
        "scratch": "private_segment_fixed_size",
        "VGPR spills": "vgpr_spill_count",
        "SGPR spills": "sgpr_spill_count",
    }
    return [Bar(name, max(kernel.resources[field] for kernel in kernels), 0) for name, field in fields.items()]


def of_hazards(kernels: list[Kernel], target: str) -> list[Bar]:
    found = [hazard for kernel in kernels for hazard in hazards.find(kernel, target)]
    return [Bar("the number of hazards", len(found), 0, example=found[0] if found else "")]


def of_generators(kernels: dict[str, Kernel], target: str) -> list[Bar]:
    """Of one kernel, by the name of the code generator."""
    bars = []
    for name, kernel in kernels.items():
        faults = {
            "spills in the main loops": list(map(str, spills_in_main_loops(kernel.blocks))),
            "hazards": hazards.find(kernel, target),
        }
        for kind, found in faults.items():
            bars.append(Bar(f"{kind} by {name}", len(found), 0, example="".join(found[:1])))
    return bars


def of_main_loop(figures: Figures) -> list[Bar]:
    name = figures.config.name
    # They count as LDS operations but return out of order, so a wait for one is a wait for all of those.
    scalar_loads = [str(each) for loop in figures.loops for each in loop.hot if each.opcode.startswith("s_load")]
    hinted = figures.config.fields.get("non_temporal", "0") != "0"
    row_loads = [each for loop in figures.loops for each in loop.hot if loaded_bytes(each) > 4 * LANES]
    mishinted = [str(each) for each in row_loads if each.operands.endswith(" nt") != hinted]
    bars = [
        Bar("loads with the wrong non-temporal hint", len(mishinted), 0, example="".join(mishinted[:1])),
        Bar("scalar loads in the main loop", len(scalar_loads), 0, example="".join(scalar_loads[:1])),
        Bar("bytes read per token", figures.bytes_read, figures.row_bytes),
        Bar("distinct bytes read per token", figures.distinct_bytes, figures.row_bytes, at_least=True),
        Bar("threads", figures.waves * LANES, figures.kernel.resources["max_flat_workgroup_size"]),
        Bar("workgroups that fit a CU", figures.fitting_workgroups, figures.planned_workgroups, at_least=True),
        Bar("KiB in flight", figures.bytes_in_flight / 1024, 32, at_least=True),
        Bar("round trips before the first rows", figures.start.round_trips, 2),
    ]
    if name in ("bf16", "fp8", "fp8-fast"):
        bars.append(Bar("instructions before the first rows", figures.start.instructions, 400))
    if name in ("ds_v32-sparse", "ds_v4-sparse", "ds_v41-sparse", "ds_v41_fp4-sparse"):
        bars.append(Bar(_REPLAYED, figures.replayed_clocks, figures.budget))
    for part, counted in (("start", figures.start), ("merge", figures.merge)):
        bars.append(Bar(f"round trips for the parameters in the {part}", counted.parameter_trips, 1))
    if (figures.chip.target, name) == ("gfx950", "fp8-q-fast-64-rows"):
        bars.append(Bar("MFMA clocks per token", figures.pipe_clocks["mfma"], 18))
    if name == "fp8-fast":
        limit = AITER_INSTRUCTIONS[figures.chip.target]
        bars.append(Bar("instructions per token", sum(figures.instructions.values()), limit))
    if figures.config.rows == 64:
        mfma = figures.pipe_clocks["mfma"]
        bars += [Bar(f"{pipe} clocks per token", figures.pipe_clocks[pipe], mfma) for pipe in ("valu", "lds")]
    if name in ("bf16", "fp8"):
        # The pipes may exceed the budget together if each is well under it and the replay shows them overlap.
        together = sum(figures.pipe_clocks.values())
        overlap_counts = max(figures.pipe_clocks.values()) < 0.7 * figures.budget
        clocks = min(together, figures.replayed_clocks) if overlap_counts else together
        bars.append(Bar("pipe clocks per token", clocks, figures.budget))
    return bars
