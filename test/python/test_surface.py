"""The names and signatures that users' programs rely on. Add to this file and change nothing in it."""

import inspect
import pkgutil
import re
import runpy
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
    "mla.compat.aiter:mla_decode_fwd": lambda q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens,
        max_seqlen_q, page_size=None, nhead_kv=1, sm_scale=None, logit_cap=0.0, num_kv_splits=None,
        num_kv_splits_indptr=None, work_meta_data=None, work_indptr=None, work_info_set=None, reduce_indptr=None,
        reduce_final_map=None, reduce_partial_map=None, q_scale=None, kv_scale=None, intra_batch_mode=False,
        return_logits=False, return_lse=False, g_kv_indptr=None, cp_world_size=1, cp_rank=0, causal=True, *,
        lse=None: ...,
    "mla.compat.aiter:get_mla_metadata_info_v1": lambda batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype,
        is_sparse, fast_mode=True, num_kv_splits=32, intra_batch_mode=False, max_split_per_batch=-1: ...,
    "mla.compat.aiter:get_mla_metadata_v1": lambda seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens,
        num_heads_per_head_k, num_heads_k, is_causal, work_metadata_ptrs, work_info_set, work_indptr, reduce_indptr,
        reduce_final_map, reduce_partial_map, page_size=1, kv_granularity=16, max_seqlen_qo=-1, uni_seqlen_qo=-1,
        fast_mode=True, topk=-1, max_split_per_batch=-1, intra_batch_mode=False, is_cp_round_robin=False,
        mla_version=0, dtype_q_nope=None, dtype_q_rope=None, dtype_kv_nope=None, dtype_kv_rope=None, dtype_q=None,
        dtype_kv=None: ...,
    "mla.compat.aiter:mla_decode_stage1_asm_fwd": lambda Q, KV, qo_indptr, kv_indptr, kv_page_indices,
        kv_last_page_lens, num_kv_splits_indptr, work_meta_data, work_indptr, work_info_set, max_seqlen_q, page_size,
        nhead_kv, softmax_scale, splitData, splitLse, output, *more, **named: ...,
    "mla.compat.aiter:mla_reduce_v1": lambda partial_output, partial_lse, reduce_indptr, reduce_final_map,
        reduce_partial_map, max_seqlen_q, *more, **named: ...,
    "mla.compat.aiter:static_per_tensor_quant": lambda out, input, scale: ...,
    "mla.compat.aiter:dynamic_per_tensor_quant": lambda out, input, scale: ...,
    "mla.compat.flash_mla:get_mla_metadata": lambda cache_seqlens=None, *args, **kwargs: ...,
    "mla.compat.flash_mla:flash_mla_with_kvcache": lambda q, k_cache, block_table, cache_seqlens, head_dim_v,
        tile_scheduler_metadata, num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None,
        attn_sink=None, extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None,
        extra_topk_length=None: ...,
    "mla.compat.flashinfer:BatchMLAPagedAttentionWrapper": lambda float_workspace_buffer, use_cuda_graph=False,
        qo_indptr=None, kv_indptr=None, kv_indices=None, kv_len_arr=None, backend="auto": ...,
    "mla.compat.flashinfer:BatchMLAPagedAttentionWrapper.plan": lambda self, qo_indptr, kv_indptr, kv_indices,
        kv_len_arr, num_heads, head_dim_ckv, head_dim_kpe, page_size, causal, sm_scale, q_data_type, kv_data_type,
        use_profiler=False: ...,
    "mla.compat.flashinfer:BatchMLAPagedAttentionWrapper.run": lambda self, q_nope, q_pe, ckv_cache, kpe_cache,
        out=None, lse=None, return_lse=False, profiler_buffer=None, kv_len=None, page_table=None,
        return_lse_base_on_e=False, o_scale=None, *, ckv_scale=None, ckv_scale_arr=None, kpe_scale=None: ...,
}
# fmt: on

# The modules in which the other libraries have these names.
QUANT = ("static_per_tensor_quant", "dynamic_per_tensor_quant")
STAGES = ("get_mla_metadata_info_v1", "get_mla_metadata_v1", "mla_decode_stage1_asm_fwd", "mla_reduce_v1")
DROP_INS = {
    "aiter": ("mla_decode_fwd", "dtypes.fp8", "dtypes.bf16", "mla.mla_decode_fwd", *STAGES, *QUANT),
    "aiter.dtypes": ("bf16", "fp16", "fp32", "fp8", "fp4x2", "fp8_e8m0", "i8", "i16", "i32", "i64", "u8", "u32", "u64"),
    "aiter.mla": ("mla_decode_fwd",),
    "aiter.ops.attention": STAGES,
    "aiter.ops.quant": QUANT,
    "flash_mla": ("FlashMLASchedMeta", "get_mla_metadata", "flash_mla_with_kvcache"),
    "flashinfer": ("BatchMLAPagedAttentionWrapper", "mla.BatchMLAPagedAttentionWrapper"),
    "flashinfer.mla": ("BatchMLAPagedAttentionWrapper.plan", "BatchMLAPagedAttentionWrapper.run"),
}

# Added since the first release.
SIGNATURES |= {
    "mla:Cache.__init__": lambda self, rows, scale=None, latent=None, *, dtype=None: ...,
    "mla._api:merge": lambda outs, lses, lse_base="e", *, out=None, sinks=None: ...,
}
SIGNATURES |= {
    "mla:gather": lambda cache, slots, *, out=None: ...,
    "mla:Cache.ds_v4": lambda rows, *, scale=None, dtype=torch.float8_e4m3fn: ...,
    "mla:Cache.ds_v41": lambda rows, *, scale=None: ...,
    "mla:Cache.ds_v41_fp4": lambda rows, *, scale=None: ...,
    "mla._views:TopK": lambda slots, lengths=None, table=None, requests=None: ...,
    "mla._views:ContextShard": lambda rank, ranks, lengths, interleave=1: ...,
    "mla._api:decode": lambda q, cache, pages, *, sm_scale, window=None, extra=None: ...,
    "mla._api:validate": lambda q, cache, pages, *, window=None: ...,
    "mla:select_tokens": lambda q, weights, keys, pages, k=2048, qo_indptr=None: ...,
    "mla._select:select_tokens": lambda q, weights, keys, pages, *, causal=True, visible=None, out=None: ...,
    "mla:IndexKeys": lambda rows, *, dtype=None, shuffled=False: ...,
    "mla:IndexKeys.mxfp4": lambda rows: ...,
    "mla:IndexKeys.append": lambda self, values, slots: ...,
}
SIGNATURES |= {
    "mla:quantize_output": lambda input, rotary, *, groups=1, block=128, dtype=torch.float8_e4m3fn, out=None: ...,
}
SIGNATURES |= {
    "mla._views:Tile": lambda tokens=0, rows=0, waves=0, stages=0, non_temporal=0: ...,
}
TRTLLM = ("trtllm_batch_decode_with_kv_cache_mla", "trtllm_batch_decode_sparse_mla_dsv4")
DROP_INS["aiter.mla"] += ("get_meta_param", "mla_prefill_fwd", "mla_decode_fwd_v4_nm", "mla_decode_fwd_v4_nm_ps")
DROP_INS["flash_mla"] += ("flash_mla_sparse_fwd", "flash_mla_with_kvcache_fp8")
DROP_INS["flash_mla"] += ("get_mla_decoding_metadata", "get_mla_metadata_dense_fp8")
DROP_INS["aiter"] += ("get_mla_decode_shape_support",)
DROP_INS["aiter.ops.attention"] += ("get_mla_decode_shape_support",)
DROP_INS["aiter.ops.triton.attention.sparse_mla"] = ("sparse_mla_fwd",)
DROP_INS["aiter.paged_mqa_logits"] = ("paged_mqa_logits",)
DROP_INS["aiter.ops.triton.pa_mqa_logits"] = ("deepgemm_fp8_paged_mqa_logits",)
DROP_INS["deep_gemm"] = ("fp8_fp4_paged_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata")
DROP_INS["flashinfer.decode"] = TRTLLM
DROP_INS["flashinfer.mla"] += ("MLAPlanMetadata.csr", "MLAPlanMetadata.dense", "MLAPlanMetadata.dual", *TRTLLM)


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
    assert set(mla.__all__) == {re.split("[:.]", name)[1] for name in SIGNATURES if name.startswith("mla:")}


@pytest.mark.parametrize("module", DROP_INS)
def test_the_drop_ins_keep_their_names(module):
    for name in DROP_INS[module]:
        assert pkgutil.resolve_name(f"mla.compat.{module}:{name}") is not None
    exported = pkgutil.resolve_name(f"mla.compat.{module}:__all__")
    assert {name.partition(".")[0] for name in DROP_INS[module]} - {"mla"} == set(exported)


def test_a_cache_describes_itself():
    cache = mla.Cache(torch.empty(1, 1, 288, dtype=torch.float8_e4m3fnuz), latent=256)
    assert (cache.format, cache.latent, cache.rope) == ("fp8_e4m3fnuz", 256, 32)


def test_an_images_build_command_keeps_its_options():
    command = """decode append merge quantize --target gfx942 --cache fp8_e4m3fnuz --query bf16 --output fp16
        --input float --paging top_k --latent 256 --rope 0 --heads 16 --page-size 1 --query-tokens 2 --tile 64,16,4,2
        --precision fast --logit-cap --jobs 1"""
    configs = build._configs(build._parse(command.split()))
    assert [config.operation for config in configs] == ["decode", "merge", "append", "quantize"]


def test_the_build_command_keeps_the_options_of_the_sparse_models():
    command = """decode gather quantize_output --target cpu --cache ds_v41 --extra ds_v41_fp4 --query bf16
        --paging top_k --rope 0"""
    configs = build._configs(build._parse(command.split()))
    assert {config.operation for config in configs} >= {"decode", "gather", "quantize_output"}
    command = "select_tokens append_keys --target cpu --keys mxfp4 --index-heads 32 --paging block_table"
    assert {config.operation for config in build._configs(build._parse(command.split()))} == set(command.split()[:2])
    options = build._parse(["--target", "cpu", "--window", "--interleaved"])
    assert (options.window, options.interleaved) == (True, True)


def test_a_servers_build_command_keeps_its_options():
    command = (
        "--target sm_90a --model m --tensor-parallel 8 --context-parallel 2 --cache bf16 --query bf16 --page-size 1"
    )
    options = build._parse(command.split())
    assert (str(options.model), options.tensor_parallel, options.context_parallel) == ("m", [8], [2])


def test_the_engines_find_their_plug_ins(root):
    project = (root / "pyproject.toml").read_text()
    for group, engine in (("vllm.general_plugins", "vllm"), ("sglang.srt.plugins", "sglang")):
        assert f'[project.entry-points."{group}"]\nmla_kernels = "mla.engines.{engine}:register"' in project
        assert callable(pkgutil.resolve_name(f"mla.engines.{engine}:register"))
    assert pkgutil.resolve_name("mla.engines.vllm:DENSE") == "MLA_KERNELS"
    assert pkgutil.resolve_name("mla.engines.sglang:NAME") == "mla_kernels"


def test_the_tuner_keeps_its_flags(root, monkeypatch):
    flags = """--config fp8 --shape 4x64 --lengths a.txt --heads 16 --queries 2 --page-size 1 --replays 3 --tokens 32,64
        --rows 16 --waves 4 --stages 2 --target gfx942 --jobs 1 --build built"""
    monkeypatch.setattr("sys.argv", ["tune", *flags.split()])
    assert runpy.run_path(str(root / "bench/tune.py"))["parse_arguments"]().tokens == [32, 64]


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
