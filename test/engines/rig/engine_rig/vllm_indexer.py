"""Holds the choice of any indexer in vLLM against an exact top-k of the inputs that the attention layer handed it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Choice(NamedTuple):
    """Views of the engine's buffers in a step that only decodes, so they follow the replays of its graph."""

    q: Tensor
    weights: Tensor
    keys: Tensor
    table: Tensor
    offsets: Tensor
    positions: Tensor
    tokens_per_key: int
    chosen: Tensor
    shuffled: bool

    def shortfalls(self):
        """For each token that sees more keys than it may choose, how far its worst choice scores below the k-th best.

        The unit is the token's largest score. A list with too few, too many or unseen keys falls short by infinity.
        """
        offsets, k, found = self.offsets.tolist(), self.chosen.shape[1], []
        for request in range(len(offsets) - 1):
            for token in range(offsets[request], offsets[request + 1]):
                seen = (int(self.positions[token]) + 1) // self.tokens_per_key
                chosen = self.chosen[token][self.chosen[token] != -1].long()
                inside = chosen[(chosen >= 0) & (chosen < seen)]
                if not len(chosen) == len(inside.unique()) == min(seen, k):
                    found.append(math.inf)
                elif seen > k:
                    scores = self._scores(request, token, seen)
                    found.append(float((scores.topk(k).values[-1] - scores[chosen].min()) / scores.abs().max()))
        return found

    def _scores(self, request, token, seen):
        """A page is its keys' fp8 codes, then a float scale for each. Shuffled, 16 keys take turns of 16 codes."""
        page_size, width = self.keys.shape[1], self.q.shape[2]
        pages = self.keys[self.table[request, : math.ceil(seen / page_size)].long()].flatten(1)
        codes, scales = (part.contiguous() for part in pages.split([page_size * width, page_size * 4], 1))
        if self.shuffled:
            codes = codes.view(-1, width // 16, 16, 16).transpose(1, 2).contiguous()
        keys = codes.view(torch.float8_e4m3fn).view(-1, width).double() * scales.view(torch.float32).view(-1, 1)
        return self.weights[token].double() @ (self.q[token].double() @ keys[:seen].T).relu()


def watch(report):
    """Calls `report` with a Choice after each indexer of V3.2 or V4 has run on CUDA, or has been captured."""
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention

    def wrap(kind, places):
        attend = kind._sparse_indexer_and_attn

        def watched(layer, *arguments):
            attend(layer, *arguments)
            _report(report, layer, *(arguments[place] for place in places))

        kind._sparse_indexer_and_attn = watched

    wrap(DeepseekV32Attention, (4, 6, 0))
    wrap(DeepseekV4Attention, (1, 3, 6))


def watch_on_rocm(kind, report):
    """There one method makes the indexer's inputs and attends."""
    from vllm.models.deepseek_v32.amd import rocm

    make, attend, made = rocm.fused_q, kind._fused_attention, []

    def kept(*arguments, **options):
        made[:] = make(*arguments, **options)
        return made

    def watched(layer, positions, *rest):
        attend(layer, positions, *rest)
        _report(report, layer, *made[:2], positions)

    rocm.fused_q, kind._fused_attention = kept, watched


def _report(report, layer, q, weights, positions):
    from vllm.forward_context import get_forward_context

    steps = get_forward_context().attn_metadata
    if layer.indexer is None or q is None or not isinstance(steps, dict):
        return
    keys = layer.indexer.k_cache
    step = steps[keys.prefix]
    if step.num_prefills == 0:
        tables = keys.kv_cache, step.block_table, step.decode.query_start_loc
        chosen = layer.topk_indices_buffer[:, : layer.indexer.topk_tokens]
        ratio, shuffled = getattr(layer, "compress_ratio", 1), getattr(keys, "uses_shuffled_layout", False)
        report(Choice(q, weights, *tables, positions, ratio, chosen, shuffled))
