"""The public calls of attention. They unpack the views and allocate the results; _ops.py does the rest."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from mla import _configs, _ops
from mla._checks import STORED, as_scale, expect_choice, expect_dtype, expect_pair, expect_tensor
from mla._views import BlockTable, Cache, ContextShard, PageList, Tile, TopK, expect_cache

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
    window: int | None
    extra: tuple[Cache, Pages] | None
    tile: Tile | None
    lse_base: LseBase
    out: Tensor | None
    lse: Tensor | None
    _only_validate: bool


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
    window: int | None = None,
    extra: tuple[Cache, Pages] | None = None,
    tile: Tile | None = None,
    lse_base: LseBase = "e",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    _only_validate: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends from each query token to its request's cached tokens. Only enqueues work on the current stream.

    Args:
        q: [tokens, heads, latent + rope] or a (latent, rope) pair: bf16, fp16 or fp8.
        cache: the paged rows, which already hold the new tokens.
        pages: which rows each request sees.
        sm_scale: multiplies the scores.
        qo_indptr: [batch + 1], the first query token of each request. By default they share the tokens
            equally.
        causal: of Q query tokens and L cached ones, query i sees tokens 0 to L-Q+i. Does not apply to TopK.
        q_scale: one float32 value that multiplies q.
        num_splits: the most parts that a request is cut into. By default the batch is balanced over the device.
        precision: "fast" may round q and the probabilities to fp8 where the cache is fp8.
        batch_invariant: makes a request's bits independent of the rest of the batch.
        logit_cap: turns a score s into cap * tanh(s / cap).
        sinks: float32 [heads]. Scales the output by 1 / (1 + exp(sink - lse)), and leaves the LSE alone.
            Where results are to be merged, give them to `merge` instead.
        shard: this rank's place in context parallelism.
        window: a query token sees only its last so many tokens, itself included. The table's entries for pages
            that no query token sees may be stale. Needs `causal`, and goes with neither TopK nor a shard.
        extra: a second (cache, pages) of the same widths and any format. One softmax spans the tokens of both.
            `window` applies to the first alone. Two lists of slots take no more launches than one, if the caches
            have the same `scale` tensor or none, and one format or those of one model (docs/api.md).
            Anything else takes two decodes and a merge.
        tile: a GPU tile shape other than the library's choice.
        lse_base: "e" or "2".
        out: where to write the output. It may be bf16, fp16 or float32 whatever q is, and must not overlap an input.
            A new one has q's type; for an fp8 q it is bf16, or fp16 over an fp16 cache.
        lse: where to write the LSE. It must not overlap an input or `out`.
        return_lse: whether to return (out, lse) rather than out.

    Returns:
        out, [tokens, heads, latent], and on request lse, float32 [tokens, heads]. A row that sees no token
        gets 0 and -inf.
    """
    extra_format = ""
    extra_values: tuple[Tensor | None, ...] = ()
    if extra is not None and _is_one_call(q, cache, pages, extra, shard) and isinstance(extra[1], TopK):
        extra_format, extra_values = extra[0].format, (*extra[0]._tensors, *extra[1][:2])
    elif extra is not None:
        both: _Options = {
            "qo_indptr": qo_indptr, "causal": causal, "q_scale": q_scale, "num_splits": num_splits,
            "precision": precision, "batch_invariant": batch_invariant, "logit_cap": logit_cap,
            "shard": shard, "tile": tile, "lse_base": lse_base, "_only_validate": _only_validate,
        }  # fmt: skip
        outs, lses = _decode_each(q, (cache, pages), extra, sm_scale, window, both)
        if _only_validate:
            return outs
        if out is None:
            first = _query_parts(q)[0]
            out = outs.new_empty(outs.shape[1:], dtype=_ops.output_type(first.dtype, cache.format))
        lse = lses.new_empty(lses.shape[1:]) if lse is None else lse
        _ops.merge(outs, lses, sinks, expect_tensor("out", out), lse, _is_base_two(lse_base))
        return (out, lse) if return_lse else out

    # A call's host time is a few microseconds, so the usual arguments pass without a function call each.
    first, q_rope = (q, None) if type(q) is Tensor and len(shape := q.shape) == 3 else _query_parts(q)
    if type(q) is not Tensor:
        shape = first.shape
    paging, requests, table, second_table, third_table, fourth_table = _tables(cache, pages)
    rows, rope_rows, block_scales, scale = cache._tensors
    rank, ranks, shard_lengths, interleave = (0, 1, None, 1) if shard is None else _expect_shard(shard)
    if window is not None:
        _expect_window(window, pages)
    if num_splits is not None:
        _expect_splits(num_splits)
    if q_scale is not None:
        q_scale = as_scale("q_scale", q_scale, first)
    if logit_cap is not None:
        _expect_logit_cap(logit_cap)
    if tile is not None:
        _expect_tile(tile)
    base_two = lse_base != "e" and _is_base_two(lse_base)
    output = None if out is None else (out if type(out) is Tensor else expect_tensor("out", out)).dtype
    sinks_on_shard = sinks is not None and shard is not None and shard.ranks != 1

    options = (
        paging, requests, batch_invariant, tile, precision,
        bool(logit_cap), window is not None, bool(interleave != 1), sinks_on_shard, extra_format,
    )  # fmt: skip
    if type(first) is Tensor and not _ops.is_tracing():
        kernel = _ops.decode_kernel(first.device, shape, first.dtype, output, cache._layout, options)
    else:
        kernel = _ops.traceable_kernel(first, cache._layout, options)
    run, empty, out_layout, lse_layout = kernel
    if out is None:
        out = empty(*out_layout)
    if return_lse and lse is None:
        lse = empty(*lse_layout)
    # The one description of a call, as csrc/decode.hpp reads it: tensors to read, then to write, then numbers.
    values = (
        first, q_rope, q_scale, rows, rope_rows, block_scales, scale,
        table, second_table, third_table, fourth_table, qo_indptr, shard_lengths, sinks, *extra_values,
        out, lse,
        rank, ranks, interleave, window or 0, sm_scale, logit_cap or 0.0, causal,
        num_splits or 0, batch_invariant, base_two, _only_validate,
    )  # fmt: skip
    if run(*values):
        _ops.run_with_int32(run, values)
    return (out, lse) if return_lse and lse is not None else out


def _is_one_call(q: Query, cache: Cache, pages: Pages, extra: object, shard: ContextShard | None) -> bool:
    """Checks `extra`, and returns whether one kernel reads it beside the first cache."""
    if not isinstance(extra, (tuple, list)) or len(extra) != 2 or not isinstance(extra[0], Cache):
        raise TypeError(f"extra: expected an (mla.Cache, pages) pair, got {type(extra).__name__}")
    if shard is not None:
        raise ValueError("shard: expected None with extra, since it describes the tokens of one cache")
    expect_cache(cache)
    ours, theirs = cache._layout[1:3], extra[0]._layout[1:3]
    if ours != theirs:
        raise ValueError(f"extra: expected a cache with the latent and rope widths of the first, {ours}, got {theirs}")
    return (
        all(isinstance(own, TopK) and own.table is None and own.requests is None for own in (pages, extra[1]))
        and cache._tensors[3] is extra[0]._tensors[3]
        and _configs.joins(STORED.get(_query_parts(q)[0].dtype, ""), cache.format, extra[0].format)
    )


def _decode_each(
    q: Query,
    main: tuple[Cache, Pages],
    extra: tuple[Cache, Pages],
    sm_scale: float,
    window: int | None,
    options: _Options,
) -> tuple[Tensor, Tensor]:
    """The outputs and LSEs over two caches, in float32, so that only their merge rounds."""
    first = _query_parts(q)[0]
    outs = first.new_empty((2, *first.shape[:2], main[0].latent), dtype=torch.float32)
    lses = outs.new_empty(outs.shape[:3])
    for i, (cache, pages) in enumerate((main, extra)):
        own: _Options = {**options, "window": None if i else window, "out": outs[i], "lse": lses[i]}
        decode(q, cache, pages, sm_scale=sm_scale, **own)
    return outs, lses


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
    window: int | None = None,
    extra: tuple[Cache, Pages] | None = None,
) -> None:
    """Reads the tables, waiting for the stream, and raises a ValueError that names the first corrupt entry.

    `decode` never follows such an entry, but it cannot raise: it gives that request NaN. This also names a
    request that would have parts of more than 2^20 tokens, where accuracy suffers.
    """
    # With no result, a compiled graph would drop the call.
    call = torch.compiler.disable(decode) if _ops.is_tracing() else decode
    call(
        q,
        cache,
        pages,
        sm_scale=1.0,
        qo_indptr=qo_indptr,
        causal=causal,
        num_splits=num_splits,
        batch_invariant=batch_invariant,
        shard=shard,
        window=window,
        extra=extra,
        _only_validate=True,
    )


def merge(
    outs: Tensor | Sequence[Tensor],
    lses: Tensor | Sequence[Tensor],
    lse_base: LseBase = "e",
    *,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins attention results over disjoint sets of tokens into (out, lse).

    Args:
        outs: [parts, tokens, heads, width]: bf16, fp16 or float32. A list of parts is stacked first.
        lses: float32 [parts, tokens, heads], or a list too. A part whose LSE is -inf or +inf is empty.
        lse_base: "e" or "2", of `lses` and of the result.
        out: where to write the output. It must not overlap `outs`. For float32 parts it may be bf16 or fp16.
        sinks: float32 [heads], as in `decode`, whatever `lse_base` is. The parts must have been made without them.
    """
    if not isinstance(outs, Tensor):
        outs = _stacked("outs", outs) if isinstance(outs, (list, tuple)) else expect_tensor("outs", outs)
    if not isinstance(lses, Tensor):
        lses = _stacked("lses", lses) if isinstance(lses, (list, tuple)) else expect_tensor("lses", lses)
    _, tokens, heads, width = expect_tensor("outs", outs, "parts", "tokens", "heads", "width").shape
    eager = type(outs) is Tensor and not _ops.is_tracing()
    empty = _ops.quick_allocator(outs.device) if eager else _ops.plain_allocator(outs)
    if out is None:
        out = empty((tokens, heads, width), (heads * width, width, 1), outs.dtype)
    elif type(out) is not Tensor:
        expect_tensor("out", out)
    lse = empty((tokens, heads), (heads, 1), torch.float32)
    _ops.merge(outs, lses, sinks, out, lse, _is_base_two(lse_base))
    return out, lse


def _tables(cache: Cache, pages: Pages) -> tuple[str, int, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The kind of paging, the number of requests, and the tables."""
    if type(cache) is not Cache:
        expect_cache(cache)
    if isinstance(pages, BlockTable):
        table, lengths = pages
        if type(table) is not Tensor or len(shape := table.shape) != 2:
            shape = expect_tensor("pages.table", table, "batch", "pages").shape
        return "block_table", shape[0], table, lengths, None, None
    if isinstance(pages, PageList):
        indptr, indices, last_page_len = pages
        if type(indptr) is not Tensor or len(shape := indptr.shape) != 1:
            shape = expect_tensor("pages.indptr", indptr, "batch + 1").shape
        return "page_list", shape[0] - 1, indptr, indices, last_page_len, None
    if isinstance(pages, TopK):
        if pages.table is None and pages.requests is not None:
            raise ValueError("pages.requests: expected None without pages.table, whose rows it names")
        tokens = expect_tensor("pages.slots", pages.slots, "tokens", "k").shape[0]
        paging = "top_k" if pages.table is None else "top_k_positions"
        return paging, tokens, pages.slots, pages.lengths, pages.table, pages.requests
    raise TypeError(f"pages: expected an mla.PageList, mla.BlockTable or mla.TopK, got {type(pages).__name__}")


def _query_parts(q: Query) -> tuple[Tensor, Tensor | None]:
    if isinstance(q, Tensor):
        return expect_tensor("q", q, "tokens", "heads", "latent + rope"), None
    latent, rope = expect_pair("q", q)
    return expect_tensor("q", latent, "tokens", "heads", "latent"), expect_tensor("q.rope", rope)


def _expect_shard(shard: object) -> ContextShard:
    if not isinstance(shard, ContextShard):
        raise TypeError(f"shard: expected an mla.ContextShard, got {type(shard).__name__}")
    return shard


def _stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    if not parts:
        raise ValueError(f"{name}: expected at least one part, got none")
    first = expect_tensor(f"{name}[0]", parts[0])
    for i, part in enumerate(parts):
        expect_dtype(f"{name}[{i}]", expect_tensor(f"{name}[{i}]", part).dtype, (first.dtype,))
        if part.shape != first.shape:
            raise ValueError(f"{name}[{i}]: expected shape {list(first.shape)} (as {name}[0]), got {list(part.shape)}")
    return torch.stack(tuple(parts))


def _expect_splits(splits: object) -> None:
    if not isinstance(splits, (int, Integral)):
        raise TypeError(f"num_splits: expected None or an integer, got {type(splits).__name__}")
    if not 1 <= int(splits) <= 1024:
        raise ValueError(f"num_splits: expected None or 1 to 1024, got {splits}")


def _expect_window(window: object, pages: Pages) -> None:
    if not isinstance(window, (int, Integral)):
        raise TypeError(f"window: expected None or an integer, got {type(window).__name__}")
    if not 1 <= int(window) <= 2**30:
        raise ValueError(f"window: expected None or 1 to 2^30, got {window}")
    if isinstance(pages, TopK):
        raise ValueError("window: expected None with an mla.TopK, which lists what each token sees")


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
    if tile.non_temporal > 1:
        raise ValueError(f"tile: expected a non_temporal of 0 or 1, got {tile}")


def _is_base_two(lse_base: LseBase) -> bool:
    if lse_base == "e":
        return False
    expect_choice("lse_base", str(lse_base), ("e", "2"))
    return True
