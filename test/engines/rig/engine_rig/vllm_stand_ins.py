"""Torch in place of those of vLLM's own kernels that do not run on a CPU."""

import os

import torch

from engine_rig import choice, spy


def install():
    from vllm.model_executor.determinism import batch_invariant
    from vllm.model_executor.models.deepseek_v2 import Indexer
    from vllm.v1.attention.ops import dcp

    spy.install()
    Indexer.forward = _index
    dcp.correct_attn_out = _weigh_shard
    # It would put Triton kernels in place of torch's, and Triton's interpreter multiplies bf16 matrices wrongly.
    batch_invariant.enable_batch_invariant_mode = lambda: None
    if os.environ.get("RIG_GPU_MODELS"):
        import vllm.v1.worker.cpu.shm  # noqa: F401 (it stands in for streams and events)

        from engine_rig import vllm_gpu_models

        vllm_gpu_models.install()
        if os.environ["RIG_GPU_MODELS"] in ("rocm", "v4_gfx942"):
            vllm_gpu_models.choose_as_on_rocm()
        if os.environ["RIG_GPU_MODELS"] == "v4_gfx942":
            from engine_rig import vllm_v4_rocm

            vllm_v4_rocm.install()


def _index(self, hidden_states, qr, positions, rotary_emb):
    self.topk_indices_buffer[: len(positions)] = choice.positions(positions, self.topk_tokens)
    return self.topk_indices_buffer


def _weigh_shard(out, lses, rank, *_, **__):
    lse = lses.logsumexp(0)
    return (out * torch.exp(lses[rank] - lse).nan_to_num(0)[..., None]).to(out.dtype), lse
