"""What the engines' back ends do without an engine. test/engines has the rest."""

import dataclasses
import importlib.metadata
import json
import pkgutil
import sys

import pytest
import torch

import mla
from mla import _configs, _jit, _ops, build
from mla._layer import Layer, prepare

V3 = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 128, "torch_dtype": "bfloat16"}
INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
V4 = {"head_dim": 512, "num_attention_heads": 64, "compress_ratios": [0, 4, 128, 4]} | INDEXER
SELECT = _configs.SelectTokens("sm_90a", "fp8_e4m3fn", "block_table", 64)


@pytest.fixture
def command(tmp_path):
    def write(config, flags="", target="sm_90a"):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return ["--target", target, "--model", str(tmp_path), *flags.split()]

    return write


def configs_of_calls(monkeypatch, heads, cache, paging, batches):
    """What mla.decode would load on Hopper for these (requests, tokens)."""
    loaded = set()
    monkeypatch.setattr(_jit, "target_of", lambda device: "sm_90a")
    monkeypatch.setattr(_ops, "_load", loaded.add)
    for requests, tokens in batches:
        for invariant in (False, True):
            options = (paging, requests, invariant, None, "accurate", False, False, False, False, "")
            q = torch.Size((tokens, heads, 576))
            _ops.decode_kernel.__wrapped__(torch.device("cpu"), q, torch.bfloat16, None, cache, options)
    return loaded | {_configs.Append("sm_90a", "bf16", cache[0]), _configs.KernelRows("cpu")}


@pytest.mark.parametrize(
    ("flags", "heads"),
    [
        ("", 128),
        ("--tensor-parallel 8", 16),
        ("--tensor-parallel 32", 4),
        ("--tensor-parallel 8 --context-parallel 2", 32),
    ],
)
def test_a_dense_model_gets_just_what_its_batches_load(flags, heads, command, monkeypatch):
    batches = [(requests, requests * queries) for requests in (1, 7, 256) for queries in (0, 1, 2, 3, 5, 9, 128, 500)]
    loaded = configs_of_calls(monkeypatch, heads, ("bf16", 512, 64, 64), "block_table", batches)
    assert set(build._configs(build._parse(command(V3, flags)))) == loaded


def test_a_sparse_model_gets_just_what_its_batches_load(command, monkeypatch):
    loaded = configs_of_calls(monkeypatch, 16, ("ds_v32", 512, 64, 1), "top_k", [(1, 1), (8192, 8192)])
    arguments = command({"text_config": V3 | INDEXER}, "--tensor-parallel 8 --cache ds_v32")
    assert set(build._configs(build._parse(arguments))) == loaded | {SELECT}


@pytest.mark.parametrize(("target", "keys"), [("gfx942", "shuffled_e4m3fnuz"), ("gfx950", "shuffled_e4m3fn")])
def test_on_rocm_the_indexer_reads_shuffled_keys(target, keys):
    configs = Layer("bf16", "bf16", 512, 64, 16, None, 64).configs(target)
    assert _configs.SelectTokens(target, keys, "block_table", 64) in configs


@pytest.mark.parametrize("target", ["sm_90a", "gfx942", "gfx950"])
def test_v4_gets_just_what_its_layers_load(target, command, monkeypatch):
    loaded = set()
    monkeypatch.setattr(_jit, "target_of", lambda device: target)
    monkeypatch.setattr(_ops, "_load", lambda config: loaded.add(config) or (lambda *_: None))
    monkeypatch.setattr(_ops, "decode_kernel", _ops.decode_kernel.__wrapped__)
    codes = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    window = mla.Cache.ds_v4(torch.empty(1, 64, 584, dtype=torch.uint8), dtype=codes)
    compressed = [mla.Cache.ds_v4(torch.empty(1, size, 584, dtype=torch.uint8)) for size in (64, 2)]
    q, rows = torch.empty(3, 16, 512, dtype=torch.bfloat16), mla.TopK(torch.zeros(3, 128, dtype=torch.int32))
    for extra in (None, *((cache, rows) for cache in compressed)):
        mla.decode(q, window, rows, extra=extra, sm_scale=1.0, out=torch.empty_like(q))
    built = build._configs(build._parse(command(V4, "--tensor-parallel 4", target)))
    assert set(built) == loaded | {dataclasses.replace(SELECT, target=target), _configs.KernelRows("cpu")}


@pytest.mark.parametrize(("config", "flags"), [(V3 | {"dtype": "float16"}, ""), (V3, "--query fp16")])
def test_the_cache_follows_the_type_that_the_server_runs_in(config, flags, command):
    decode, append, _ = build._configs(build._parse(command(config, flags)))
    assert (decode.query, decode.cache, decode.output, append.input, append.cache) == ("fp16",) * 5


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("{", "", "config.json is not JSON"),
        ("[]", "", "expected a JSON object"),
        ({"num_attention_heads": 32}, "", "not the config of a model with latent attention: kv_lora_rank is None"),
        (V4 | {"compress_ratios": [0, 1, 2]}, "", "but not V4.1"),
        (V4, "--cache bf16", "V4 in bf16 over a ds_v4 cache"),
        (V3 | {"qk_rope_head_dim": 0}, "", "qk_rope_head_dim of 32 or 64, not 512 with 0"),
        (V3 | {"num_attention_heads": 512}, "", "up to 256 heads on a rank, not 512"),
        (V3 | {"kv_lora_rank": 256}, "--cache ds_v32", "656-byte rows with 512 latent"),
        (V3, "--cache fp16", "to have the model's type, bf16, not fp16"),
        (V3, "--query fp8_e4m3fn", "bf16 or fp16, not fp8_e4m3fn"),
        (V3, "--tensor-parallel 3", "must divide the model's 128 heads"),
        (V3, "--context-parallel 2", "multiple of --context-parallel 2"),
        (V3, "--heads 16", "--model decides heads"),
        (V3, "--model no-such-model", "No such file or directory: 'no-such-model'"),
    ],
)
def test_a_build_that_could_serve_nothing_names_the_cause(config, flags, message, command, capsys):
    with pytest.raises(SystemExit) as caught:
        build._main(command(config, flags))
    assert message in f"{caught.value} {capsys.readouterr().err}"


def test_ranks_need_a_model(capsys):
    with pytest.raises(SystemExit):
        build._parse(["--target", "cpu", "--tensor-parallel", "8"])
    assert "need --model" in capsys.readouterr().err


def test_start_up_without_a_compiler_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="mla needs no-such-compiler"):
        prepare(Layer("bf16", "bf16", 512, 64, 16, 64).configs("cpu"))


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.37.0"), ("sglang", "0.5.9")])
def test_another_release_of_an_engine_is_told_why_and_not_touched(engine, version, monkeypatch, caplog):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    monkeypatch.setitem(sys.modules, engine, None)  # importing it would raise
    pkgutil.resolve_name(f"mla.engines.{engine}:register")()
    assert f"so {engine} {version} will not list it" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "aiter:mla_prefill_ps_asm_fwd",
        "aiter.mla:get_mla_v4_nm_ps_workspace",
        "aiter.ops.attention:mla_decode_asm_query",
        "aiter.ops.triton:gluon",
        "aiter.ops.triton.attention.mla",
        "flash_mla:sparse_decode_num_sm_parts",
    ],
)
def test_the_drop_ins_lack_the_names_by_which_engines_detect_kernels_that_mla_lacks(name):
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(f"mla.compat.{name}")
