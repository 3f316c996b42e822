"""Joins what the assembly shows with what the simulator counts."""

import math
from dataclasses import dataclass
from pathlib import Path

from . import assembly, pipes, startup
from .assembly import Instruction, Kernel, MainLoop
from .build import AuditError, run_probe
from .chips import SIMDS, Chip
from .configs import Config

PIECE_TOKENS = 1024  # the grid's shortest request


@dataclass(frozen=True)
class Figures:
    """Instructions, clocks and bytes are per cached token; instructions are counted once per wave."""

    chip: Chip
    config: Config
    kernel: Kernel
    loops: list[MainLoop]  # one for each wave group, over the same tokens
    row_bytes: int
    latent: int
    key_width: int
    lds_bytes: int
    waves: int  # of a workgroup
    planned_workgroups: int  # per CU, as the launch assumes
    fitting_workgroups: int  # per CU, as registers and LDS allow
    tokens_per_trip: int
    instructions: dict[str, float]  # by kind, and "rare"
    pipe_clocks: dict[str, float]  # of one CU; "lds" includes the conflicts
    conflict_clocks: float
    replayed_clocks: float
    instructions_if_rare: float  # if every trip took every rare block
    bytes_read: float
    distinct_bytes: float
    bytes_in_flight: float  # per CU, at the lowest point
    relative_error: float
    start: startup.Startup  # until the first load from the cache
    merge: startup.Startup  # until the reduce kernel's first store

    @property
    def budget(self) -> float:
        return self.chip.clocks_to_read(self.row_bytes)


def _first_numbers(probe: Path, arguments: list[object]) -> dict[str, float]:
    return {name: lines[0][0] for name, lines in run_probe(probe, arguments).items()}


def _tokens_per_trip(loop: MainLoop, waves: int, per_token: dict[str, float]) -> int:
    """Every wave passes every barrier, so their count shows how far the compiler and the source unrolled."""
    simulated = sum(passes for name, passes in per_token.items() if name.startswith("barrier@"))
    tokens = assembly.barriers(loop.hot) * waves / simulated if simulated else 0.0
    if tokens == 0 or not tokens.is_integer():
        raise AuditError(f"the barriers of loop {loop.label} do not add up to those that the simulator ran")
    return int(tokens)


def _in_step(loops: list[MainLoop]) -> list[MainLoop]:
    """The wave groups share their barriers, but one's loop may be unrolled further than the other's."""
    if len(loops) == 1:
        return loops
    counts = [max(assembly.barriers(loop.hot), 1) for loop in loops]
    return [loop.from_start_of_step(math.lcm(*counts) // count) for loop, count in zip(loops, counts, strict=True)]


def _trip_of_each_wave(loops: list[MainLoop], simulated_mfmas: float) -> list[list[Instruction]]:
    """As many scoring waves take the hot path, and the rest the light one, as gives the simulator's MFMAs."""
    loop, *others = loops
    for busy in range(SIMDS, 0, -1):
        trips = [loop.hot] * busy + [loop.light] * (SIMDS - busy) + [other.hot for other in others] * SIMDS
        if sum(assembly.count(trip, "mfma") for trip in trips) == simulated_mfmas:
            return trips
    raise AuditError(f"the MFMAs of loop {loop.label} do not add up to those that the simulator ran")


def measure(chip: Chip, config: Config, kernel: Kernel, reduce: Kernel, probe: Path) -> Figures:
    # One piece at two lengths: the difference is the main loop's alone.
    options = [f"heads={config.rows}", "splits=1", "cus=1"]
    launch = _first_numbers(probe, ["schedule", *options, PIECE_TOKENS])
    short, long = (_first_numbers(probe, ["count", *options, n * PIECE_TOKENS]) for n in (1, 2))
    per_token = {name: (long[name] - short.get(name, 0)) / PIECE_TOKENS for name in long}

    waves = int(launch["threads"]) // 64
    loops = _in_step(assembly.main_loops(kernel.blocks, waves // SIMDS))
    tokens = _tokens_per_trip(loops[0], waves, per_token)
    trip_of_wave = _trip_of_each_wave(loops, per_token["mfma"] * tokens)
    executed = [instruction for trip in trip_of_wave for instruction in trip]

    instructions = {kind: assembly.count(executed, kind) / tokens for kind in assembly.KINDS}
    rare_costs = (short.get(f"rare@{why}", 0) * extra for loop in loops for why, extra in loop.rare_extra.items())
    instructions["rare"] = sum(rare_costs) / PIECE_TOKENS

    lds_bytes = int(launch["lds_bytes"]) + kernel.resources["group_segment_fixed_size"]
    fitting = chip.resident_workgroups(kernel.resources["vgpr_count"], lds_bytes, waves)
    resident = max(min(fitting, int(launch["workgroups_per_cu"])), 1)
    simds = min(waves * resident, SIMDS)

    mfma = sum(pipes.mfma_clocks(i) for i in executed if i.kind == "mfma") / tokens
    valu = sum(pipes.valu_clocks(i) for i in executed if i.kind == "valu") / tokens
    lds = sum(pipes.lds_clocks(i, chip) for i in executed) / tokens
    rare = instructions["rare"] * pipes.ISSUE_CLOCKS / simds  # charged to the vector pipe
    conflicts = per_token["lds_conflict_clocks"]
    trip_clocks = pipes.replay(trip_of_wave, chip, resident, 1 + conflicts / lds if lds else 1)

    # Loads of page ids and lanes that are switched off carry no cache bytes.
    loaded = sum(map(pipes.loaded_bytes, executed)) / tokens
    cache_share = min(per_token["distinct_bytes"] / loaded, 1) if loaded else 0
    return Figures(
        chip=chip,
        config=config,
        kernel=kernel,
        loops=loops,
        row_bytes=int(launch["row_bytes"]),
        latent=int(launch["latent"]),
        key_width=int(launch["key_width"]),
        lds_bytes=lds_bytes,
        waves=waves,
        planned_workgroups=int(launch["workgroups_per_cu"]),
        fitting_workgroups=fitting,
        tokens_per_trip=tokens,
        instructions=instructions,
        pipe_clocks={"mfma": mfma / simds, "valu": valu / simds + rare, "lds": lds + conflicts},
        conflict_clocks=conflicts,
        replayed_clocks=trip_clocks / (tokens * resident) + rare,
        instructions_if_rare=(len(executed) + sum(loop.longest - len(loop.hot) for loop in loops) * SIMDS) / tokens,
        bytes_read=per_token["bytes_read"],
        distinct_bytes=per_token["distinct_bytes"],
        bytes_in_flight=sum(map(pipes.least_bytes_in_flight, trip_of_wave)) * cache_share * resident,
        relative_error=max(short["relative_error"], long["relative_error"]),
        start=startup.of_decode(kernel, chip),
        merge=startup.of_merge(reduce, chip),
    )
