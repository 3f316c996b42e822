"""The cache and the tables of a case, and its exact output."""

import argparse
import functools
import itertools

import torch
from reference import DEVICE, attend, ds_v32_rows, ds_v32_values, ints
from torch import Tensor

import mla
from comparison.cases import SPARSE_CACHES, Case, Request
from mla.compat.aiter import dtypes

ON_GPU = DEVICE.type == "cuda"
FP8_SCALE = 2.0**-5
ENGINE_CONTEXT = 163840  # an engine's tables have room for this many tokens in every request
ENGINE_POOL_ROWS = 1 << 22  # on a GPU, pages lie all over at least this many rows
MOST_TABLE_ENTRIES = 1 << 28


def make_pool(pages: int, page_size: int, cache: str) -> Tensor:
    """[pages, page_size, width] of N(0,1) values."""
    is_fp8 = cache in ("fp8", "fp8_fast")
    width, dtype = (656, torch.uint8) if cache == "sparse" else (576, dtypes.fp8 if is_fp8 else torch.bfloat16)
    pool = torch.empty(pages * page_size, width, dtype=dtype, device=DEVICE)
    for part in pool.split(1 << 18):
        values = torch.randn(len(part), 576, device=DEVICE)
        part.copy_(ds_v32_rows(values) if cache == "sparse" else values / FP8_SCALE if is_fp8 else values)
    return pool.view(pages, page_size, width)


class Layout:
    """The sizes of a case. With a sparse cache each query token is a request, and an entry of a table is one row."""

    def __init__(self, case: Case, options: argparse.Namespace) -> None:
        self.fast = case.cache == "fp8_fast"
        self.cache, self.page_size, self.heads = "fp8" if self.fast else case.cache, case.page_size, options.heads
        self.context = options.context if case.cache in SPARSE_CACHES else None
        self.requests = case.workload.requests
        self.tokens = sum(request.queries for request in self.requests) + case.workload.padding_tokens
        if case.cache in SPARSE_CACHES:
            self.requests = [Request(length, 1) for length, queries in self.requests for _ in range(queries)]
            self.requests += [Request(0, 1)] * case.workload.padding_tokens
        self.rows_per_entry = 1 if case.cache in SPARSE_CACHES else case.page_size
        self.counts = [-(-request.length // self.rows_per_entry) for request in self.requests]
        self.cached_tokens = sum(request.length for request in self.requests)
        self.most_queries = max(request.queries for request in self.requests)

        # Enough calls to drown the start of the graph, within about two million rows.
        rows = self.context or sum(self.counts) * self.rows_per_entry
        most = 100 if options.back_to_back else 24
        self.calls = min(max((1 << 21) // (rows + self.tokens * self.heads), 4), most) if ON_GPU else 1
        self.pool_pages = -(-max(rows * self.calls, ENGINE_POOL_ROWS if ON_GPU else 0) // case.page_size)

    @property
    def rectangular(self) -> bool:
        """Whether q can be seen as [batch, queries]. Spare requests then own its padding, and have no length."""
        owners = list(itertools.takewhile(lambda request: request.queries == self.most_queries, self.requests))
        spare = self.requests[len(owners) :]
        return self.tokens == len(self.requests) * self.most_queries and all(r == (0, 0) for r in spare)


class Batch(Layout):
    """The inputs of the calls in a graph, but for q. As in an engine, the calls share lengths but not pages."""

    width = 576  # of q

    def __init__(self, case: Case, options: argparse.Namespace, pool: Tensor) -> None:
        super().__init__(case, options)
        self.causal = not options.non_causal
        self.rows = pool[: self.pool_pages]
        self.scale = torch.full((1,), FP8_SCALE, device=DEVICE) if self.cache == "fp8" else None
        self.lengths = ints([request.length for request in self.requests])
        self.qo_indptr = ints([0, *itertools.accumulate(request.queries for request in self.requests)])
        self.indptr = ints([0, *itertools.accumulate(self.counts)])
        self.last_page_len = ((self.lengths - 1) % self.page_size + 1) * (self.lengths > 0)

        pool_entries = self.pool_pages * self.page_size // self.rows_per_entry
        shuffled = torch.randperm(pool_entries, dtype=torch.int32, device=DEVICE)
        # [calls, entries]: each call's pages, or its live slots, request after request.
        self.entries = shuffled[: self.calls * (self.context or sum(self.counts))].view(self.calls, -1)
        if self.context:
            self.entries = self.entries[:, torch.randint(self.context, (sum(self.counts),), device=DEVICE)]
        self._engine_row = 0 if options.tight_table else -(-ENGINE_CONTEXT // self.page_size)
        self._top_k = options.top_k or 0

    @functools.cached_property
    def page_lists(self) -> list[mla.PageList]:
        """Each call's spare capacity overlaps the lists of the calls before it: its content has no meaning."""
        used = self.entries.shape[1]
        capacity = max(used, min(self._engine_row * len(self.requests), MOST_TABLE_ENTRIES))
        indices = torch.cat([self.entries.flip(0).flatten(), self.entries.new_zeros(capacity - used)])
        starts = (place * used for place in reversed(range(self.calls)))
        return [mla.PageList(self.indptr, indices[start : start + capacity], self.last_page_len) for start in starts]

    @functools.cached_property
    def tables(self) -> list[Tensor]:
        """For each call a block table, or top-k lists."""
        sparse, batch, needed = self.cache in SPARSE_CACHES, len(self.requests), max(self.counts)
        wanted = self._top_k if sparse else min(self._engine_row, MOST_TABLE_ENTRIES // self.calls // batch)
        tables = self.entries.new_full((self.calls, batch, max(wanted, needed)), -1 if sparse else 0)
        requests, columns = (torch.arange(needed, device=DEVICE) < ints(self.counts)[:, None]).nonzero().unbind(1)
        tables[:, requests, columns] = self.entries
        return list(tables)

    def floor_reads(self) -> tuple[Tensor, int, int]:
        """Each call's entries; the chunks of 16 bytes that an entry names in the pool, and that a call reads."""
        row_chunks = self.rows[0, 0].nbytes // 16
        return self.entries, row_chunks * self.rows_per_entry, self.cached_tokens * row_chunks

    def exact_output(self, q: Tensor) -> Tensor:
        """Of the last call: [tokens, heads, 512] in float64."""
        out = torch.zeros(self.tokens, self.heads, 512, dtype=torch.float64, device=DEVICE)
        stored = self.rows.view(torch.uint8).view(-1, self.rows_per_entry, self.rows[0, 0].nbytes)
        first = 0
        for (length, queries), entries in zip(self.requests, self.entries[-1].split(self.counts), strict=True):
            if length and queries:
                rows = stored[entries].flatten(0, 1)[:length].view(self.rows.dtype)
                values = ds_v32_values(rows) if self.cache == "sparse" else rows.double()
                values = values if self.scale is None else values * FP8_SCALE
                out[first : first + queries] = attend(q[first : first + queries], values, causal=self.causal)[0]
            first += queries
        return out
