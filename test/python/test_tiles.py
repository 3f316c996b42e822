"""A compiled library holds one tile, so Python chooses it. It must choose as the headers do."""

import itertools
import subprocess

import torch

import mla
from mla import _configs, _jit, _ops

# The simulator's headers let a host compiler read the GPU's dispatch.
PROGRAM = """
#include <iostream>
#include <mla/device/dispatch.hpp>
using namespace mla;

template <class Cache, class Paging>
struct config : default_config { using cache = Cache; using paging = Paging; };

template <class Cache, class Paging>
void choose(Paging pages, int hopper, int units, int batch, int tokens, int heads, int invariant) {
  decode_args<config<Cache, Paging>> args{.batch = batch, .tokens = tokens, .heads = heads, .pages = pages};
  args.cache.page_size = 16;
  args.batch_invariant = invariant;
  std::cout << (hopper ? detail::rows_for_table<detail::target::sm_90a>(args, units)
                       : detail::rows_for_table<detail::target::gfx942>(args, units)) << ' ';
}

template <class... Cache>
void choose_for_each(int hopper, int units, int batch, int queries, int heads, int invariant, int width) {
  const int tokens = batch * queries;
  (choose<Cache>(page_list{.index_count = batch * width}, hopper, units, batch, tokens, heads, invariant), ...);
  (choose<Cache>(block_table{.width = width}, hopper, units, batch, tokens, heads, invariant), ...);
  (choose<Cache>(top_k{.k = width}, hopper, units, tokens, tokens, heads, invariant), ...);
}

int main() {
  for (int n[7]; std::cin >> n[0] >> n[1] >> n[2] >> n[3] >> n[4] >> n[5] >> n[6];)
    choose_for_each<bf16, fp8_e4m3fn, fp8_e4m3fnuz, mxfp4, ds_v32>(n[0], n[1], n[2], n[3], n[4], n[5], n[6]);
}
"""

# Whether it is Hopper; CUs; batch; query tokens a request; heads; batch invariance; entries a request.
# With one CU and 64 rows, the last two lists step over each threshold one token at a time.
CASES = [
    *itertools.product((0, 1), (132,), (1, 5), (1, 3), (8, 20, 128), (0, 1), (1, 200, 900, 4000, 30000)),
    *itertools.product((1,), (1,), (1,), (1,), (64,), (0,), (6, 7, 8, 9, 37, 38, 96, 97, 128, 129, 600, 601)),
    *itertools.product((0,), (1,), (1,), (1,), (64,), (0,), (2, 3, 32, 33)),
]


def blank(*shape, dtype=torch.uint8):
    return torch.empty((), dtype=dtype).expand(shape)


def test_python_chooses_the_tile_that_the_headers_do(root, tmp_path, monkeypatch):
    flags = ["-std=c++20", "-DMLA_SIMULATOR", "-D__gfx942__", f"-I{root}/test/sim/include", f"-I{root}/include"]
    subprocess.run(["c++", *flags, "-xc++", "-", "-o", tmp_path / "choose"], input=PROGRAM, text=True, check=True)
    lines = "\n".join(" ".join(map(str, case)) for case in CASES)
    wanted = map(int, subprocess.check_output(tmp_path / "choose", input=lines, text=True).split())

    chosen = []
    monkeypatch.setattr(_ops, "decode_kernel", _ops.decode_kernel.__wrapped__)
    monkeypatch.setattr(_ops, "_load", lambda config: lambda *_: chosen.append(config.tile[1]))
    plain = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    caches = [mla.Cache(blank(1, 16, 576, dtype=dtype)) for dtype in plain]
    caches += [mla.Cache.mxfp4(blank(1, 16, 288), blank(1, 16, 18)), mla.Cache.ds_v32(blank(1, 16, 656))]
    for case in CASES:
        hopper, units, batch, queries, heads, invariant, width = case
        monkeypatch.setattr(_jit, "target_of", lambda _, hopper=hopper: "sm_90a" if hopper else "gfx942")
        monkeypatch.setattr(_jit, "compute_units", lambda _, units=units: units)
        q = blank(batch * queries, heads, 576, dtype=torch.bfloat16)
        tables = [
            mla.PageList(blank(batch + 1), blank(batch * width)),
            mla.BlockTable(blank(batch, width), blank(batch)),
            mla.TopK(blank(batch * queries, width)),
        ]
        for pages, cache in itertools.product(tables, caches):
            mla.decode(q, cache, pages, sm_scale=1, batch_invariant=invariant)
            mla.validate(q, cache, pages, batch_invariant=invariant)  # goes the way of a traced call
            assert chosen[-2:] == [_configs.tile_rows(next(wanted))] * 2, (case, type(pages), cache.format)
    assert set(chosen) == {16, 32, 64}
