"""The limits that the kernels are held to."""

from dataclasses import dataclass

from . import hazards
from .assembly import Kernel, spills_in_main_loops
from .chips import CHIPS, LANES
from .figures import Figures
from .pipes import loaded_bytes

# Wave-instructions per token of aiter's hand-written 16-head fp8 loop (e4048607), from its disassembly.
AITER_INSTRUCTIONS = {"gfx942": 21.6, "gfx950": 10.9}

# Bars that are not met yet, by (target, config, bar), each with the figure that it must not fall behind.
SHORTFALLS: dict[tuple[str, str, str], float] = {
    # Neighbouring lanes of one load ask for the same scale, or the same half of a narrow plane.
    ("gfx942", "mxfp4", "bytes read per token"): 312,
    ("gfx942", "ds_v32-sparse-64-rows", "bytes read per token"): 672,
    ("gfx942", "ds_v4-sparse", "bytes read per token"): 584,
    ("gfx942", "ds_v41_fp4-sparse", "bytes read per token"): 320,
    ("gfx950", "ds_v4-sparse", "bytes read per token"): 584,
    ("gfx950", "ds_v41_fp4-sparse", "bytes read per token"): 320,
    ("gfx950", "mxfp4", "bytes read per token"): 308,
    ("gfx950", "fp8-256+32", "bytes read per token"): 320,
    # The scheduler alone takes about 600.
    **{
        (target, name, "instructions before the first rows"): 1050
        for target in CHIPS
        for name in ("bf16", "fp8", "fp8-fast")
    },
    # A scoring wave has the registers for one stage of loads.
    ("gfx942", "fp8-64-rows", "KiB in flight"): 14,
    ("gfx942", "fp8-sparse-any-page-64-rows", "KiB in flight"): 14,
    ("gfx942", "ds_v32-sparse-64-rows", "KiB in flight"): 16,
    # Its products take half the time of the others', and its softmax as long.
    ("gfx950", "fp8-q-fast-64-rows", "valu clocks per token"): 19.5,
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
    ]
    if name in ("bf16", "fp8", "fp8-fast"):
        bars.append(Bar("instructions before the first rows", figures.start.instructions, 400))
        bars.append(Bar("round trips before the first rows", figures.start.round_trips, 2))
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
