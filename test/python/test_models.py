"""The caches and lists of recent models, laid out as their engines do it."""

import pytest
import torch
from reference import DEVICE, assert_close, attend, ds_v32_rows, ds_v32_values, ints, randn

import mla
from mla.compat.flash_mla import flash_mla_with_kvcache

SM_SCALE = 512**-0.5
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def under_powers_of_two(values, block, dtype=FN):
    """The codes and E8M0 scales, as bytes, and what they stand for."""
    blocks = values.float().unflatten(-1, (-1, block))
    exponents = (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4).double() / (448 if dtype == FN else 224)).log2()
    scales = exponents.ceil().exp2().float()
    codes = (blocks / scales).to(dtype)
    stored = (codes.float() * scales).flatten(-2)
    return as_bytes(codes.flatten(-2)), (exponents[..., 0].ceil() + 127).to(torch.uint8), stored


def v4_parts(values, dtype=FN):
    codes, scales, stored = under_powers_of_two(values[..., :448], 64, dtype)
    tail = values[..., 448:]
    return (
        torch.cat([codes, as_bytes(tail)], -1),
        torch.nn.functional.pad(scales, (0, 1)),
        torch.cat([stored, tail], -1),
    )


def v41_fp4_parts(values):
    blocks = values.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True).double() / 6).clamp(2**-9, 448).float().to(FN)
    magnitudes = torch.tensor(E2M1, device=DEVICE)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7], device=DEVICE)  # argmin gives a tie to the first
    codes = even_first[((blocks / scales.float()).abs()[..., None] - magnitudes[even_first]).abs().argmin(-1)]
    stored = (magnitudes[codes].copysign(blocks) * scales.float()).flatten(-2)
    nibbles = (codes + 8 * blocks.signbit()).flatten(-2).to(torch.uint8)
    return nibbles[..., ::2] + 16 * nibbles[..., 1::2], as_bytes(scales[..., 0]), stored


def rows_then_scales(parts, alignment):
    """A pool [pages, bytes] whose pages hold each part in turn, and views of those."""
    pages, page_size = parts[0].shape[:2]
    used = torch.cat([as_bytes(part).flatten(1) for part in parts], 1)
    pool = torch.full((pages, -(-used.shape[1] // alignment) * alignment), 0xFF, dtype=torch.uint8, device=DEVICE)
    pool[:, : used.shape[1]] = used
    pieces = pool[:, : used.shape[1]].split([as_bytes(part)[0].numel() for part in parts], 1)
    return pool, [piece.unflatten(1, (page_size, -1)) for piece in pieces]


def v4(values, dtype=FN):
    *parts, stored = v4_parts(values, dtype)
    pool, _ = rows_then_scales(parts, 576)
    rows = pool[:, : 584 * values.shape[1]].unflatten(1, (-1, 584))
    return pool, mla.Cache.ds_v4(rows, dtype=dtype), stored


def v41(values, *, four_bits=False, earlier=False):
    *parts, stored = v41_fp4_parts(values) if four_bits else under_powers_of_two(values, 32)
    pool, rows = rows_then_scales(parts, parts[0].shape[2]) if earlier else (torch.cat(parts, -1),) * 2
    return pool, (mla.Cache.ds_v41_fp4 if four_bits else mla.Cache.ds_v41)(rows), stored


# From [pages, page_size, 512] values to the pool's bytes, the cache, and the values that it stands for.
LAYOUTS = {
    "v4": v4,
    "v4_fnuz": lambda values: v4(values, FNUZ),
    "v41": v41,
    "v41_earlier": lambda values: v41(values, earlier=True),
    "v41_fp4": lambda values: v41(values, four_bits=True),
    "v41_fp4_earlier": lambda values: v41(values, four_bits=True, earlier=True),
}


def uneven(*shape, spread=1):
    """Each 16 values have a size of their own."""
    sizes = torch.randint(-spread, spread + 1, (*shape, 32), device=DEVICE).float().exp2()
    return (randn(*shape, 512) * sizes.repeat_interleave(16, -1)).bfloat16()


def check_lists(q, cache, pages, values, lists, sinks=None):
    """`lists` are the rows of `values` that each query token should see."""
    mla.validate(q, cache, pages)
    out, lse = mla.decode(q, cache, pages, sm_scale=SM_SCALE, sinks=sinks, return_lse=True)
    for i, own in enumerate(lists):
        seen = values.flatten(0, 1)[own[own >= 0]]
        wanted, wanted_lse = attend(q[i : i + 1], seen, SM_SCALE, causal=False, sinks=sinks)
        assert_close(out[i : i + 1], wanted, lse[i : i + 1], wanted_lse)


def random_lists(tokens, k, count):
    lists = torch.stack([torch.randperm(count, device=DEVICE)[:k] for _ in range(tokens)]).int()
    lists[:, 1::7] = -1
    return lists


@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_writes_the_engines_bytes_and_gather_reads_them_back(layout):
    values = uneven(5, 2, spread=20)
    values[0, 0], values[1, 0, :64] = 0, 1.75
    wanted, _, stored = LAYOUTS[layout](values)
    pool, cache, _ = LAYOUTS[layout](uneven(5, 2))
    slots = torch.randperm(10, device=DEVICE)
    new = values.flatten(0, 1)[slots]
    mla.append(cache, new[:, :448], new[:, 448:], slots)
    assert torch.equal(pool, wanted)
    assert torch.equal(mla.gather(cache, slots).float(), stored.flatten(0, 1)[slots])


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "v4_fnuz"])
def test_the_value_is_the_whole_row(layout):
    _, cache, stored = LAYOUTS[layout](uneven(100, 2))
    slots, lengths = random_lists(3, 150, 200), [150, 0, 67]
    lists = [own[:length].clone() for own, length in zip(slots, lengths, strict=True)]
    slots[1], slots[2, 67:] = 1 << 30, -5
    sinks = torch.linspace(-2, 6, 8, device=DEVICE)
    check_lists(randn(3, 8, 512), cache, mla.TopK(slots, ints(lengths)), stored, lists, sinks)


def test_append_turns_the_last_64_values_of_a_v4_row():
    new, angles = uneven(2), torch.randn(2, 32, device=DEVICE)
    _, cache, _ = v4(uneven(1, 2))
    rotary = mla.Rotary(ints([0, 1]), angles.cos(), angles.sin(), "interleaved")
    mla.append(cache, new[:, :448], new[:, 448:], ints([0, 1]), rotary=rotary)
    got, given = (
        torch.view_as_complex(x[:, 448:].float().view(2, 32, 2)) for x in (mla.gather(cache, ints([0, 1])), new)
    )
    torch.testing.assert_close(got, given * torch.polar(torch.ones_like(angles), angles), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_positions_go_through_a_block_table(index_type):
    _, cache, stored = v4(uneven(100, 2))
    table, requests = torch.randperm(100, device=DEVICE).view(2, 50)[:, :40], ints([1, 1, 0, -1])
    positions, lengths = random_lists(4, 70, 80), ints([70, 33, 70, 0])
    slots = (table[requests].gather(1, positions.clamp(min=0).long() // 2) * 2 + positions % 2).where(
        positions >= 0, -1
    )
    pages = mla.TopK(*(part.to(index_type) for part in (positions, lengths, table, requests)))
    q = randn(4, 8, 512)
    check_lists(q, cache, pages, stored, [own[:length] for own, length in zip(slots, lengths, strict=True)])
    pages.slots[2, 3] = 80
    with pytest.raises(ValueError, match=r"pages.slots\[143\] of request 2: must be -1 or lie within pages.table"):
        mla.validate(q, cache, pages)
    with pytest.raises(ValueError, match=r"pages.requests: must be given unless the table has a row for each"):
        mla.validate(q, cache, pages._replace(requests=None))
    with pytest.raises(ValueError, match=r"pages.lengths: expected shape \[4\] \(tokens\), got \[2\]"):
        mla.validate(q, cache, pages._replace(lengths=lengths[:2]))


def test_a_v4_step_compiles_to_one_graph():
    def step(q, rows, new, slots, table):
        cache = mla.Cache.ds_v4(rows)
        mla.append(cache, new[:, :448], new[:, 448:], slots)
        pages = mla.TopK(torch.zeros_like(table), torch.ones_like(slots), table)
        return mla.decode(q, cache, pages, sm_scale=SM_SCALE), mla.gather(cache, slots)

    rows, new = torch.zeros(3, 2, 584, dtype=torch.uint8, device=DEVICE), uneven(2)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    out, gathered = compiled(randn(2, 8, 512), rows, new, ints([4, 2]), ints([[2], [1]]))
    assert torch.equal(gathered.float(), v4_parts(new)[2])
    assert torch.equal(out, gathered[:, None].expand_as(out))


def test_aiters_three_buffer_pages_are_views():
    rows = ds_v32_rows(randn(3, 64, 576))
    pool, _ = rows_then_scales(rows.split([512, 16, 128], -1), 16)
    codes, scales, rope = (part.unflatten(1, (64, -1)) for part in pool.split([64 * 512, 64 * 16, 64 * 128], 1))
    cache = mla.Cache.ds_v32((codes, scales.view(torch.float32), rope.view(torch.bfloat16)))
    slots = random_lists(2, 100, 192)
    check_lists(randn(2, 16, 576), cache, mla.TopK(slots), ds_v32_values(rows), slots)


@pytest.mark.parametrize("row_stride", [528, 656])
def test_glm_flashs_rows_are_views(row_stride):
    rows = ds_v32_rows(randn(3, 64, 576))
    values = ds_v32_values(rows)[..., :512]
    rows[..., 528:] = 0xFF
    pool = rows[..., :row_stride].contiguous()
    slots = random_lists(2, 100, 192)
    check_lists(randn(2, 16, 512), mla.Cache.ds_v32(pool[..., :528]), mla.TopK(slots), values, slots)


def test_gather_scales_and_marks_slots_outside_the_pool():
    rows, wide = randn(4, 4, 576, dtype=FN), torch.full((5, 640), 7.0, device=DEVICE)
    out = mla.gather(mla.Cache(rows, 0.3), ints([15, -1, 0, 16, -2]), out=wide[:, :576])
    assert torch.equal(out[[0, 2]], rows.float().view(16, 576)[[15, 0]] * 0.3)
    assert torch.equal(out[1], torch.zeros_like(out[1]))
    assert out[3:].isnan().all()
    assert (wide[:, 576:] == 7).all()


def blank(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def gather_v4(rows, slots=(0, 1), **options):
    return mla.gather(mla.Cache.ds_v4(rows), ints(slots), **options)


FAULTS = [
    (lambda: mla.Cache.ds_v4(blank(2, 2, 528)), ValueError, r"\[pages, page_size, 584\], got \[2, 2, 528\]"),
    (lambda: mla.Cache.ds_v4(blank(2, 2, 584), dtype=torch.uint8), TypeError, "dtype: expected dtype float8_e4m3fn or"),
    (lambda: mla.Cache.ds_v4(blank(2, 2, 584, dtype=FNUZ)), TypeError, "uint8, int8 or float8_e4m3fn,"),
    (lambda: mla.Cache.ds_v41(blank(2, 2, 288)), ValueError, r"cache: expected shape \[pages, page_size, 528\]"),
    (lambda: mla.Cache.ds_v41_fp4((blank(2, 2, 256), blank(2, 2, 16))), ValueError, r"block_scales: .* 32\]"),
    (lambda: gather_v4(blank(2, 1, 584)), ValueError, "pages that are a multiple of 16 bytes apart"),
    (lambda: gather_v4(blank(2, 2, 592)[..., :584]), ValueError, "cache: expected contiguous pages"),
    (lambda: gather_v4(blank(2, 2, 584), [[0]]), ValueError, r"slots: expected shape \[tokens\], got \[1, 1\]"),
    (lambda: gather_v4(blank(2, 2, 584), out=randn(2, 576)), ValueError, r"out: expected shape \[2, 512\]"),
    (lambda: gather_v4(blank(2, 2, 584), out=randn(1, 512).expand(2, -1)), ValueError, "do not overlap"),
    (lambda: gather_v4(blank(2, 2, 584), out=blank(2, 512)), TypeError, "out: expected dtype bfloat16, "),
    (lambda: mla.append(mla.Cache.ds_v4(blank(2, 2, 584)), randn(1, 512), None, ints([0])), ValueError, "448"),
]


@pytest.mark.parametrize(("fault", "kind", "message"), FAULTS, ids=[case[2][:40] for case in FAULTS])
def test_refusals(fault, kind, message):
    with pytest.raises(kind, match=message):
        fault()


def two_caches(first, second):
    """Three query tokens: with both lists, with the first alone, and with neither."""
    (_, window, recent), (_, compressed, old) = LAYOUTS[first](uneven(4, 32)), LAYOUTS[second](uneven(100, 2))
    lists = mla.TopK(random_lists(3, 128, 128), ints([128, 5, 0])), mla.TopK(random_lists(3, 90, 200), ints([77, 0, 0]))
    q, sinks = randn(3, 8, 512), torch.linspace(-2, 6, 8, device=DEVICE)
    wanted = []
    for i in range(3):
        slots = [pages.slots[i, : pages.lengths[i]] for pages in lists]
        seen = [rows.flatten(0, 1)[own[own >= 0]] for rows, own in zip((recent, old), slots, strict=True)]
        wanted.append(attend(q[i, None], torch.cat(seen), SM_SCALE, causal=False, sinks=sinks))
    return q, (window, lists[0]), (compressed, lists[1]), sinks, *map(torch.cat, zip(*wanted, strict=True))


@pytest.mark.parametrize(("first", "second"), [("v4", "v4"), ("v41", "v41_fp4"), ("v4", "v41")])
def test_one_softmax_spans_two_caches(first, second, monkeypatch):
    q, window, extra, sinks, wanted, wanted_lse = two_caches(first, second)
    if (first, second) != ("v4", "v41"):  # which no model has, and no kernel reads together
        monkeypatch.delattr("mla._ops.merge")
    mla.validate(q, *window, extra=extra)
    out, lse = mla.decode(q, *window, extra=extra, sm_scale=SM_SCALE, sinks=sinks, return_lse=True)
    assert out.dtype == q.dtype
    assert_close(out, wanted, lse, wanted_lse)

    def step(q, out):
        return mla.decode(q, *window, extra=extra, sm_scale=SM_SCALE, sinks=sinks, out=out)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, torch.empty_like(out)), out)
    extra[1].slots[0, 4] = 200
    with pytest.raises(ValueError, match=r"pages.slots\[4\] of request 0: must be -1 or name a row"):
        mla.validate(q, *window, extra=extra)


def test_a_second_cache_that_does_not_suit_is_refused():
    q, window, extra, *_ = two_caches("v4", "v4")
    with pytest.raises(TypeError, match=r"extra: expected an \(mla.Cache, pages\) pair, got Cache"):
        mla.decode(q, *window, extra=extra[0], sm_scale=SM_SCALE)
    with pytest.raises(ValueError, match=r"extra: .* \(512, 0\), got \(512, 64\)"):
        mla.decode(q, *window, extra=(mla.Cache(randn(1, 1, 576)), extra[1]), sm_scale=SM_SCALE)
    with pytest.raises(ValueError, match=r"extra.pages.slots: expected shape \[3, \*\]"):
        mla.decode(q, *window, extra=(extra[0], mla.TopK(extra[1].slots[:2])), sm_scale=SM_SCALE)
    with pytest.raises(ValueError, match="shard: expected None with extra"):
        mla.decode(q, *window, extra=extra, sm_scale=SM_SCALE, shard=mla.ContextShard(0, 2, ints([1, 1, 1])))


def test_two_caches_may_have_different_scales():
    q, (window, near), (compressed, far), *_ = two_caches("v4", "v4")
    doubled = mla.Cache.ds_v4(compressed._tensors[0], scale=2.0)
    near.lengths.zero_()
    out = mla.decode(q, window, near, extra=(doubled, far), sm_scale=SM_SCALE)
    seen = mla.gather(doubled, far.slots[0, :77][far.slots[0, :77] >= 0])
    assert_close(out[:1], attend(q[:1], seen, SM_SCALE, causal=False)[0])


@pytest.mark.parametrize(("groups", "block"), [(2, 128), (1, 32)])
def test_the_output_is_turned_back_and_quantised_for_the_projection(groups, block):
    # Quarter turns are exact, so the bytes are too.
    values, quarters = uneven(5, 4, spread=9), torch.randint(4, (7, 32), device=DEVICE)
    turns = torch.tensor([1, 1j, -1, -1j], device=DEVICE)[quarters]
    table, positions = torch.cat([turns.real, turns.imag], 1), ints([6, 0, 3, 3, 1])
    turned = torch.view_as_complex(values[..., 448:].float().unflatten(2, (32, 2))) * turns[positions, None]
    given = torch.cat([values[..., :448], torch.view_as_real(turned).flatten(2).bfloat16()], 2)
    wanted_codes, wanted_scales, _ = under_powers_of_two(values.view(5, groups, -1), block)

    def step(given):
        rotary = mla.Rotary(positions, table[:, :32], table[:, 32:], "interleaved")
        return mla.quantize_output(given, rotary, groups=groups, block=block)

    for call in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        codes, scales = call(given)
        assert torch.equal(as_bytes(codes), wanted_codes)
        assert torch.equal(scales, (wanted_scales.float() - 127).exp2())
        assert codes.transpose(0, 1).is_contiguous()
        assert scales.stride()[::2] == (1, 8)


def test_quantize_output_refuses_what_does_not_suit():
    values = uneven(2, 4)
    for options, message in [
        ({"groups": 3}, "groups: expected a divisor of the 4 heads, got 3"),
        ({"block": 64}, "block: expected 32 or 128, got 64"),
        ({"out": blank(2, 4, 512, dtype=FN)}, r"out: expected shape \[2, 1, 2048\]"),
        ({"scales": torch.zeros(1, device=DEVICE).expand(2, 1, 16)}, "scales: must have strides that keep"),
    ]:
        with pytest.raises(ValueError, match=message):
            mla.quantize_output(values, None, **options)


def test_flash_mlas_call_for_v4():
    q, (window, near), (compressed, far), sinks, wanted, wanted_lse = two_caches("v4", "v4")
    pools = [cache._tensors[0].unsqueeze(2) for cache in (window, compressed)]
    into = torch.empty_like(q)[:, None]
    out, lse = flash_mla_with_kvcache(
        *(q[:, None], pools[0], None, None, 512, None, None, SM_SCALE, False, True),
        *(near.slots[:, None], sinks, pools[1], far.slots[:, None], near.lengths, far.lengths, into),
    )
    assert out is into
    assert_close(out[:, 0], wanted, lse[..., 0], wanted_lse.nan_to_num(neginf=torch.inf))
