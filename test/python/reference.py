"""Attention and the cache formats in plain float64 torch, and batches to run them on."""

import itertools
import math

import torch

import mla

SM_SCALE = 0.1352
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def attend(q, rows, sm_scale=SM_SCALE, *, latent=512, causal=True, logit_cap=None, sinks=None):
    """q is [..., queries, heads, width] and rows [..., length, width]. Returns the output and the natural-log LSE."""
    queries, length = q.shape[-3], rows.shape[-2]
    rows = rows.double()
    scores = sm_scale * torch.einsum("...qhw,...tw->...qht", q.double(), rows)
    if logit_cap:
        scores = logit_cap * torch.tanh(scores / logit_cap)
    if causal:
        last_seen = torch.arange(length - queries, length, device=q.device)
        scores = scores.masked_fill(torch.arange(length, device=q.device) > last_seen[:, None, None], -math.inf)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0)
    if sinks is not None:
        weights = weights * torch.sigmoid(lse - sinks)[..., None]
    return torch.einsum("...qht,...tw->...qhw", weights, rows[..., :latent]), lse


def assert_close(out, wanted, lse=None, wanted_lse=None, tolerance=4e-3):
    """Each query token's relative error in the 2-norm. So a row that should be zero must be exactly that."""
    assert out.shape == wanted.shape
    error, size = ((x.double().flatten(1).norm(dim=1)) for x in (out.double() - wanted, wanted))
    assert (error <= tolerance * size).all(), f"relative errors {(error / size).tolist()}"
    if wanted_lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), wanted_lse.double(), atol=1e-3, rtol=1e-5)


def mxfp4_values(codes, scales):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=codes.device)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    factors = torch.exp2(scales[..., : nibbles.shape[-1] // 32].double() - 127).repeat_interleave(32, -1)
    return torch.cat([magnitudes, -magnitudes])[nibbles] * factors


def ds_v32_values(rows):
    scales = rows[..., 512:528].view(torch.float32).double().repeat_interleave(128, -1)
    latent = rows[..., :512].view(torch.float8_e4m3fn).double() * scales
    return torch.cat([latent, rows[..., 528:].view(torch.bfloat16).double()], -1)


def ds_v32_rows(values):
    blocks = values[..., :512].float().unflatten(-1, (4, 128))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    parts = ((blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales[..., 0], values[..., 512:].bfloat16())
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


class Batch:
    """Random requests in shuffled pages. Rows that no request owns hold NaN, and unused table entries -1."""

    def __init__(self, lengths=(37, 0, 300, 16), queries=1, heads=16, page_size=16, width=576, dtype=torch.bfloat16):
        self.lengths = list(lengths)
        self.queries = [queries] * len(lengths) if isinstance(queries, int) else list(queries)
        counts = [-(-length // page_size) for length in lengths]
        ids = torch.randperm(sum(counts) + 2, device=DEVICE)[: sum(counts)].split(counts)
        offsets = torch.arange(page_size, device=DEVICE)
        self.slots = [(own[:, None] * page_size + offsets).flatten()[:n] for own, n in zip(ids, lengths, strict=True)]
        self.rows = torch.full((sum(counts) + 2, page_size, width), math.nan, dtype=dtype, device=DEVICE)
        self.rows.view(-1, width)[torch.cat(self.slots)] = randn(sum(lengths), width, dtype=dtype)
        self.q = randn(sum(self.queries), heads, width, dtype=dtype)
        self.qo_indptr = ints([0, *itertools.accumulate(self.queries)])
        last = ints([(length - 1) % page_size + 1 for length in lengths])
        self.page_list = mla.PageList(ints([0, *itertools.accumulate(counts)]), torch.cat(ids).int(), last)
        table = torch.nn.utils.rnn.pad_sequence(list(ids), batch_first=True, padding_value=-1)
        self.block_table = mla.BlockTable(table.int(), ints(self.lengths))

    def decode(self, q=None, cache=None, pages=None, **options):
        q, cache = self.q if q is None else q, mla.Cache(self.rows) if cache is None else cache
        options = {"sm_scale": SM_SCALE, "qo_indptr": self.qo_indptr, "return_lse": True} | options
        return mla.decode(q, cache, self.page_list if pages is None else pages, **options)

    def expected(self, q=None, rows=None, **options):
        q, rows = self.q if q is None else q, (self.rows if rows is None else rows).double().flatten(0, 1)
        requests = zip(q.split(self.queries), self.slots, strict=True)
        outs, lses = zip(*(attend(own, rows[slots], **options) for own, slots in requests), strict=True)
        return torch.cat(outs), torch.cat(lses)

    def check(self, out, lse=None, *, tolerance=4e-3, **options):
        wanted, wanted_lse = self.expected(**options)
        assert_close(out, wanted, lse, None if lse is None else wanted_lse, tolerance)
