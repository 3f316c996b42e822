"""DeepSeek V4: one softmax over a window and a compressed cache. The caches' writers and prefill stay vLLM's.

vLLM's V4 model picks its attention layer from a closed list. The plug-in has it load the model's class from here.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia import model
from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import pad_to_supported_q_heads
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.platforms import current_platform

import mla
from mla import _jit, _model
from mla._layer import V4Layers, prepare
from mla.engines.vllm import SPARSE, indexer

DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM
_log = init_logger("vllm.mla_kernels")


class Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type[indexer.ForV4]:
        return indexer.ForV4


class Attention(DeepseekV4FlashMLAAttention):
    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(vllm_config, *arguments, **options)
        # vLLM's own kernels pad q to this. The sinks keep FlashMLA's 64 or 128 heads.
        self.padded_heads = pad_to_supported_q_heads(self.n_local_heads)
        described = _model.describe(vllm_config.model_config.hf_text_config.to_dict())
        layers = V4Layers(self.n_local_heads, described.index_heads)
        prepare(layers.configs(_jit.target_of(torch.device(current_platform.device_type))))
        _log.info_once("mla %s is ready for %s", mla.__version__, layers)

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        """Pads the heads for FlashMLA's prefill, and for vLLM's memory profile, which has no metadata."""
        steps = get_forward_context().attn_metadata
        missing = self.get_padded_num_q_heads(self.n_local_heads) - self.padded_heads
        if missing == 0 or (steps is not None and steps[self.swa_cache_layer.prefix].num_prefills == 0):
            super().forward_mqa(q, kv, positions, output)
            return
        padded_q = torch.nn.functional.pad(q, (0, 0, 0, missing))
        padded_output = torch.empty_like(padded_q)
        super().forward_mqa(padded_q, kv, positions, padded_output)
        output.copy_(padded_output[:, : self.padded_heads])

    def _get_indexer_cls(self, vllm_config: Any) -> Any:
        served = _model.describe(vllm_config.model_config.hf_text_config.to_dict()).index_heads
        return Indexer if served else DeepseekV4Indexer

    def _forward_decode(
        self, q: Tensor, kv_cache: Tensor, swa_metadata: Any, attn_metadata: Any, swa_only: bool, output: Tensor
    ) -> None:
        heads = self.n_local_heads
        mla.decode(
            q[:, :heads],
            mla.Cache.ds_v4(self.swa_cache_layer.kv_cache),
            mla.TopK(swa_metadata.decode_swa_indices.flatten(1), swa_metadata.decode_swa_lens),
            extra=None if swa_only else (mla.Cache.ds_v4(kv_cache), self._compressed_rows(swa_metadata, attn_metadata)),
            sm_scale=self.scale,
            sinks=self.attn_sink[:heads],
            out=output[:, :heads],
        )

    def _compressed_rows(self, window: Any, compressed: Any) -> mla.TopK:
        if self.indexer is None:  # all of them, listed once for every such layer
            return mla.TopK(compressed.c128a_global_decode_topk_indices.squeeze(1), compressed.c128a_decode_topk_lens)
        tokens = window.num_decode_tokens
        slots, lengths = compute_global_topk_indices_and_lens(
            self.topk_indices_buffer[:tokens],
            window.token_to_req_indices,
            compressed.block_table[: window.num_decodes],
            compressed.block_size // self.compress_ratio,
            window.is_valid_token[:tokens],
        )
        return mla.TopK(slots, lengths)


def _select_attention(config: Any) -> Any:
    chosen = config.attention_config.backend
    return Attention if chosen is not None and chosen.name == SPARSE else _select_among_vllms(config)


_select_among_vllms, model._select_dsv4_attn_cls = model._select_dsv4_attn_cls, _select_attention
