"""Usage: engine.py JOB.json ANSWERS. One engine of serve_vllm.py, which runs it."""

import collections
import json
import statistics
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path[0] = str(ROOT / "test" / "engines" / "rig")

import torch  # noqa: E402
import vllm  # noqa: E402

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
CHECKED_STEPS, REPLAYS = 8, 41


class Graphs:
    """Sees the engine replay its graphs of whole steps."""

    def __init__(self) -> None:
        from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

        self.counts: collections.Counter[int] = collections.Counter()
        self.last: tuple[int, Any] | None = None
        replay = CudaGraphManager.run_fullgraph

        def seen(manager: Any, step: Any) -> None:
            self.counts[step.uniform_token_count or step.max_query_len] += 1
            self.last = step.num_tokens, manager.graphs[step]
            replay(manager, step)

        CudaGraphManager.run_fullgraph = seen

    def time_last(self, tokens: int) -> float:
        """The median, in microseconds, with a cold cache. A replay writes the step's rows again, to the same slots."""
        if self.last is None or self.last[0] != tokens:
            raise RuntimeError(f"the step replayed no graph of {tokens} tokens")
        flush, times = torch.zeros(1 << 27, device="cuda"), []
        for _ in range(REPLAYS):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(2):  # reading leaves no dirty lines, and takes long enough for the host to queue the rest
                flush.sum()
            start.record()
            self.last[1].replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop) * 1e3)
        return statistics.median(times)


def as_reply(request: Any) -> dict[str, Any]:
    (reply,) = request.outputs
    logprobs = [[(token, entry.logprob) for token, entry in step.items()] for step in reply.logprobs]
    return {"tokens": list(reply.token_ids), "logprobs": logprobs}


def main(job: dict[str, Any], answers: Path) -> None:
    def answer(**facts: object) -> None:
        with answers.open("a") as file:
            print(json.dumps(facts), file=file)

    if job["v4"]:
        from engine_rig import vllm_v4

        vllm_v4.install()
    graphs, batches = Graphs(), job["batches"]
    sizes = [1, 8] if job["drafts"] else sorted(batches)
    capture = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": sizes}
    llm = vllm.LLM(
        **job["options"],
        skip_tokenizer_init=True,
        max_num_seqs=sizes[-1],
        max_num_batched_tokens=2048,
        gpu_memory_utilization=0.02,
        async_scheduling=False,
        speculative_config=DRAFTS if job["drafts"] else None,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"mode": 0, **capture},
    )
    torch.cuda.empty_cache()

    def sampling(steps: int, logprobs: int | None) -> Any:
        return vllm.SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=logprobs)

    # The long prompts go first, so that the others' steps are not spent beside a prefill, which has no graph.
    graphs.counts.clear()
    prompts = [{"prompt_token_ids": prompt} for prompt in job["checked"]]
    replies = llm.generate(prompts[::-1], sampling(CHECKED_STEPS, 5), use_tqdm=False)[::-1]
    answer(checked=[as_reply(request) for request in replies], replays=graphs.counts)
    if job["drafts"]:
        answer(ready=True, timed=None)
        return

    # The last request is in every timed batch, and its reply is checked.
    engine, names = llm.llm_engine, [str(number) for number in range(batches[0])]
    for name, prompt in zip(names, job["timed"], strict=True):
        steps = job["options"]["max_model_len"] - len(prompt)
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling(steps, 5 if name == names[-1] else None))
    while not any(request.request_id == names[-1] for request in engine.step()):
        if not engine.has_unfinished_requests():
            raise RuntimeError("the last request gave no token")
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    answer(ready=True)

    sys.stdin.read()
    times = {}
    for batch in batches:
        engine.abort_request(names[:-batch])
        for _ in range(2):
            graphs.last = None
            outputs = {request.request_id: request for request in engine.step()}
        if len(outputs) != batch:
            raise RuntimeError(f"{len(outputs)} requests were decoded, not {batch}")
        times[batch] = graphs.time_last(batch)
    answer(timed=as_reply(outputs[names[-1]]), microseconds=times)
    engine.abort_request(names)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
