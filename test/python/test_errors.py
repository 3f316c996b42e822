"""An error names the argument, what was expected and what came, and nothing is written."""

import math
import re

import pytest
import torch
from reference import DEVICE, Batch, ints, randn

import mla


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def spaced(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


DECODE_FAULTS = [
    (lambda b: {"q": b.q.float()}, TypeError, "q: expected dtype bfloat16, float8_e4m3fn or float8_e4m3fnuz, got float32"),
    (lambda b: {"q": b.q.half()}, TypeError, "q: expected dtype bfloat16, "),
    (lambda b: {"q": b.q[0]}, ValueError, "q: expected shape [tokens, heads, latent + rope], got [16, 576]"),
    (lambda b: {"q": b.q[..., :512]}, ValueError, "q: expected shape [*, *, 576] (tokens, heads, latent + rope), got [4, 16, 512]"),
    (lambda b: {"q": "q"}, TypeError, "q: expected a tensor or a (latent, rope) pair, got str"),
    (lambda b: {"q": randn(4, 257, 576)}, ValueError, "q: expected 1 to 256 heads, got 257"),
    (lambda b: {"q": spaced(b.q)}, ValueError, "q: expected a contiguous last dimension, got shape [4, 16, 576] with strides [18432, 1152, 2]"),
    (lambda b: {"q": randn(4, 16, 580)[..., :576]}, ValueError, "q: expected strides that are multiples of 16 bytes"),
    (lambda b: {"q": randn(4, 16, 584)[..., 1:577]}, ValueError, "q: expected an address that is a multiple of 16, got one 2 bytes past"),
    (lambda b: {"q": (b.q[..., :512], b.q[:3, :, 512:])}, ValueError, "q.rope: expected shape [4, 16, 64] (tokens, heads, rope), got [3, 16, 64]"),
    (lambda b: {"q": (b.q[..., :512], b.q[..., 512:].half())}, TypeError, "q.rope: expected dtype bfloat16, got float16"),
    (lambda b: {"q": b.q[:3], "qo_indptr": None}, ValueError, "q: expected the same number of tokens for each of 4 requests"),
    (lambda b: {"pages": mla.PageList(ints([0]), ints([])), "qo_indptr": None}, ValueError, "for each of 0 requests, or else qo_indptr, got 4 tokens"),
    (lambda b: {"cache": b.rows}, TypeError, "cache: expected an mla.Cache, got Tensor"),
    (lambda b: {"cache": mla.Cache((b.rows[..., :512], b.rows[:2, :, 512:]))}, ValueError, "cache.rope: expected shape [25, 16, 64]"),
    (lambda b: {"cache": mla.Cache(b.rows, randn(2, dtype=torch.float32))}, ValueError, "cache.scale: expected one value, got shape [2]"),
    (lambda b: {"pages": tuple(b.page_list)}, TypeError, "pages: expected an mla.PageList, mla.BlockTable or mla.TopK, got tuple"),
    (lambda b: {"pages": b.page_list._replace(indices=b.page_list.indices.short())}, TypeError, "pages.indices: expected dtype int32, got int16"),
    (lambda b: {"pages": b.page_list._replace(indices=[0, 1])}, TypeError, "pages.indices: expected a tensor, got a list or tuple"),
    (lambda b: {"pages": b.page_list._replace(indptr=spaced(b.page_list.indptr))}, ValueError, "pages.indptr: expected a contiguous tensor"),
    (lambda b: {"pages": b.page_list._replace(last_page_len=ints([1]))}, ValueError, "pages.last_page_len: expected shape [4] (batch), got [1]"),
    (lambda b: {"pages": b.block_table._replace(lengths=None)}, TypeError, "pages.lengths: expected a tensor, got None"),
    (lambda b: {"qo_indptr": ints([0, 4])}, ValueError, "qo_indptr: expected shape [5] (batch + 1), got [2]"),
    (lambda b: {"out": randn(4, 16, 512, dtype=torch.float64)}, TypeError, "out: expected dtype bfloat16, float16 or float32, got float64"),
    (lambda b: {"out": randn(3, 16, 512)}, ValueError, "out: expected shape [4, 16, 512] (tokens, heads, latent), got [3, 16, 512]"),
    (lambda b: {"out": randn(1, 16, 512).expand(4, -1, -1)}, ValueError, "out: must have strides that keep its rows apart"),
    (lambda b: {"lse": randn(16, 4, dtype=torch.float32).T}, ValueError, "lse: expected a contiguous tensor"),
    (lambda b: {"sinks": randn(16)}, TypeError, "sinks: expected dtype float32, got bfloat16"),
    (lambda b: {"sm_scale": math.nan}, ValueError, "sm_scale: must be set to a finite value"),
    (lambda b: {"sm_scale": None}, TypeError, "sm_scale: expected a number, got None"),
    (lambda b: {"sm_scale": torch.ones(())}, TypeError, "sm_scale: expected a number, got Tensor"),
    (lambda b: {"causal": "false"}, TypeError, "causal: expected True or False, got str"),
    (lambda b: {"shard": mla.ContextShard(0.5, 2, ints(b.lengths))}, TypeError, "shard.rank: expected an integer, got float"),
    (lambda b: {"logit_cap": -1}, ValueError, "logit_cap: expected None or a positive finite number, got -1"),
    (lambda b: {"num_splits": 0}, ValueError, "num_splits: expected None or 1 to 1024, got 0"),
    (lambda b: {"precision": "quick"}, ValueError, "precision: expected 'accurate' or 'fast', got 'quick'"),
    (lambda b: {"lse_base": 10}, ValueError, "lse_base: expected 'e' or '2', got '10'"),
    (lambda b: {"shard": mla.ContextShard(2, 2, ints(b.lengths))}, ValueError, "shard.rank: must be from 0 to"),
    (lambda b: {"shard": mla.ContextShard(0, 2, ints(b.lengths), 0)}, ValueError, "shard.interleave: must be at least 1"),
    (lambda b: {"window": 0}, ValueError, "window: expected None or 1 to 2^30, got 0"),
    (lambda b: {"window": 1.5}, TypeError, "window: expected None or an integer, got float"),
    (lambda b: {"window": 8, "causal": False}, ValueError, "window: needs the causal mask"),
    (lambda b: {"window": 8, "pages": mla.TopK(ints([[0]] * 4))}, ValueError, "window: expected None with an mla.TopK"),
    (lambda b: {"pages": mla.TopK(ints([[0]] * 4), requests=ints([0] * 4))}, ValueError, "pages.requests: expected None without pages.table"),
    (lambda b: {"shard": 2}, TypeError, "shard: expected an mla.ContextShard, got int"),
    (lambda b: {"num_splits": "4"}, TypeError, "num_splits: expected None or an integer, got str"),
    (lambda b: {"logit_cap": torch.ones(1)}, TypeError, "logit_cap: expected None or a number, got Tensor"),
    (lambda b: {"tile": (64, 16)}, TypeError, "tile: expected an mla.Tile, got tuple"),
    (lambda b: {"tile": mla.Tile(non_temporal=2)}, ValueError, "tile: expected a non_temporal of 0 or 1"),
    (lambda b: {"tile": mla.Tile(rows=-1)}, ValueError, "tile: expected integers that are not negative, got Tile(tokens=0, rows=-1"),
    (lambda b: {"q_scale": "1"}, TypeError, "q_scale: expected a tensor or a number, got str"),
    (lambda b: {"q_scale": math.nan}, ValueError, "q_scale: expected a positive finite float32 value, got nan"),
    (lambda b: {"out": [1]}, TypeError, "out: expected a tensor, got list"),
    (lambda b: {"lse": 1}, TypeError, "lse: expected a tensor, got int"),
    (lambda b: {"pages": b.page_list._replace(indptr=b.page_list.indptr[None])}, ValueError, "pages.indptr: expected shape [batch + 1], got [1, 5]"),
    (lambda b: {"pages": b.block_table._replace(table=None)}, TypeError, "pages.table: expected a tensor, got NoneType"),
    (lambda b: {"cache": mla.Cache(b.rows[:, :0])}, ValueError, "cache: expected a page size of at least 1, got 0"),
]  # fmt: skip


@pytest.mark.parametrize(("fault", "kind", "message"), DECODE_FAULTS, ids=[case[2][:48] for case in DECODE_FAULTS])
def test_decode(fault, kind, message):
    batch = Batch()
    out = torch.full((4, 16, 512), 7, dtype=torch.bfloat16, device=DEVICE)
    with raises(kind, message):
        batch.decode(**{"out": out} | fault(batch))
    assert (out == 7).all()


@pytest.mark.gpu
def test_a_table_on_the_wrong_device():
    batch = Batch()
    with raises(ValueError, "qo_indptr: expected device cuda:0, as q has, got cpu"):
        batch.decode(qo_indptr=batch.qo_indptr.cpu())


def test_sm_scale_has_no_default():
    batch = Batch()
    with raises(TypeError, "sm_scale"):
        mla.decode(batch.q, mla.Cache(batch.rows), batch.page_list)


def test_cache():
    with raises(ValueError, "cache: expected shape [pages, page_size, width], got [8, 1, 1, 576]"):
        mla.Cache(randn(8, 1, 1, 576))
    with raises(ValueError, "got shape [8, 1, 320], which makes latent=512 and rope=-192"):
        mla.Cache(randn(8, 1, 320))
    with raises(TypeError, "cache: expected dtype bfloat16, float16, float8_e4m3fn or float8_e4m3fnuz, got uint8"):
        mla.Cache(randn(8, 1, 656, dtype=torch.uint8))
    with raises(TypeError, "cache: expected dtype uint8, int8 or float8_e4m3fn, got float8_e4m3fnuz"):
        mla.Cache(randn(8, 1, 576, dtype=torch.float8_e4m3fnuz), dtype=torch.float8_e4m3fn)
    with raises(TypeError, "dtype: expected dtype bfloat16, float16, float8_e4m3fn or float8_e4m3fnuz, got uint8"):
        mla.Cache(randn(8, 1, 576, dtype=torch.uint8), dtype=torch.uint8)
    for v4_bytes in (584, 288):
        with raises(ValueError, f"got shape [8, 1, {v4_bytes}]"):
            mla.Cache.ds_v32(randn(8, 1, v4_bytes, dtype=torch.uint8))
    with raises(TypeError, "cache.rope: expected dtype bfloat16, got float16"):
        mla.Cache((randn(8, 1, 512), randn(8, 1, 64).half()))
    with raises(TypeError, "cache: expected dtype uint8, int8 or float8_e4m3fn, got bfloat16"):
        mla.Cache.ds_v32(randn(8, 1, 656))
    with raises(ValueError, "go in one pair: mla.Cache((latent, rope))"):
        mla.Cache(randn(8, 1, 512), randn(8, 1, 64))


@pytest.mark.parametrize("scale", [math.nan, math.inf, 0, -1, 1e39, 1e-50])
def test_a_number_that_can_be_no_scale(scale):
    for make in (
        lambda: mla.Cache(randn(8, 1, 576), scale),
        lambda: mla.Cache.ds_v32(randn(8, 1, 656, dtype=torch.uint8), scale=scale),
        lambda: mla.quantize(randn(8), torch.float8_e4m3fn, scale=scale),
    ):
        with raises(ValueError, f"scale: expected a positive finite float32 value, got {scale}"):
            make()


def test_block_formats_refuse_other_encodings_and_block_sizes():
    def rows(width, dtype=torch.uint8):
        return torch.empty(8, 1, width, dtype=dtype, device=DEVICE)

    scales, rope = rows(4, torch.float32), rows(64, torch.bfloat16)
    for fnuz in (rows(656, torch.float8_e4m3fnuz), (rows(512, torch.float8_e4m3fnuz), scales, rope)):
        with raises(TypeError, "cache: expected dtype uint8, int8 or float8_e4m3fn, got float8_e4m3fnuz"):
            mla.Cache.ds_v32(fnuz)
    with raises(
        ValueError, "cache.block_scales: expected 4 scales a row, one for each 128 values, got shape [8, 1, 8]"
    ):
        mla.Cache.ds_v32((rows(512), rows(8, torch.float32), rope))
    with raises(ValueError, "latent: expected 512, got 256"):
        mla.Cache.ds_v32((rows(512), scales, rope), latent=256)
    with raises(TypeError, "cache: expected dtype uint8, int8 or float4_e2m1fn_x2, got float8_e4m3fn"):
        mla.Cache.mxfp4(rows(288, torch.float8_e4m3fn), rows(18))
    with raises(TypeError, "cache.block_scales: expected dtype uint8, int8 or float8_e8m0fnu, got float8_e4m3fn"):
        mla.Cache.mxfp4(rows(288), rows(36, torch.float8_e4m3fn))  # NVFP4


def test_too_few_mxfp4_scales():
    cache = mla.Cache.mxfp4(randn(25, 16, 288, dtype=torch.uint8), randn(25, 16, 16, dtype=torch.uint8))
    with raises(ValueError, "cache.block_scales: expected 18 scales a row, got shape [25, 16, 16]"):
        Batch().decode(cache=cache)


def sevens(*shape, dtype=torch.bfloat16):
    return torch.full(shape, 7.0, device=DEVICE).to(dtype)


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def rotary(**changes):
    return {"rotary": mla.Rotary(ints([0, 1, 2]), floats(4, 32), floats(4, 32), "halves")._replace(**changes)}


APPEND_FAULTS = [
    (lambda: {"cache": None}, TypeError, "cache: expected an mla.Cache, got NoneType"),
    (lambda: {"cache": mla.Cache(randn(1, 4, 576).expand(2, -1, -1))}, ValueError, "cache.latent: must have strides that keep its rows apart"),
    (lambda: {"latent": randn(3, 1, 512)}, ValueError, "latent: expected shape [tokens, latent], got [3, 1, 512]"),
    (lambda: {"latent": randn(3, 576)}, ValueError, "latent: expected shape [*, 512] (tokens, latent), got [3, 576]"),
    (lambda: {"latent": randn(3, 512).double()}, TypeError, "latent: expected dtype bfloat16, float16 or float32, got float64"),
    (lambda: {"latent": spaced(randn(3, 512))}, ValueError, "latent: expected a contiguous last dimension"),
    (lambda: {"rope": None}, TypeError, "rope: expected a tensor, got None"),
    (lambda: {"rope": randn(2, 64)}, ValueError, "rope: expected shape [3, 64] (tokens, rope), got [2, 64]"),
    (lambda: {"rope": floats(3, 64)}, TypeError, "rope: expected dtype bfloat16, got float32"),
    (lambda: {"slots": ints([0, 1])}, ValueError, "slots: expected shape [3] (tokens), got [2]"),
    (lambda: {"slots": randn(3)}, TypeError, "slots: expected dtype int32 or int64, got bfloat16"),
    (lambda: {"slots": [0, 1, 2]}, TypeError, "slots: expected a tensor"),
    (lambda: {"rotary": floats(4, 64)}, TypeError, "rotary: expected an mla.Rotary, got Tensor"),
    (lambda: rotary(pairing="neox"), ValueError, "rotary.pairing: expected 'interleaved' or 'halves', got 'neox'"),
    (lambda: rotary(positions=None), TypeError, "rotary.positions: expected a tensor, got NoneType"),
    (lambda: rotary(positions=ints([0])), ValueError, "rotary.positions: expected shape [3] (tokens), got [1]"),
    (lambda: rotary(cos=floats(4, 32).double()), TypeError, "rotary.cos: expected dtype float32, got float64"),
    (lambda: rotary(cos=randn(4, 32)), TypeError, "rotary.sin: expected dtype bfloat16, got float32"),
    (lambda: rotary(cos=randn(4, 32), sin=randn(3, 32)), ValueError, "rotary.sin: expected shape [4, 32] (as rotary.cos), got [3, 32]"),
    (lambda: rotary(cos=randn(4, 32), sin=randn(4, 32), positions=randn(3)), TypeError, "rotary.positions: expected dtype int32 or int64, got bfloat16"),
    (lambda: rotary(cos=floats(4, 64)), ValueError, "rotary.cos: expected shape [*, 32] (positions, rope / 2), got [4, 64]"),
    (lambda: rotary(sin=floats(3, 32)), ValueError, "rotary.sin: expected shape [4, 32] (positions, rope / 2), got [3, 32]"),
]  # fmt: skip

MERGE_FAULTS = [
    (lambda: {"outs": []}, ValueError, "outs: expected at least one part, got none"),
    (lambda: {"outs": [randn(3, 16, 512), randn(2, 16, 512)]}, ValueError, "outs[1]: expected shape [3, 16, 512] (as outs[0]), got [2, 16, 512]"),
    (lambda: {"lses": [floats(3, 16), randn(3, 16)]}, TypeError, "lses[1]: expected dtype float32, got bfloat16"),
    (lambda: {"sinks": floats(8)}, ValueError, "sinks: expected shape [16] (heads), got [8]"),
    (lambda: {"outs": randn(3, 16, 512)}, ValueError, "outs: expected shape [parts, tokens, heads, width], got [3, 16, 512]"),
    (lambda: {"outs": randn(2, 3, 16, 512).double()}, TypeError, "outs: expected dtype bfloat16, float16 or float32, got float64"),
    (lambda: {"outs": spaced(randn(2, 3, 16, 512))}, ValueError, "outs: expected a contiguous last dimension"),
    (lambda: {"lses": floats(2, 16, 3)}, ValueError, "lses: expected shape [2, 3, 16] (parts, tokens, heads), got [2, 16, 3]"),
    (lambda: {"lses": randn(2, 3, 16)}, TypeError, "lses: expected dtype float32, got bfloat16"),
    (lambda: {"lses": None}, TypeError, "lses: expected a tensor, got None"),
    (lambda: {"lse_base": "10"}, ValueError, "lse_base: expected 'e' or '2', got '10'"),
    (lambda: {"out": floats(3, 16, 512)}, TypeError, "out: expected dtype bfloat16, got float32"),
    (lambda: {"out": randn(3, 16, 256)}, ValueError, "out: expected shape [3, 16, 512] (tokens, heads, width), got [3, 16, 256]"),
]  # fmt: skip

QUANTIZE_FAULTS = [
    (lambda: {"input": 1.0}, TypeError, "input: expected a tensor, got float"),
    (lambda: {"input": randn(8, 4).T}, ValueError, "input: expected a contiguous tensor"),
    (lambda: {"input": randn(4, 8).int()}, TypeError, "input: expected dtype bfloat16, float16 or float32, got int32"),
    (lambda: {"dtype": torch.float8_e5m2}, TypeError, "dtype: expected dtype float8_e4m3fn or float8_e4m3fnuz, got float8_e5m2"),
    (lambda: {"dtype": torch.float8_e4m3fnuz}, TypeError, "out: expected dtype float8_e4m3fnuz, got float8_e4m3fn"),
    (lambda: {"input": randn(4)}, ValueError, "out: expected shape [4] (as input), got [4, 8]"),
    (lambda: {"input": randn(8, 4)}, ValueError, "out: expected shape [8, 4] (as input), got [4, 8]"),
    (lambda: {"scale": floats(4)}, ValueError, "scale: expected one value, got shape [4]"),
    (lambda: {"scale": randn(1)}, TypeError, "scale: expected dtype float32, got bfloat16"),
]  # fmt: skip


def over(faults):
    return pytest.mark.parametrize(("fault", "kind", "message"), faults, ids=[case[2][:48] for case in faults])


@over(APPEND_FAULTS)
def test_append(fault, kind, message):
    rows = sevens(2, 4, 576)
    sound = {"cache": mla.Cache(rows), "latent": randn(3, 512), "rope": randn(3, 64), "slots": ints([0, 1, 2])}
    with raises(kind, message):
        mla.append(**sound | fault())
    assert (rows == 7).all()


@over(MERGE_FAULTS)
def test_merge(fault, kind, message):
    out = sevens(3, 16, 512)
    with raises(kind, message):
        mla.merge(**{"outs": randn(2, 3, 16, 512), "lses": floats(2, 3, 16), "out": out} | fault())
    assert (out == 7).all()


@over(QUANTIZE_FAULTS)
def test_quantize(fault, kind, message):
    out = sevens(4, 8, dtype=torch.float8_e4m3fn)
    with raises(kind, message):
        mla.quantize(**{"input": randn(4, 8), "dtype": out.dtype, "out": out} | fault())
    assert (out.float() == 7).all()


def test_validate_refuses_what_decode_refuses():
    batch, tried = Batch(), 0
    sound = {"q": batch.q, "cache": mla.Cache(batch.rows), "pages": batch.page_list}
    sound |= dict.fromkeys(["qo_indptr", "num_splits", "shard", "window"])
    for fault, kind, message in DECODE_FAULTS:
        if (changes := fault(batch)).keys() <= sound.keys():
            tried += 1
            with raises(kind, message):
                mla.validate(**sound | changes)
    assert tried > 20
