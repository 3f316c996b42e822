"""Runs on a CPU vLLM's ROCm model of DeepSeek V4, with the fp8 encoding of gfx942."""

from unittest import mock

import torch
from vllm.model_executor.layers.mhc import HCHeadOp, MHCPostOp, MHCPreOp
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

from engine_rig import vllm_v4
from mla.compat.flash_mla import flash_mla_sparse_fwd


def install():
    with mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(gcnArchName="gfx942")):
        from vllm.models.deepseek_v4.amd import model, rocm  # vLLM asks for the chip as it imports these

    platform = type(current_platform)
    platform.is_fp8_fnuz, platform.fp8_dtype = staticmethod(lambda: True), staticmethod(lambda: torch.float8_e4m3fnuz)
    DeepseekSparseSWABackend.get_builder_cls = staticmethod(lambda: rocm.DeepseekV4ROCMAiterSparseSWAMetadataBuilder)
    model.DeepseekV4MoE = vllm_v4.SharedExpert
    model.DeepseekV4Model.get_expert_mapping = lambda _: []
    MHCPreOp.forward, MHCPostOp.forward = MHCPreOp.forward_native, MHCPostOp.forward_native
    HCHeadOp.forward = staticmethod(vllm_v4.last_mix)
    rocm.rocm_sparse_attn_prefill = _prefill
    # The fused product has a float32 result of bf16 operands, which torch has only on a GPU.
    rocm.DeepseekV4ROCMAiterMLAAttention.prepare_compressor_gemm_fusion = lambda _: True


def _prefill(q, kv, indices, topk_length, scale, attn_sink, output, **_):
    """Triton's interpreter multiplies bf16 matrices wrongly."""
    flash_mla_sparse_fwd(q, kv, indices[:, None], scale, attn_sink=attn_sink, topk_length=topk_length, out=output)
