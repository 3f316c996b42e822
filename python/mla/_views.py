"""Names for the caller's tensors. Nothing here copies one, so changes made in place are seen by the next call.

Tables are int32. An int64 one is converted in each call.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mla._checks import (
    BYTES,
    FP8,
    LATENT_WIDTHS,
    ROPE_WIDTHS,
    STORED,
    as_scale,
    either,
    expect_choice,
    expect_dtype,
    expect_pair,
    expect_tensor,
)

_PLANE = ("pages", "page_size", "width")
_V32_SCALE_BYTES = 16  # four float32, or two and padding
_V32_BLOCK = 128  # latent values for each scale


class Cache:
    """A paged cache of bf16, fp16 or fp8 rows. The class methods make the other formats.

    Args:
        rows: [pages, page_size, latent + rope], or a (latent, rope) pair of such tensors. Any strides that
            keep each row contiguous and on a 16-byte boundary will do.
        scale: one float32 value that multiplies every stored value.
        latent: where a row's rope part starts. 512 unless given; a pair says so by its shapes.
        dtype: what the rows hold, where they are uint8 or int8. Under torch.compile, a view of another dtype
            would have the whole pool copied.
    """

    # The format, the latent and rope widths, and the page size.
    _layout: tuple[str, int, int, int]
    # The rows; the rope part and the block scales, unless the rows hold them; the scale.
    _tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

    def __init__(
        self,
        rows: Tensor | tuple[Tensor, Tensor],
        scale: Tensor | float | None = None,
        latent: int | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(rows, Tensor):
            first, rope_rows = expect_tensor("cache", rows, *_PLANE), None
            latent = 512 if latent is None else latent
            rope = (first.shape[2] if dtype is None else _width(first, dtype)) - latent
            if rope == 0 and isinstance(scale, Tensor) and scale.numel() != 1:
                raise ValueError(
                    f"cache.scale: expected one value, got shape {list(scale.shape)}. "
                    "Two tensors of rows go in one pair: mla.Cache((latent, rope))"
                )
        else:
            pair = expect_pair("cache", rows)
            first, rope_rows = expect_tensor("cache", pair[0], *_PLANE), expect_tensor("cache.rope", pair[1], *_PLANE)
            expect_dtype("cache.rope", rope_rows.dtype, (first.dtype,))
            width, rope = first.shape[2], rope_rows.shape[2]
            if dtype is not None:
                width, rope = _width(first, dtype), _width(rope_rows, dtype)
            if latent is not None:
                expect_choice("latent", latent, (width,))
            latent = width
        dtype = first.dtype if dtype is None else dtype
        if dtype not in STORED:
            advice = ". Say what the bytes hold: dtype=, or a format such as Cache.ds_v32" if dtype in BYTES else ""
            raise TypeError(f"cache: expected dtype {either(STORED)}, got {either([dtype])}{advice}")
        self._set(STORED[dtype], latent, rope, first, rope_rows, None, scale)

    @property
    def format(self) -> str:
        """One of "bf16", "fp16", "fp8_e4m3fn" and "fp8_e4m3fnuz", a class method's name, or "ds_v4_fnuz"."""
        return self._layout[0]

    @property
    def latent(self) -> int:
        """The values of a row that make the output: its latent part, or for V4 and V4.1 all 512."""
        return self._layout[1]

    @property
    def rope(self) -> int:
        """The values after those, which only meet q."""
        return self._layout[2]

    @classmethod
    def mxfp4(cls, codes: Tensor, scales: Tensor, *, scale: Tensor | float | None = None, latent: int = 512) -> Cache:
        """MXFP4: `codes` is [pages, page_size, 288] bytes, and `scales` [pages, page_size, 18 or more] bytes."""
        _expect_bytes("cache", codes, torch.float4_e2m1fn_x2)
        _expect_bytes("cache.block_scales", scales, torch.float8_e8m0fnu)
        cache = object.__new__(cls)
        cache._set("mxfp4", latent, 2 * codes.shape[2] - latent, codes, None, scales, scale)
        return cache

    @classmethod
    def ds_v32(
        cls,
        rows: Tensor | tuple[Tensor, Tensor, Tensor],
        *,
        scale: Tensor | float | None = None,
        latent: int = 512,
    ) -> Cache:
        """DeepSeek V3.2: `rows` is [pages, page_size, 656] bytes.

        It may also be the three parts of those rows: (e4m3fn latent, float32 scales, bf16 rope).
        """
        cache = object.__new__(cls)
        if isinstance(rows, (tuple, list)) and len(rows) == 3:
            codes, scales, rope_rows = rows
            width = _expect_bytes("cache", codes, torch.float8_e4m3fn).shape[2]
            if latent != 512:
                expect_choice("latent", latent, (width,))
            scales_name = "cache.block_scales"
            expect_dtype(scales_name, expect_tensor(scales_name, scales, *_PLANE).dtype, (torch.float32,))
            expect_dtype("cache.rope", expect_tensor("cache.rope", rope_rows, *_PLANE).dtype, (torch.bfloat16,))
            cache._set("ds_v32", width, rope_rows.shape[2], codes, rope_rows, scales, scale)
            if scales.shape[2] != width // _V32_BLOCK:
                raise ValueError(
                    f"{scales_name}: expected {width // _V32_BLOCK} scales a row, one for each {_V32_BLOCK} values, "
                    f"got shape {list(scales.shape)}"
                )
        else:
            codes = _expect_bytes("cache", rows, torch.float8_e4m3fn)
            cache._set("ds_v32", latent, (codes.shape[2] - latent - _V32_SCALE_BYTES) // 2, codes, None, None, scale)
        return cache

    @classmethod
    def ds_v4(
        cls, rows: Tensor, *, scale: Tensor | float | None = None, dtype: torch.dtype = torch.float8_e4m3fn
    ) -> Cache:
        """DeepSeek V4: `rows` is [pages, page_size, 584] bytes, with any page stride that is a multiple of 16.

        The shape only gives a page's size: a page is its rows of 576 bytes, and then their 8 bytes of scales.
        `dtype` is that of the codes, which may also be torch.float8_e4m3fnuz.
        """
        expect_dtype("dtype", dtype, FP8)
        name = "ds_v4" if dtype == torch.float8_e4m3fn else "ds_v4_fnuz"
        cache = object.__new__(cls)
        cache._set(name, 512, 0, _expect_row_bytes("cache", rows, dtype, 584), None, None, scale)
        return cache

    @classmethod
    def ds_v41(cls, rows: Tensor | tuple[Tensor, Tensor], *, scale: Tensor | float | None = None) -> Cache:
        """DeepSeek V4.1: `rows` is [pages, page_size, 528] bytes, or its 512 codes and its 16 E8M0 scales apart."""
        return cls._v41("ds_v41", rows, (torch.float8_e4m3fn, 512), (torch.float8_e8m0fnu, 16), scale)

    @classmethod
    def ds_v41_fp4(cls, rows: Tensor | tuple[Tensor, Tensor], *, scale: Tensor | float | None = None) -> Cache:
        """V4.1 in four bits: `rows` is [pages, page_size, 288] bytes, or its 256 of codes and 32 of scales apart."""
        return cls._v41("ds_v41_fp4", rows, (torch.float4_e2m1fn_x2, 256), (torch.float8_e4m3fn, 32), scale)

    @classmethod
    def _v41(
        cls,
        name: str,
        rows: Tensor | tuple[Tensor, Tensor],
        codes: tuple[torch.dtype, int],
        scales: tuple[torch.dtype, int],
        scale: Tensor | float | None,
    ) -> Cache:
        """`codes` and `scales` are the encoding and the bytes of each part of a row."""
        if isinstance(rows, (tuple, list)) and len(rows) == 2:
            first = _expect_row_bytes("cache", rows[0], *codes)
            block_scales = _expect_row_bytes("cache.block_scales", rows[1], *scales)
        else:
            first, block_scales = _expect_row_bytes("cache", rows, codes[0], codes[1] + scales[1]), None
        cache = object.__new__(cls)
        cache._set(name, 512, 0, first, None, block_scales, scale)
        return cache

    def _set(
        self,
        name: str,
        latent: int,
        rope: int,
        rows: Tensor,
        rope_rows: Tensor | None,
        block_scales: Tensor | None,
        scale: Tensor | float | None,
    ) -> None:
        if latent not in LATENT_WIDTHS or rope not in ROPE_WIDTHS:
            raise ValueError(
                f"cache: expected {name} rows of {either(LATENT_WIDTHS)} latent and {either(ROPE_WIDTHS)} rope "
                f"values, got shape {list(rows.shape)}, which makes latent={latent} and rope={rope}"
            )
        self._layout = (name, latent, rope, rows.shape[1])
        self._tensors = (rows, rope_rows, block_scales, as_scale("cache.scale", scale, rows))


def _width(rows: Tensor, dtype: torch.dtype) -> int:
    """The values of `dtype` in a row."""
    expect_dtype("dtype", dtype, STORED)
    expect_dtype("cache", rows.dtype, (*BYTES, dtype))
    return rows.shape[2] * rows.dtype.itemsize // dtype.itemsize


def _expect_bytes(name: str, value: object, encoding: torch.dtype) -> Tensor:
    """Plain bytes, or the format's own encoding. Any other one-byte float would be misread."""
    tensor = expect_tensor(name, value, *_PLANE)
    expect_dtype(name, tensor.dtype, (*BYTES, encoding))
    return tensor


def _expect_row_bytes(name: str, value: object, encoding: torch.dtype, count: int) -> Tensor:
    tensor = _expect_bytes(name, value, encoding)
    if tensor.shape[2] != count:
        raise ValueError(f"{name}: expected shape [pages, page_size, {count}], got {list(tensor.shape)}")
    return tensor


class PageList(NamedTuple):
    """Request b has the pages indices[indptr[b] : indptr[b + 1]]."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor | None = None
    """[batch]: tokens in each request's last page. None means full pages. Ignored at page size 1."""


class BlockTable(NamedTuple):
    """Request b has lengths[b] tokens, in the pages table[b]."""

    table: Tensor
    lengths: Tensor


class TopK(NamedTuple):
    """Sparse attention. `slots` is [tokens, k]: page * page_size + offset, or -1 for none."""

    slots: Tensor
    lengths: Tensor | None = None
    """[tokens], from 0 to k: a list's entries from there on are never read."""
    table: Tensor | None = None
    """[requests, pages]: a block table. With it, the entries of `slots` are positions in a request."""
    requests: Tensor | None = None
    """[tokens]: each query token's row of `table`. None means row i for token i."""


class ContextShard(NamedTuple):
    """Token t of a request is cached on rank t // interleave % ranks. The page table lists this rank's alone."""

    rank: int
    ranks: int
    lengths: Tensor
    """[batch]: tokens on all ranks together."""
    interleave: int = 1


class Rotary(NamedTuple):
    """RoPE's angles. `positions` is [tokens]; `cos` and `sin` are [positions, rope / 2], best float32.

    From bf16 or fp16 tables, each call gathers and widens its tokens' rows, which takes eight small launches.
    """

    positions: Tensor
    cos: Tensor
    sin: Tensor
    pairing: Literal["interleaved", "halves"]
    """Whether angle i turns values 2i and 2i + 1 (DeepSeek), or i and i + rope / 2 (Llama)."""


class Tile(NamedTuple):
    """The shape of a GPU workgroup's main loop, as mla::tile in C++. The library chooses each field left at 0."""

    tokens: int = 0
    rows: int = 0
    waves: int = 0
    stages: int = 0
    non_temporal: int = 0
    """1 has an AMD GPU load the cache with the hint that each row is read once."""


def expect_cache(cache: object) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache: expected an mla.Cache, got {type(cache).__name__}")
