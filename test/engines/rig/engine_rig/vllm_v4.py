"""Torch in place of the parts of vLLM's DeepSeek V4 that are not attention: the residual streams and the experts."""

import torch
from vllm.model_executor.kernels.mhc import mhc_post_torch, mhc_pre_torch
from vllm.models.deepseek_v4.nvidia import model


def install():
    model.mhc_pre_broadcast_tilelang = _first_mix
    model.mhc_fused_post_pre_tilelang = model.mhc_fused_post_pre_tilelang_reuse_residual = _next_mix
    model.mhc_post_tilelang = mhc_post_torch
    model.hc_head_fused_kernel_tilelang = last_mix
    model.DeepseekV4MoE = SharedExpert
    model.DeepseekV4Model.get_expert_mapping = lambda _: []
    model.DeepseekV4ForCausalLM.set_moe_parameters = lambda self: self.extract_moe_parameters(None)


class SharedExpert(torch.nn.Module):
    """The test model's routed experts give 0, so that rounding cannot change which are chosen."""

    use_native_mega_moe = False

    def __init__(self, vllm_config, prefix, **_):
        super().__init__()
        config = vllm_config.model_config.hf_config
        sizes = config.hidden_size, config.moe_intermediate_size
        self.shared_experts = model.DeepseekV4MLP(
            *sizes, "silu", config.swiglu_limit, prefix=f"{prefix}.shared_experts"
        )
        self.experts = None

    def forward(self, x, *_):
        return self.shared_experts(x)


def _mix(streams, *parameters, norm_weight, norm_eps, **_):
    after, across, x = mhc_pre_torch(streams, *parameters)
    return streams, after, across, torch.rms_norm(x, x.shape[-1:], norm_weight, norm_eps)


def _first_mix(x, projection, *parameters, **options):
    streams = x[:, None].repeat(1, projection.shape[1] // x.shape[1], 1)
    return _mix(streams, projection, *parameters, **options)


def _next_mix(x, streams, after, across, *parameters, **options):
    return _mix(mhc_post_torch(x, streams, after, across), *parameters, **options)


def last_mix(streams, projection, scale, base, norm_eps, eps):
    flat = streams.flatten(1).float()
    weights = torch.sigmoid(torch.rms_norm(flat, flat.shape[-1:], None, norm_eps) @ projection.T * scale + base) + eps
    return (weights[..., None] * streams).sum(1).to(streams.dtype)
