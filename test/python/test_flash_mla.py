import math

import pytest
import torch
from reference import DEVICE, SM_SCALE, Batch, assert_close, attend, ds_v32_rows, ds_v32_values, ints, randn

import mla
from mla.compat import flash_mla
from mla.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata


def check(out, lse, wanted, wanted_lse):
    assert lse.is_contiguous()
    wanted_lse = wanted_lse.masked_fill(wanted_lse.isneginf(), math.inf)
    assert_close(out.flatten(0, 1), wanted, lse.transpose(1, 2).flatten(0, 1), wanted_lse)


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True, "softmax_scale": SM_SCALE}], ids=["defaults", "causal"])
def test_dense(options, older):
    batch = Batch(queries=3, heads=4, lengths=(37, 0, 300, 2))
    metadata = get_mla_metadata(batch.block_table.lengths, 12, 1) if older else get_mla_metadata()
    assert isinstance(metadata[1], torch.Tensor) == older
    q, k_cache = batch.q.view(4, 3, 4, 576), batch.rows[:, :, None]
    result = flash_mla_with_kvcache(q, k_cache, *batch.block_table, 512, *metadata, **options)
    check(*result, *batch.expected(causal=bool(options), sm_scale=SM_SCALE if options else 576**-0.5))


def test_each_cache_head_serves_its_own_query_heads():
    batch = Batch(queries=2, heads=6)
    k_cache = torch.stack([batch.rows, batch.rows.flip(-1)], 2)
    result = flash_mla_with_kvcache(batch.q.view(4, 2, 6, 576), k_cache, *batch.block_table, 512, None, None, SM_SCALE)
    groups = [batch.expected(q, k_cache[:, :, i], causal=False) for i, q in enumerate(batch.q.chunk(2, 1))]
    check(*result, *(torch.cat(parts, 1) for parts in zip(*groups, strict=True)))


def test_sparse_with_sinks_and_lengths():
    q, rows, sinks = randn(3, 2, 16, 576), ds_v32_rows(randn(8, 16, 576)), randn(16, dtype=torch.float32) + 6
    indices, lengths = torch.randint(128, (3, 2, 40), dtype=torch.int32, device=DEVICE), [40, 0, 17]
    indices[..., ::5] = -1
    k_cache = rows[:, :, None].view(torch.float8_e4m3fn)
    result = flash_mla_with_kvcache(
        q,
        k_cache,
        None,
        None,
        512,
        *get_mla_metadata(),
        SM_SCALE,
        False,
        True,
        indices,
        sinks,
        None,
        None,
        ints(lengths),
    )
    values = ds_v32_values(rows).flatten(0, 1)
    seen = [slots[:length] for own, length in zip(indices, lengths, strict=True) for slots in own]
    tokens = zip(q.flatten(0, 1), seen, strict=True)
    wanted = [attend(token[None], values[slots[slots >= 0]], sinks=sinks) for token, slots in tokens]
    check(*result, *map(torch.cat, zip(*wanted, strict=True)))


@pytest.mark.parametrize("groups", [1, 2])
def test_out_is_written_and_returned(groups):
    batch = Batch(queries=2, heads=6)
    call = (batch.q.view(4, 2, 6, 576), torch.stack([batch.rows] * groups, 2), *batch.block_table, 512, None)
    out = randn(4, 2, 8, 512)[:, :, :6]
    result = flash_mla_with_kvcache(*call, softmax_scale=SM_SCALE, out=out)
    assert result[0] is out
    check(*result, *batch.expected(causal=False))
    with pytest.raises(ValueError, match="out: expected evenly spaced query tokens"):
        flash_mla_with_kvcache(*call, out=randn(2, 4, 6, 512).transpose(0, 1))


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.uint8], ids=str)
def test_dense_fp8(engine, stored):
    batch = Batch(queries=2)
    q, rows = (batch.q * 2).to(torch.float8_e4m3fn), (batch.rows * 8).to(torch.float8_e4m3fn)
    scales = {"descale_q": torch.tensor([0.5], device=DEVICE), "descale_k": torch.tensor([0.125], device=DEVICE)}
    call = (q.view(4, 2, 16, 576), rows.view(stored)[:, :, None], *batch.block_table, 512)
    if engine == "vllm":
        metadata = flash_mla.get_mla_metadata_dense_fp8(batch.block_table.lengths, 32, 1)
        result = flash_mla.flash_mla_with_kvcache_fp8(*call, *metadata, SM_SCALE, True, **scales)
    else:
        metadata = flash_mla.get_mla_decoding_metadata(batch.block_table.lengths, 32, 1, None, True, use_legacy=True)
        meta = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=metadata[0], num_splits=metadata[1])
        result = flash_mla_with_kvcache(*call, meta, None, SM_SCALE, True, True, use_legacy=True, **scales)
    assert result[0].dtype == torch.bfloat16
    check(*result, *batch.expected(q.double() / 2, rows.double() / 8))


@pytest.mark.parametrize("way", ["one part", "one part, older form", "flag"])
def test_an_engines_request_for_batch_invariance(way, monkeypatch):
    batch = Batch(lengths=(3000, 900, 5000, 40))
    table, lengths = batch.block_table
    seen, decode = [], mla.decode
    monkeypatch.setattr(mla, "decode", lambda *a, **k: seen.append(k["batch_invariant"]) or decode(*a, **k))

    def first_request(count, invariant=True):
        metadata = (get_mla_metadata(lengths, 16, 1) if "older" in way else get_mla_metadata())[0]
        if invariant and way != "flag":
            metadata.tile_scheduler_metadata = ints([[0, 0, count - 1, 1, 0, 0, 0, 0]])
        call = (batch.q[:count, None], batch.rows[:, :, None], table[:count], lengths[:count], 512, metadata)
        return [part[0] for part in flash_mla_with_kvcache(*call, enable_batch_invariant=invariant and way == "flag")]

    assert all(map(torch.equal, first_request(1), first_request(4)))
    first_request(4, invariant=False)
    assert seen == [True, True, False]


def sparse_call(rows, q):
    return q.view(1, 1, 16, -1), rows.view(1, 1, 1, -1), None, None, 512, None, None, None, False, True, ints([[[0]]])


@pytest.mark.parametrize("stored", [torch.uint8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("size", "width"), [(528, 512), (288, 512), (352, 576)])
def test_a_format_is_never_guessed_from_its_size(size, width, stored):
    rows = torch.full((size,), 119, dtype=torch.uint8, device=DEVICE).view(stored)
    with pytest.raises(NotImplementedError, match=f"to FlashMLA, rows of {size} bytes are "):
        flash_mla_with_kvcache(*sparse_call(rows, randn(16, width)))


def test_the_row_of_v41_that_is_refused_reads_right_once_its_format_is_named():
    row = torch.tensor([[[0x78] * 512 + [119] * 16]], dtype=torch.uint8, device=DEVICE)  # 256, times 2^-8
    out = mla.decode(randn(1, 16, 512) * 0, mla.Cache.ds_v41(row), mla.TopK(ints([[0]])), sm_scale=1.0)
    assert (out == 1).all()


@pytest.mark.parametrize(("name", "size", "width"), [("V32", 656, 576), *(("V32_NO_ROPE", n, 512) for n in (528, 656))])
def test_a_named_format_is_read(name, size, width):
    q, rows = randn(1, 16, width), ds_v32_rows(randn(1, 576))
    result = flash_mla_with_kvcache(*sparse_call(rows[:, :size], q), kv_format=name)
    check(*result, *attend(q, ds_v32_values(rows)[:, :width], width**-0.5))


@pytest.mark.parametrize("base_two", [None, True])
def test_sparse_prefill(base_two):
    q, kv, sinks = randn(3, 16, 576), randn(50, 1, 576), randn(16, dtype=torch.float32) + 3
    indices, lengths = torch.randint(-9, 60, (3, 1, 40), dtype=torch.int32, device=DEVICE), [40, 0, 17]
    out, _, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, indices, SM_SCALE, 512, sinks, ints(lengths), return_log2_lse=base_two
    )
    seen = [own[0, :length] for own, length in zip(indices, lengths, strict=True)]
    wanted = [attend(q[i, None], kv[own[(own >= 0) & (own < 50)], 0], sinks=sinks) for i, own in enumerate(seen)]
    check(out[:, None], lse[..., None] * (math.log(2) if base_two else 1), *map(torch.cat, zip(*wanted, strict=True)))


def test_what_cannot_be_honoured_raises():
    batch = Batch()
    q, k_cache, (table, lengths) = batch.q[:, None], batch.rows[:, :, None], batch.block_table
    with pytest.raises(ValueError, match="extra_k_cache: expected None unless indices are given"):
        flash_mla_with_kvcache(q, k_cache, table, lengths, 512, None, extra_k_cache=k_cache)
    with pytest.raises(NotImplementedError, match="heads_per_group"):
        flash_mla_with_kvcache(q, k_cache, table, lengths, 512, None, heads_per_group=8)
    with pytest.raises(NotImplementedError, match=r"kv_format: .* got 'V41'"):
        flash_mla_with_kvcache(q, k_cache, table, lengths, 512, None, kv_format="V41")
    with pytest.raises(ValueError, match="expected V32 rows of 656 bytes, got 528"):
        flash_mla_with_kvcache(*sparse_call(randn(528, dtype=torch.uint8), randn(16, 512)), kv_format="V32")
    with pytest.raises(TypeError, match="Pass descale_q and descale_k by name"):
        flash_mla_with_kvcache(q, k_cache, table, lengths, 512, None, None, None, False, randn(1))
    with pytest.raises(ValueError, match="causal"):
        flash_mla_with_kvcache(q, k_cache, None, None, 512, None, causal=True, indices=table[:, None])
    with pytest.raises(ValueError, match=r"block_table: expected a shape that starts with \[4\]"):
        flash_mla_with_kvcache(q, k_cache, table[:2], lengths[:2], 512, None)
    with pytest.raises(TypeError, match="cache_seqlens: expected dtype int32, got int16"):
        flash_mla_with_kvcache(q, k_cache, table, lengths.short(), 512, None)
