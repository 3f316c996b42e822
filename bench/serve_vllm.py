"""Times the graph of a decode step in vLLM with each attention back end, and checks the replies against transformers.

    python bench/serve_vllm.py                                # every case
    python bench/serve_vllm.py dense:16:fp8:MLA_KERNELS dense:16:fp8:FLASHMLA --results step.jsonl

A case is MODEL:HEADS:CACHE:BACKEND, and with `:drafts` it verifies n-gram drafts and is not timed. MODEL is dense,
sparse or v4: the small models of test/engines. It needs vLLM and this package, installed, and a GPU of 80 GB.
Engines start together, and then take turns on the idle GPU.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "test" / "engines"), str(ROOT / "test" / "engines" / "rig")]

import models  # noqa: E402
import torch  # noqa: E402
from engine_rig import OFFLINE  # noqa: E402

OURS = "MLA_KERNELS"
KINDS = {"dense": "deepseek_v3", "sparse": "deepseek_v32", "v4": "deepseek_v4"}
STOCK = {
    ("dense", "auto"): ("FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA"),
    ("dense", "fp8"): ("FLASHMLA", "TRITON_MLA"),
    ("sparse", "auto"): ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE"),
    ("sparse", "fp8_ds_mla"): ("FLASHMLA_SPARSE",),
    ("v4", "fp8_ds_mla"): ("FLASHMLA_SPARSE_DSV4",),
}
BATCHES, CONTEXT, MOST_TOKENS = (128, 32, 8, 1), 4096, 4608
# Beyond 2048 tokens an indexer leaves some out, and transformers', in float32, would leave out others.
SHORT, LONG = (300, 444, 700, 1500), (2500, 3000, 3500, 4000)


class Case(NamedTuple):
    model: str
    heads: int
    cache: str
    backend: str
    drafts: bool

    def __str__(self) -> str:
        return ":".join(map(str, self[:4])) + ":drafts" * self.drafts


def parse_case(text: str) -> Case:
    model, heads, cache, backend, *rest = text.split(":")
    if model not in KINDS or rest not in ([], ["drafts"]):
        raise ValueError(text)
    return Case(model, int(heads), cache, backend, bool(rest))


def all_cases() -> list[Case]:
    timed = itertools.product(STOCK.items(), (16, 128))
    cases = [
        Case(model, heads, cache, name, False) for ((model, cache), names), heads in timed for name in (*names, OURS)
    ]
    return cases + [Case(model, 16, cache, OURS, True) for model, cache in STOCK]


def make_prompts(lengths: tuple[int, ...]) -> list[list[int]]:
    """Each holds every token, so that an n-gram draft is always found."""
    generator = torch.Generator().manual_seed(0)
    shuffles = (torch.randperm(models.VOCABULARY, generator=generator).tolist() for _ in itertools.count())
    tokens = itertools.chain.from_iterable(shuffles)
    return [(next(shuffles) + list(itertools.islice(tokens, length)))[:length] for length in lengths]


class Engine:
    """A case's process. It appends its answers to a file, and takes its turn when its input closes."""

    def __init__(self, case: Case, model: Path, logs: Path) -> None:
        self.case, self.log = case, logs / f"{case}.log"
        self.result: dict[str, Any] = {"case": str(case)}
        options = {
            "model": str(model),
            "attention_backend": case.backend,
            "kv_cache_dtype": case.cache,
            "max_model_len": MOST_TOKENS,
            "kv_cache_memory_bytes": (600 if case.drafts else 800 if case.cache == "fp8" else 1500) << 20,
        }
        job = {"options": options, "drafts": case.drafts, "v4": case.model == "v4", "batches": BATCHES}
        job |= {"checked": make_prompts(SHORT + LONG), "timed": make_prompts((CONTEXT,) * BATCHES[0])}
        self._job = logs / f"{case}.json"
        self._job.write_text(json.dumps(job))
        self._answers = self._job.with_suffix(".answers")
        self._answers.write_text("")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, ROOT / "bench" / "comparison" / "engine.py", self._job, self._answers],
                env=os.environ | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def wait_for(self, stage: str, deadline: float) -> bool:
        """Stops an engine that is late."""
        while True:
            alive = self.process.poll() is None
            for line in self._answers.read_text().split("\n")[:-1]:
                self.result |= json.loads(line)
            if stage in self.result:
                return True
            if not alive or time.monotonic() > deadline:
                self.stop()
                self.result["failure"] = f"no '{stage}':\n{self.log.read_text()[-3000:]}"
                return False
            time.sleep(0.05)

    def take_turn(self) -> None:
        self.process.stdin.close()
        self.wait_for("timed", time.monotonic() + 30)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def difference(first: dict[str, Any], second: dict[str, Any]) -> float:
    """Between two engines' log-probabilities, up to and with the step at which their tokens part."""
    gaps = []
    for ours, theirs, *tokens in zip(
        first["logprobs"], second["logprobs"], first["tokens"], second["tokens"], strict=False
    ):
        gaps += [value - dict(theirs)[token] for token, value in ours if token in dict(theirs)] or [torch.inf]
        if tokens[0] != tokens[1]:
            break
    return torch.tensor(gaps).abs().max().item()


def judge(engine: Engine, reference: Any, earlier: dict[Case, dict[str, Any]]) -> None:
    """`error` is from transformers, and `difference` from the first stock back end, over the timed request too."""
    case, result = engine.case, engine.result
    replies = result["checked"] + ([result["timed"]] if result.get("timed") else [])
    prompts = make_prompts(SHORT + LONG) + make_prompts((CONTEXT,) * BATCHES[0])[-1:]
    comparable = list(zip(prompts, replies, strict=False))[: None if case.model == "dense" else len(SHORT)]
    result["error"] = torch.tensor([models.error(reference, *pair) for pair in comparable]).max().item()
    first_stock = STOCK.get((case.model, case.cache), [None])[0]
    stock = earlier.get(case._replace(backend=first_stock, drafts=False))
    if stock and stock is not result and stock.get("timed"):
        pairs = zip(replies, [*stock["checked"], stock["timed"]], strict=False)
        result["difference"] = torch.tensor([difference(*pair) for pair in pairs]).max().item()


def summary(result: dict[str, Any]) -> str:
    times = (
        " ".join(f"{result['microseconds'][str(batch)]:7.1f}" for batch in BATCHES[::-1]) if result.get("timed") else ""
    )
    checks = " ".join(f"{name} {result[name]:.3f}" for name in ("error", "difference") if name in result)
    return f"{result['case']:46} {times:31}  {checks}  replays {result.get('replays')} {result.get('failure', '')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=parse_case, default=all_cases())
    parser.add_argument("--together", type=int, default=16, help="engines that share the GPU (default: 16)")
    parser.add_argument("--patience", type=float, default=600, help="seconds that they may take to start")
    parser.add_argument("--logs", type=Path, help="a folder for the models and the engines' logs")
    parser.add_argument("--results", type=Path, default=os.devnull, help="a file for each case's result, as JSON")
    options = parser.parse_args()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="mla-serve-"))

    references = {}
    for model, heads in dict.fromkeys(case[:2] for case in options.cases):
        sizes = {"num_attention_heads": heads, "max_position_embeddings": 8192}
        sizes |= {} if model == "v4" else {"num_key_value_heads": heads}
        references[model, heads] = models.make(logs / f"{model}{heads}", KINDS[model], **sizes)

    results: dict[Case, dict[str, Any]] = {}
    print(f"microseconds at batch {', '.join(map(str, BATCHES[::-1]))}; replays by query tokens a request", flush=True)
    for first in range(0, len(options.cases), options.together):
        cases = options.cases[first : first + options.together]
        engines = [Engine(case, logs / f"{case.model}{case.heads}", logs) for case in cases]
        try:
            deadline = time.monotonic() + options.patience
            for engine in [engine for engine in engines if engine.wait_for("ready", deadline)]:
                engine.take_turn()
        finally:
            for engine in engines:
                engine.stop()
        results |= {engine.case: engine.result for engine in engines}
        for engine in engines:
            if "checked" in engine.result:
                judge(engine, references[engine.case[:2]].to("cuda" if torch.cuda.is_available() else "cpu"), results)
            print(summary(engine.result), flush=True)
            with options.results.open("a") as file:
                print(json.dumps(engine.result), file=file)
        torch.cuda.empty_cache()

    def is_right(case: Case) -> bool:
        result, bound = results[case], models.BOUND if case.cache == "auto" else models.FP8_BOUND
        replayed = any((queries != "1") == case.drafts for queries in result.get("replays", ()))
        return "failure" not in result and (case.backend != OURS or (replayed and result["error"] < bound))

    if wrong := [str(case) for case in results if not is_right(case)]:
        sys.exit(f"failed: {' '.join(wrong)}")


if __name__ == "__main__":
    main()
