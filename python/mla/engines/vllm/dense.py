"""Attention to all of a request's tokens: DeepSeek V2 and V3, Kimi. Prefill stays vLLM's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport

import mla
from mla.engines.vllm import DENSE, _common

# With more new tokens than about this, it costs fewer products to expand the context, as vLLM's prefill does.
_MOST_DECODED_TOKENS = 128
# vLLM rounds q to fp8 in two launches of its own, which a smaller step does not win back.
_FEWEST_ROUNDED_TOKENS = 16


@dataclass
class Step(base.MLACommonDecodeMetadata):
    """Views of vLLM's own buffers, so a captured graph follows them."""

    qo_indptr: Tensor
    shard_lengths: Tensor | None


class Builder(base.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = base.QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        # A ContextShard deals out single tokens. Otherwise vLLM sends one query token a request, which needs no mask.
        self._masks_shards = vllm_config.parallel_config.cp_kv_cache_interleave_size == 1
        # The batch decides where a prompt is cut, so for invariance a short piece must go the way of a long one.
        self.reorder_batch_threshold = 1 if envs.VLLM_BATCH_INVARIANT else _MOST_DECODED_TOKENS
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=self._masks_shards)
        _common.prepare(vllm_config, layer_names, device, kv_cache_spec.block_size)
        impls = (vllm_config.compilation_config.static_forward_context[name].impl for name in layer_names)
        # The size of a step must not decide q's type under batch invariance, or where ranks gather q into buffers.
        fixed = envs.VLLM_BATCH_INVARIANT or vllm_config.parallel_config.decode_context_parallel_size > 1
        self._rounding = [] if fixed else [impl for impl in impls if impl.describe(None).rounds_query]

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: object,
    ) -> Step:
        for impl in self._rounding:
            impl.supports_quant_query_input = num_decode_tokens >= _FEWEST_ROUNDED_TOKENS
        shard_lengths = dcp_tot_seq_lens_device if self._masks_shards else None
        return Step(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, query_start_loc_device, shard_lengths)


class Impl(_common.Impl, base.MLACommonImpl):
    def forward_mqa(
        self, q: _common.Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        step: Step = attn_metadata.decode
        lengths = step.shard_lengths
        shard = None if lengths is None else mla.ContextShard(self.dcp_rank, self.dcp_world_size, lengths)
        pages = mla.BlockTable(step.block_table, step.seq_lens)
        return self._attend(q, kv_c_and_k_pe_cache, pages, layer, qo_indptr=step.qo_indptr, shard=shard)


class Backend(_common.Backend, base.MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return DENSE

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
