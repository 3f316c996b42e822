"""SGLang with --attention-backend mla_kernels, against transformers."""

import os

import pytest
from models import BOUND, FP8_BOUND

DRAFTS = {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 3, "speculative_num_draft_tokens": 4}


def options(model, **more):
    return {
        "model_path": str(model.folder),
        "attention_backend": "mla_kernels",
        "prefill_attention_backend": "torch_native",
        "device": "cpu",
        "log_level": "info",  # the server's default; sglang.Engine's hides the progress of compiling
        "skip_tokenizer_init": True,
        "context_length": 512,
        "max_running_requests": 4,
        "max_total_tokens": 2048,
        "disable_overlap_schedule": True,
    } | more


def test_chunked_prefill_and_a_cached_prefix_with_all_compiled_at_start_up(sglang, model, prompts):
    kernels = sglang.use_new_cache_dir()
    first = prompts(3, 62, 400)
    second = [first[2][:260] + prompts(20)[0], *prompts(126)]
    result = sglang.answer(model(), [first, second], options(model(), chunked_prefill_size=256))
    assert result.errors.max() < BOUND
    assert result.replies[3]["cached"] == 256
    assert (sglang.seen("cache"), sglang.seen("page_size")) == ({"bf16"}, {64})
    assert "[2/2] compiled" in sglang.log
    assert sorted(os.listdir(kernels)) == result.libraries

    # A graph needs its tables to stay where they are. The rig prepares for graphs of up to two requests.
    assert len({tuple(call["addresses"]) for call in sglang.calls if len(call["queries"]) <= 2}) == 1
    assert max(len(call["queries"]) for call in sglang.calls) == 3


def test_a_dropped_token_fails_the_bounds(sglang, model, prompts):
    sglang.environment["RIG_DROP_A_TOKEN"] = "1"
    assert sglang.answer(model(), [prompts(3, 62, 200)], options(model())).errors.min() > max(BOUND, FP8_BOUND)


def test_an_fp8_cache_in_pages_of_one_token(sglang, model, prompts):
    settings = options(model(), kv_cache_dtype="fp8_e4m3", page_size=1)
    assert sglang.answer(model(), [prompts(3, 62, 200)], settings).errors.max() < FP8_BOUND
    assert (sglang.seen("cache"), sglang.seen("page_size")) == ({"fp8_e4m3fn"}, {1})


def test_a_chain_of_drafts(sglang, model, prompts):
    """The model drafts for itself, so a draft is turned down only at a near tie, or if its attention is wrong."""
    settings = options(model(), speculative_draft_model_path=str(model().folder), speculative_eagle_topk=1, **DRAFTS)
    assert sglang.answer(model(), [prompts(3, 62, 126)], settings).errors.max() < BOUND
    assert {max(call["queries"]) for call in sglang.calls} == {1, 4}
    drafted = sum(len(call["queries"]) for call in sglang.calls if max(call["queries"]) == 1) // 4  # 2 steps, 2 layers
    assert drafted <= 3 * 3, "two rounds of drafts would give each request its eight tokens"


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("glm_moe_dsa", {}, "a sparse model"),
        ("deepseek_v3", {"speculative_algorithm": "NGRAM"}, "--speculative-algorithm NGRAM"),
    ],
    ids=["sparse", "trees"],
)
def test_what_cannot_be_served_is_refused(kind, settings, reason, sglang, model):
    assert f"mla_kernels does not serve {reason} in SGLang" in sglang.refusal(options(model(kind), **settings))
