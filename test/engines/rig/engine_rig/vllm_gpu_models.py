"""Runs on a CPU the classes that vLLM keeps for NVIDIA's GPUs, of V3.2 and V4, under Triton's interpreter."""

import torch
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.worker.workspace import init_workspace_manager

import mla
from engine_rig import choice, vllm_v4
from mla._configs import Append, Decode
from mla._layer import prepare
from mla.compat import flash_mla
from mla.engines.vllm import indexer

_operators = torch.library.Library("_C", "FRAGMENT")


def install():
    ModelRegistry.register_model(
        "DeepseekV32ForCausalLM", "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
    )
    # The stand-ins for V4's cache writer and prefill use these, which must not pass for compiling in service.
    prepare([Append("cpu", "bf16", "ds_v4", 512, 0), Decode("cpu", "bf16", "bf16", "bf16", "top_k", 512, 0)])
    vllm_v4.install()
    init_workspace_manager(torch.device("cpu"))
    sparse_swa.get_mla_metadata = flash_mla.get_mla_metadata
    torch.cuda.is_current_stream_capturing = lambda: False
    flashmla.compute_fp8_einsum_recipe = lambda: ((1, 128, 128), False)
    flashmla.flash_mla_sparse_fwd = flash_mla.flash_mla_sparse_fwd
    indexer.sparse_attn_indexer = lambda _hidden, name, *rest, **_: _choose(name, rest[11], 1)
    SparseAttnIndexer.forward = lambda self, *_: _choose(self.k_cache.prefix, self.topk_indices_buffer, 4)
    # The tests compare only requests for which every key is chosen, so the indexer's q may be anything.
    attention.fused_indexer_q_rope_quant = lambda _, q, _angles, w, *_s, **_o: (q.to(torch.float8_e4m3fn), w.float())
    name = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
    _operators.define(
        f"{name}(Tensor q, Tensor kv, Tensor! rows, Tensor slots, Tensor positions, Tensor angles, int heads, "
        "float eps, int page_size) -> Tensor"
    )
    _operators.impl(name, _insert, "CompositeExplicitAutograd")


def _choose(name, buffer, ratio):
    """For the steps that vLLM's own indexer keeps."""
    steps = get_forward_context().attn_metadata
    if isinstance(steps, dict):
        offsets = next(step.query_start_loc for step in steps.values() if hasattr(step, "query_start_loc"))
        spans = zip(steps[name].seq_lens.tolist(), offsets.diff().tolist(), strict=True)
        seen = torch.cat([torch.arange(length - queries, length) + 1 for length, queries in spans]) // ratio
        chosen = choice.positions((seen - 1).clamp(min=0), buffer.shape[1])
        buffer[: len(seen)] = chosen.where(seen[:, None] > 0, -1)


def _insert(q, kv, rows, slots, positions, angles, _heads, eps, page_size):
    """Writes V4's window cache, and returns q normed and turned."""
    cos, sin = angles.float().chunk(2, 1)
    rotary = mla.Rotary(positions, cos, sin, "interleaved")
    mla.append(mla.Cache.ds_v4(rows.unflatten(1, (page_size, -1))), kv[:, :448], kv[:, 448:], slots, rotary=rotary)
    normed = torch.rms_norm(q.float(), q.shape[-1:], None, eps)
    torch.view_as_complex(normed[..., 448:].unflatten(2, (-1, 2))).mul_(torch.complex(cos, sin)[positions, None])
    return normed.to(q.dtype)
