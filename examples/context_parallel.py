"""One request's cache dealt round-robin to the ranks of torch.distributed, and joined again by mla.merge.

Each rank takes a GPU, under NCCL or RCCL, if there are enough of them; otherwise all use the CPU, under gloo.
Every rank checks the result against a decode over the whole cache.

    torchrun --nproc-per-node 2 examples/context_parallel.py
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import mla

SM_SCALE = 0.1352
PAGE_SIZE = 16


def fill_cache(rows: Tensor) -> tuple[mla.Cache, mla.BlockTable]:
    """A paged cache that holds one request's rows."""
    pages = -(-len(rows) // PAGE_SIZE)
    cache = mla.Cache(rows.new_empty(pages, PAGE_SIZE, 576))
    mla.append(cache, rows[:, :512], rows[:, 512:], torch.arange(len(rows), device=rows.device))
    table = torch.arange(pages, dtype=torch.int32, device=rows.device)[None]
    return cache, mla.BlockTable(table, table.new_tensor([len(rows)]))


def sharded_decode(q: Tensor, cache: mla.Cache, pages: mla.BlockTable, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`cache` and `pages` hold this rank's tokens, and `lengths` counts those of all ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shard = mla.ContextShard(rank, ranks, lengths)  # lets the causal mask work on positions in the whole request
    out, lse = mla.decode(q, cache, pages, sm_scale=SM_SCALE, shard=shard, return_lse=True)
    outs, lses = out.new_empty(ranks, *out.shape), lse.new_empty(ranks, *lse.shape)
    dist.all_gather_into_tensor(outs.flatten(0, 1), out)
    dist.all_gather_into_tensor(lses.flatten(0, 1), lse)
    return mla.merge(outs, lses)


def main() -> None:
    if "RANK" not in os.environ:
        sys.exit(f"start this with: torchrun --nproc-per-node 2 {sys.argv[0]}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks, backend = dist.get_rank(), dist.get_world_size(), dist.get_backend()

    torch.manual_seed(0)  # the same data on every rank
    errors = []
    for length, queries in ((1, 1), (5, 4), (1001, 4)):  # the first leaves some ranks with no token
        rows = torch.randn(length, 576).to(device, torch.bfloat16)
        q = torch.randn(queries, 16, 576).to(device, torch.bfloat16)
        cache, pages = fill_cache(rows)
        wanted, wanted_lse = mla.decode(q, cache, pages, sm_scale=SM_SCALE, return_lse=True)
        out, lse = sharded_decode(q, *fill_cache(rows[rank::ranks]), pages.lengths)
        errors.append([(out - wanted).float().norm() / wanted.float().norm(), (lse - wanted_lse).abs().max()])
    dist.destroy_process_group()

    error, lse_error = torch.tensor(errors).amax(0).tolist()
    print(f"rank {rank} of {ranks} under {backend}: relative error {error:.1e}, LSE error {lse_error:.1e}")
    if not (error < 8e-3 and lse_error < 2e-3):  # each side is within 4e-3 and 1e-3 of the exact result
        sys.exit("mismatch")


if __name__ == "__main__":
    main()
