"""DeepSeek V4 on ROCm, where vLLM's model names aiter's attention layer itself.

The plug-in has vLLM load the model's class from here.
"""

from typing import Any

from vllm.models.deepseek_v4.amd import model
from vllm.models.deepseek_v4.amd.rocm import DeepseekV4ROCMAiterMLAAttention

from mla.engines.vllm import DENSE, _v4, is_chosen

DeepseekV4ForCausalLM = model.DeepseekV4ForCausalLM


class _OursIfChosen(DeepseekV4ROCMAiterMLAAttention):
    """A class, not a function: the model also uses the name to find the layers whose weights it rearranges."""

    def __new__(cls, vllm_config: Any, **_: Any) -> Any:
        return super().__new__(Attention if is_chosen(vllm_config) else cls)


class Attention(_v4.Attention, _OursIfChosen):
    def __init__(self, vllm_config: Any, **options: Any) -> None:
        if vllm_config.kernel_config.monokernel:
            raise ValueError(f"{DENSE} cannot serve V4 with --monokernel, which has its own attention")
        if vllm_config.cache_config.cache_dtype == "fp8_e4m3":  # to ROCm's layer, rows without block scales
            raise ValueError(f"{DENSE} has no fp8_e4m3 cache for V4 on ROCm: use --kv-cache-dtype fp8")
        super().__init__(vllm_config, **options)


model.DeepseekV4ROCMAiterMLAAttention = _OursIfChosen
