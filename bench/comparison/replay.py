"""The time of a captured graph with a cold cache."""

import torch
from torch import Tensor

FLUSH_FLOATS = 1 << 27  # reading this many empties the last-level cache


def cold_replay(graph: torch.cuda.CUDAGraph, flush: Tensor) -> float:
    """In microseconds."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # reading leaves no dirty lines, and takes long enough for the host to queue the rest
        flush.sum()
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3
