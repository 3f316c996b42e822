"""The flat calls under the public functions: each picks a config and passes its arguments to csrc/, in order.

They are registered as torch.ops.mla.* for tracing. Eager calls skip the dispatcher, which would cost more
host time than all the rest.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mla import _configs, _jit
from mla._checks import FP8, HALF, STORED, UNQUANTIZED, expect_choice, expect_dtype

_Function = TypeVar("_Function", bound=Callable[..., None])
_library = torch.library.Library("mla", "DEF")
_is_compiling = torch.compiler.is_compiling
_threads = torch.get_num_threads
# What torch.compile's own code allocates with, on the current GPU. It skips the argument parser and the dispatcher.
_quick_empty: Callable[..., Tensor] | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def empty(like: Tensor, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """like.new_empty_strided, in a third of the host time where that can be had."""
    eager = not _is_compiling() and type(like) is Tensor
    if eager and _quick_empty and like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        return _quick_empty(sizes, strides, dtype)
    return like.new_empty_strided(sizes, strides, dtype=dtype)


def _operator(*mutated: str) -> Callable[[_Function], _Function]:
    """Registers a function that returns nothing and writes to the named arguments."""

    def register(function: _Function) -> _Function:
        name = function.__name__
        schema = torch.library.infer_schema(function, mutates_args=mutated, op_name=name)
        _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mla::{name}", lambda *_: None, lib=_library)
        registered = getattr(torch.ops.mla, name).default

        def call(*arguments: Any) -> None:
            if _is_compiling() or type(arguments[0]) is not Tensor:
                registered(*arguments)
            else:
                function(*arguments)

        return cast(_Function, call)

    return register


@functools.cache
def _decode_function(
    device: torch.device,
    query: torch.dtype,
    output: torch.dtype,
    cache: str,
    paging: str,
    latent: int,
    rope: int,
    heads: int,
    page_size: int,
    tile: tuple[int, ...],
    precision: str,
    logit_cap: bool,
) -> Callable[..., None]:
    same_as_cache = {dtype: name for dtype, name in HALF.items() if name == cache}
    expect_dtype("q", query, (same_as_cache or HALF) | FP8)
    expect_dtype("out", output, HALF)
    expect_choice("precision", precision, ("accurate", "fast"))
    if not 1 <= heads <= 256:
        raise ValueError(f"q: expected 1 to 256 heads, got {heads}")
    if page_size < 1:
        raise ValueError(f"cache: expected a page size of at least 1, got {page_size}")
    types = (STORED[query], cache, HALF[output], paging)
    config = _configs.Decode(_jit.target_of(device), *types, latent, rope, heads, page_size, tile, precision, logit_cap)
    return _jit.load(config)


@_operator("out", "lse")
def decode(
    q: Tensor,
    q_rope: Tensor | None,
    q_scale: Tensor | None,
    rows: Tensor,
    rope_rows: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    table: Tensor,
    second_table: Tensor | None,
    third_table: Tensor | None,
    qo_indptr: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    sinks: Tensor | None,
    shard_lengths: Tensor | None,
    rank: int,
    ranks: int,
    sm_scale: float,
    logit_cap: float,
    causal: bool,
    splits: int,
    batch_invariant: bool,
    base_two: bool,
    only_validate: bool,
    cache: str,
    latent: int,
    rope: int,
    paging: str,
    precision: str,
    tile: Sequence[int] | None,
) -> None:
    tokens, heads, _ = q.shape
    batch = table.shape[0] - (paging == "page_list")
    # The mean number of query tokens depends on a request's neighbours, so batch invariance goes by heads.
    queries = 1 if batch_invariant or batch < 1 else -(-tokens // batch) or 1
    fitting = _configs.tile_rows(heads * queries)
    shape = (0, fitting, 0, 0) if tile is None else (tile[0], tile[1] or fitting, tile[2], tile[3])
    # fmt: off
    _decode_function(
        q.device, q.dtype, out.dtype, cache, paging, latent, rope, heads, rows.shape[1], shape, precision,
        logit_cap != 0,
    )(
        _threads(), q, q_rope, q_scale, rows, rope_rows, block_scales, scale, table, second_table, third_table,
        qo_indptr, out, lse, sinks, shard_lengths, rank, ranks, sm_scale, logit_cap, causal, splits,
        batch_invariant, base_two, only_validate,
    )
    # fmt: on


@functools.cache
def _append_function(
    device: torch.device, dtype: torch.dtype, cache: str, latent: int, rope: int
) -> Callable[..., None]:
    expect_dtype("latent", dtype, UNQUANTIZED)
    return _jit.load(_configs.Append(_jit.target_of(device), UNQUANTIZED[dtype], cache, latent, rope))


@_operator("rows", "rope_rows", "block_scales")
def append(
    rows: Tensor,
    rope_rows: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    new_latent: Tensor,
    new_rope: Tensor | None,
    slots: Tensor,
    positions: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    cache: str,
    latent: int,
    rope: int,
) -> None:
    _append_function(rows.device, new_latent.dtype, cache, latent, rope)(
        _threads(), rows, rope_rows, block_scales, scale, new_latent, new_rope, slots, positions, cos, sin, interleaved
    )


@functools.cache
def _merge_function(device: torch.device, dtype: torch.dtype) -> Callable[..., None]:
    expect_dtype("outs", dtype, UNQUANTIZED)
    return _jit.load(_configs.Merge(_jit.target_of(device), UNQUANTIZED[dtype]))


@_operator("out", "lse")
def merge(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor, base_two: bool) -> None:
    _merge_function(outs.device, outs.dtype)(_threads(), outs, lses, out, lse, base_two)


@functools.cache
def _quantize_function(device: torch.device, dtype: torch.dtype, output: torch.dtype) -> Callable[..., None]:
    expect_dtype("input", dtype, UNQUANTIZED)
    expect_dtype("out", output, FP8)
    return _jit.load(_configs.Quantize(_jit.target_of(device), UNQUANTIZED[dtype], FP8[output]))


@_operator("out", "dynamic_scale")
def quantize(values: Tensor, out: Tensor, scale: Tensor | None, dynamic_scale: Tensor | None) -> None:
    _quantize_function(values.device, values.dtype, out.dtype)(_threads(), values, out, scale, dynamic_scale)
