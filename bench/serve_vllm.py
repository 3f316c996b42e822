"""Times the graph of a decode step in vLLM with each attention back end, and checks the replies against transformers.

    python bench/serve_vllm.py --results docs/serving.json           # every case; then run publish_serving.py
    python bench/serve_vllm.py dense:16:fp8:FLASHMLA dense:16:fp8:MLA_KERNELS

A case is MODEL:HEADS:CACHE:BACKEND. With `:fast` it has that precision, and with `:drafts` it verifies n-gram drafts
and is not timed. MODEL is dense, sparse or v4: the small models of test/engines. It needs vLLM and this package,
installed, and a GPU of 80 GB. Engines start together, and then take turns on the idle GPU.
"""

import argparse
import importlib.metadata
import itertools
import json
import multiprocessing.forkserver
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "test" / "engines"), str(ROOT / "test" / "engines" / "rig")]

import models  # noqa: E402
import torch  # noqa: E402
from comparison.engine import serve  # noqa: E402
from engine_rig import OFFLINE  # noqa: E402

OURS = "MLA_KERNELS"
KINDS = {"dense": "deepseek_v3", "sparse": "deepseek_v32", "v4": "deepseek_v4"}
STOCK = {
    ("dense", "auto"): ("FLASHMLA", "FLASH_ATTN_MLA", "TRITON_MLA"),
    ("dense", "fp8"): ("FLASHMLA", "TRITON_MLA"),
    ("sparse", "auto"): ("FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"),
    ("sparse", "fp8"): ("FLASHINFER_MLA_SPARSE_SM90",),
    ("sparse", "fp8_ds_mla"): ("FLASHMLA_SPARSE",),
    ("v4", "fp8_ds_mla"): ("FLASHMLA_SPARSE_DSV4",),
}
BATCHES, CONTEXT, MOST_TOKENS, TURNS = (128, 32, 8, 1), 4096, 4608, 3
# Beyond 2048 tokens an indexer leaves some out, and transformers', in float32, would leave out others.
SHORT, LONG = (700, 500, 444, 300), (4000, 3500, 3000, 2500)
# Importing these takes longer than the rest of an engine's start, so one process does it and the engines are its forks.
PRELOADED = ["vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner"]
PROCESSES = multiprocessing.get_context("forkserver")


class Case(NamedTuple):
    model: str
    heads: int
    cache: str
    backend: str
    variant: str = ""

    def __str__(self) -> str:
        return ":".join(map(str, self)).rstrip(":")


def parse_case(text: str) -> Case:
    model, heads, cache, backend, *variant = text.split(":")
    if model not in KINDS or variant not in ([], ["drafts"], ["fast"]):
        raise ValueError(text)
    return Case(model, int(heads), cache, backend, *variant)


def all_cases() -> list[Case]:
    cases = []
    for (model, cache), names in STOCK.items():
        cases += [Case(model, heads, cache, name) for heads in (16, 128) for name in (*names, OURS)]
        cases += [Case(model, 128, cache, OURS, "fast")] if (model, cache) == ("dense", "fp8") else []
        cases += [Case(model, 16, cache, OURS, "drafts")]
    return cases


def make_prompts(*rounds: tuple[int, ...]) -> list[list[list[int]]]:
    """Each holds every token, so that an n-gram draft is always found."""
    generator = torch.Generator().manual_seed(0)
    shuffles = (torch.randperm(models.VOCABULARY, generator=generator).tolist() for _ in itertools.count())
    tokens = itertools.chain.from_iterable(shuffles)
    return [[(next(shuffles) + list(itertools.islice(tokens, n)))[:n] for n in lengths] for lengths in rounds]


SHORT_PROMPTS, LONG_PROMPTS, TIMED_PROMPTS = make_prompts(SHORT, LONG, (CONTEXT,) * BATCHES[0])


class Engine:
    """A case's process, which comparison/engine.py describes. Once it has failed, every call returns None."""

    def __init__(self, case: Case, logs: Path) -> None:
        self.case, self._log = case, logs / f"{case}.log"
        self.result: dict[str, Any] = {}
        self.replies: list[dict[str, Any]] = []
        drafts = case.variant == "drafts"
        options = {
            "model": str(logs / f"{case.model}{case.heads}"),
            "attention_backend": case.backend,
            "kv_cache_dtype": case.cache,
            "max_model_len": MOST_TOKENS,
            "kv_cache_memory_bytes": (400 if drafts else 1600 if case.cache == "auto" else 1000) << 20,
            "additional_config": {"mla_precision": "fast"} if case.variant == "fast" else {},
        }
        calls = [
            ("start", case.model, drafts, [1, 8] if drafts else sorted(BATCHES), options),
            ("answer", SHORT_PROMPTS, LONG_PROMPTS),
            *([] if drafts else [("fill", TIMED_PROMPTS, MOST_TOKENS - CONTEXT)]),
        ]
        self._log.touch()
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=serve, args=(theirs, self._log, calls))
        self._process.start()
        theirs.close()

    def send(self, *call: object) -> None:
        try:
            if "failure" not in self.result:
                self._pipe.send(call)
        except OSError:
            self._fail("ended")

    def receive(self, deadline: float) -> Any:
        try:
            if "failure" in self.result:
                return None
            if self._pipe.poll(max(deadline - time.monotonic(), 0)):
                return self._pipe.recv()
        except (EOFError, OSError):
            return self._fail("ended")
        return self._fail("was late")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def _fail(self, how: str) -> None:
        self.stop()
        self.result["failure"] = f"the engine {how}"
        print(f"{self.case} {how}:\n{self._log.read_text()[-2000:]}", file=sys.stderr)


def collect(engines: list[Engine], deadline: float) -> dict[Engine, Any]:
    """The next answer of each that has not failed."""
    answers = {engine: engine.receive(deadline) for engine in engines}
    return {engine: answer for engine, answer in answers.items() if "failure" not in engine.result}


def ask(engines: list[Engine], deadline: float, *call: object) -> dict[Engine, Any]:
    for engine in engines:
        engine.send(*call)
    return collect(engines, deadline)


def run(engines: list[Engine], patience: float) -> None:
    deadline = time.monotonic() + patience
    timed = [engine for engine in engines if engine.case.variant != "drafts"]
    collect(engines, deadline)  # the three calls that an engine starts with
    for engine, replies in collect(engines, deadline).items():
        engine.replies = replies
    collect(timed, deadline)
    for batch in BATCHES:
        deadline = time.monotonic() + patience
        times: dict[Engine, list[float]] = {}
        for engine, reply in ask(timed, deadline, "shrink", batch).items():
            engine.replies[len(SHORT + LONG) :] = [reply]
            times[engine] = []
        for _, engine in itertools.product(range(TURNS), times):
            times[engine] += ask([engine], deadline, "time").get(engine, [torch.nan])
        for engine, found in times.items():
            engine.result.setdefault("microseconds", {})[batch] = round(statistics.median(found), 1)
    for engine, (replays, shortfalls) in ask(engines, deadline, "counts").items():
        engine.result["replays"] = replays
        if engine.case.model != "dense":
            engine.result |= {"choices": len(shortfalls), "shortfall": largest(shortfalls, 6)}


def largest(values: list[float], digits: int = 3) -> float:
    """NaN if any is, or if there is none."""
    return round(torch.tensor(values or [torch.nan]).max().item(), digits)


def difference(first: dict[str, Any], second: dict[str, Any]) -> float:
    """Between two engines' log-probabilities, up to and with the step at which their tokens part."""
    gaps = []
    for ours, theirs, *tokens in zip(
        first["logprobs"], second["logprobs"], first["tokens"], second["tokens"], strict=False
    ):
        gaps += [abs(value - dict(theirs)[token]) for token, value in ours if token in dict(theirs)] or [torch.inf]
        if tokens[0] != tokens[1]:
            break
    return largest(gaps)


def judge(engine: Engine, reference: Any, engines: list[Engine]) -> None:
    """`error` is from transformers, and `difference` from the furthest stock back end with the same cache.

    Both leave out the requests in which an indexer had to choose. `difference_beyond` is over those.
    """
    prompts = SHORT_PROMPTS + LONG_PROMPTS + TIMED_PROMPTS[-1:]
    whole = len(prompts if engine.case.model == "dense" else SHORT)
    pairs = zip(prompts, engine.replies[:whole], strict=False)
    engine.result["error"] = largest([models.error(reference, *pair) for pair in pairs])
    stock = [e for e in engines if e is not engine and e.case[:3] == engine.case[:3] and e.case.backend != OURS]
    for name, part in (("difference", slice(whole)), ("difference_beyond", slice(whole, None))):
        pairs = [pair for other in stock for pair in zip(engine.replies[part], other.replies[part], strict=False)]
        if pairs:
            engine.result[name] = largest([difference(*pair) for pair in pairs])


def is_right(case: Case, result: dict[str, Any]) -> bool:
    """A stock back end need only run."""
    if "failure" in result or case.backend != OURS:
        return "failure" not in result
    fp8_bound = models.FP8_QUERY_BOUND if case.variant == "fast" else models.FP8_BOUND
    bound = models.BOUND if case.cache == "auto" else fp8_bound
    replayed = any((queries > 1) == (case.variant == "drafts") for queries in result["replays"])
    close = result["error"] < bound and result.get("difference", 0) < bound
    return replayed and close and result.get("shortfall", 0) < models.SHORTFALL_BOUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=parse_case, default=all_cases())
    parser.add_argument("--together", type=int, default=17, help="engines that share the GPU (default: 17)")
    parser.add_argument("--patience", type=float, default=600, help="seconds that they may take to start")
    parser.add_argument("--logs", type=Path, help="a folder for the models and the engines' logs")
    parser.add_argument("--results", type=Path, default=os.devnull, help="a file for the results, as JSON")
    options = parser.parse_args()
    logs = options.logs or Path(tempfile.mkdtemp(prefix="mla-serve-"))

    os.environ.update(OFFLINE, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    PROCESSES.set_forkserver_preload(PRELOADED)
    multiprocessing.forkserver.ensure_running()
    references = {}
    for model, heads in dict.fromkeys(case[:2] for case in options.cases):
        sizes = {"num_attention_heads": heads, "max_position_embeddings": 8192}
        sizes |= {} if model == "v4" else {"num_key_value_heads": heads}
        references[model, heads] = models.make(logs / f"{model}{heads}", KINDS[model], **sizes)

    versions = {name: importlib.metadata.version(name) for name in ("vllm", "torch", "triton", "transformers")}
    engines: list[Engine] = []
    for first in range(0, len(options.cases), options.together):
        try:
            engines += (Engine(case, logs) for case in options.cases[first : first + options.together])
            run(engines[first:], options.patience)
        finally:
            for engine in engines[first:]:
                engine.stop()
        for engine in engines[first:]:
            if engine.replies:
                judge(engine, references[engine.case[:2]].cuda(), engines)
            print(engine.case, json.dumps(engine.result), flush=True)
        torch.cuda.empty_cache()
        results = {str(engine.case): engine.result for engine in engines}
        lines = (f" {json.dumps(name)}: {json.dumps(result)}" for name, result in results.items())
        setting = json.dumps({"gpu": torch.cuda.get_device_name(), **versions})
        options.results.write_text(f'{{"setting": {setting},\n' + ",\n".join(lines) + "}\n")

    if wrong := [str(engine.case) for engine in engines if not is_right(engine.case, engine.result)]:
        sys.exit(f"failed: {' '.join(wrong)}")


if __name__ == "__main__":
    main()
