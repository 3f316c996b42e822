"""A model's layers around an attention, and the time that it adds to them."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from reference import DEVICE, randn
from torch import Tensor

from comparison.batch import ON_GPU
from comparison.libraries import Attention
from comparison.replay import FLUSH_FLOATS, cold_replay

HEAD_WIDTH = 128
RESOLUTION = 0.1  # microseconds. A difference of two times is never reported as less: noise could make it negative.


class Layers:
    """The kernels on either side of the attention, with DeepSeek V3's sizes. Each layer has weights of its own."""

    def __init__(self, tokens: int, heads: int, width: int, count: int) -> None:
        self.count = count
        self.query = randn(tokens, heads, width)  # N(0,1); the layers rewrite its latent part
        self._hidden = randn(heads, tokens, HEAD_WIDTH)
        self._keys = randn(count, heads, HEAD_WIDTH, 512) * HEAD_WIDTH**-0.5
        self._values = randn(count, heads, 512, HEAD_WIDTH)
        self._projected = torch.empty_like(self._hidden)

    def before_attention(self, layer: int, q: Tensor) -> None:
        torch.bmm(self._hidden, self._keys[layer], out=self.query[..., :512].transpose(0, 1))
        if q.dtype == self.query.dtype:
            torch.mul(self.query, 1, out=q)  # a kernel, where copy_ would be a memcpy node of the graph
        else:
            q.copy_(self.query[..., : q.shape[2]])

    def after_attention(self, layer: int, out: Tensor) -> None:
        torch.bmm(out.transpose(0, 1), self._values[layer], out=self._projected)

    def enqueue(self, attention: Attention) -> Tensor:
        """Returns the last layer's output."""
        for layer in range(self.count):
            self.before_attention(layer, attention.q)
            out = attention.run(layer)
            self.after_attention(layer, out)
        return out


class Recording:
    """A captured graph, and the tensor that its function returned. Without a GPU, the function itself."""

    def __init__(self, enqueue: Callable[[], Tensor]) -> None:
        self._enqueue = enqueue
        if ON_GPU:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self.out = enqueue()

    def replay(self, flush: Tensor) -> float:
        """In microseconds."""
        if not ON_GPU:
            begin = time.perf_counter()
            self.out = self._enqueue()
            return (time.perf_counter() - begin) * 1e6
        return cold_replay(self._graph, flush)


def make_flush() -> Tensor:
    return torch.zeros(FLUSH_FLOATS if ON_GPU else 0, device=DEVICE)


def warm_up(layers: Layers, attention: Attention, calls: int) -> Tensor:
    """Makes each call once outside any graph, since it may compile or plan. Returns an output."""
    out = layers.enqueue(attention)
    for call in range(layers.count, calls):
        attention.run(call)
    if ON_GPU:
        torch.cuda.synchronize()
    return out


class Contender:
    """One library's graph, and the same layers without its calls. Back to back, only its calls."""

    def __init__(self, attention: Attention, first_out: Tensor, layers: Layers, calls: int, layered: bool) -> None:
        self.q, self._calls = attention.q, calls
        self._times: list[float] = []
        if layered:
            self._without = Recording(lambda: layers.enqueue(Attention(attention.q, lambda _: first_out)))
            self._with = Recording(lambda: layers.enqueue(attention))
        else:
            self._without = None
            self._with = Recording(lambda: [attention.run(call) for call in range(calls)][-1])
        if ON_GPU:
            self.out.fill_(math.nan)  # so that a row that the graph does not write fails the check

    def take_turn(self, flush: Tensor) -> None:
        without = self._without.replay(flush) if self._without else 0.0
        self._times.append((self._with.replay(flush) - without) / self._calls)

    @property
    def out(self) -> Tensor:
        """Of the last call."""
        return self._with.out

    @property
    def microseconds(self) -> float:
        """For one call. The first turn only warms up."""
        return max(statistics.median(self._times[1:]), RESOLUTION)
