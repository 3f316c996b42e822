"""Runs on a CPU the classes that vLLM keeps for GPUs, of V3.2 and V4, under Triton's interpreter."""

import os
from unittest import mock

import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm import ModelRegistry
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.worker.workspace import init_workspace_manager

import mla
from engine_rig import choice, vllm_indexer, vllm_v4
from mla._configs import Append, Decode
from mla._layer import prepare
from mla.compat import flash_mla
from mla.engines import vllm as plug_in
from mla.engines.vllm import indexer

_operators = torch.library.Library("_C", "FRAGMENT")


def install():
    ModelRegistry.register_model(
        "DeepseekV32ForCausalLM", "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
    )
    # The stand-ins for V4's cache writer and prefill use these, which must not pass for compiling in service.
    prepare([Append("cpu", "bf16", "ds_v4", 512, 0), Decode("cpu", "bf16", "bf16", "bf16", "top_k", 512, 0)])
    interpreter._convert_float = _convert
    vllm_v4.install()
    vllm_indexer.watch(_record)
    init_workspace_manager(torch.device("cpu"))
    sparse_swa.get_mla_metadata = flash_mla.get_mla_metadata
    torch.cuda.is_current_stream_capturing = lambda: False
    flashmla.compute_fp8_einsum_recipe = lambda: ((1, 128, 128), False)
    flashmla.flash_mla_sparse_fwd = _prefill
    indexer.sparse_attn_indexer = lambda _hidden, name, *rest, **_: _choose(name, rest[11], 1)
    SparseAttnIndexer.forward = lambda self, *_: _choose(self.k_cache.prefix, self.topk_indices_buffer, 4)
    # Transformers sees only requests for which every key is chosen, so the indexer's q may be anything.
    attention.fused_indexer_q_rope_quant = lambda _, q, _angles, w, *_s, **_o: (q.to(_fp8()), w.float())
    name = "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert"
    _operators.define(
        f"{name}(Tensor q, Tensor kv, Tensor! rows, Tensor slots, Tensor positions, Tensor angles, int heads, "
        "float eps, int page_size) -> Tensor"
    )
    _operators.impl(name, _insert, "CompositeExplicitAutograd")


def choose_as_on_rocm():
    """Only the plug-in is deceived. The classes that it then has vLLM load need nothing of ROCm but the indexer."""
    from vllm.models.deepseek_v32.amd.rocm import DeepseekV32MLAAttention

    def deceived(config, choose=plug_in._choose):
        with mock.patch.object(type(current_platform), "is_rocm", return_value=True):
            return choose(config)

    plug_in._choose = deceived
    SparseAttnIndexer.forward_hip = lambda self, *_: _choose(self.k_cache.prefix, self.topk_indices_buffer, 1)
    vllm_indexer.watch_on_rocm(DeepseekV32MLAAttention, _record)


def _fp8():
    return current_platform.fp8_dtype()


def _convert(values, source, target, rounding, original=interpreter._convert_float):
    """Triton's interpreter halves some values that round up to a power of two, which triples the error of fp8."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return original(values, source, target, rounding)
    return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _prefill(q, **arguments):
    assert q.shape[1] in (64, 128), "FlashMLA has no kernel for other head counts"
    return flash_mla.flash_mla_sparse_fwd(q, **arguments)


def _record(made):
    with open(f"{os.environ['RIG_CALLS']}.shortfalls", "a") as log:
        print(*made.shortfalls(), file=log)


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
    window = mla.Cache.ds_v4(rows.unflatten(1, (page_size, -1)), dtype=_fp8())
    mla.append(window, kv[:, :448], kv[:, 448:], slots, rotary=rotary)
    normed = torch.rms_norm(q.float(), q.shape[-1:], None, eps)
    torch.view_as_complex(normed[..., 448:].unflatten(2, (-1, 2))).mul_(torch.complex(cos, sin)[positions, None])
    return normed.to(q.dtype)
