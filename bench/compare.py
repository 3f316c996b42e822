"""Times mla beside whichever of aiter, FlashMLA, FlashInfer and vLLM's kernels is installed, and checks every output.

    python bench/compare.py                                   # the grid: batch 4 to 256, length 1024 and 8192
    python bench/compare.py --shape 3x1000 --pad-to 256       # as in a graph that was captured for 256 requests
    python bench/compare.py --shape 64x8192q1-4 --heads 128   # 1, 2, 3, 4, 1, ... query tokens
    python bench/compare.py --shape 24x512 --cache v4 v41     # a top 512, and a window of 128 in a cache of its own
    python bench/compare.py --shape 2048q4096 --cache sparse_bf16 --context 32768   # a chunk of a sparse prefill
    python bench/compare.py --lengths batch.txt               # one batch, a cache length per line
    python bench/compare.py --workloads workloads.csv         # a batch per line, as batch,total_tokens

A time is what one call adds to a model's layer, a peer's planning left out. A graph holds 4 to 24 layers, each a
GEMM, a kernel that writes q, the attention over pages of its own, and another GEMM; the same graph without the
attention is subtracted. The libraries and the floor, which only reads the pages, take turns. L2 is flushed before
each replay, and the median counts. Without a GPU, one call is timed by the clock.

mla gets a bf16 q, but with the cache fp8_fast an fp8 one and precision "fast", which is how its fp8 peers compute.
The cache sparse has DeepSeek V3.2's rows of 656 bytes.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / folder) for folder in ("bench", "test/python", "test/engines/rig")]

from comparison.cases import DENSE_CACHES, SPARSE_CACHES, read_cases  # noqa: E402
from comparison.results import Result, Setup, command_line, plot, print_table, save, tabulate  # noqa: E402
from comparison.supervisor import WorkerError, measure_all  # noqa: E402

LIBRARIES = (
    *("mla", "aiter", "flash_mla", "flashinfer", "flashinfer_fp8", "flashinfer_sparse"),
    *("vllm_flash_mla", "vllm_fp8", "vllm_fa3", "vllm_fa3_auto"),
)
SETTINGS = ("heads", "queries", "pad_to", "top_k", "context", "tight_table", "non_causal", "back_to_back", "replays")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--grid", action="store_true", help="the grid as well as the shapes and files")
    add("--shape", nargs="+", action="extend", default=[], help="such as 65536+63x512, or 63x8192+8192q2")
    add("--lengths", nargs="+", action="extend", type=Path, default=[], metavar="FILE")
    add("--workloads", nargs="+", action="extend", type=Path, default=[], metavar="CSV", help="tokens shared evenly")
    add("--cache", nargs="+", choices=(*DENSE_CACHES, *SPARSE_CACHES), default=["bf16", "fp8"])
    add("--page-size", nargs="+", type=positive, default=[1, 64])
    add("--heads", type=positive, default=16)
    add("--queries", type=positive, default=1, help="query tokens per request")
    add("--pad-to", type=positive, metavar="BATCH", help="fill each batch with spare requests, and q with padding")
    add("--top-k", type=positive, metavar="K", help="slots in a sparse cache's lists; a length says how many are live")
    add(
        "--context", type=positive, metavar="ROWS", help="that all sparse lists choose from (default: each has its own)"
    )
    add("--tight-table", action="store_true", help="no larger than needed (default: 163,840 tokens a request)")
    add("--non-causal", action="store_true")
    add("--back-to-back", action="store_true", help="time the calls with no other kernel between them")
    add("--replays", type=positive, default=15)
    add("--libraries", nargs="+", choices=LIBRARIES, help="default: all on a GPU, and otherwise mla")
    add("--commit", help="of mla, for results.json (default: what git says)")
    add("--out", type=Path, help="a folder for the results and their plot (default: a new one in build/compare)")
    return parser


def current_commit() -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.heads > 256:
        parser.error(f"argument --heads: expected 1 to 256, got {options.heads}")
    if (options.top_k or options.context) and not set(SPARSE_CACHES) & set(options.cache):
        parser.error(f"--top-k and --context need a sparse cache: {', '.join(SPARSE_CACHES)}")
    options.out = options.out or Path("build/compare", time.strftime("%Y%m%d-%H%M%S"))
    if earlier := [name for name in ("results.csv", "results.json", "plot.png") if (options.out / name).exists()]:
        parser.error(f"{options.out / earlier[0]} exists already; give another --out")
    try:
        cases = read_cases(options)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    description = {"commit": options.commit or current_commit(), "command": command_line()}
    description |= {name: vars(options)[name] for name in SETTINGS}
    results: list[Result] = []
    heading = failure = ""
    try:
        for news in measure_all(options, cases):
            if not isinstance(news, Setup):
                results += news
                save(options.out, description, results)
            elif not heading:
                heading = f"{news.device}, {options.heads} heads"
                description |= asdict(news)
                for library, reason in news.absent.items():
                    print(f"{library} is left out: {reason}")
                print(f"{heading}: timing {', '.join(news.libraries)}", flush=True)
    except WorkerError as error:
        failure = f"error: {error}"

    tables = tabulate(results)
    for title, table in tables.items():
        print_table(title, table)
    if not importlib.util.find_spec("matplotlib"):
        print("\nno plot: matplotlib is not installed")
    elif tables:
        plot(tables, heading, options.out / "plot.png")
    print(f"\nresults are in {options.out}")
    if failure or any(result.failure for result in results if result.library == "mla"):
        sys.exit(failure or "mla gave a wrong output")


if __name__ == "__main__":
    main()
