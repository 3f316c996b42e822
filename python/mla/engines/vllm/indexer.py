"""A sparse model's choice of tokens, by `mla.select_tokens`, in steps that only decode.

vLLM's indexer keeps the steps with a prompt in them, and context parallelism, for which it merges the ranks' scores.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer, sparse_attn_indexer
from vllm.models.deepseek_v32 import attention as v32

import mla
from mla._layer import serves_indexer

# By the name of their cache of keys.
_adopted: dict[str, Any] = {}


def adopt(indexer: Any) -> int | None:
    """Takes over the decode steps of an indexer of V3.2's class, and returns its heads. Others stay vLLM's."""
    if not isinstance(indexer, v32.DeepseekV32Indexer) or indexer.indexer_op.dcp_world_size > 1:
        return None
    if not serves_indexer(indexer.n_head, indexer.head_dim, indexer.topk_tokens):
        return None
    _adopted[indexer.k_cache.prefix] = indexer.indexer_op
    v32.sparse_attn_indexer = _for_v32  # the layer calls this function, and not its indexer_op
    heads: int = indexer.n_head
    return heads


def select_if_adopted(name: str, q: Tensor, weights: Tensor) -> bool:
    """Returns whether it has filled the model's buffer of positions."""
    return name in _adopted and _select(_adopted[name], q, weights, _adopted[name].k_cache.uses_shuffled_layout)


def _for_v32(
    hidden: Tensor, name: str, keys: Tensor, q: Tensor, q_scale: None, k: None, weights: Tensor, *rest: Any, **more: Any
) -> None:
    if not select_if_adopted(name, q, weights):
        sparse_attn_indexer(hidden, name, keys, q, q_scale, k, weights, *rest, **more)


class ForV4(SparseAttnIndexer):
    """V4's compressor has written the keys. With MXFP4 keys, q is a pair of codes and scales, and stays vLLM's.

    On gfx942 the keys are e4m3fn but q is e4m3fnuz, at most 224. Read as e4m3fn it is doubled, which changes no choice.
    """

    def forward(self, hidden: Tensor, q: Tensor | tuple[Tensor, Tensor], k: None, weights: Tensor) -> None:
        if not (isinstance(q, Tensor) and _select(self, q.view(torch.float8_e4m3fn), weights, shuffled=False)):
            super().forward(hidden, q, k, weights)


def _select(operator: Any, q: Tensor, weights: Tensor, shuffled: bool) -> bool:
    """Fills the model's buffer of positions, or returns False for a step that is vLLM's."""
    steps = get_forward_context().attn_metadata
    step = steps[operator.k_cache.prefix] if isinstance(steps, dict) else None
    if step is None or step.num_prefills or step.decode is None or step.decode.requires_padding:
        return False
    requests, tokens = len(step.decode.decode_lens), step.num_decode_tokens
    visible = step.decode.seq_lens[:requests]  # [requests, query tokens], in keys
    if visible.numel() != tokens:
        return False
    mla.select_tokens(
        q[:tokens],
        weights[:tokens],
        mla.IndexKeys(operator.k_cache.kv_cache, dtype=q.dtype, shuffled=shuffled),
        mla.BlockTable(step.decode.block_table[:requests], visible[:, -1].contiguous()),
        operator.topk_tokens,
        visible=visible.flatten(),
        out=operator.topk_indices_buffer[:tokens, : operator.topk_tokens],
    )
    return True
