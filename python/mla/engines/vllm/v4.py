"""DeepSeek V4 on CUDA, where vLLM's model picks its attention layer from a closed list.

The plug-in has vLLM load the model's class from here.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.nvidia import model
from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import pad_to_supported_q_heads
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

from mla.engines.vllm import _v4, is_chosen

DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM


class Attention(_v4.Attention, DeepseekV4FlashMLAAttention):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # vLLM's own kernels pad q to this. The sinks keep FlashMLA's 64 or 128 heads.
        self.padded_heads = pad_to_supported_q_heads(self.n_local_heads)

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


def _select_attention(config: Any) -> Any:
    return Attention if is_chosen(config) else _select_among_vllms(config)


_select_among_vllms, model._select_dsv4_attn_cls = model._select_dsv4_attn_cls, _select_attention
