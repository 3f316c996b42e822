"""The floor: one launch that only reads as many rows as a call does, from the same pages. It needs a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from comparison.batch import Batch
from comparison.libraries import Attention, new_query

BLOCK = 1024  # chunks of 16 bytes, for one program of eight warps


@triton.jit
def read_rows(
    words: tl.tensor,
    entries: tl.tensor,
    sink: tl.tensor,
    chunks: int,
    entry_chunks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`words` is the pool as int32, and an entry names a run of `entry_chunks` chunks in it."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    live = index < chunks
    entry = tl.load(entries + index // entry_chunks, live, 0).to(tl.int64)
    first = (entry * entry_chunks + index % entry_chunks) * 4
    mixed = tl.sum(tl.load(words + first[:, None] + tl.arange(0, 4), live[:, None], 0), 1)
    tl.store(sink + index * 0, mixed, mixed == 0x1E3779B9)  # all but never, yet it keeps the loads


def prepare_floor(batch: Batch) -> Attention:
    entries, entry_chunks, chunks = batch.floor_reads()
    words = batch.rows.flatten(1).view(torch.int32)
    sink = words.new_zeros(1)
    if chunks > 2**31 - BLOCK:
        raise ValueError("the floor reads at most 32 GiB in a call")
    q = new_query(batch)
    out = q.new_zeros(batch.tokens, batch.heads, 512)

    def run(call: int) -> Tensor:
        arguments = (words, entries[call], sink, chunks, entry_chunks, BLOCK)
        read_rows[(triton.cdiv(chunks, BLOCK),)](*arguments, num_warps=8)
        return out

    return Attention(q, run)
