"""The public calls that store, fetch and quantise values. They check and allocate; _ops.py does the rest."""

from numbers import Integral

import torch
from torch import Tensor

from mla import _ops
from mla._checks import FP8, HALF, INDICES, as_scale, expect_choice, expect_dtype, expect_tensor
from mla._views import Cache, Rotary, expect_cache


def append(cache: Cache, latent: Tensor, rope: Tensor | None, slots: Tensor, *, rotary: Rotary | None = None) -> None:
    """Writes new tokens into the cache, quantising as its format and scale ask.

    Args:
        cache: is changed in place. The rows that are written must not overlap `latent` or `rope`.
        latent: [tokens, latent]: bf16, fp16 or float32. For V4 and V4.1 it is a row's first 448 values, and
            `rope` its last 64.
        rope: [tokens, rope], of the same type. May be None where the cache has no rope part, and for V3.2's rows,
            which then get zeros: engines keep models without RoPE in them too.
        slots: int32 or int64 [tokens]: page * page_size + offset. -1, and any slot outside the pool, is skipped.
        rotary: turns `rope` on its way into the cache.
    """
    expect_cache(cache)
    expect_tensor("latent", latent, "tokens", "latent")
    positions, cos, sin, interleaved = (None, None, None, False) if rotary is None else _turn(rotary)
    if rope is None and cache.format == "ds_v32" and cache.rope != 0:
        rope = latent.new_zeros((latent.shape[0], cache.rope))
    _ops.append(*cache._tensors, latent, rope, slots, positions, cos, sin, interleaved, *cache._layout[:3])


def gather(cache: Cache, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The inverse of `append`: returns cached tokens, times their scales, as [tokens, latent + rope].

    Args:
        cache: of any format.
        slots: int32 or int64 [tokens]: page * page_size + offset. -1 gives zeros, and any other slot outside the
            pool NaN.
        out: where to write them: bf16, fp16 or float32. A new one is bf16, or fp16 for an fp16 cache. It must not
            overlap the cache.
    """
    expect_cache(cache)
    tokens = expect_tensor("slots", slots, "tokens").shape[0]
    if out is None:
        dtype = torch.float16 if cache.format == "fp16" else torch.bfloat16
        out = cache._tensors[0].new_empty((tokens, cache.latent + cache.rope), dtype=dtype)
    _ops.gather(*cache._tensors, slots, expect_tensor("out", out), *cache._layout[:3])
    return out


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


def quantize_output(
    input: Tensor,
    rotary: Rotary | None,
    *,
    groups: int = 1,
    block: int = 128,
    dtype: torch.dtype = torch.float8_e4m3fn,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Prepares the attention output of DeepSeek V4 or V4.1 for its projection, and returns (fp8 values, scales).

    It turns each head's last 64 values back by their token's position. A block's scale is then the least power of
    two that takes its largest magnitude, or 1e-10 if that is more, to at most 448, or in e4m3fnuz to 224.

    Args:
        input: [tokens, heads, 512]: bf16, fp16 or float32.
        rotary: what turned q, or None to turn nothing.
        groups: of neighbouring heads, which the projection takes as one row of `width` = heads / groups * 512.
        block: values that share a scale: 128 as in V4, or 32 as in V4.1.
        dtype: torch.float8_e4m3fn or torch.float8_e4m3fnuz.
        out: where to write the values, [tokens, groups, width]. In a new one each group is contiguous.
        scales: where to write the scales, float32 [tokens, groups, width / block]. In a new one the tokens are the
            fastest dimension, padded to a multiple of 4 as DeepGEMM wants them.
    """
    tokens, heads, _ = expect_tensor("input", input, "tokens", "heads", "512").shape
    expect_dtype("dtype", dtype, FP8)
    expect_choice("block", block, (32, 128))
    if not isinstance(groups, (int, Integral)):
        raise TypeError(f"groups: expected an integer, got {type(groups).__name__}")
    if groups < 1 or heads % groups:
        raise ValueError(f"groups: expected a divisor of the {heads} heads, got {groups}")
    width = heads // groups * 512
    if out is None:
        out = input.new_empty((groups, tokens, width), dtype=dtype).transpose(0, 1)
    expect_dtype("out", expect_tensor("out", out).dtype, (dtype,))
    if scales is None:
        padded = input.new_empty((groups, width // block, (tokens + 3) // 4 * 4), dtype=torch.float32)
        scales = padded[..., :tokens].permute(2, 0, 1)
    turn = (None, None, None, False) if rotary is None else _turn(rotary)
    _ops.quantize_output(input, groups, block, out, expect_tensor("scales", scales), *turn)
    return out, scales


def _turn(rotary: object) -> tuple[Tensor, Tensor, Tensor, bool]:
    """The positions, float32 tables, and whether pairs are interleaved."""
    if not isinstance(rotary, Rotary):
        raise TypeError(f"rotary: expected an mla.Rotary, got {type(rotary).__name__}")
    expect_choice("rotary.pairing", rotary.pairing, ("interleaved", "halves"))
    tensors = expect_tensor("rotary.positions", rotary.positions), rotary.cos, rotary.sin
    if expect_tensor("rotary.cos", rotary.cos).dtype in HALF:
        tensors = _widened_angles(*tensors)
    return *tensors, rotary.pairing == "interleaved"


def _widened_angles(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From 16-bit tables, float32 ones that hold these tokens' rows alone. A position outside stays outside."""
    expect_dtype("rotary.positions", expect_tensor("rotary.positions", positions, "tokens").dtype, INDICES)
    count = expect_tensor("rotary.cos", cos, "positions", "rope / 2").shape[0]
    expect_dtype("rotary.sin", expect_tensor("rotary.sin", sin).dtype, (cos.dtype,))
    if sin.shape != cos.shape:
        raise ValueError(f"rotary.sin: expected shape {list(cos.shape)} (as rotary.cos), got {list(sin.shape)}")
    if count == 0 or positions.shape[0] == 0:
        return positions, cos[:1].float(), sin[:1].float()
    rows = positions.clamp(0, count - 1)
    own = torch.arange(positions.shape[0], device=positions.device).where(rows == positions, -1)
    return own, cos.index_select(0, rows).float(), sin.index_select(0, rows).float()
