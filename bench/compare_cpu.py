"""Times mla on the CPU beside the two ways to write its decode in torch, and checks every output.

The two are `scaled_dot_product_attention`, and two `bmm` round a softmax. All read bf16 values, mla from shuffled
pages of 64 tokens and torch from a dense copy. The three take turns, the caches are flushed before each call, and
the median counts. MLA_CPU_INSTRUCTIONS chooses mla's instruction set.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "bench"), str(ROOT / "python")]

from compare import current_commit, positive  # noqa: E402
from comparison.results import Result, command_line, save  # noqa: E402

import mla  # noqa: E402

PAGE_SIZE = 64
SM_SCALE = 576**-0.5
TOLERANCE = {"mla": 4e-3, "sdpa": 0.1, "bmm": 0.1}  # of a request's relative error


def by_bmm(q: Tensor, rows: Tensor) -> Tensor:
    return torch.bmm(torch.bmm(q, rows.mT).mul_(SM_SCALE).softmax(-1), rows[..., :512])


def by_sdpa(q: Tensor, rows: Tensor) -> Tensor:
    """The heads are one head's query tokens. Values as wide as the keys let it use its fused kernel."""
    rows = rows[:, None]
    return torch.nn.functional.scaled_dot_product_attention(q[:, None], rows, rows, scale=SM_SCALE)[:, 0, :, :512]


def calls_on(q: Tensor, rows: Tensor, torch_type: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    batch, length, width = rows.shape
    order = torch.randperm(batch * length // PAGE_SIZE)
    cache = mla.Cache(rows.view(-1, PAGE_SIZE, width)[order])
    table = mla.BlockTable(order.argsort().int().view(batch, -1), torch.full((batch,), length, dtype=torch.int32))
    dense = q.to(torch_type), rows.to(torch_type)
    return {
        "mla": lambda: mla.decode(q, cache, table, sm_scale=SM_SCALE),
        "sdpa": lambda: by_sdpa(*dense),
        "bmm": lambda: by_bmm(*dense),
    }


def measure(batch: int, length: int, heads: int, options: argparse.Namespace) -> Iterator[Result]:
    q, rows = (torch.randn(batch, count, 576, dtype=torch.bfloat16) for count in (heads, length))
    exact = torch.cat([by_bmm(q[i, None].double(), rows[i, None].double()) for i in range(batch)])
    calls, flush = calls_on(q, rows, getattr(torch, options.torch_type)), torch.ones(1 << 27)
    times: dict[str, list[float]] = {name: [] for name in calls}
    outs = {}
    for _ in range(options.replays + 1):
        for name, call in calls.items():
            flush.sum()
            if name == "mla":
                time.sleep(0.02)  # torch's threads spin for a while after their work, on the cores that mla's need
            start = time.perf_counter()
            outs[name] = call()
            times[name].append((time.perf_counter() - start) * 1e6)
    for name, out in outs.items():
        error = float(((out - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max())
        right = error <= TOLERANCE[name]
        microseconds = statistics.median(times[name][1:]) if right else None
        failure = "" if right else f"wrong output, relative error {error:.2g}"
        workload = f"{batch} x {length}, {heads} heads"
        yield Result("shapes", "bf16", PAGE_SIZE, workload, name, microseconds, error, failure, None)


def shape(text: str) -> tuple[int, int, int]:
    batch, length, heads = map(positive, text.split("x"))
    if length % PAGE_SIZE or heads > 256:
        raise ValueError(text)
    return batch, length, heads


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else "CPU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    shapes = [(32, 4096, 16), (1, 32768, 16), (8, 4096, 128)]
    add("--shape", nargs="+", type=shape, default=shapes, help="BATCHxLENGTHxHEADS, in whole pages")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--torch-type", choices=("bfloat16", "float32"), default="bfloat16", help="of torch's copy, made beforehand")
    add("--replays", type=positive, default=9)
    add("--commit", help="of mla, for results.json (default: what git says)")
    add("--out", type=Path, help="a folder for results.json")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    device = f"{processor()}, {options.threads} threads"
    device += f", {chosen}" if (chosen := os.environ.get("MLA_CPU_INSTRUCTIONS")) else ""
    print(f"{device}; milliseconds")
    results = []
    for sizes in options.shape:
        own = list(measure(*sizes, options))
        cells = (f"{r.library} {r.failure or format((r.microseconds or 0) / 1e3, '7.2f')}" for r in own)
        print(f"{own[0].workload:<24}", *cells, sep="  ", flush=True)
        results += own
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        description = {"commit": options.commit or current_commit(), "command": command_line(), "device": device}
        save(options.out, description | {"versions": {"torch": torch.__version__}}, results)
    if any(result.failure for result in results if result.library == "mla"):
        sys.exit("mla gave a wrong output")


if __name__ == "__main__":
    main()
