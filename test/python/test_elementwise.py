"""mla.append, mla.merge and mla.quantize."""

import math

import pytest
import torch
from reference import DEVICE, assert_close, ds_v32_values, ints, mxfp4_values, randn

import mla

SLOTS = [9, -1, 2, 15]
WRITTEN, KEPT = [0, 2, 3], [9, 2, 15]  # the tokens that have a slot, and their slots


def zeros(width, dtype):
    return torch.zeros(4, 4, width, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_append_writes_its_slots_and_no_other(index_type):
    new, latent, rope = randn(4, 576), zeros(512, torch.bfloat16), zeros(64, torch.bfloat16)
    mla.append(mla.Cache((latent, rope)), new[:, :512], new[:, 512:], ints(SLOTS).to(index_type))
    wanted = torch.zeros(16, 576, dtype=torch.bfloat16, device=DEVICE)
    wanted[KEPT] = new[WRITTEN]
    assert torch.equal(torch.cat([latent, rope], -1).view(16, 576), wanted)


def test_append_quantises_by_the_scale():
    new, rows = randn(4, 576), zeros(576, torch.float8_e4m3fn)
    mla.append(mla.Cache(rows, 0.25), new[:, :512], new[:, 512:], ints(SLOTS))
    assert torch.equal(rows.float().view(16, 576)[KEPT], (new[WRITTEN] * 4).to(rows.dtype).float())


def test_append_to_mxfp4():
    codes, scales = zeros(288, torch.uint8), zeros(18, torch.uint8)
    exact = torch.randint(256, (4, 288), dtype=torch.uint8, device=DEVICE)
    new = mxfp4_values(exact, torch.randint(120, 130, (4, 18), device=DEVICE)).bfloat16()
    mla.append(mla.Cache.mxfp4(codes, scales), new[:, :512], new[:, 512:], ints(SLOTS))
    assert torch.equal(mxfp4_values(codes, scales).view(16, 576)[KEPT], new[WRITTEN].double())


def test_append_to_ds_v32():
    new, rows = randn(4, 576), zeros(656, torch.uint8)
    mla.append(mla.Cache.ds_v32(rows), new[:, :512], new[:, 512:], ints(SLOTS))
    stored = ds_v32_values(rows).view(16, 576)[KEPT]
    torch.testing.assert_close(stored, new[WRITTEN].double(), rtol=2**-4, atol=2**-15)
    assert torch.equal(stored[:, 512:], new[WRITTEN, 512:].double())


def test_narrow_ds_v32_rows_are_padded_after_their_scales():
    new, rows = randn(4, 320), zeros(400, torch.uint8)
    mla.append(mla.Cache.ds_v32(rows, latent=256), new[:, :256], new[:, 256:], ints(SLOTS))
    codes, scales, padding, rope = rows.view(16, 400)[KEPT].split([256, 8, 8, 128], -1)
    latent = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    torch.testing.assert_close(latent, new[WRITTEN, :256].float(), rtol=2**-4, atol=2**-15)
    assert torch.equal(rope.view(torch.bfloat16), new[WRITTEN, 256:])
    assert not padding.any()


@pytest.mark.parametrize(
    ("pairing", "x", "y"), [("interleaved", slice(0, 64, 2), slice(1, 64, 2)), ("halves", slice(32), slice(32, 64))]
)
def test_append_turns_the_rope_part(pairing, x, y):
    new, rows, positions = randn(4, 576), zeros(576, torch.bfloat16), torch.tensor([5, 0, 1, 7], device=DEVICE)
    angles = torch.randn(8, 32, device=DEVICE)
    cos, sin = torch.cat([angles.cos(), angles.sin()], -1).chunk(2, -1)
    rotary = mla.Rotary(positions, cos, sin, pairing)
    mla.append(mla.Cache(rows), new[:, :512], new[:, 512:], ints(SLOTS), rotary=rotary)
    rope, stored = new[:, 512:].float(), rows.view(16, 576)[KEPT, 512:].float()
    turned = torch.complex(rope[:, x], rope[:, y]) * torch.complex(cos, sin)[positions]
    torch.testing.assert_close(torch.complex(stored[:, x], stored[:, y]), turned[WRITTEN], rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(("base", "unit"), [("e", 1), ("2", math.log(2))])
def test_merge_weighs_parts_by_their_lse_and_skips_empty_ones(base, unit):
    outs, lses = randn(3, 5, 16, 512), randn(5, 3, 16, dtype=torch.float32).transpose(0, 1)
    lses[1, :2], lses[:, 4] = -math.inf, -math.inf
    wanted = (lses.double().softmax(0).nan_to_num()[..., None] * outs).sum(0)
    outs[1, :2] = math.nan
    out, lse = mla.merge(outs, lses / unit, lse_base=base)
    assert_close(out, wanted, lse * unit, lses.logsumexp(0))


@pytest.mark.parametrize("count", [1000, 1 << 20])
def test_dynamic_quantisation_reaches_the_largest_code(count):
    values = randn(count)
    values[count // 3] = -7
    codes, scale = mla.quantize(values, torch.float8_e4m3fn)
    assert scale.item() == 7 / 448
    assert torch.equal(codes.float(), (values.float() * 64).to(codes.dtype).float())


def test_static_quantisation_saturates():
    values = torch.tensor([-1e-9, 1, 1000], dtype=torch.bfloat16, device=DEVICE)
    out = torch.empty(3, dtype=torch.float8_e4m3fn, device=DEVICE)
    assert mla.quantize(values, out.dtype, scale=0.5, out=out)[0] is out
    assert out.float().tolist() == [0, 2, 448]
