import math

import pytest
import torch
from reference import DEVICE, SM_SCALE, Batch, ints, randn

from mla.compat import flashinfer, flashinfer_bench


def parts(q, rows):
    return q[..., :512], q[..., 512:], rows[..., :512], rows[..., 512:]


def new_wrapper(batch=None):
    """With buffers for graphs if it is given a batch size."""
    sizes = () if batch is None else (batch + 1, batch + 1, 1000, batch)
    buffers = [torch.empty(size, dtype=torch.int32, device=DEVICE) for size in sizes]
    return flashinfer.mla.BatchMLAPagedAttentionWrapper(torch.empty(1, device=DEVICE), bool(buffers), *buffers)


def plan(wrapper, batch, causal=True, cache_dtype=torch.bfloat16):
    sizes = (batch.q.shape[1], 512, batch.q.shape[2] - 512, 16)
    tables = (batch.qo_indptr, *batch.page_list[:2], ints(batch.lengths))
    wrapper.plan(*tables, *sizes, causal, SM_SCALE, torch.bfloat16, cache_dtype)
    return wrapper


@pytest.mark.parametrize("causal", [False, True])
def test_lse_is_in_base_two_unless_asked(causal):
    batch = Batch(queries=(3, 1, 2, 4), heads=4)
    wrapper = plan(new_wrapper(), batch, causal)
    out, lse = wrapper.run(*parts(batch.q, batch.rows), return_lse=True)
    batch.check(out, lse * math.log(2), causal=causal)
    assert wrapper.run(*parts(batch.q, batch.rows), out=out.zero_(), lse=lse, return_lse_base_on_e=True) is out
    batch.check(out, lse, causal=causal)


@pytest.mark.parametrize("size", [None, 4])
def test_pages_beyond_a_length_are_not_read(size):
    batch = Batch()
    batch.lengths = [5, 0, 160, 0]
    batch.slots = [own[:length] for own, length in zip(batch.slots, batch.lengths, strict=True)]
    batch.check(plan(new_wrapper(size), batch).run(*parts(batch.q, batch.rows)))


@pytest.mark.gpu
def test_a_captured_run_follows_a_later_plan():
    batch, wrapper = Batch(), new_wrapper(4)
    plan(wrapper, Batch(lengths=(1, 1, 1, 1))).run(*parts(batch.q, batch.rows))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = wrapper.run(*parts(batch.q, batch.rows))
    plan(wrapper, batch)
    graph.replay()
    batch.check(out)


def test_fp8_with_a_scale_for_each_part():
    batch = Batch()
    scales = torch.tensor([0.125] * 512 + [0.5] * 64, device=DEVICE)
    rows = (batch.rows / scales).to(torch.float8_e4m3fn)
    out = plan(new_wrapper(), batch, True, rows.dtype).run(*parts(batch.q, rows), ckv_scale=0.125, kpe_scale=0.5)
    batch.check(out, rows=rows.double() * scales)


def test_fp8_with_block_scales():
    batch = Batch(width=512)
    rows, scales = batch.rows.to(torch.float8_e4m3fn), torch.rand(25, 16, 4, device=DEVICE) + 0.5
    out = plan(new_wrapper(), batch, True, rows.dtype).run(*parts(batch.q, rows), ckv_scale_arr=scales, kpe_scale=1)
    batch.check(out, rows=rows.double() * scales.repeat_interleave(128, -1))


def test_what_cannot_be_honoured_raises():
    batch = Batch()
    tensors = parts(batch.q, batch.rows)
    with pytest.raises(RuntimeError, match="plan"):
        new_wrapper().run(*tensors)
    with pytest.raises(ValueError, match="reserved for graphs has 4 entries, got 5"):
        plan(new_wrapper(3), batch)
    wrapper = plan(new_wrapper(), batch)
    with pytest.raises(NotImplementedError, match="o_scale"):
        wrapper.run(*tensors, o_scale=2.0)
    with pytest.raises(ValueError, match="only valid when kv_data_type is FP8"):
        wrapper.run(*tensors, ckv_scale=2.0)
    with pytest.raises(ValueError, match=r"kpe_cache: expected shape \[\*, 16, 64\], as planned, got \[25, 8, 64\]"):
        wrapper.run(*parts(batch.q, batch.rows[:, :8]))
    with pytest.raises(ValueError, match="q_nope: expected at least 4 tokens, as planned, got 3"):
        wrapper.run(*parts(batch.q[:3], batch.rows))
    for batch.lengths[3] in (17, 2**31 - 1):
        with pytest.raises(ValueError, match=r"kv_len_arr\[3\]"):
            plan(wrapper, batch)


@pytest.mark.parametrize(
    ("offsets", "kind", "message"),
    [
        ([], ValueError, "qo_indptr: expected batch"),
        ([1, 2, 3, 4, 5], NotImplementedError, r"qo_indptr\[0\]: expected 0, got 1"),
        ([0, 2, 1, 3, 4], ValueError, r"qo_indptr\[2\]: expected at least 2, got 1"),
    ],
)
def test_plan_reads_the_query_offsets(offsets, kind, message):
    batch = Batch()
    batch.qo_indptr = ints(offsets)
    with pytest.raises(kind, match=message):
        plan(new_wrapper(), batch)


def test_bench_solution():
    batch = Batch(page_size=1)
    arguments = (*parts(batch.q, batch.rows), *batch.page_list[:2], torch.tensor(SM_SCALE))
    flashinfer_bench.validate(*arguments)
    out, lse = flashinfer_bench.run(*arguments)
    batch.check(out, lse * math.log(2))


@pytest.mark.parametrize(
    ("position", "fault", "message"),
    [
        (0, lambda x: x[:, :8], r"q_nope: expected shape \[\*, 16, 512\], got \[4, 8, 512\]"),
        (1, lambda x: x.half(), "q_pe: expected dtype bfloat16, got float16"),
        (2, lambda x: randn(4, 2, 512), r"ckv_cache: expected shape \[\*, 1, 512\]"),
        (4, lambda x: x[:3], r"kv_indptr: expected shape \[5\]"),
        (5, lambda x: x.long(), "kv_indices: expected dtype int32, got int64"),
        (5, lambda x: x + 1000, r"kv_indices\[0\] of request 0"),
        (5, lambda x: torch.cat([x, x]), r"kv_indices: expected kv_indptr\[-1\] = 353 entries, got 706"),
    ],
)
def test_bench_checks(position, fault, message):
    batch = Batch(page_size=1)
    arguments = [*parts(batch.q, batch.rows), *batch.page_list[:2], SM_SCALE]
    arguments[position] = fault(arguments[position])
    with pytest.raises((TypeError, ValueError), match=message):
        flashinfer_bench.validate(*arguments)
