import importlib
import math

import pytest
import torch
from reference import DEVICE, SM_SCALE, Batch, assert_close, attend, ints, randn

import mla
from mla.compat import aiter
from mla.compat.aiter.ops.triton.attention.sparse_mla import sparse_mla_fwd


class Fp8Call:
    """A planned fp8 decode at page size 1, with buffers sized as aiter's callers size them."""

    def __init__(self, q_dtype=None):
        self.batch = batch = Batch(lengths=(70, 0, 900), page_size=1)
        fp8 = aiter.dtypes.fp8
        self.q, self.q_scale = (batch.q, None) if q_dtype else ((batch.q * 2).to(fp8), torch.full((1,), 0.5).to(DEVICE))
        self.kv, self.kv_scale = (batch.rows * 8).to(fp8), torch.full((1,), 0.125, device=DEVICE)
        self.tables = (batch.qo_indptr, *batch.page_list[:2], ints(batch.lengths))  # callers pass lengths, or ones
        info = aiter.get_mla_metadata_info_v1(3, 1, 16, fp8, fp8, is_sparse=False)
        meta, indptr, info_set, *self.reduce = (torch.empty(size, dtype=dtype, device=DEVICE) for size, dtype in info)
        self.work = (meta, indptr, info_set)
        self.plan = (*self.tables[:2], self.tables[3], 16, 1, True, meta, info_set, indptr, *self.reduce)
        aiter.get_mla_metadata_v1(*self.plan, page_size=1, dtype_q=fp8, dtype_kv=fp8)
        self.scratch = tuple(torch.empty(len(self.reduce[2]), 1, 16, width, device=DEVICE) for width in (512, 1))
        self.out, self.lse = randn(3, 16, 512), randn(3, 16, dtype=torch.float32)

    def stage1(self, *more, **named):
        tensors = (self.q, self.kv[:, :, None], *self.tables)
        aiter.mla_decode_stage1_asm_fwd(
            *tensors, None, *self.work, 1, 1, 1, SM_SCALE, *self.scratch, self.out, *more, **named
        )

    def finish(self, *more, **named):
        aiter.mla_reduce_v1(*self.scratch, *self.reduce, 1, *more, **named)

    def check(self, lse):
        q = self.q.double() * (1 if self.q_scale is None else 0.5)
        self.batch.check(self.out, lse, q=q, rows=self.kv.double() / 8)


@pytest.mark.parametrize(
    ("module", "name"),
    [("mla", "mla_decode_fwd"), ("ops.attention", "mla_reduce_v1"), ("ops.quant", "static_per_tensor_quant")],
)
def test_names_are_where_aiter_has_them(module, name):
    assert getattr(importlib.import_module(f"mla.compat.aiter.{module}"), name) is getattr(aiter, name)


def test_the_defaults_are_causal_and_the_inverse_root_of_the_width():
    batch = Batch(queries=4, heads=4, lengths=(4, 40))
    out = randn(8, 4, 512)
    _, lse = aiter.mla_decode_fwd(batch.q, batch.rows[:, :, None], out, batch.qo_indptr, *batch.page_list, 4)
    assert lse is None
    batch.check(out, sm_scale=576**-0.5)


def test_no_mask_with_oversized_buffers_and_scales_that_bf16_ignores():
    batch = Batch(queries=4, heads=4, lengths=(4, 40))
    out, scale = randn(8, 4, 512), torch.full((1,), 3.0, device=DEVICE)
    tables = (batch.qo_indptr, *(torch.cat([table, ints([-1] * 3)]) for table in batch.page_list))
    options = {"q_scale": scale, "kv_scale": scale, "return_lse": True, "causal": False, "num_kv_splits": 1}
    _, lse = aiter.mla_decode_fwd(batch.q, batch.rows[:, :, None], out, *tables, 4, 16, 1, SM_SCALE, **options)
    batch.check(out, lse, causal=False)


def test_context_parallel_shard():
    q, rows, out = randn(4, 4, 576), randn(32, 576), randn(4, 4, 512)
    tables = (ints([0, 4]), ints([0, 1]), ints([0]), ints([16]))
    shard = {"g_kv_indptr": ints([100, 132]), "cp_world_size": 2, "cp_rank": 1}
    aiter.mla_decode_fwd(q, rows[None, 1::2, None], out, *tables, 4, 16, 1, SM_SCALE, **shard)
    assert_close(out, torch.cat([attend(q[i : i + 1], rows[1 : 29 + i : 2])[0] for i in range(4)]))


def test_planned_fp8():
    call = Fp8Call()
    scales = {"q_scale": call.q_scale, "kv_scale": call.kv_scale}
    _, lse = aiter.mla_decode_fwd(
        *(call.q, call.kv[:, :, None], call.out, *call.tables, 1, 1, 1, SM_SCALE, 0.0, 32, None),
        *(*call.work, *call.reduce),
        **scales,
        return_lse=True,
    )
    call.check(lse)


@pytest.mark.parametrize("q_dtype", [None, torch.bfloat16], ids=["fp8", "bf16"])
@pytest.mark.parametrize("order", ["older", "newer", "newer without lse", "newer, partly named", "named"])
def test_two_stages_in_each_generation_of_argument_order(order, q_dtype):
    call = Fp8Call(q_dtype)
    if order == "older":
        call.stage1(call.q_scale, call.kv_scale)
        call.finish(call.out, call.lse)
    elif order == "named":
        call.stage1(q_scale=call.q_scale, kv_scale=call.kv_scale)
        call.finish(final_output=call.out, final_lse=call.lse)
    else:
        if order == "newer, partly named":
            call.stage1(None, call.q_scale, kv_scale=call.kv_scale)
        else:
            call.stage1(call.lse if order == "newer" else None, call.q_scale, call.kv_scale)
        call.finish(32, call.out, call.lse)
    call.check(call.lse)


def test_an_unplanned_first_stage_leaves_splits_that_the_caller_can_merge():
    call = Fp8Call()
    call.work = (None, None, None)
    data, lses = call.scratch = tuple(torch.full((3, 4, 16, width), math.nan, device=DEVICE) for width in (512, 1))
    call.stage1(None, call.q_scale, call.kv_scale)
    call.out = (lses.softmax(1).nan_to_num() * data).sum(1)
    call.check(lses.logsumexp(1)[..., 0])


def test_a_first_stage_whose_one_split_is_the_output():
    call = Fp8Call()
    call.work, call.scratch = (None, None, None), (call.out.view(3, 1, 16, 512), call.scratch[1])
    call.stage1(call.lse, call.q_scale, call.kv_scale, None, 1, 0, None, 0, True)
    call.check(call.lse)


def test_a_bare_split_count_asks_for_batch_invariance(monkeypatch):
    batch = Batch(lengths=(3000, 900, 5000), page_size=1)
    seen, decode = [], mla.decode
    monkeypatch.setattr(mla, "decode", lambda *a, **k: seen.append(k["batch_invariant"]) or decode(*a, **k))

    def run(count, **splits):
        call = (batch.q[:count], batch.rows[:, :, None], randn(count, 16, 512), batch.qo_indptr[: count + 1])
        return aiter.mla_decode_fwd(*call, *batch.page_list, 1, sm_scale=SM_SCALE, return_lse=True, **splits)

    for alone, together in zip(run(1, num_kv_splits=8), run(3, num_kv_splits=8), strict=True):
        assert torch.equal(alone[0], together[0])
    splits, indptr = aiter.mla.get_meta_param(None, 3, 8900, 16, 1, torch.bfloat16)
    assert indptr.tolist() == [0, splits, 2 * splits, 3 * splits]
    batch.check(*run(3, num_kv_splits=splits, num_kv_splits_indptr=indptr))
    assert seen == [True, True, False]


def test_prefill():
    batch = Batch(queries=(9, 0, 30, 16), heads=4)
    call = (batch.q, batch.rows[:, :, None], randn(55, 4, 512), batch.qo_indptr, *batch.page_list, 30)
    out, lse = aiter.mla.mla_prefill_fwd(*call, SM_SCALE)
    batch.check(out, lse[:, 0, :, 0])


def test_quantisation():
    values, scale = randn(16, 576), torch.empty(1, device=DEVICE)
    dynamic, static = (torch.empty_like(values, dtype=aiter.dtypes.fp8) for _ in range(2))
    aiter.dynamic_per_tensor_quant(dynamic, values, scale)
    torch.testing.assert_close(scale[0], values.abs().max().float() / torch.finfo(dynamic.dtype).max)
    torch.testing.assert_close(dynamic.float() * scale, values.float(), rtol=2**-4, atol=2**-15)
    aiter.static_per_tensor_quant(static, values, scale)
    assert torch.equal(static.float(), dynamic.float())


@pytest.mark.parametrize(
    ("heads", "q", "kv", "latent", "runs"),
    [
        (48, "bf16", "bf16", 512, True),
        (96, "bf16", "fp8", 256, True),
        (128, "fp8", "fp8", 512, True),
        (272, "bf16", "bf16", 512, False),
        (32, "fp16", "bf16", 512, False),
        (32, "bf16", "i8", 512, False),
        (32, "bf16", "bf16", 128, False),
    ],
)
def test_vllm_is_told_that_no_shape_needs_padded_heads(heads, q, kv, latent, runs):
    types = getattr(aiter.dtypes, q), getattr(aiter.dtypes, kv)
    answer = aiter.get_mla_decode_shape_support(heads, 4, *types, v_head_dim=latent, return_lse=True, causal=False)
    assert answer.native is answer.supported is runs


def test_what_cannot_be_honoured_raises():
    call = Fp8Call()
    with pytest.raises(NotImplementedError, match=r"sparse_mla_fwd: .* --attention-backend MLA_KERNELS"):
        sparse_mla_fwd(call.q)
    with pytest.raises(NotImplementedError, match="topk"):
        aiter.get_mla_metadata_v1(*call.plan, topk=2048)
    with pytest.raises(NotImplementedError, match="partial_lse"):
        call.finish(call.out)
    call.stage1(call.q_scale, call.kv_scale)
    with pytest.raises(ValueError, match="final_output"):
        call.finish(call.out.clone())

    arguments = (call.q, call.kv[:, :, None], call.out, *call.tables, 1)
    with pytest.raises(ValueError, match="page_size: expected 1"):
        aiter.mla_decode_fwd(*arguments, 64)
    with pytest.raises(NotImplementedError, match="kv_buffer: aiter's byte layouts"):
        aiter.mla_decode_fwd(call.q, arguments[1].view(torch.uint8), *arguments[2:])
    with pytest.raises(NotImplementedError, match="mla_decode_fwd_v4_nm: mla has no drop-in for this call"):
        aiter.mla.mla_decode_fwd_v4_nm(*arguments)
    with pytest.raises(NotImplementedError, match="nhead_kv"):
        aiter.mla_decode_fwd(*arguments, nhead_kv=2)
    with pytest.raises(NotImplementedError, match="return_logits"):
        aiter.mla_decode_fwd(*arguments, return_logits=True)
    with pytest.raises(ValueError, match="logit_cap"):
        aiter.mla_decode_fwd(*arguments, logit_cap=float("nan"))
    with pytest.raises(TypeError, match="kv_scale: expected dtype float32, got float64"):
        aiter.mla_decode_fwd(*arguments, kv_scale=call.kv_scale.double())

    call.q = call.q.repeat(2, 1, 1)
    with pytest.raises(NotImplementedError, match="fold heads"):
        call.stage1(call.q_scale, call.kv_scale)
