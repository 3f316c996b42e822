"""What a trip through the main loop costs a CU. All of this is a model; docs/simulator.md gives its rules."""

import heapq
import re
from dataclasses import dataclass, field

from .assembly import Instruction
from .build import AuditError
from .chips import LANES, SIMDS, Chip

ISSUE_CLOCKS = 4  # a SIMD is 16 lanes wide, and a wave issues at most one instruction in this time
LDS_LATENCY = 64
LDS_WRITE_BYTES_PER_CLOCK = 128
PACKED_FP32 = re.compile(r"v_pk_\w+_[fb]32")  # these cannot issue while an MFMA of any wave runs
QUARTER_RATE = ("v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_mul_lo_u32", "v_mul_hi_", "v_mad_u64", "v_mad_i64")


def mfma_clocks(instruction: Instruction) -> int:
    if "f8f6f4" in instruction.opcode:
        narrow_operands = re.findall(r"(?:cbsz|blgp):[234]", instruction.operands)
        return (16 if len(narrow_operands) == 2 else 32) * (2 if "32x32x64" in instruction.opcode else 1)
    if "16x16x" not in instruction.opcode:
        raise AuditError(f"the time of {instruction.opcode} is not known")
    return 16


def valu_clocks(instruction: Instruction) -> int:
    return ISSUE_CLOCKS * (4 if instruction.opcode.startswith(QUARTER_RATE) else 1)


def loaded_bytes(instruction: Instruction) -> int:
    """From global memory, by all lanes."""
    found = re.search(r"_load_(?:lds_)?(?:dword(?:x(\d))?|[us]?(byte|short))", instruction.opcode)
    if instruction.kind != "load" or found is None:
        return 0
    return LANES * ({"byte": 1, "short": 2}[found[2]] if found[2] else 4 * int(found[1] or 1))


def lds_clocks(instruction: Instruction, chip: Chip) -> float:
    """Without bank conflicts. A load straight to LDS counts as a write."""
    if instruction.kind == "load" and ("_lds_" in instruction.opcode or instruction.operands.endswith(" lds")):
        return loaded_bytes(instruction) / LDS_WRITE_BYTES_PER_CLOCK
    if instruction.kind != "lds":
        return 0
    width = re.search(r"_[biuf](\d+)", instruction.opcode)
    size = LANES * max(int(width[1]) // 8 if width else 4, 4)
    if re.match(r"ds_(read|write)2", instruction.opcode):
        return 2 * size / LDS_WRITE_BYTES_PER_CLOCK
    reads = instruction.opcode.startswith("ds_read")
    return size / (chip.lds_read_bytes_per_clock if reads else LDS_WRITE_BYTES_PER_CLOCK)


def least_bytes_in_flight(trip: list[Instruction]) -> int:
    """Of one wave, just after its most draining wait, once the loop has settled."""
    outstanding: list[int] = []
    least = 0
    for _ in range(8):
        least = sum(outstanding)
        for instruction in trip:
            if instruction.kind == "load":
                outstanding = [*outstanding, loaded_bytes(instruction)][-63:]  # the counter has six bits
            elif (allowed := instruction.waits_for("vmcnt")) is not None:
                del outstanding[: max(len(outstanding) - allowed, 0)]
                least = min(least, sum(outstanding))
    return least


@dataclass
class _ComputeUnit:
    """When each pipe is next free."""

    chip: Chip
    conflict_factor: float
    valu: list[float] = field(default_factory=lambda: [0.0] * SIMDS)
    mfma: list[float] = field(default_factory=lambda: [0.0] * SIMDS)
    lds: float = 0

    def issue(self, instruction: Instruction, now: float, simd: int, lds_results: list[float]) -> float:
        """Issues at `now`, which earliest() allows. Returns when the wave can issue again."""
        if instruction.kind == "mfma":
            self.mfma[simd] = now + mfma_clocks(instruction)
            self.valu[simd] = now + ISSUE_CLOCKS
        elif instruction.kind == "valu":
            self.valu[simd] = now + valu_clocks(instruction)
            return self.valu[simd]
        elif clocks := lds_clocks(instruction, self.chip):
            self.lds = max(now, self.lds) + clocks * self.conflict_factor
            if instruction.kind == "lds":
                lds_results.append(self.lds + LDS_LATENCY)
        elif instruction.opcode == "s_nop":
            now += int(instruction.operands) * ISSUE_CLOCKS
        elif (allowed := instruction.waits_for("lgkmcnt")) is not None and allowed < len(lds_results):
            now = max(now, lds_results[-1 - allowed])
        return now + ISSUE_CLOCKS

    def earliest(self, instruction: Instruction, now: float, simd: int) -> float:
        if instruction.kind == "mfma" or PACKED_FP32.match(instruction.opcode):
            return max(now, self.valu[simd], self.mfma[simd])
        return max(now, self.valu[simd]) if instruction.kind == "valu" else now


def replay(trip_of_wave: list[list[Instruction]], chip: Chip, workgroups: int, conflict_factor: float) -> float:
    """The clocks in which each of a CU's waves makes one trip, if memory is never late.

    Waves issue in order, share their SIMD's matrix and vector pipes and the CU's LDS, and stop at LDS waits
    and barriers. The wait states that dependent instructions need are already in the code, as s_nop.
    """
    trips = 4
    waves = len(trip_of_wave)
    programs = [trip * trips for trip in trip_of_wave] * workgroups
    unit = _ComputeUnit(chip, conflict_factor)
    lds_results: list[list[float]] = [[] for _ in range(waves * workgroups)]
    at_barrier: list[list[tuple[int, int, int]]] = [[] for _ in range(workgroups)]
    ready = [(0.0, 0, wave, 0) for wave in range(waves * workgroups)]  # time, -priority, wave, position
    now = 0.0
    while ready:
        now, rank, wave, position = heapq.heappop(ready)
        if position == len(programs[wave]):
            continue
        instruction = programs[wave][position]
        if instruction.opcode == "s_setprio":
            rank = -int(instruction.operands)
        if (start := unit.earliest(instruction, now, wave % SIMDS)) > now:
            heapq.heappush(ready, (start, rank, wave, position))
        elif instruction.opcode != "s_barrier":
            done = unit.issue(instruction, now, wave % SIMDS, lds_results[wave])
            heapq.heappush(ready, (done, rank, wave, position + 1))
        else:
            waiting = at_barrier[wave // waves]
            waiting.append((rank, wave, position + 1))
            if len(waiting) == waves:
                while waiting:
                    heapq.heappush(ready, (now + ISSUE_CLOCKS, *waiting.pop()))
    if any(at_barrier):
        raise AuditError("the waves of a workgroup pass different numbers of barriers")
    return max(now, unit.lds, *unit.mfma) / trips
