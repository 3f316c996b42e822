"""Times mla.append beside vLLM's own cache write, and checks that they store the same bytes.

    python bench/compare_append.py

A time is what the write adds to a graph, between a kernel that makes its values and one that follows it. vLLM must be
installed.
"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / folder) for folder in ("bench", "test/python", "test/engines/rig")]

import torch  # noqa: E402
from comparison.libraries import import_kernels  # noqa: E402
from comparison.timing import Recording, make_flush  # noqa: E402
from torch import Tensor  # noqa: E402

import mla  # noqa: E402

PAGES, PAGE_SIZE, LAYERS, TURNS = 1024, 64, 32, 21


def compare(tokens: int, cache: str) -> bool:
    dtype = torch.bfloat16 if cache == "auto" else torch.float8_e4m3fn
    source = torch.randn(tokens, 576, dtype=torch.bfloat16, device="cuda")
    values, after, scale = torch.empty_like(source), torch.empty_like(source), torch.tensor(0.5, device="cuda")
    latent, rope = values.split([512, 64], 1)
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[: LAYERS * tokens].view(LAYERS, tokens)
    ours, theirs = torch.zeros(2, PAGES, PAGE_SIZE, 576, device="cuda").to(dtype)
    view = mla.Cache(ours, None if cache == "auto" else scale)
    write_theirs = torch.ops._C_cache_ops.concat_and_cache_mla

    def record(write: Callable[[Tensor], object]) -> Recording:
        def layers() -> Tensor:
            for layer in slots:
                torch.mul(source, 1, out=values)
                write(layer)
                torch.mul(source, 1, out=after)
            return after

        layers()
        return Recording(layers)

    graphs = [
        record(lambda _: None),
        record(lambda layer: mla.append(view, latent, rope, layer)),
        record(lambda layer: write_theirs(latent, rope, theirs, layer, cache, scale)),
    ]
    flush = make_flush()
    turns = [[graph.replay(flush) for graph in graphs] for _ in range(TURNS)]
    times = [statistics.median(turn[i] - turn[0] for turn in turns) / LAYERS for i in (1, 2)]
    right = torch.equal(ours.float(), theirs.float()) and bool(ours.float().any())
    print(f"{cache:5} {tokens:4} tokens: mla {times[0]:.2f} us, vLLM {times[1]:.2f} us{'' if right else ', WRONG'}")
    return right


if __name__ == "__main__":
    import_kernels("vllm._C_stable_libtorch")
    results = [compare(tokens, cache) for cache in ("auto", "fp8") for tokens in (1, 8, 32, 128)]
    sys.exit(not all(results))
