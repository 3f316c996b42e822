"""aiter.ops.attention: aiter's decode as a plan, a first stage and a reduction.

Our kernel needs no plan and merges its own splits. So the plan is empty, the first stage finishes the output,
and the reduction has only the LSE left to deliver.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mla._checks import FP8, HALF, LATENT_WIDTHS, MAX_HEADS, expect_tensor
from mla.compat.aiter.mla import mla_decode_fwd

__all__ = [
    "get_mla_decode_shape_support",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "mla_decode_stage1_asm_fwd",
    "mla_reduce_v1",
]


class _Support(NamedTuple):
    native: bool
    supported: bool


class _Finished(NamedTuple):
    """Where a first stage left its results, as addresses."""

    output: int
    lse: int | None
    scratch_holds_lse: bool


# By the storage of splitLse. It lets mla_reduce_v1 refuse partial results that came from elsewhere.
_finished: weakref.WeakKeyDictionary[torch.UntypedStorage, _Finished] = weakref.WeakKeyDictionary()


def get_mla_decode_shape_support(
    num_heads: int,
    max_seqlen_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *,
    v_head_dim: int = 512,
    return_lse: bool = False,
    causal: bool = True,
) -> _Support:
    """vLLM asks this before it pads the heads. Every shape that runs is native, with any query tokens, mask or LSE."""
    unquantized = {q_dtype, kv_dtype} - set(FP8)
    runs = len(unquantized) <= 1 and unquantized <= set(HALF)
    runs &= 1 <= num_heads <= MAX_HEADS and v_head_dim in LATENT_WIDTHS
    return _Support(runs, runs)


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: bool,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
    """Six (shape, dtype) pairs. Scratch that is sized from the last one has room for each row's LSE."""
    return (
        ((2,), torch.uint64),
        ((2,), torch.int32),
        ((1, 8), torch.int32),
        ((batch_size + 1,), torch.int32),
        ((batch_size, 2), torch.int32),
        ((batch_size,), torch.int32),
    )


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Launches nothing. As in aiter, the mask is chosen by the decode call's `causal`, not by `is_causal`."""
    if topk >= 0:
        raise NotImplementedError(f"topk: expected -1, got {topk}. For sparse decode, pass mla.TopK to mla.decode")
    if mla_version != 0:
        raise NotImplementedError(f"mla_version: expected 0 (V3.2 and before), got {mla_version}")


def mla_decode_stage1_asm_fwd(
    Q: Tensor,
    KV: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    kv_last_page_lens: Tensor,
    num_kv_splits_indptr: Tensor | None,
    work_meta_data: Tensor | None,
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    max_seqlen_q: int,
    page_size: int,
    nhead_kv: int,
    softmax_scale: float,
    splitData: Tensor,
    splitLse: Tensor,
    output: Tensor,
    *more: Any,
    **named: Any,
) -> None:
    """Writes the finished `output`. Then come `lse, q_scale, kv_scale, ...`, or the older `q_scale, kv_scale`."""
    tokens, heads, _ = expect_tensor("Q", Q, "tokens", "heads", "latent + rope").shape
    if _lacks_lse(Q, more, named):
        more = (None, *more)
    lse, valid_split_count, options = _stage1_options(*more, **named)
    planned = work_meta_data is not None
    if planned and tokens > (expect_tensor("qo_indptr", qo_indptr).numel() - 1) * max_seqlen_q:
        raise NotImplementedError(f"Q: got {tokens} tokens, more than qo_indptr can hold. Do not fold heads into them")

    tables = (qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens)
    sizes = (max_seqlen_q, page_size, nhead_kv)
    scratch_holds_lse = expect_tensor("splitLse", splitLse).is_contiguous() and splitLse.numel() >= tokens * heads
    if lse is None and planned and scratch_holds_lse:
        into = splitLse.view(-1)[: tokens * heads].view(tokens, heads)
    else:
        into = Q.new_empty((tokens, heads), dtype=torch.float32) if lse is None else lse
    mla_decode_fwd(Q, KV, output, *tables, *sizes, softmax_scale, **options, lse=into)

    if not planned:
        _fill_splits(splitData, splitLse, output, into)
        if valid_split_count is not None:
            valid_split_count.fill_(1)
    else:
        address = None if lse is None else lse.data_ptr()
        _finished[splitLse.untyped_storage()] = _Finished(output.data_ptr(), address, scratch_holds_lse and lse is None)


def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor | None,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    *more: Any,
    **named: Any,
) -> None:
    """Follows our own first stage. Then come `num_kv_splits, final_output, final_lse`, or only the last two."""
    if more and isinstance(more[0], Tensor):
        more = (0, *more)
    final_output, final_lse = _reduce_options(*more, **named)
    finished = _finished.get(expect_tensor("partial_lse", partial_lse).untyped_storage())
    if finished is None:
        raise NotImplementedError(
            "partial_lse: expected the splitLse of this module's mla_decode_stage1_asm_fwd, called with a plan. "
            "To join other partial results, use mla.merge"
        )
    if final_output.data_ptr() != finished.output:
        raise ValueError("final_output: expected the output of mla_decode_stage1_asm_fwd, got another tensor")
    if final_lse is None or final_lse.data_ptr() == finished.lse:
        return
    if not finished.scratch_holds_lse:
        raise ValueError("final_lse: expected the lse of mla_decode_stage1_asm_fwd, got another tensor")
    rows = final_output.shape[:2]
    final_lse.copy_(partial_lse.view(-1)[: rows.numel()].view(rows))


def _lacks_lse(q: Tensor, more: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether the positional arguments after `output` are the older generation's: q_scale, then kv_scale."""
    if len(more) not in (1, 2):
        return False
    if more[0] is not None:
        return bool(more[0].numel() == 1)
    # (None, x): x is the older kv_scale, unless that is named, or q is fp8 and needs x as its own scale.
    return "kv_scale" not in named and q.dtype not in FP8


def _stage1_options(
    lse: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    valid_split_count: Tensor | None = None,
    use_valid_split_count_reduce: int = 0,
    causal: bool = True,
) -> tuple[Tensor | None, Tensor | None, dict[str, Any]]:
    shard = {"g_kv_indptr": g_kv_indptr, "cp_world_size": cp_world_size, "cp_rank": cp_rank}
    return lse, valid_split_count, {"q_scale": q_scale, "kv_scale": kv_scale, "causal": causal, **shard}


def _reduce_options(
    num_kv_splits: int = 0, final_output: Tensor | None = None, final_lse: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    return expect_tensor("final_output", final_output), final_lse


def _fill_splits(data: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    """With no plan, the caller merges the splits itself. The first gets the whole result, and the others none."""
    expect_tensor("splitLse", lses, "tokens", "splits", "heads", "1")
    expect_tensor("splitData", data, "tokens", "splits", "heads", "latent")
    lses[:, 0, :, 0] = lse
    lses[:, 1:] = -math.inf
    if data.data_ptr() != output.data_ptr():
        data[:, 0] = output
        data[:, 1:] = 0
