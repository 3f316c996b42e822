"""Models the time of whole calls, from the main loop's figures and the pieces that the real scheduler deals."""

import re
from collections import defaultdict
from pathlib import Path

from .build import ROOT, run_probe
from .figures import Figures
from .startup import ROUND_TRIP_SECONDS

GRID = [(int(b), int(n)) for b, n in re.findall(r'"(\d+)x(\d+)"', (ROOT / "bench/grid.inc").read_text())]

LAUNCH_SECONDS = 2e-6  # assumed
LATER_PIECE_TRIPS = 2  # before its first load: the request's offsets, and its page ids


def call_seconds(figures: Figures, probe: Path, batch: int, length: int) -> float:
    chip = figures.chip
    options = [f"heads={figures.config.rows}", f"cus={chip.compute_units}"]
    pieces = run_probe(probe, ["schedule", *options, *[length] * batch])["piece"]

    # A CU's pace is set by its pipes or by the bytes that it keeps in flight, and its workgroups share it. A loop
    # that drains its loads waits out one round trip per trip.
    flops = 2 * figures.config.rows * (figures.key_width + figures.latent)
    computing = max(figures.replayed_clocks / chip.clock_hz, flops * chip.compute_units / chip.reached_flops)
    draining = computing + ROUND_TRIP_SECONDS / (figures.tokens_per_trip * figures.planned_workgroups)
    streaming = figures.row_bytes * ROUND_TRIP_SECONDS / max(figures.bytes_in_flight, 1)
    token_seconds = max(computing, min(streaming, draining)) * figures.planned_workgroups

    decoding: dict[float, float] = defaultdict(float)
    moved_bytes = partial_bytes = 0.0
    for workgroup, tokens, rows, parts in pieces:
        trips = 1 + (LATER_PIECE_TRIPS if workgroup in decoding else 0)
        decoding[workgroup] += trips * ROUND_TRIP_SECONDS + tokens * token_seconds
        moved_bytes += tokens * figures.row_bytes
        if parts > 1:
            partial_bytes += rows * figures.latent * 4

    bandwidth = chip.reached_bytes_per_second
    at_bandwidth = ROUND_TRIP_SECONDS + (moved_bytes + partial_bytes) / bandwidth
    decode = LAUNCH_SECONDS + figures.start.seconds + max(*decoding.values(), at_bandwidth)
    merge = figures.merge.seconds + partial_bytes / bandwidth if partial_bytes else ROUND_TRIP_SECONDS
    return decode + LAUNCH_SECONDS + merge
