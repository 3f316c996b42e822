"""Stands in for FlashMLA's dense and sparse decode."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

import mla
from mla._checks import expect_tensor
from mla.compat._names import renaming

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Holds nothing, as the kernel schedules itself. So it stays valid when lengths and shapes change."""


def get_mla_metadata(cache_seqlens: Tensor | None = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Returns placeholders. Callers of the older form, which took arguments, get the two tensors they expect."""
    if cache_seqlens is None:
        return FlashMLASchedMeta(), None
    return cache_seqlens.new_zeros((1, 8)), cache_seqlens.new_zeros(cache_seqlens.shape[0] + 1)


@renaming(
    {
        "cache": "k_cache",
        "pages.table": "block_table",
        "pages.lengths": "cache_seqlens",
        "pages.slots": "indices",
        "sinks": "attn_sink",
        "sm_scale": "softmax_scale",
    }
)
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns out [batch, queries, heads, head_dim_v] and the natural-log LSE [batch, heads, queries].

    As in FlashMLA, a row that sees no token gets 0 and an LSE of +inf.
    """
    if extra_k_cache is not None or extra_indices_in_kvcache is not None or extra_topk_length is not None:
        raise NotImplementedError("extra_k_cache: a second cache is not supported. Decode each, then use mla.merge")
    batch, queries, heads, width = expect_tensor("q", q, "batch", "queries", "heads", "width").shape
    groups = expect_tensor("k_cache", k_cache, "blocks", "block_size", "kv_heads", "width").shape[2]
    if groups < 1 or heads % groups != 0:
        raise ValueError(f"k_cache: expected a number of heads that divides q's {heads}, got {groups}")
    if attn_sink is not None:
        _expect_leading("attn_sink", expect_tensor("attn_sink", attn_sink, "heads"), heads)

    pages: mla.BlockTable | mla.TopK
    if indices is not None:
        if causal:
            raise ValueError("causal: expected False with indices, got True")
        pages = _top_k(indices, topk_length, batch, queries)
    elif topk_length is not None:
        raise ValueError("topk_length: expected None without indices, got a tensor")
    else:
        table = _expect_leading("block_table", expect_tensor("block_table", block_table, "batch", "blocks"), batch)
        pages = mla.BlockTable(table, expect_tensor("cache_seqlens", cache_seqlens))

    def attend(q: Tensor, rows: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        cache = mla.Cache.ds_v32(rows, latent=head_dim_v) if is_fp8_kvcache else mla.Cache(rows, latent=head_dim_v)
        scale = width**-0.5 if softmax_scale is None else softmax_scale
        return mla.decode(q, cache, pages, sm_scale=scale, causal=causal, sinks=sinks, return_lse=True)

    q = q.flatten(0, 1)
    if groups == 1:
        out, lse = attend(q, k_cache.squeeze(2), attn_sink)
    else:
        sinks = (None,) * groups if attn_sink is None else attn_sink.chunk(groups)
        results = [attend(*group) for group in zip(q.chunk(groups, 1), k_cache.unbind(2), sinks, strict=True)]
        out, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    lse.nan_to_num_(math.nan, math.inf, math.inf)
    lse = lse.unsqueeze(2) if queries == 1 else lse.view(batch, queries, heads).transpose(1, 2).contiguous()
    return out.view(batch, queries, heads, head_dim_v), lse


def _expect_leading(name: str, tensor: Tensor, *sizes: int) -> Tensor:
    if tensor.shape[: len(sizes)] != sizes:
        raise ValueError(f"{name}: expected a shape that starts with {list(sizes)}, as q has, got {list(tensor.shape)}")
    return tensor


def _top_k(indices: Tensor, lengths: Tensor | None, batch: int, queries: int) -> mla.TopK:
    _expect_leading("indices", expect_tensor("indices", indices, "batch", "queries", "k"), batch, queries)
    if lengths is not None:
        _expect_leading("topk_length", expect_tensor("topk_length", lengths, "batch"), batch)
        indices = indices.where(torch.arange(indices.shape[2], device=indices.device) < lengths.view(-1, 1, 1), -1)
    return mla.TopK(indices.flatten(0, 1))
