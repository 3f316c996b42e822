"""The names and signatures that users' programs rely on. Add to this file and change nothing in it."""

import inspect
import pkgutil
import re
import subprocess

import pytest
import torch
from torch.utils import cpp_extension

import mla
from mla import build

# Each is how the function could be called when it was released.
# fmt: off
SIGNATURES = {
    "mla:decode": lambda q, cache, pages, *, sm_scale, qo_indptr=None, causal=True, q_scale=None, num_splits=None,
        precision="accurate", batch_invariant=False, logit_cap=None, sinks=None, shard=None, tile=None, lse_base="e",
        out=None, lse=None, return_lse=False: ...,
    "mla:validate": lambda q, cache, pages, *, qo_indptr=None, causal=True, num_splits=None, batch_invariant=False,
        shard=None: ...,
    "mla:append": lambda cache, latent, rope, slots, *, rotary=None: ...,
    "mla:merge": lambda outs, lses, lse_base="e", *, out=None: ...,
    "mla:quantize": lambda input, dtype, *, scale=None, out=None: ...,
    "mla:include_dir": lambda: ...,
    "mla:Cache": lambda rows, scale=None, latent=None: ...,
    "mla:Cache.mxfp4": lambda codes, scales, *, scale=None, latent=512: ...,
    "mla:Cache.ds_v32": lambda rows, *, scale=None, latent=512: ...,
    "mla:PageList": lambda indptr, indices, last_page_len=None: ...,
    "mla:BlockTable": lambda table, lengths: ...,
    "mla:TopK": lambda slots: ...,
    "mla:ContextShard": lambda rank, ranks, lengths: ...,
    "mla:Rotary": lambda positions, cos, sin, pairing: ...,
    "mla:Tile": lambda tokens=0, rows=0, waves=0, stages=0: ...,
    "mla.compat.flashinfer_bench:run": lambda q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, sm_scale: ...,
    "mla.compat.flashinfer_bench:validate": lambda q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices,
        sm_scale=None: ...,
}
# fmt: on

# Their signatures are the other libraries', and their own tests call them in those ways.
QUANT = ("static_per_tensor_quant", "dynamic_per_tensor_quant")
STAGES = ("get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla_decode_stage1_asm_fwd", "mla_reduce_v1")
DROP_INS = {
    "aiter": ("mla_decode_fwd", "dtypes.fp8", "dtypes.bf16", "mla.mla_decode_fwd", *STAGES, *QUANT),
    "aiter.mla": ("mla_decode_fwd",),
    "aiter.ops.attention": STAGES,
    "aiter.ops.quant": QUANT,
    "flash_mla": ("FlashMLASchedMeta", "get_mla_metadata", "flash_mla_with_kvcache"),
    "flashinfer": ("BatchMLAPagedAttentionWrapper", "mla.BatchMLAPagedAttentionWrapper"),
    "flashinfer.mla": ("BatchMLAPagedAttentionWrapper.plan", "BatchMLAPagedAttentionWrapper.run"),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_that_worked_means_the_same(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    current = inspect.signature(pkgutil.resolve_name(name)).parameters
    for place, old in enumerate(released.values()):
        new = current[old.name]
        assert old.default is old.empty or new.default == old.default
        if old.kind != old.KEYWORD_ONLY:
            assert (new.kind, list(current).index(old.name)) == (old.kind, place)
    assert all(new.default is not new.empty for new in current.values() if new.name not in released)


def test_every_public_name_is_pinned():
    assert {f"mla:{name}" for name in mla.__all__} <= set(SIGNATURES)


@pytest.mark.parametrize("module", DROP_INS)
def test_the_drop_ins_keep_their_names(module):
    for name in DROP_INS[module]:
        assert pkgutil.resolve_name(f"mla.compat.{module}:{name}") is not None


def test_a_cache_describes_itself():
    cache = mla.Cache(torch.empty(1, 1, 288, dtype=torch.float8_e4m3fnuz), latent=256)
    assert (cache.format, cache.latent, cache.rope) == ("fp8_e4m3fnuz", 256, 32)


def test_an_images_build_command_keeps_its_options():
    command = """decode append merge quantize --target gfx942 --cache fp8_e4m3fnuz --query bf16 --output fp16
        --input float --paging top_k --latent 256 --rope 0 --heads 16 --page-size 1 --query-tokens 2 --tile 64,16,4,2
        --precision fast --logit-cap --jobs 1"""
    configs = build._configs(build._parse(command.split()))
    assert [config.operation for config in configs] == ["decode", "merge", "append", "quantize"]


def test_the_headers_compile_beside_torchs_and_take_its_pointers(tmp_path):
    (source := tmp_path / "extension.cpp").write_text("""
        #include <ATen/core/TensorBase.h>
        #include <mla/mla.hpp>
        mla::status f(const at::TensorBase& q, const at::TensorBase& out) {
          mla::decode_args<> args{.q = mla::packed_query<mla::default_config>(q.const_data_ptr(), 16)};
          args.out = {mla::pointer_cast<mla::bf16>(out.data_ptr<at::BFloat16>()), out.stride(0), out.stride(1)};
          return mla::cpu::check(args);
        }""")
    # Conda keeps torch's headers with the environment's.
    folders = [*cpp_extension.include_paths(), re.sub(r"/lib/python.*", "/include", torch.__file__)]
    flags = ["-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-I{mla.include_dir()}"]
    subprocess.run(["c++", *flags, *(f"-isystem{folder}" for folder in folders), source], check=True)
