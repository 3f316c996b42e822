"""Models the time of whole calls, from the main loop's figures and the pieces that the real scheduler deals."""

import re
from collections import defaultdict
from pathlib import Path

from .build import ROOT, run_probe
from .figures import Figures

GRID = [(int(b), int(n)) for b, n in re.findall(r'"(\d+)x(\d+)"', (ROOT / "bench/grid.inc").read_text())]

# Assumed, not measured.
LAUNCH_SECONDS = 2e-6
ROUND_TRIP_SECONDS = 0.8e-6  # to memory, under load
BANDWIDTH_SHARE = 0.85  # of the peak, that a gather of whole rows reaches

# Round trips that nothing hides.
SCHEDULE_TRIPS = 1  # the lengths
PIECE_TRIPS = 3  # the request's offsets, its page ids, its first rows
MERGE_TRIPS = 2  # the piece's slot in its list, its partials


def call_seconds(figures: Figures, probe: Path, batch: int, length: int) -> float:
    chip = figures.chip
    options = [f"heads={figures.config.rows}", f"cus={chip.compute_units}"]
    pieces = run_probe(probe, ["schedule", *options, *[length] * batch])["piece"]

    # A CU's pace is set by its pipes or by the bytes that it keeps in flight, and its workgroups share it. A loop
    # that drains its loads waits out one round trip per trip.
    computing = figures.replayed_clocks / chip.clock_hz
    draining = computing + ROUND_TRIP_SECONDS / (figures.tokens_per_trip * figures.planned_workgroups)
    streaming = figures.row_bytes * ROUND_TRIP_SECONDS / max(figures.bytes_in_flight, 1)
    token_seconds = max(computing, min(streaming, draining)) * figures.planned_workgroups

    decoding: dict[float, float] = defaultdict(float)
    merging: dict[float, float] = defaultdict(float)
    moved_bytes = partial_bytes = 0.0
    for workgroup, tokens, rows, parts in pieces:
        decoding[workgroup] += PIECE_TRIPS * ROUND_TRIP_SECONDS + tokens * token_seconds
        moved_bytes += tokens * figures.row_bytes
        if parts > 1:
            merging[workgroup] += MERGE_TRIPS * ROUND_TRIP_SECONDS
            partial_bytes += rows * figures.latent * 4

    bandwidth = chip.bytes_per_second * BANDWIDTH_SHARE
    start = LAUNCH_SECONDS + SCHEDULE_TRIPS * ROUND_TRIP_SECONDS
    at_bandwidth = PIECE_TRIPS * ROUND_TRIP_SECONDS + (moved_bytes + partial_bytes) / bandwidth
    decode = start + max(*decoding.values(), at_bandwidth)
    reduce = LAUNCH_SECONDS + max(merging.values(), default=0) + partial_bytes / bandwidth
    return decode + reduce
