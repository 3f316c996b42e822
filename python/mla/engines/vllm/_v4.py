"""DeepSeek V4 on any platform: one softmax over a window and a compressed cache.

The caches' writers and prefill stay vLLM's.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4Indexer
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.platforms import current_platform

import mla
from mla import _jit, _model
from mla._layer import V4Layers, prepare
from mla.engines.vllm import indexer

_log = init_logger("vllm.mla_kernels")


class Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> type[indexer.ForV4]:
        return indexer.ForV4


class Attention(DeepseekV4Attention):
    """Comes before the platform's layer among the bases."""

    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(vllm_config, *arguments, **options)
        layers = V4Layers(self.n_local_heads, _index_heads(vllm_config))
        prepare(layers.configs(_jit.target_of(torch.device(current_platform.device_type))))
        _log.info_once("mla %s is ready for %s", mla.__version__, layers)

    def _get_indexer_cls(self, vllm_config: Any) -> Any:
        """A platform that has an indexer of its own keeps the keys in its own way."""
        stock = super()._get_indexer_cls(vllm_config)
        return Indexer if stock is DeepseekV4Indexer and _index_heads(vllm_config) else stock

    def _forward_decode(
        self,
        q: Tensor,
        kv_cache: Tensor,
        swa_metadata: Any,
        attn_metadata: Any,
        swa_only: bool,
        output: Tensor,
        **_: Any,
    ) -> int:
        """Returns the rows whose RoPE it has undone: none. ROCm's layer asks, and does the rest.

        vLLM writes the window in the platform's fp8 encoding, but compressed rows in e4m3fn on gfx942 too.
        """
        heads = self.n_local_heads
        mla.decode(
            q[:, :heads],
            mla.Cache.ds_v4(self.swa_cache_layer.kv_cache, dtype=current_platform.fp8_dtype()),
            mla.TopK(swa_metadata.decode_swa_indices.flatten(1), swa_metadata.decode_swa_lens),
            extra=None if swa_only else (mla.Cache.ds_v4(kv_cache), self._compressed_rows(swa_metadata, attn_metadata)),
            sm_scale=self.scale,
            sinks=self.attn_sink[:heads],
            out=output[:, :heads],
        )
        return 0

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


def _index_heads(config: Any) -> int | None:
    return _model.describe(config.model_config.hf_text_config.to_dict()).index_heads
