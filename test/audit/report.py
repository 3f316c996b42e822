"""The audit's tables, in Markdown."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean

from .assembly import KINDS, Kernel, MainLoop, spills_in_main_loops
from .figures import Figures
from .grid import GRID


def _cell(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
    return f"{title}\n\n" + "".join(f"| {line} |\n" for line in lines)


_RESOURCES = {
    "VGPR+AGPR": "vgpr_count",
    "SGPR": "sgpr_count",
    "scratch": "private_segment_fixed_size",
    "VGPR spills": "vgpr_spill_count",
    "SGPR spills": "sgpr_spill_count",
}


def resources(audited: list[Figures]) -> str:
    return table(
        "Decode kernels, as compiled",
        ["config", *_RESOURCES, "LDS KiB", "waves", "workgroups/CU (fit)"],
        [
            [
                f.config.name,
                *(f.kernel.resources[field] for field in _RESOURCES.values()),
                f.lds_bytes / 1024,
                f.waves,
                f"{f.planned_workgroups} ({f.fitting_workgroups})",
            ]
            for f in audited
        ],
    )


def small_kernels(families: dict[str, list[Kernel]]) -> str:
    return table(
        "Other kernels, as compiled: the most of any instance",
        ["kernel", "instances", *_RESOURCES],
        [
            [name, len(kernels), *(max(k.resources[field] for k in kernels) for field in _RESOURCES.values())]
            for name, kernels in families.items()
        ],
    )


def instructions(audited: list[Figures]) -> str:
    return table(
        "Main loop: wave-instructions per token, at page size 1",
        ["config", "tokens/trip", *KINDS, "rare", "total", "if rare always"],
        [
            [
                f.config.name,
                f.tokens_per_trip,
                *f.instructions.values(),
                sum(f.instructions.values()),
                f.instructions_if_rare,
            ]
            for f in audited
        ],
    )


def clocks(audited: list[Figures]) -> str:
    return table(
        "Main loop: clocks of a CU per token (modelled), and memory",
        ["config", "mfma", "valu", "lds", "(conflicts)", "sum", "replayed", "budget", "read/row", "KiB in flight"],
        [
            [
                f.config.name,
                *f.pipe_clocks.values(),
                f.conflict_clocks,
                sum(f.pipe_clocks.values()),
                f.replayed_clocks,
                f.budget,
                f"{f.bytes_read:g}/{f.row_bytes}",
                f.bytes_in_flight / 1024,
            ]
            for f in audited
        ],
    )


def startups(audited: list[Figures]) -> str:
    return table(
        "The longest usual way to the first load from the cache and to the merge's first store, with modelled times",
        ["config", *(f"{part}: {name}" for part in ("start", "merge") for name in ("instr.", "trips", "param.", "us"))],
        [
            [
                f.config.name,
                *(
                    x
                    for s in (f.start, f.merge)
                    for x in (s.instructions, s.round_trips, s.parameter_trips, s.seconds * 1e6)
                ),
            ]
            for f in audited
        ],
    )


def spills(kernels: dict[str, dict[str, Kernel]]) -> str:
    """`kernels` is by config, and then by code generator."""

    def cell(kernel: Kernel) -> str:
        spilled = kernel.resources["vgpr_spill_count"] + kernel.resources["sgpr_spill_count"]
        return f"{kernel.resources['vgpr_count']}, {spilled}, {len(spills_in_main_loops(kernel.blocks))}"

    return table(
        "By code generator: vector registers, registers spilled, and spills or reloads in the main loops",
        ["config", *next(iter(kernels.values()))],
        [[name, *map(cell, versions.values())] for name, versions in kernels.items()],
    )


def grid(microseconds: dict[str, list[float]]) -> str:
    return table(
        "Whole calls, merge included: microseconds by batch x length (MODELLED, not measured)",
        ["config", *(f"{batch}x{length}" for batch, length in GRID), "geomean"],
        [[name, *times, geometric_mean(times)] for name, times in microseconds.items()],
    )


def opcodes(figures: Figures) -> str:
    return "\n".join(_opcodes(figures, loop) for loop in figures.loops)


def _opcodes(figures: Figures, loop: MainLoop) -> str:
    counts = Counter(instruction.opcode for instruction in loop.hot)
    waits = [allowed for i in loop.hot if (allowed := i.waits_for("vmcnt")) is not None]
    return (
        f"{figures.config.name}: loop {loop.label} ({loop.rivals} other MFMA loops), {len(loop.hot)} instructions "
        f"a trip, relative error {figures.relative_error:.2g}\nvmcnt waits: {waits}\n"
        + ", ".join(f"{count} {opcode}" for opcode, count in counts.most_common())
        + "\n"
    )
