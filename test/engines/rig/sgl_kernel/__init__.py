"""Lets SGLang be imported without its compiled kernels. Those for a chain of drafts are here; the rest fail."""

import functools

import torch


def assign_req_to_token_pool_cpu(requests, table, starts, ends, slots, _width):
    for request, start, end, own in zip(requests, starts, ends, slots.split((ends - starts).tolist()), strict=True):
        table[request, start:end] = own


def assign_extend_cache_locs_cpu(requests, table, starts, ends, out, _width):
    slots = torch.cat([table[request, start:end] for request, start, end in zip(requests, starts, ends, strict=True)])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(requests, table, lengths, out, width, _branches, steps):
    assign_extend_cache_locs_cpu(requests, table, lengths, lengths + steps, out, width)


def build_tree_kernel_efficient_cpu(_parents, _scores, lengths, _mask, positions, index, following, *_):
    depths = torch.arange(index.shape[1])
    positions.copy_((lengths[:, None] + depths).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    following[:, :-1] = depths[1:]


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num.copy_((candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1))
    accept_index.copy_(retrive_index.where(torch.arange(candidates.shape[1]) <= accept_token_num[:, None], -1))
    predicts[: target_predict.numel()] = target_predict.flatten()


def fill_bonus_tokens_cpu(accepted, counts, out, stride):
    out.copy_(accepted.flatten()[torch.arange(len(counts)) * stride + counts - 1])


def _absent(name, *_, **__):
    raise RuntimeError(f"the rig has no sgl_kernel.{name}")


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return functools.partial(_absent, name)
