"""The flat calls under the public functions: each picks a config and passes its arguments to csrc/, in order.

They are registered as torch.ops.mla.* for tracing. Eager calls skip the dispatcher, which would cost more
host time than all the rest.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.types import Number

from mla import _configs, _jit
from mla._checks import FP8, HALF, MAX_HEADS, STORED, UNQUANTIZED, as_int32, expect_choice, expect_dtype

CacheLayout = tuple[str, int, int, int]  # format, latent, rope, page size
# Paging, requests, batch invariance, tile, precision; whether there is a logit cap, a window, an interleave,
# and sinks with a shard; the format of a second cache, or "".
DecodeOptions = tuple[str, int, bool, tuple[int, ...] | None, str, bool, bool, bool, bool, str]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes, strides, dtype
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
_Function = TypeVar("_Function", bound=Callable[..., None])
_library = torch.library.Library("mla", "DEF")
_load = functools.cache(_jit.load)
is_tracing = torch.compiler.is_dynamo_compiling  # Export and AOT autograd show by their fake tensors.


def plain_allocator(like: Tensor) -> Allocator:
    """Makes tensors on the device of `like`, from sizes, strides and a dtype."""
    return lambda sizes, strides, dtype: like.new_empty_strided(sizes, strides, dtype=dtype)


@functools.cache
def quick_allocator(device: torch.device) -> Allocator:
    """The same for eager calls. On a GPU it is what torch.compile's own code uses, at a third of the host time."""
    on_current_gpu: Allocator | None = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    index = device.index

    def anywhere(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    if device.type != "cuda" or on_current_gpu is None:
        return anywhere
    current = torch._C._cuda_getDevice
    return lambda sizes, strides, dtype: (on_current_gpu if current() == index else anywhere)(sizes, strides, dtype)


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
            if is_tracing() or type(arguments[0]) is not Tensor:
                registered(*arguments)
            else:
                function(*arguments)

        return cast(_Function, call)

    return register


class DecodeKernel(NamedTuple):
    run: Callable[..., bool | None]
    """Takes the values that mla.decode lists.

    It returns True, having done nothing, for an int64 table. To look for one in Python would slow every call.
    """
    empty: Allocator
    out_layout: Layout
    lse_layout: Layout


def run_with_int32(run: Callable[..., bool | None], values: Sequence[object]) -> None:
    run(*(as_int32(value) if isinstance(value, Tensor) else value for value in values))


def output_type(query: torch.dtype, cache: str) -> torch.dtype:
    """Of an output that `decode` allocates."""
    return query if query in HALF else torch.float16 if cache == "fp16" else torch.bfloat16


def result_layouts(q: Sequence[int], query: torch.dtype, cache: str, latent: int) -> tuple[Layout, Layout]:
    """Of the output and the LSE that `decode` allocates for a q of that shape and type."""
    tokens, heads, _ = q
    output = output_type(query, cache)
    return ((tokens, heads, latent), (heads * latent, latent, 1), output), ((tokens, heads), (heads, 1), torch.float32)


@functools.lru_cache(maxsize=4096)
def decode_kernel(
    device: torch.device,
    q: torch.Size,
    query: torch.dtype,
    output: torch.dtype | None,
    cache: CacheLayout,
    options: DecodeOptions,
) -> DecodeKernel:
    """All that follows from the shapes, types and options, worked out once."""
    paging, requests, batch_invariant, tile, precision, logit_cap, window, interleaved, sinks_on_shard, extra = options
    name, latent, rope, page_size = cache
    same_as_cache = {dtype: half for dtype, half in HALF.items() if half == name}
    expect_dtype("q", query, (same_as_cache or HALF) | FP8)
    layouts = result_layouts(q, query, name, latent)
    output = output or layouts[0][2]
    expect_dtype("out", output, UNQUANTIZED)
    expect_choice("precision", precision, ("accurate", "fast"))
    tokens, heads, _ = q
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"q: expected 1 to {MAX_HEADS} heads, got {heads}")
    if page_size < 1:
        raise ValueError(f"cache: expected a page size of at least 1, got {page_size}")

    target = _jit.target_of(device)
    # A call with no token launches nothing, so it shares the library of a call with one.
    rows = 0 if target == "cpu" else _jit.kernel_rows(max(requests, 1), max(tokens, 1), heads, batch_invariant)
    shape: tuple[int, ...] = ()
    if tile is not None and any(tile):
        shape, rows = (tile[0], tile[1] or rows, tile[2], tile[3], *filter(None, tile[4:])), 0
    types = (STORED[query], name, UNQUANTIZED[output], paging)
    sizes = (latent, rope, heads, page_size)
    config = _configs.Decode(target, *types, *sizes, shape, precision, logit_cap, rows, window, interleaved, extra)
    run = _load(config)
    dense = not paging.startswith("top_k")
    if batch_invariant and rows and dense and rows < (tallest := _jit.kernel_rows(1, 1, MAX_HEADS, False)):
        run = _both(_load(dataclasses.replace(config, rows=tallest)), run)
    return DecodeKernel(_warning_of_sinks(run) if sinks_on_shard else run, quick_allocator(device), *layouts)


def _both(tall: Callable[..., bool | None], short: Callable[..., bool | None]) -> Callable[..., bool | None]:
    """Under batch invariance, requests with drafts go to the tallest kernel. Each library leaves the other's alone."""
    return lambda *values: tall(*values) or short(*values)


def _warning_of_sinks(run: Callable[..., bool | None]) -> Callable[..., bool | None]:
    """The warning belongs to the kernel so that compiled calls give it too, with no break in their graph."""

    def warn_and_run(*values: object) -> bool | None:
        warnings.warn(
            "mla.decode got sinks with a shard, so a merge of the ranks' results would count each sink once a rank. "
            "Give the sinks to mla.merge instead.",
            stacklevel=3,
        )
        return run(*values)

    return warn_and_run


@_operator("out", "lse")
def decode(
    out: Tensor,
    lse: Tensor | None,
    inputs: Sequence[Tensor | None],
    numbers: Sequence[Number],
    cache: str,
    latent: int,
    rope: int,
    page_size: int,
    paging: str,
    requests: int,
    batch_invariant: bool,
    tile: Sequence[int] | None,
    precision: str,
    logit_cap: bool,
    window: bool,
    interleaved: bool,
    sinks_on_shard: bool,
    extra: str,
) -> None:
    """Passes on a call's values, of which it knows only that q comes first. The other arguments choose the kernel."""
    q = cast(Tensor, inputs[0])
    flags = (logit_cap, window, interleaved, sinks_on_shard)
    options = (paging, requests, batch_invariant, tuple(tile) if tile else None, precision, *flags, extra)
    run = decode_kernel(q.device, q.shape, q.dtype, out.dtype, (cache, latent, rope, page_size), options).run
    values = (*inputs, out, lse, *numbers)
    if run(*values):
        run_with_int32(run, values)


def traceable_kernel(q: Tensor, cache: CacheLayout, options: DecodeOptions) -> DecodeKernel:
    """Stands for `decode_kernel` where shapes may be symbols, and leaves the choice to `decode`."""
    choices: tuple[Any, ...] = (*cache, *options)

    def run(*values: Any) -> None:
        tensors = [value is None or isinstance(value, Tensor) for value in values].index(False)
        *inputs, out, lse = values[:tensors]
        decode(out, lse, inputs, list(values[tensors:]), *choices)

    return DecodeKernel(run, plain_allocator(q), *result_layouts(q.shape, q.dtype, cache[0], cache[1]))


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
        rows, rope_rows, block_scales, scale, new_latent, new_rope, slots, positions, cos, sin, interleaved
    )


@functools.cache
def _gather_function(
    device: torch.device, dtype: torch.dtype, cache: str, latent: int, rope: int
) -> Callable[..., None]:
    expect_dtype("out", dtype, UNQUANTIZED)
    return _jit.load(_configs.Gather(_jit.target_of(device), UNQUANTIZED[dtype], cache, latent, rope))


@_operator("out")
def gather(
    rows: Tensor,
    rope_rows: Tensor | None,
    block_scales: Tensor | None,
    scale: Tensor | None,
    slots: Tensor,
    out: Tensor,
    cache: str,
    latent: int,
    rope: int,
) -> None:
    _gather_function(rows.device, out.dtype, cache, latent, rope)(rows, rope_rows, block_scales, scale, slots, out)


@functools.cache
def _merge_function(device: torch.device, dtype: torch.dtype, output: torch.dtype) -> Callable[..., None]:
    expect_dtype("outs", dtype, UNQUANTIZED)
    if dtype == torch.float32 and output in HALF:
        return _jit.load(_configs.Merge(_jit.target_of(device), HALF[output], float_parts=True))
    return _jit.load(_configs.Merge(_jit.target_of(device), UNQUANTIZED[dtype]))


@_operator("out", "lse")
def merge(outs: Tensor, lses: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, base_two: bool) -> None:
    _merge_function(outs.device, outs.dtype, out.dtype)(outs, lses, sinks, out, lse, base_two)


@functools.cache
def _quantize_function(device: torch.device, dtype: torch.dtype, output: torch.dtype) -> Callable[..., None]:
    expect_dtype("input", dtype, UNQUANTIZED)
    expect_dtype("out", output, FP8)
    return _jit.load(_configs.Quantize(_jit.target_of(device), UNQUANTIZED[dtype], FP8[output]))


@_operator("out", "dynamic_scale")
def quantize(values: Tensor, out: Tensor, scale: Tensor | None, dynamic_scale: Tensor | None) -> None:
    _quantize_function(values.device, values.dtype, out.dtype)(values, out, scale, dynamic_scale)


@functools.cache
def _quantize_output_function(device: torch.device, dtype: torch.dtype, output: torch.dtype) -> Callable[..., None]:
    expect_dtype("input", dtype, UNQUANTIZED)
    return _jit.load(_configs.QuantizeOutput(_jit.target_of(device), UNQUANTIZED[dtype], FP8[output]))


@_operator("out", "scales")
def quantize_output(
    values: Tensor,
    groups: int,
    block: int,
    out: Tensor,
    scales: Tensor,
    positions: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> None:
    _quantize_output_function(values.device, values.dtype, out.dtype)(
        values, groups, block, out, scales, positions, cos, sin, interleaved
    )
