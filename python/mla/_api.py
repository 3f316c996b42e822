"""The public functions. They unpack the views and allocate the results; _ops.py does the rest."""

import math
from numbers import Integral, Real
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from mla import _ops
from mla._checks import FP8, as_scale, expect_choice, expect_dtype, expect_pair, expect_tensor
from mla._views import BlockTable, Cache, ContextShard, PageList, Rotary, Tile, TopK

Query = Tensor | tuple[Tensor, Tensor]
Pages = PageList | BlockTable | TopK
LseBase = Literal["e", "2", 2]


class _Options(TypedDict, total=False):
    qo_indptr: Tensor | None
    causal: bool
    q_scale: Tensor | float | None
    num_splits: int | None
    precision: Literal["accurate", "fast"]
    batch_invariant: bool
    logit_cap: float | None
    sinks: Tensor | None
    shard: ContextShard | None
    tile: Tile | None
    lse_base: LseBase
    out: Tensor | None
    lse: Tensor | None


@overload
def decode(
    q: Query,
    cache: Cache,
    pages: Pages,
    *,
    sm_scale: float,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def decode(
    q: Query, cache: Cache, pages: Pages, *, sm_scale: float, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def decode(
    q: Query, cache: Cache, pages: Pages, *, sm_scale: float, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def decode(
    q: Query,
    cache: Cache,
    pages: Pages,
    *,
    sm_scale: float,
    qo_indptr: Tensor | None = None,
    causal: bool = True,
    q_scale: Tensor | float | None = None,
    num_splits: int | None = None,
    precision: Literal["accurate", "fast"] = "accurate",
    batch_invariant: bool = False,
    logit_cap: float | None = None,
    sinks: Tensor | None = None,
    shard: ContextShard | None = None,
    tile: Tile | None = None,
    lse_base: LseBase = "e",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends from each query token to its request's cached tokens. Only enqueues work on the current stream.

    Args:
        q: [tokens, heads, latent + rope] or a (latent, rope) pair: bf16, fp16 or fp8.
        cache: the paged rows, which already hold the new tokens.
        pages: which rows each request sees.
        sm_scale: multiplies the scores.
        qo_indptr: int32 [batch + 1], the first query token of each request. By default they share the tokens
            equally.
        causal: of Q query tokens and L cached ones, query i sees tokens 0 to L-Q+i. Does not apply to TopK.
        q_scale: one float32 value that multiplies q.
        num_splits: the most parts that a request is cut into. By default the batch is balanced over the device.
        precision: "fast" may round q and the probabilities to fp8 where the cache is fp8.
        batch_invariant: makes a request's bits independent of the rest of the batch.
        logit_cap: turns a score s into cap * tanh(s / cap).
        sinks: float32 [heads]. Scales the output by 1 / (1 + exp(sink - lse)), and leaves the LSE alone.
        shard: this rank's place in context parallelism.
        tile: a GPU tile shape other than the library's choice.
        lse_base: "e" or "2".
        out: where to write the output. Its dtype, bf16 or fp16, need not be q's. It must not overlap an input.
        lse: where to write the LSE. It must not overlap an input or `out`.
        return_lse: whether to return (out, lse) rather than out.

    Returns:
        out, [tokens, heads, latent], and on request lse, float32 [tokens, heads]. A row that sees no token
        gets 0 and -inf.
    """
    # A call's host time is a few microseconds, so the usual arguments pass without a function call each.
    first, q_rope = (q, None) if type(q) is Tensor and len(shape := q.shape) == 3 else _query_parts(q)
    if type(q) is not Tensor:
        shape = first.shape
    paging, table_rows, entries, table, second_table, third_table = _tables(cache, pages)
    rows, rope_rows, block_scales, scale = cache._tensors
    if q_scale is not None:
        q_scale = as_scale("q_scale", q_scale, first)
    if num_splits is not None:
        _expect_splits(num_splits)
    if logit_cap is not None:
        _expect_logit_cap(logit_cap)
    if tile is not None:
        _expect_tile(tile)
    rank, ranks, shard_lengths = (0, 1, None) if shard is None else _expect_shard(shard)
    base_two = lse_base != "e" and _is_base_two(lse_base)
    output = None if out is None else expect_tensor("out", out).dtype

    # fmt: off
    if type(first) is Tensor and not _ops.is_tracing():
        run, empty, out_layout, lse_layout = _ops.decode_kernel(
            first.device, shape, first.dtype, output, cache._layout, paging, table_rows, entries, batch_invariant,
            tile, precision, bool(logit_cap),
        )
    else:
        run, empty, out_layout, lse_layout = _ops.traceable_kernel(first, cache._layout, paging, tile, precision)
    if out is None:
        out = empty(*out_layout)
    if return_lse and lse is None:
        lse = empty(*lse_layout)
    run(
        first, q_rope, q_scale, rows, rope_rows, block_scales, scale, table, second_table, third_table, qo_indptr,
        out, lse, sinks, shard_lengths, rank, ranks, sm_scale, logit_cap or 0.0, causal, num_splits or 0,
        batch_invariant, base_two, False,
    )
    # fmt: on
    return (out, lse) if return_lse and lse is not None else out


def validate(
    q: Query,
    cache: Cache,
    pages: Pages,
    *,
    qo_indptr: Tensor | None = None,
    causal: bool = True,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    shard: ContextShard | None = None,
) -> None:
    """Reads the tables, waiting for the stream, and raises a ValueError that names the first corrupt entry.

    `decode` never follows such an entry, but it cannot raise: it gives that request NaN. This also names a
    request that would have parts of more than 2^20 tokens, where accuracy suffers.
    """
    if _ops.is_tracing():  # it has no result, so a compiled graph would drop it
        options = {"num_splits": num_splits, "batch_invariant": batch_invariant, "shard": shard}
        torch.compiler.disable(validate)(q, cache, pages, qo_indptr=qo_indptr, causal=causal, **options)
        return
    first, q_rope = _query_parts(q)
    paging, _, _, *tables = _tables(cache, pages)
    if num_splits is not None:
        _expect_splits(num_splits)
    rank, ranks, shard_lengths = (0, 1, None) if shard is None else _expect_shard(shard)
    run, empty, out_layout, _ = _ops.traceable_kernel(first, cache._layout, paging, None, "accurate")
    out = empty(*out_layout)  # checked, not written
    # fmt: off
    run(
        first, q_rope, None, *cache._tensors, *tables, qo_indptr,
        out, None, None, shard_lengths, rank, ranks, 1.0, 0.0, causal, num_splits or 0,
        batch_invariant, False, True,
    )
    # fmt: on


def append(cache: Cache, latent: Tensor, rope: Tensor | None, slots: Tensor, *, rotary: Rotary | None = None) -> None:
    """Writes new tokens into the cache, quantising as its format and scale ask.

    Args:
        cache: is changed in place. The rows that are written must not overlap `latent` or `rope`.
        latent: [tokens, latent]: bf16, fp16 or float32.
        rope: [tokens, rope], of the same type. May be None where the cache has no rope part.
        slots: int32 or int64 [tokens]: page * page_size + offset. -1, and any slot outside the pool, is skipped.
        rotary: turns `rope` on its way into the cache.
    """
    _expect_cache(cache)
    expect_tensor("latent", latent, "tokens", "latent")
    if rotary is not None and not isinstance(rotary, Rotary):
        raise TypeError(f"rotary: expected an mla.Rotary, got {type(rotary).__name__}")
    positions, cos, sin, pairing = (None, None, None, "halves") if rotary is None else rotary
    expect_choice("rotary.pairing", pairing, ("interleaved", "halves"))
    if rotary is not None:
        expect_tensor("rotary.positions", positions)
    turn = (positions, cos, sin, pairing == "interleaved")
    _ops.append(*cache._tensors, latent, rope, slots, *turn, *cache._layout[:3])


def merge(outs: Tensor, lses: Tensor, lse_base: LseBase = "e", *, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Joins attention results over disjoint sets of tokens into (out, lse).

    Args:
        outs: [parts, tokens, heads, width]: bf16, fp16 or float32.
        lses: float32 [parts, tokens, heads]. A part whose LSE is -inf or +inf is empty.
        lse_base: "e" or "2", of `lses` and of the result.
        out: where to write the output. It must not overlap `outs`.
    """
    _, tokens, heads, width = expect_tensor("outs", outs, "parts", "tokens", "heads", "width").shape
    eager = type(outs) is Tensor and not _ops.is_tracing()
    empty = _ops.quick_allocator(outs.device) if eager else _ops.plain_allocator(outs)
    if out is None:
        out = empty((tokens, heads, width), (heads * width, width, 1), outs.dtype)
    lse = empty((tokens, heads), (heads, 1), torch.float32)
    _ops.merge(outs, lses, out, lse, _is_base_two(lse_base))
    return out, lse


def quantize(
    input: Tensor, dtype: torch.dtype, *, scale: Tensor | float | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (input / scale as fp8, scale), rounded to nearest even and saturated.

    Args:
        input: contiguous: bf16, fp16 or float32.
        dtype: torch.float8_e4m3fn or torch.float8_e4m3fnuz.
        scale: one float32 value. By default, the largest finite magnitude in `input` over the type's largest.
        out: where to write the fp8 values.
    """
    expect_tensor("input", input)
    expect_dtype("dtype", dtype, FP8)
    if out is None:
        out = input.new_empty(input.shape, dtype=dtype)
    expect_dtype("out", expect_tensor("out", out).dtype, (dtype,))
    if out.shape != input.shape:
        raise ValueError(f"out: expected shape {list(input.shape)} (as input), got {list(out.shape)}")
    static = as_scale("scale", scale, input)
    if static is not None:
        _ops.quantize(input, out, static, None)
        return out, static
    dynamic = input.new_empty((1,), dtype=torch.float32)
    _ops.quantize(input, out, None, dynamic)
    return out, dynamic


def _query_parts(q: Query) -> tuple[Tensor, Tensor | None]:
    if isinstance(q, Tensor):
        return expect_tensor("q", q, "tokens", "heads", "latent + rope"), None
    latent, rope = expect_pair("q", q)
    return expect_tensor("q", latent, "tokens", "heads", "latent"), expect_tensor("q.rope", rope)


def _expect_cache(cache: object) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache: expected an mla.Cache, got {type(cache).__name__}")


def _tables(cache: Cache, pages: Pages) -> tuple[str, int, int, Tensor, Tensor | None, Tensor | None]:
    """The kind of paging; the first table's length, which gives the batch; the number of entries; the tables."""
    if type(cache) is not Cache:
        _expect_cache(cache)
    if isinstance(pages, BlockTable):
        table, lengths = pages
        if type(table) is not Tensor or len(shape := table.shape) != 2:
            shape = expect_tensor("pages.table", table, "batch", "pages").shape
        return "block_table", shape[0], shape[0] * shape[1], table, lengths, None
    if isinstance(pages, PageList):
        indptr, indices, last_page_len = pages
        if type(indptr) is not Tensor or len(shape := indptr.shape) != 1:
            shape = expect_tensor("pages.indptr", indptr, "batch + 1").shape
        entries = indices.numel() if isinstance(indices, Tensor) else 0
        return "page_list", shape[0], entries, indptr, indices, last_page_len
    if isinstance(pages, TopK):
        tokens, k = expect_tensor("pages.slots", pages.slots, "tokens", "k").shape
        return "top_k", tokens, tokens * k, pages.slots, None, None
    raise TypeError(f"pages: expected an mla.PageList, mla.BlockTable or mla.TopK, got {type(pages).__name__}")


def _expect_splits(splits: object) -> None:
    if not isinstance(splits, (int, Integral)):
        raise TypeError(f"num_splits: expected None or an integer, got {type(splits).__name__}")
    if not 1 <= int(splits) <= 1024:
        raise ValueError(f"num_splits: expected None or 1 to 1024, got {splits}")


def _expect_logit_cap(cap: object) -> None:
    if not isinstance(cap, (int, float, Real)):
        raise TypeError(f"logit_cap: expected None or a number, got {type(cap).__name__}")
    if not 0 <= float(cap) < math.inf:
        raise ValueError(f"logit_cap: expected None or a positive finite number, got {cap}")


def _expect_tile(tile: object) -> None:
    if not isinstance(tile, Tile):
        raise TypeError(f"tile: expected an mla.Tile, got {type(tile).__name__}")
    if not all(type(field) is int and field >= 0 for field in tile):
        raise ValueError(f"tile: expected integers that are not negative, got {tile}")


def _expect_shard(shard: object) -> ContextShard:
    if not isinstance(shard, ContextShard):
        raise TypeError(f"shard: expected an mla.ContextShard, got {type(shard).__name__}")
    return shard


def _is_base_two(lse_base: LseBase) -> bool:
    if lse_base == "e":
        return False
    expect_choice("lse_base", str(lse_base), ("e", "2"))
    return True
