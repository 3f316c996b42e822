"""Counts what a kernel does before its first useful access, by the longest way there that the usual batch can take."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from .assembly import FIRST_ROWS, Instruction, Kernel, longest_way
from .build import AuditError
from .chips import Chip
from .pipes import ISSUE_CLOCKS, LDS_LATENCY

ROUND_TRIP_SECONDS = 0.8e-6  # to memory, under load; assumed
SCALAR_LINE_BYTES = 64


@dataclass(frozen=True)
class Startup:
    instructions: int
    round_trips: int  # to memory, each waiting for the one before
    parameter_trips: int  # the same, for lines of the kernel's parameters
    seconds: float  # modelled


def follow(way: list[Instruction], chip: Chip) -> Startup:
    """Loads return in order. Whatever a wave issues while one is on its way takes no time of its own."""
    now, trips, parameter_trips = 0.0, 0, 0
    lines_asked: set[int] = set()
    lines_held = 0
    outstanding: list[tuple[float, int]] = []  # when each access ends, and which round trip it is
    for instruction in way:
        now += ISSUE_CLOCKS / chip.clock_hz
        if instruction.kind == "load":
            outstanding.append((now + ROUND_TRIP_SECONDS, trips + 1))
        elif found := re.fullmatch(r"s_load_\w+ .*, (0x\w+)", str(instruction)):
            lines_asked.add(int(found[1], 16) // SCALAR_LINE_BYTES)
        if instruction.waits_for("lgkmcnt") is not None:
            missed = len(lines_asked) > lines_held
            lines_held = len(lines_asked)
            parameter_trips += missed
            now += ROUND_TRIP_SECONDS if missed else LDS_LATENCY / chip.clock_hz
        if (allowed := instruction.waits_for("vmcnt")) is not None:
            while len(outstanding) > allowed:
                end, trip = outstanding.pop(0)
                now, trips = max(now, end), max(trips, trip)
    return Startup(len(way), trips, parameter_trips, now)


def _until(kernel: Kernel, chip: Chip, is_goal: Callable[[Instruction], bool], goal: str) -> Startup:
    if not (way := longest_way(kernel.blocks, is_goal)):
        raise AuditError(f"no way leads to {goal} in {kernel.name}")
    return follow(way, chip)


def of_decode(kernel: Kernel, chip: Chip) -> Startup:
    return _until(kernel, chip, lambda instruction: instruction == FIRST_ROWS, "the first load from the cache")


def of_merge(kernel: Kernel, chip: Chip) -> Startup:
    return _until(kernel, chip, lambda instruction: instruction.opcode.startswith("global_store"), "a result's store")
