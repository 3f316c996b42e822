"""The attention of DeepSeek V4 and V4.1: each query token sees a window in one cache and chosen rows of another."""

import argparse

import torch
from reference import DEVICE, attend
from torch import Tensor

from comparison.batch import Batch
from comparison.cases import V4_WINDOW, Case

SM_SCALE = 512**-0.5
ROW_BYTES = {"v4": (584, 584), "v41": (528, 288)}  # of the window's cache, and of the compressed one
FP8 = torch.float8_e4m3fn
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def random_rows(count: int, row_bytes: int) -> Tensor:
    """[count, row_bytes], each its codes and then its scales. The values are about as large as N(0,1) ones."""
    if row_bytes == 288:
        codes = torch.randint(256, (count, 256), dtype=torch.uint8, device=DEVICE)
        return torch.cat([codes, (torch.rand(count, 32, device=DEVICE) / 5 + 0.25).to(FP8).view(torch.uint8)], 1)
    values, blocks = torch.randn(count, 512, device=DEVICE), 8 if row_bytes == 584 else 16
    exponents = torch.randint(4, 7, (count, blocks), dtype=torch.uint8, device=DEVICE)
    codes = (values.view(count, blocks, -1) * exponents[..., None].float().exp2()).to(FP8).view(torch.uint8).flatten(1)
    if row_bytes == 584:
        codes = torch.cat([codes[:, :448], values[:, 448:].bfloat16().view(torch.uint8)], 1)
    return torch.cat([codes, 127 - exponents], 1)


def make_pages(pages: int, page_size: int, row_bytes: int) -> Tensor:
    """[pages, page_size, row_bytes], laid out as vLLM does: a page of V4 is its rows, their scales and padding."""
    used = page_size * row_bytes
    pool = torch.zeros(pages, -(-used // 576) * 576 if row_bytes == 584 else used, dtype=torch.uint8, device=DEVICE)
    for part in pool.split(max((1 << 18) // page_size, 1)):
        rows = random_rows(len(part) * page_size, row_bytes).unflatten(0, (-1, page_size))
        planes = rows.split([576, 8], 2) if row_bytes == 584 else [rows]
        part[:, :used] = torch.cat([plane.flatten(1) for plane in planes], 1)
    return pool[:, :used].unflatten(1, (page_size, row_bytes))


def values_at(pool: Tensor, slots: Tensor) -> Tensor:
    """[slots, 512] in float64."""
    _, page_size, row_bytes = pool.shape
    pages, offsets = slots // page_size, slots % page_size
    if row_bytes == 584:
        planes = pool.flatten(1).split([576 * page_size, 8 * page_size], 1)
        rows, scales = (plane.unflatten(1, (page_size, -1))[pages, offsets] for plane in planes)
        factors = (scales[:, :7].double() - 127).exp2().repeat_interleave(64, 1)
        return torch.cat([rows[:, :448].view(FP8).double() * factors, rows[:, 448:].view(torch.bfloat16).double()], 1)
    rows = pool[pages, offsets]
    if row_bytes == 528:
        return rows[:, :512].view(FP8).double() * (rows[:, 512:].double() - 127).exp2().repeat_interleave(32, 1)
    magnitudes = torch.tensor(E2M1, dtype=torch.float64, device=DEVICE)
    nibbles = torch.stack([rows[:, :256] & 15, rows[:, :256] >> 4], -1).flatten(1).long()
    return torch.cat([magnitudes, -magnitudes])[nibbles] * rows[:, 256:].view(FP8).double().repeat_interleave(16, 1)


class TwoCacheBatch(Batch):
    """Its `rows` and `tables` are the compressed cache's. A padding token sees nothing in either cache."""

    width = 512

    def __init__(self, case: Case, options: argparse.Namespace, pool: Tensor) -> None:
        super().__init__(case, options, pool)
        window_pages = -(-V4_WINDOW // self.page_size)
        count = self.calls * self.tokens * window_pages
        self.window_rows = make_pages(count, self.page_size, ROW_BYTES[self.cache][0])
        pages = torch.randperm(count, dtype=torch.int32, device=DEVICE).view(self.calls, self.tokens, -1, 1)
        slots = pages * self.page_size + torch.arange(self.page_size, dtype=torch.int32, device=DEVICE)
        self.windows = list(slots.flatten(2)[..., :V4_WINDOW].contiguous())
        self.window_lengths = (self.lengths > 0).int() * V4_WINDOW
        self.sinks = torch.randn(self.heads, device=DEVICE)

    def floor_reads(self) -> tuple[Tensor, int, int]:
        """As many bytes in scattered rows of the compressed pool, less the 8 bytes of a row of V4's scales."""
        window_bytes, row_bytes = (size // 16 * 16 for size in ROW_BYTES[self.cache])
        count = self.cached_tokens + int(self.window_lengths.sum()) * window_bytes // row_bytes
        shuffled = torch.randperm(self.pool_pages * self.page_size, dtype=torch.int32, device=DEVICE)
        places = torch.arange(self.calls * count, device=DEVICE) % len(shuffled)
        return shuffled[places].view(self.calls, count), row_bytes // 16, count * row_bytes // 16

    def exact_output(self, q: Tensor) -> Tensor:
        out = torch.zeros(self.tokens, self.heads, 512, dtype=torch.float64, device=DEVICE)
        for token, chosen in enumerate(self.entries[-1].split(self.counts)):
            if len(chosen):
                seen = torch.cat([values_at(self.window_rows, self.windows[-1][token]), values_at(self.rows, chosen)])
                out[token] = attend(q[token, None], seen, SM_SCALE, causal=False, sinks=self.sinks)[0][0]
        return out
