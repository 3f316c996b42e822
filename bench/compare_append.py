"""Times mla.append and mla.quantize_output beside vLLM's own kernels, and checks that the results agree.

    python bench/compare_append.py

A time is what the call adds to a graph, between a kernel that makes its values and one that follows it. vLLM must be
installed.
"""

import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / folder) for folder in ("bench", "test/python", "test/engines/rig")]

import torch  # noqa: E402
from comparison.timing import Recording, make_flush  # noqa: E402
from engine_rig import OFFLINE  # noqa: E402
from torch import Tensor  # noqa: E402

import mla  # noqa: E402

os.environ.update(OFFLINE)
from vllm import _custom_ops  # noqa: E402
from vllm.models.deepseek_v4.common.ops import fused_inv_rope_fp8_quant  # noqa: E402

PAGES, PAGE_SIZE, LAYERS, TURNS = 1024, 64, 32, 21
TOKENS = (1, 8, 32, 128)
Call = Callable[[int], object]


def time_both(values: Tensor, ours: Call, theirs: Call) -> str:
    """Each call takes a layer's number, and reads `values`."""
    source, after = torch.randn_like(values), torch.empty_like(values)

    def record(call: Call) -> Recording:
        def layers() -> Tensor:
            for layer in range(LAYERS):
                torch.mul(source, 1, out=values)
                call(layer)
                torch.mul(source, 1, out=after)
            return after

        layers()
        return Recording(layers)

    graphs, flush = [record(call) for call in (lambda _: None, ours, theirs)], make_flush()
    turns = [[graph.replay(flush) for graph in graphs] for _ in range(TURNS)]
    times = [statistics.median(turn[i] - turn[0] for turn in turns) / LAYERS for i in (1, 2)]
    return f"{len(values):4} tokens: mla {times[0]:.2f} us, vLLM {times[1]:.2f} us"


def compare_append(tokens: int, cache: str) -> bool:
    dtype = torch.bfloat16 if cache == "auto" else torch.float8_e4m3fn
    values, scale = torch.empty(tokens, 576, dtype=torch.bfloat16, device="cuda"), torch.tensor(0.37, device="cuda")
    latent, rope = values.split([512, 64], 1)
    slots = torch.randperm(PAGES * PAGE_SIZE, device="cuda")[: LAYERS * tokens].view(LAYERS, tokens)
    ours, theirs = torch.zeros(2, PAGES, PAGE_SIZE, 576, device="cuda").to(dtype)
    view = mla.Cache(ours, None if cache == "auto" else scale)
    times = time_both(
        values,
        lambda layer: mla.append(view, latent, rope, slots[layer]),
        lambda layer: _custom_ops.concat_and_cache_mla(latent, rope, theirs, slots[layer], cache, scale),
    )
    right = torch.equal(ours.float(), theirs.float()) and bool(ours.float().any())
    print(f"append, {cache:4} {times}{'' if right else ', WRONG'}")
    return right


def compare_quantize_output(tokens: int, heads: int) -> bool:
    values = torch.empty(tokens, heads, 512, dtype=torch.bfloat16, device="cuda")
    angles = torch.rand(4096, 32, device="cuda") * 2 * torch.pi
    table, positions = torch.cat([angles.cos(), angles.sin()], 1), torch.randint(4096, (tokens,), device="cuda")
    rotary = mla.Rotary(positions, *table.chunk(2, 1), "interleaved")
    calls = (
        lambda _: mla.quantize_output(values, rotary, groups=heads // 8),
        lambda _: fused_inv_rope_fp8_quant(values, positions, table, heads // 8, 8),
    )
    times = time_both(values, *calls)
    (ours, our_scales), (theirs, their_scales) = (call(0) for call in calls)
    # The two may fuse the rotation's products differently, which now and then rounds a value the other way.
    right = torch.equal(our_scales, their_scales) and bool((ours.float() != theirs.float()).float().mean() < 1e-4)
    print(f"quantize_output, {heads:3} heads {times}{'' if right else ', WRONG'}")
    return right


def main() -> None:
    results = [compare_append(tokens, cache) for cache in ("auto", "fp8") for tokens in TOKENS]
    results += [compare_quantize_output(tokens, heads) for heads in (16, 128) for tokens in TOKENS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
