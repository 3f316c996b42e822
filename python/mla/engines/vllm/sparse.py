"""Attention to the tokens that an indexer chose: DeepSeek V3.2, GLM-5."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention as base
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import mla
from mla.engines.vllm import SPARSE, _common, indexer


class Builder(base.SparseMLACommonMetadataBuilder):
    metadata_cls = base.SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        _common.prepare(vllm_config, layer_names, device, None)


class Impl(_common.Impl, base.SparseMLACommonImpl):
    supports_dense_mha_prefill = False  # each token of a prompt has its own list, so it is a decode too
    group_conversion_decode_only = True

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._index_heads = indexer.adopt(arguments.get("indexer"))

    def _forward_mqa_kernel(
        self,
        q: _common.Query,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """vLLM has turned positions into rows of the pool, and moved those of this rank to the front."""
        rows, _ = flat_kv_row_view(kv_cache, block_size)
        return self._attend(q, rows.unsqueeze(1), mla.TopK(topk_indices, valid_counts), layer)


class Backend(_common.Backend, AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return align_blocks_to_rows(spec)
