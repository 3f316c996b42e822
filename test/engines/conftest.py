"""Real engines on the CPU, each in its own environment, which scripts/test-engines makes and names."""

import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE / "rig"))

import models  # noqa: E402
from engine_rig import OFFLINE  # noqa: E402

ENVIRONMENT = OFFLINE | {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "SGLANG_USE_CPU_ENGINE": "1",
}
STEPS = 8


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    @functools.cache
    def make(kind="deepseek_v3", **sizes):
        folder = tmp_path_factory.mktemp(kind)
        return SimpleNamespace(folder=folder, reference=models.make(folder, kind, **sizes))

    return make


@pytest.fixture
def prompts():
    generator = torch.Generator().manual_seed(0)
    return lambda *lengths: [torch.randint(2, models.VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


class Engine:
    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.python = Path(os.environ["MLA_ENGINES_DIR"], name, "bin/python")
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        self.environment |= ENVIRONMENT
        self.environment |= {
            "RIG_CALLS": str(folder / "calls"),
            "VLLM_CACHE_ROOT": str(self.python.parents[1] / "cache"),
        }

    def start(self, *arguments):
        with (self.folder / "log").open("w") as log:
            return subprocess.Popen(
                [self.python, *arguments],
                env=self.environment,
                cwd=self.folder,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def stop(self, process):
        """With its workers."""
        try:
            os.killpg(process.pid, signal.SIGKILL)
        except ProcessLookupError:
            return
        process.wait()

    def use_new_cache_dir(self):
        (folder := self.folder / "kernels").mkdir()
        self.environment["MLA_CACHE_DIR"] = str(folder)
        return folder

    def seen(self, field):
        """The values that it had in the calls to mla.decode."""
        return {call[field] for call in self.calls}

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    @property
    def shortfalls(self):
        """Of the indexer, for each token that had to choose: see engine_rig.vllm_indexer."""
        return torch.tensor([float(word) for word in (self.folder / "calls.shortfalls").read_text().split()])

    def _run(self, rounds, options):
        (self.folder / "case").write_text(json.dumps({"options": options, "rounds": rounds, "steps": STEPS}))
        process = self.start(HERE / f"run_{self.name}.py", "case", "result")
        try:
            process.wait(timeout=900)
        finally:
            self.stop(process)
        return (self.folder / "result").exists()

    def answer(self, model, rounds, options):
        """The replies, the libraries that existed before the first prompt, and each reply's error."""
        assert self._run(rounds, options), self.log[-8000:]
        result = SimpleNamespace(**json.loads((self.folder / "result").read_text()))
        assert [len(reply["tokens"]) for reply in result.replies] == [STEPS] * sum(map(len, rounds))
        pairs = zip((prompt for prompts in rounds for prompt in prompts), result.replies, strict=True)
        result.errors = torch.tensor([models.error(model.reference, *pair) for pair in pairs])
        print("errors:", result.errors)
        return result

    def refusal(self, options):
        assert not self._run([], options), "the engine started"
        return self.log


@pytest.fixture
def vllm(tmp_path):
    return Engine("vllm", tmp_path)


@pytest.fixture
def sglang(tmp_path):
    return Engine("sglang", tmp_path)
