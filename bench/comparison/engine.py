"""One engine of serve_vllm.py, in a process of its own. It answers calls to its methods, which come down a pipe."""

import collections
import itertools
import os
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from comparison.replay import FLUSH_FLOATS, cold_replay

DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
CHECKED_STEPS, MOST_CHECKED_TOKENS, REPLAYS = 8, 32, 15


class Graphs:
    """Sees the engine replay its graphs of whole steps, and checks the choice of a graph's last indexer."""

    def __init__(self, sparse: bool) -> None:
        from engine_rig import vllm_indexer
        from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

        self.counts: collections.Counter[int] = collections.Counter()
        self.shortfalls: list[float] = []
        self.last: tuple[int, Any] | None = None
        choices = {}
        replay = CudaGraphManager.run_fullgraph

        def captured(choice: vllm_indexer.Choice) -> None:
            if torch.cuda.is_current_stream_capturing():
                choices[len(choice.q)] = choice

        def seen(manager: Any, step: Any) -> None:
            replay(manager, step)
            self.counts[step.uniform_token_count or step.max_query_len] += 1
            self.last = step.num_tokens, manager.graphs[step]
            if step.num_tokens in choices and step.num_tokens <= MOST_CHECKED_TOKENS:
                self.shortfalls += choices[step.num_tokens].shortfalls()

        CudaGraphManager.run_fullgraph = seen
        if sparse:
            vllm_indexer.watch(captured)


def as_reply(request: Any) -> dict[str, Any]:
    (reply,) = request.outputs
    logprobs = [[(token, entry.logprob) for token, entry in step.items()] for step in reply.logprobs]
    return {"tokens": list(reply.token_ids), "logprobs": logprobs}


def sampling(steps: int, logprobs: int | None) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=logprobs)


class Engine:
    def start(self, model: str, drafts: bool, batches: list[int], options: dict[str, Any]) -> None:
        from vllm import LLM

        if model == "v4":
            from engine_rig import vllm_v4

            vllm_v4.install()
        self._graphs = Graphs(sparse=model != "dense")
        capture = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": batches}
        self._llm = LLM(
            **options,
            skip_tokenizer_init=True,
            max_num_seqs=max(batches),
            max_num_batched_tokens=2048,
            gpu_memory_utilization=0.02,
            async_scheduling=False,
            speculative_config=DRAFTS if drafts else None,
            kernel_config={"enable_jit_warmup": False},
            compilation_config={"mode": 0, **capture},
        )
        torch.cuda.empty_cache()

    def answer(self, *rounds: list[list[int]]) -> list[dict[str, Any]]:
        """A step beside a prefill has no graph, so the last prompts of a round should be the shortest."""
        self._graphs.counts.clear()
        self._graphs.shortfalls.clear()
        replies = []
        for prompts in rounds:
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            replies += self._llm.generate(requests, sampling(CHECKED_STEPS, 5), use_tqdm=False)
        return [as_reply(request) for request in replies]

    def counts(self) -> tuple[dict[int, int], list[float]]:
        """The replays by the query tokens of a request, and the indexer's shortfalls."""
        return dict(self._graphs.counts), self._graphs.shortfalls

    def fill(self, prompts: list[list[int]], steps: int) -> None:
        """Runs until every prompt is cached. The last one is in every timed batch, and its reply is checked."""
        engine, self._names = self._llm.llm_engine, [str(number) for number in range(len(prompts))]
        last = self._names[-1]
        for name, prompt in zip(self._names, prompts, strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, sampling(steps, 5 if name == last else None))
        while not any(request.request_id == last for request in engine.step()):
            if not engine.has_unfinished_requests():
                raise RuntimeError("the last request gave no token")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def shrink(self, batch: int) -> dict[str, Any]:
        """Decodes two steps of so many requests, and returns the last one's reply so far."""
        engine = self._llm.llm_engine
        engine.abort_request(self._names[:-batch])
        for _ in range(2):
            self._graphs.last = None
            outputs = {request.request_id: request for request in engine.step()}
        if len(outputs) != batch:
            raise RuntimeError(f"{len(outputs)} requests were decoded, not {batch}")
        if self._graphs.last is None or self._graphs.last[0] != batch:
            raise RuntimeError(f"the step replayed no graph of {batch} tokens")
        torch.cuda.synchronize()
        return as_reply(outputs[self._names[-1]])

    def time(self) -> list[float]:
        """The last step's graph, in microseconds, with a cold cache. A replay writes the same rows again."""
        flush = torch.zeros(FLUSH_FLOATS, device="cuda")
        times = [cold_replay(self._graphs.last[1], flush) for _ in range(REPLAYS)]
        del flush
        torch.cuda.empty_cache()
        return times


def serve(pipe: Connection, log: Path, first_calls: list[tuple[Any, ...]]) -> None:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    engine = Engine()
    for method, *arguments in itertools.chain(first_calls, iter(pipe.recv, None)):
        pipe.send(getattr(engine, method)(*arguments))
