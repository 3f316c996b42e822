"""vLLM with --attention-backend MLA_KERNELS, against transformers."""

import json
import os
import socket
import subprocess
import time
import urllib.request

import models
import pytest
from models import BOUND, FP8_BOUND, FP8_QUERY_BOUND, SHORTFALL_BOUND

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
TWO_SHARDS = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
SPARSE = {"index_topk": 128, "index_n_heads": 32}
V4 = {"num_attention_heads": 8, "index_topk": 36, "index_n_heads": 16}


def options(model, **more):
    return {
        "model": str(model.folder),
        "attention_backend": "MLA_KERNELS",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "max_model_len": 512,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 1 << 24,
        "gpu_memory_utilization": 0.05,
    } | more


def verified_drafts(engine):
    """Whether the last steps, which are past the prompts, gave some request several query tokens."""
    return any(1 < max(call["queries"]) <= 4 for call in engine.calls[-12:])


def test_chunked_prefill_and_a_cached_prefix_with_all_compiled_at_start_up(vllm, model, prompts):
    kernels = vllm.use_new_cache_dir()
    first = prompts(3, 62, 400)
    second = [first[2][:260] + prompts(20)[0]]
    result = vllm.answer(model(), [first, second], options(model(), max_num_batched_tokens=224))
    assert result.errors.max() < BOUND
    assert result.replies[-1]["cached"] == 256
    assert [24] in [call["queries"] for call in vllm.calls]
    assert (vllm.seen("table"), vllm.seen("cache"), vllm.seen("page_size")) == ({"BlockTable"}, {"bf16"}, {64})
    assert "[2/2] compiled" in vllm.log
    assert sorted(os.listdir(kernels)) == result.libraries


@pytest.mark.parametrize(("kind", "sizes"), [("deepseek_v3", {}), ("glm_moe_dsa", SPARSE)], ids=["dense", "sparse"])
def test_a_dropped_token_fails_the_bounds(kind, sizes, vllm, model, prompts):
    vllm.environment["RIG_DROP_A_TOKEN"] = "1"
    chosen = model(kind, **sizes)
    assert vllm.answer(chosen, [prompts(3, 62, 200)], options(chosen)).errors.min() > FP8_QUERY_BOUND


def test_drafts_over_an_fp8_cache(vllm, model, prompts):
    settings = options(model(), kv_cache_dtype="fp8", speculative_config=DRAFTS)
    assert (
        vllm.answer(model(), [prompts(5, 62, 200, 300)], settings | {"max_num_batched_tokens": 1024}).errors.max()
        < FP8_BOUND
    )
    assert (vllm.seen("cache"), vllm.seen("query")) == ({"fp8_e4m3fn"}, {"torch.bfloat16"})
    assert verified_drafts(vllm)


def test_fast_precision_takes_an_fp8_query_in_large_steps_and_is_built_from_the_config(vllm, model, prompts):
    vllm.use_new_cache_dir()
    build = [vllm.python, "-m", "mla.build", "--target", "cpu", "--model", model().folder, "--query", "fp16"]
    subprocess.run([*build, "--cache", "fp8_e4m3fn", "--precision", "fast"], env=vllm.environment, check=True)
    vllm.environment["CXX"] = "no-such-compiler"
    settings = options(model(), dtype="float16", kv_cache_dtype="fp8", additional_config={"mla_precision": "fast"})
    assert vllm.answer(model(), [prompts(3, 62)], settings).errors.max() < FP8_QUERY_BOUND
    steps = {(sum(call["queries"]), call["query"], call["precision"]) for call in vllm.calls}
    assert steps == {(65, "torch.float8_e4m3fn", "fast"), (2, "torch.float16", "fast")}


def test_drafts_on_two_shards(vllm, model, prompts):
    settings = options(model(), speculative_config=DRAFTS, **TWO_SHARDS)
    assert vllm.answer(model(), [prompts(1, 62, 200, 300)], settings).errors.max() < BOUND
    assert (vllm.seen("rank"), vllm.seen("heads")) == ({0, 1}, {16})
    assert verified_drafts(vllm)


def test_narrow_fp16_rows_on_shards_that_take_turns_by_the_page(vllm, model, prompts):
    narrow = model(kv_lora_rank=256)
    settings = options(narrow, dtype="float16", block_size=16, cp_kv_cache_interleave_size=16, **TWO_SHARDS)
    assert vllm.answer(narrow, [prompts(3, 62, 200)], settings).errors.max() < BOUND
    assert (vllm.seen("cache"), vllm.seen("page_size")) == ({"fp16"}, {16})


def test_batch_invariance(vllm, model, prompts):
    vllm.environment["VLLM_BATCH_INVARIANT"] = "1"
    assert vllm.answer(model(), [prompts(3, 62, 200)], options(model())).errors.max() < BOUND
    assert vllm.seen("batch_invariant") == {True}


def test_glm_5_beyond_its_top_k_with_drafts(vllm, model, prompts):
    glm = model("glm_moe_dsa", **SPARSE)
    settings = options(glm, max_num_batched_tokens=224, speculative_config=DRAFTS)
    assert vllm.answer(glm, [prompts(3, 124, 300)], settings).errors.max() < BOUND
    assert (vllm.seen("table"), vllm.seen("cache")) == ({"TopK"}, {"bf16"})


def test_v32_over_its_own_rows_on_two_shards(vllm, model, prompts):
    v32 = model("deepseek_v32", **SPARSE)
    settings = options(v32, kv_cache_dtype="fp8_ds_mla", **TWO_SHARDS)
    assert vllm.answer(v32, [prompts(3, 200)], settings).errors.max() < FP8_BOUND
    assert (vllm.seen("table"), vllm.seen("cache"), vllm.seen("heads")) == ({"TopK"}, {"ds_v32"}, {16})


def test_v32_in_its_gpu_class_with_our_indexer_and_drafts(vllm, model, prompts):
    """Transformers, in float32, must choose the same tokens only within index_topk. The last prompt is beyond it."""
    vllm.environment["RIG_GPU_MODELS"] = "1"
    v32 = model("deepseek_v32", **SPARSE | {"index_n_heads": 16})
    settings = options(v32, speculative_config=DRAFTS | {"num_speculative_tokens": 1})
    assert vllm.answer(v32, [prompts(3, 150)], settings).errors[0] < BOUND
    assert vllm.calls[-1]["selected"]
    assert len(vllm.shortfalls) >= 14
    assert vllm.shortfalls.max() < SHORTFALL_BOUND


def test_glm_5_in_its_rocm_class_with_our_indexer_over_shuffled_keys(vllm, model, prompts):
    vllm.environment["RIG_GPU_MODELS"] = "rocm"
    glm = model("glm_moe_dsa", **SPARSE | {"index_n_heads": 16})
    assert vllm.answer(glm, [prompts(3, 140)], options(glm, kv_cache_dtype="fp8")).errors[0] < FP8_BOUND
    assert "v32_rocm" in vllm.log
    assert (vllm.seen("cache"), vllm.seen("query")) == ({"fp8_e4m3fn"}, {"torch.bfloat16"})
    assert vllm.calls[-1]["selected"]
    assert len(vllm.shortfalls) == 14
    assert vllm.shortfalls.max() < SHORTFALL_BOUND


@pytest.mark.parametrize(
    ("kind", "setting", "reason"),
    [
        ("deepseek_v32", {"kv_cache_dtype": "fp8_ds_mla"}, "no fp8_ds_mla cache on ROCm"),
        ("deepseek_v4", {"kv_cache_dtype": "fp8_e4m3"}, "no fp8_e4m3 cache for V4 on ROCm"),
        ("deepseek_v4", {"kernel_config": {"monokernel": True}}, "cannot serve V4 with --monokernel"),
    ],
)
def test_what_rocm_cannot_serve_is_refused(kind, setting, reason, vllm, model):
    vllm.environment["RIG_GPU_MODELS"], sizes = ("v4_gfx942", V4) if kind == "deepseek_v4" else ("rocm", SPARSE)
    assert reason in vllm.refusal(options(model(kind, **sizes), **setting))


def v4_options(model):
    return options(model, kv_cache_memory_bytes=1 << 28, kernel_config={"enable_jit_warmup": False})


def test_v4_with_all_compiled_at_start_up(vllm, model, prompts):
    """The second prompt passes index_topk. So the first gets the indexer too, and only it is comparable."""
    vllm.environment["RIG_GPU_MODELS"] = "1"
    kernels = vllm.use_new_cache_dir()
    v4 = model("deepseek_v4", **V4)
    result = vllm.answer(v4, [prompts(124, 160)], v4_options(v4))
    assert result.errors[0] < FP8_BOUND
    decodes = {(call["cache"], call["extra"], call["selected"]) for call in vllm.calls[-12:] if call["page_size"] == 64}
    assert decodes >= {("ds_v4", None, False), ("ds_v4", 64, True), ("ds_v4", 2, False)}
    assert sorted(os.listdir(kernels)) == result.libraries
    assert len(vllm.shortfalls) >= 7
    assert vllm.shortfalls.max() < SHORTFALL_BOUND


def test_v4_in_its_rocm_class_with_the_encodings_of_gfx942(vllm, model, prompts):
    """The window and the indexer's q are e4m3fnuz. vLLM's own compressor writes the other rows and the keys."""
    vllm.environment["RIG_GPU_MODELS"] = "v4_gfx942"
    v4 = model("deepseek_v4", **V4)
    assert vllm.answer(v4, [prompts(124, 148)], v4_options(v4)).errors[0] < FP8_BOUND
    assert "Fused the C4 compressor GEMMs in 3 " in vllm.log, "the model must find our layers after loading"
    decodes = {(call["cache"], call["extra"], call["selected"]) for call in vllm.calls[-3:]}
    assert decodes == {("ds_v4_fnuz", None, False), ("ds_v4_fnuz", 64, True), ("ds_v4_fnuz", 2, False)}
    assert len(vllm.shortfalls) >= 7
    assert vllm.shortfalls.max() < SHORTFALL_BOUND


@pytest.mark.parametrize("fault", ["RIG_DROP_A_TOKEN", "RIG_DROP_EXTRA"])
def test_v4_without_some_rows_fails_the_bound(fault, vllm, model, prompts):
    vllm.environment |= {"RIG_GPU_MODELS": "1", fault: "1"}
    v4 = model("deepseek_v4", **V4)
    assert vllm.answer(v4, [prompts(30)], v4_options(v4)).errors.min() > FP8_BOUND


def test_other_widths_are_refused(vllm, model):
    assert "kv_lora_rank of 256 or 512" in vllm.refusal(options(model(kv_lora_rank=128)))


def test_the_server_needs_no_compiler_after_a_build_from_the_config(vllm, model, prompts):
    vllm.use_new_cache_dir()
    build = [vllm.python, "-m", "mla.build", "--target", "cpu", "--model", model().folder]
    subprocess.run(build, env=vllm.environment, check=True)
    vllm.environment |= {"CXX": "no-such-compiler", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = []
    for name, value in options(model(), host="127.0.0.1", port=port).items():
        flags += [f"--{name.replace('_', '-')}"] + ([] if value is True else [json.dumps(value).strip('"')])
    (prompt,) = prompts(62)
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    request |= {"return_tokens_as_token_ids": True, "return_token_ids": True}

    server = vllm.start(vllm.python.with_name("vllm"), "serve", *flags[1:])
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in vllm.log:
            assert server.poll() is None, vllm.log[-8000:]
            assert time.monotonic() < deadline, vllm.log[-8000:]
            time.sleep(1)
        url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url, json.dumps(request).encode(), headers), timeout=300) as response:
            (answer,) = json.load(response)["choices"]
    finally:
        vllm.stop(server)
    steps = answer["logprobs"]["top_logprobs"]
    logprobs = [[(int(name.removeprefix("token_id:")), value) for name, value in step.items()] for step in steps]
    assert len(steps) == 8
    assert models.error(model().reference, prompt, {"tokens": answer["token_ids"], "logprobs": logprobs}) < BOUND
    assert vllm.calls[-1]["queries"] == [1]
