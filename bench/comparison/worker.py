"""The process that does the timing. It says which library it is about to run, so that a crash can be put down to it."""

import argparse
import functools
import gc
import importlib.metadata
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from comparison import libraries
from comparison.batch import ON_GPU, Batch, Layout, make_pool
from comparison.cases import Case
from comparison.libraries import Attention
from comparison.results import Result, Setup
from comparison.timing import Contender, Layers, make_flush, warm_up
from comparison.two_caches import ROW_BYTES, TwoCacheBatch, make_pages

OUR_TOLERANCE = 4e-3  # of a request's relative error
FAST_TOLERANCE = 6e-2
PEER_TOLERANCE = 0.1  # peers may round the probabilities to fp8
PACKAGES = ("torch", "vllm", "flashinfer-python", "flash_mla", "aiter")

Prepare = Callable[[Batch], Attention | None]


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def versions() -> dict[str, str]:
    return {name: found.version for name in PACKAGES for found in importlib.metadata.distributions(name=name)}


def relative_error(batch: Batch, out: Tensor, exact: Tensor, with_empty_rows: bool) -> float:
    """Of the worst request. Rows that see no token must be exactly 0, but only mla promises that."""
    queries = [request.queries for request in batch.requests]
    counts = torch.tensor([*queries, batch.tokens - sum(queries)])
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    errors, sizes = (x.square().sum((1, 2)).cpu() for x in (out - exact, exact))
    if not with_empty_rows:
        errors[sizes == 0] = 0
    errors, sizes = (x.new_zeros(len(counts)).index_add(0, owners, x).sqrt() for x in (errors, sizes))
    return float((errors / sizes.clamp(min=1e-300)).max())


class Worker:
    def __init__(self, options: argparse.Namespace, parent: Connection) -> None:
        self._options, self._parent, self._flush = options, parent, make_flush()
        self._prepare: dict[str, Prepare] = {}

    def _announce(self, library: str | None) -> None:
        self._parent.send(("running", library))

    def load(self, absent: dict[str, str]) -> Setup:
        """Adds to `absent` the peers that cannot be imported."""
        for library in self._options.libraries or (libraries.LIBRARIES if ON_GPU else ["mla"]):
            if library not in absent:
                self._announce(library)
                try:
                    self._prepare[library] = libraries.load(library)
                except Exception as error:  # an extension that does not suit this torch can raise anything
                    absent[library] = one_line(error)
        self._announce(None)
        setup = Setup(torch.cuda.get_device_name() if ON_GPU else "CPU", versions(), list(self._prepare), absent)
        if ON_GPU:
            from comparison.floor import prepare_floor  # Triton comes only with a GPU's torch

            self._prepare["floor"] = prepare_floor
        return setup

    def _enter(self, batch: Batch, layers: Layers, failures: dict[str, str]) -> dict[str, Contender]:
        """Captures the graphs of each library that takes this batch, and adds to `failures` those that raise."""
        contenders, layered = {}, ON_GPU and not self._options.back_to_back
        for library, prepare in self._prepare.items():
            if library in failures:
                continue
            self._announce(library)
            try:
                if (attention := prepare(batch)) is None:
                    continue
                first_out = warm_up(layers, attention, batch.calls)
            except Exception as error:
                if library in ("mla", "floor"):
                    raise
                if ON_GPU:
                    torch.cuda.synchronize()  # raises again if the device is lost, and so ends this process
                failures[library] = one_line(error)
            else:
                contenders[library] = Contender(attention, first_out, layers, batch.calls, layered)
        return contenders

    def measure(self, case: Case, pool: Tensor, failures: dict[str, str]) -> Iterator[Result]:
        batch = (TwoCacheBatch if case.cache in ROW_BYTES else Batch)(case, self._options, pool)
        layers = Layers(batch.tokens, batch.heads, batch.width, 1 if self._options.back_to_back else batch.calls)
        contenders = self._enter(batch, layers, failures)
        for _ in range(self._options.replays + 1):
            for library, contender in contenders.items():
                self._announce(library)
                contender.take_turn(self._flush)
        self._announce(None)

        # A library is judged on the q that it was given, which may be rounded to fp8.
        exact = functools.cache(lambda dtype: batch.exact_output(layers.query.to(dtype)))
        floor = contenders["floor"].microseconds if ON_GPU else None
        for library in self._prepare:
            microseconds, error, failure = None, None, failures.get(library, "")
            if library in contenders and library != "floor":
                contender, ours = contenders[library], library == "mla"
                error = relative_error(batch, contender.out, exact(contender.q.dtype), with_empty_rows=ours)
                if error <= ((FAST_TOLERANCE if batch.fast else OUR_TOLERANCE) if ours else PEER_TOLERANCE):
                    microseconds = contender.microseconds
                else:
                    error, failure = None, f"wrong output, relative error {error:.2g}"
            if microseconds or failure:
                names = (case.workload.group, case.cache, case.page_size, case.workload.name, library)
                yield Result(*names, microseconds, error, failure, floor)


def work(
    options: argparse.Namespace, cases: list[Case], absent: dict[str, str], crashed: dict[str, str], parent: Connection
) -> None:
    """Sends a Setup, and then each case's results. `crashed` has the peers that the first case must leave out."""
    torch.manual_seed(0)
    worker = Worker(options, parent)
    parent.send(("setup", worker.load(absent)))
    rows = max(Layout(case, options).pool_pages * case.page_size for case in cases)

    @functools.lru_cache(maxsize=1)
    def pool_for(cache: str, page_size: int) -> Tensor:
        pages = -(-rows // page_size)
        return (
            make_pages(pages, page_size, ROW_BYTES[cache][1])
            if cache in ROW_BYTES
            else make_pool(pages, page_size, cache)
        )

    for case in cases:
        parent.send(("results", list(worker.measure(case, pool_for(case.cache, case.page_size), crashed))))
        crashed = {}
        gc.collect()  # a graph that outlived its case could free cuBLAS's workspace under the next one's
