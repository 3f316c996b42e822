"""Decode over all of a request's tokens: DeepSeek V2 and V3, Kimi."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from torch import Tensor

import mla
from mla import _jit
from mla._checks import HALF, STORED, expect_dtype
from mla._layer import Layer, prepare
from mla.engines.sglang import NAME


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    forward_metadata: tuple[mla.BlockTable, Tensor | None]

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        """`drafted` is the tokens that a draft model's step finds in the cache, beyond those that SGLang counts."""
        super().__init__()
        if not runner.use_mla_backend:
            raise ValueError(
                f"{NAME} needs latent attention: give this draft model a --speculative-draft-attention-backend"
            )
        self._drafted, self._chain = drafted, get_spec().speculative_num_draft_tokens or 1
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._page_size = runner.page_size
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference
        self._first_slots = self.req_to_token_pool.req_to_token[:, :: self._page_size]  # of each request's pages
        self._captured = self._new_table(0)
        self._chain_starts = self._first_slots.new_tensor(range(len(self._first_slots) + 1)) * self._chain

        expect_dtype(f"{NAME}: --dtype", runner.dtype, HALF)
        _expect_plain_layers(runner.model, runner.kv_cache_dtype)
        model = runner.model_config
        heads = model.num_attention_heads // get_parallel().attn_tp_size
        types = HALF[runner.dtype], STORED[runner.kv_cache_dtype]
        layer = Layer(*types, model.kv_lora_rank, model.qk_rope_head_dim, heads, self._page_size)
        prepare(layer.configs(_jit.target_of(self._first_slots.device)))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._captured = self._new_table(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Runs before each step, captured or not. Entries past a request's length are stale, and are not read."""
        batch = forward_batch.batch_size
        tensors = self._captured if batch <= len(self._captured.lengths) else self._new_table(batch)
        table, lengths = (tensor[:batch] for tensor in tensors)
        torch.floor_divide(self._first_slots[forward_batch.req_pool_indices[:batch]], self._page_size, out=table)
        chains = forward_batch.forward_mode.is_target_verify()
        torch.add(forward_batch.seq_lens[:batch], self._chain if chains else self._drafted, out=lengths)
        self.forward_metadata = mla.BlockTable(table, lengths), self._chain_starts[: batch + 1] if chains else None

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A chain's mask does not depend on its tokens."""

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        latent, width = layer.v_head_dim, layer.head_dim
        rows = self.kv_layers.read(layer.layer_id).key()
        cache = mla.Cache(rows.view(-1, self._page_size, width), latent=latent)
        if save_kv_cache:
            k = k.view(-1, width)
            mla.append(cache, k[:, :latent], k[:, latent:], forward_batch.out_cache_loc)
        pages, chain_starts = self.forward_metadata
        return mla.decode(
            q.view(-1, layer.tp_q_head_num, width),
            cache,
            pages,
            sm_scale=layer.scaling,
            qo_indptr=chain_starts,
            batch_invariant=self._batch_invariant,
        ).flatten(1)

    forward_extend = forward_decode  # only the chains of drafts to be verified come this way

    def _new_table(self, batch: int) -> mla.BlockTable:
        like = self._first_slots
        return mla.BlockTable(like.new_zeros(batch, like.shape[1]), like.new_zeros(batch))


class DraftSteps:
    """A back end for each step of a draft model but its first, for which it has just caught up with the target."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        self.runner_ids = runner.runner_ids
        self.attn_backends = [Backend(runner, drafted) for drafted in range(1, steps)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        for backend in self.attn_backends:
            backend.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    init_forward_metadata = init_forward_metadata_out_graph

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """A graph reads the tables as they are."""


def _expect_plain_layers(model: torch.nn.Module, cache: torch.dtype) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, RadixAttention):
            continue
        refused = {
            "a sliding window": layer.sliding_window_size > 0,
            "a logit cap": bool(layer.logit_cap),
            # Of SGLang's prefill back ends, some divide by it as they write the cache, and some do not.
            "a k_scale other than 1": cache not in HALF and layer.k_scale is not None and float(layer.k_scale) != 1,
        }
        for feature, present in refused.items():
            if present:
                raise ValueError(f"{NAME} does not serve {name} in SGLang, which has {feature}")
