"""DeepSeek V3.2 and GLM-5 on ROCm, where vLLM's layer names aiter's back end itself.

The plug-in has vLLM load the model's class from here.
"""

from typing import Any

from torch import Tensor
from vllm.models.deepseek_v32.amd import model
from vllm.models.deepseek_v32.amd.rocm import DeepseekV32MLAAttention
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from mla.engines.vllm import indexer, is_chosen

DeepseekV32ForCausalLM = model.DeepseekV32ForCausalLM


class _Unbound(DeepseekV32Attention):
    """Comes between ROCm's layer and its base, which then finds the back end as on any other platform."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"attn_backend": None})


class Attention(DeepseekV32MLAAttention, _Unbound):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._fp8_kv = self._fp8_query  # ROCm's layer rounds q whenever this is set

    def _run_indexer(self, hidden: Tensor, q: Tensor, k: Tensor | None, weights: Tensor) -> None:
        if not indexer.select_if_adopted(self.indexer.k_cache.prefix, q, weights):
            super()._run_indexer(hidden, q, k, weights)


def _make_attention(**options: Any) -> Any:
    return (Attention if is_chosen(options["vllm_config"]) else DeepseekV32MLAAttention)(**options)


model.DeepseekV32MLAAttention = _make_attention
