"""Times mla beside whichever of aiter, FlashMLA and FlashInfer is installed, and checks every output.

    python bench/compare.py                                   # the grid: batch 4 to 256, length 1024 and 8192
    python bench/compare.py --lengths batch.txt               # one batch, a cache length per line
    python bench/compare.py --workloads workloads.csv         # a batch per line, as batch,total_tokens

A time is for one call, all its launches included and a peer's planning left out. One graph holds 4 to 100
calls, each with its own random q and its own shuffled pages. L2 is flushed before each replay, and the median
replay is divided by the calls. Without a GPU, one call is timed by the clock.
"""

import argparse
import csv
import functools
import importlib
import importlib.util
import itertools
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import mla
from mla.compat.aiter import dtypes

sys.path.append(str(Path(__file__).resolve().parents[1] / "test" / "python"))
from reference import DEVICE, SM_SCALE, attend

ON_GPU = DEVICE.type == "cuda"
FP8_SCALE = 2.0**-5
OUR_TOLERANCE = 4e-3  # of a request's relative error
PEER_TOLERANCE = 0.1  # peers may round q and the probabilities to fp8

Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    lengths: list[int]


@dataclass(frozen=True)
class Call:
    """The inputs of one call, with its pages in both kinds of table."""

    q: Tensor
    rows: Tensor
    scale: Tensor | None
    qo_indptr: Tensor
    page_list: mla.PageList
    block_table: mla.BlockTable


@dataclass(frozen=True)
class Result:
    group: str
    cache: str
    page_size: int
    workload: str
    library: str
    microseconds: float
    relative_error: float
    failure: str


# Each library's function does its planning and returns the call to time, or None for what it does not offer.


def prepare_mla(call: Call, _: int) -> Run:
    cache = mla.Cache(call.rows, call.scale)
    pages = call.page_list if call.rows.shape[1] == 1 else call.block_table
    return lambda: mla.decode(call.q, cache, pages, sm_scale=SM_SCALE)


def prepare_aiter(call: Call, _: int) -> Run:
    """The persistent kernel. With an fp8 cache it wants an fp8 q, whose making is not timed."""
    aiter, aiter_mla = importlib.import_module("aiter"), importlib.import_module("aiter.mla")
    (batch, heads, _), page_size = call.q.shape, call.rows.shape[1]
    q, q_scale = (call.q, None) if call.scale is None else mla.quantize(call.q, call.rows.dtype)
    info = aiter.get_mla_metadata_info_v1(batch, 1, heads, q.dtype, call.rows.dtype, is_sparse=False)
    buffers = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape, dtype in info]
    meta, work_indptr, work_info, *reduce = buffers
    indptr, _, last = call.page_list
    aiter.get_mla_metadata_v1(
        *(call.qo_indptr, indptr, last, heads, 1, True, meta, work_info, work_indptr, *reduce),
        page_size=page_size,
        kv_granularity=max(page_size, 16),
        max_seqlen_qo=1,
        uni_seqlen_qo=1,
        dtype_q=q.dtype,
        dtype_kv=call.rows.dtype,
    )
    out = call.q.new_empty(batch, heads, 512)
    arguments = (q, call.rows[:, :, None], out, call.qo_indptr, *call.page_list, 1, page_size, 1, SM_SCALE)

    def run() -> Tensor:
        aiter_mla.mla_decode_fwd(*arguments, 0.0, None, None, *buffers, q_scale, call.scale)
        return out

    return run


def prepare_flash_mla(call: Call, _: int) -> Run | None:
    if call.scale is not None or call.rows.shape[1] != 64:
        return None
    flash_mla = importlib.import_module("flash_mla")
    metadata = flash_mla.get_mla_metadata(call.block_table.lengths, call.q.shape[1], 1)
    arguments = (call.q[:, None], call.rows[:, :, None], *call.block_table, 512, *metadata, SM_SCALE)
    return lambda: flash_mla.flash_mla_with_kvcache(*arguments)[0][:, 0]  # plans in its first call, the warm-up


@functools.cache
def flashinfer_workspace() -> Tensor:
    return torch.empty(128 << 20, dtype=torch.uint8, device=DEVICE)


@functools.cache
def flashinfer_wrapper(index: int):
    return importlib.import_module("flashinfer.mla").BatchMLAPagedAttentionWrapper(flashinfer_workspace())


def prepare_flashinfer(call: Call, index: int) -> Run:
    wrapper = flashinfer_wrapper(index)
    tables = (call.qo_indptr, *call.page_list[:2], call.block_table.lengths)
    wrapper.plan(*tables, call.q.shape[1], 512, 64, call.rows.shape[1], False, SM_SCALE, call.q.dtype, call.rows.dtype)
    scales = {} if call.scale is None else {"ckv_scale": FP8_SCALE, "kpe_scale": FP8_SCALE}
    return lambda: wrapper.run(*call.q.split([512, 64], -1), *call.rows.split([512, 64], -1), **scales)


LIBRARIES = {
    "mla": prepare_mla,
    "aiter": prepare_aiter,
    "flash_mla": prepare_flash_mla,
    "flashinfer": prepare_flashinfer,
}


def call_count(workload: Workload, page_size: int) -> int:
    """Enough to drown the start of the graph, within about a million rows."""
    return min(max((1 << 20) // max(row_count(workload, page_size), 1), 4), 100) if ON_GPU else 1


def row_count(workload: Workload, page_size: int) -> int:
    return sum(-(-length // page_size) * page_size for length in workload.lengths)


def make_pool(rows: int, cache: str) -> Tensor:
    pool = torch.empty(rows, 576, dtype=dtypes.fp8 if cache == "fp8" else torch.bfloat16, device=DEVICE)
    for part in pool.split(1 << 18):
        part.copy_(torch.randn(part.shape, device=DEVICE) / (FP8_SCALE if cache == "fp8" else 1))
    return pool


def make_calls(workload: Workload, pool: Tensor, page_size: int, heads: int) -> list[Call]:
    """Each call has a stretch of the pool to itself, so that its time does not depend on the size of the pool."""
    rows = pool[: len(pool) // page_size * page_size].view(-1, page_size, 576)
    scale = None if pool.dtype == torch.bfloat16 else torch.full((1,), FP8_SCALE, device=DEVICE)
    lengths = torch.tensor(workload.lengths, dtype=torch.int32, device=DEVICE)
    counts = (lengths + page_size - 1) // page_size
    indptr = torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    last, qo_indptr = (lengths - 1) % page_size + 1, torch.arange(len(indptr), dtype=torch.int32, device=DEVICE)
    used, calls = int(indptr[-1]), call_count(workload, page_size)
    entries = (indptr[:-1, None] + torch.arange(int(counts.max()), device=DEVICE)).clamp(max=used - 1)
    pages = [torch.randperm(used, dtype=torch.int32, device=DEVICE) + call * used for call in range(calls)]
    queries = torch.randn(calls, len(lengths), heads, 576, device=DEVICE).bfloat16()
    return [
        Call(q, rows, scale, qo_indptr, mla.PageList(indptr, own, last), mla.BlockTable(own[entries], lengths))
        for q, own in zip(queries, pages, strict=True)
    ]


def exact_outputs(workload: Workload, calls: list[Call]) -> Tensor:
    """[calls * batch, heads, 512] in float64. Requests of one length are taken together."""
    q, tables = torch.cat([call.q for call in calls]), torch.cat([call.block_table.table for call in calls])
    lengths, rows = calls[0].block_table.lengths.repeat(len(calls)), calls[0].rows
    out = q.new_zeros((*q.shape[:2], 512), dtype=torch.float64)
    for length in set(workload.lengths) - {0}:
        for requests in (lengths == length).nonzero()[:, 0].split(max((1 << 18) // length, 1)):
            pages = tables[requests, : -(-length // rows.shape[1])]
            values = rows.view(torch.uint8)[pages].view(rows.dtype).flatten(1, 2)[:, :length].double()
            out[requests] = attend(q[requests, None], values if calls[0].scale is None else values * FP8_SCALE)[0][:, 0]
    return out


def time_calls(runs: list[Run], replays: int) -> tuple[float, Tensor]:
    """Microseconds per call, and the outputs of the last replay."""
    outputs, times = [run() for run in runs], []
    if not ON_GPU:
        for _ in range(replays):
            start = time.perf_counter()
            outputs = [run() for run in runs]
            times.append((time.perf_counter() - start) * 1e6)
        return statistics.median(times) / len(runs), torch.cat(outputs)

    graph, flush = torch.cuda.CUDAGraph(), torch.zeros(1 << 27, device=DEVICE)
    with torch.cuda.graph(graph):
        outputs = [run() for run in runs]
    for output in outputs:
        output.fill_(math.nan)
    for _ in range(replays):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2):  # reading leaves no dirty lines, and takes long enough for the host to queue the rest
            flush.sum()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3)
    return statistics.median(times) / len(runs), torch.cat(outputs)


def measure(library: str, calls: list[Call], wanted: Tensor, replays: int) -> tuple[float, float, str] | None:
    try:
        runs = [LIBRARIES[library](call, index) for index, call in enumerate(calls)]
        if runs[0] is None:
            return None
        microseconds, out = time_calls(runs, replays)
    except Exception as error:  # one peer's refusal should not cost the other results
        if library == "mla":
            raise
        return math.nan, math.nan, f"{type(error).__name__}: {error}".splitlines()[0]
    error = float(((out - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2)).clamp(min=1e-300)).max())
    right = error <= (OUR_TOLERANCE if library == "mla" else PEER_TOLERANCE)
    return microseconds if right else math.nan, error, "" if right else f"wrong output, relative error {error:.2g}"


def measure_all(options: argparse.Namespace, workloads: list[Workload]) -> Iterator[Result]:
    rows = max(row_count(w, size) * call_count(w, size) for w in workloads for size in options.page_size)
    for cache in options.cache:
        pool = make_pool(rows + max(options.page_size), cache)
        for page_size, workload in itertools.product(options.page_size, workloads):
            calls = make_calls(workload, pool, page_size, options.heads)
            wanted = exact_outputs(workload, calls)
            for library in options.libraries:
                if measured := measure(library, calls, wanted, options.replays):
                    yield Result(workload.group, cache, page_size, workload.name, library, *measured)


def read_workloads(options: argparse.Namespace) -> list[Workload]:
    workloads = []
    if options.grid or not (options.lengths or options.workloads):
        sizes = itertools.product((4, 32, 64, 256), (1024, 8192))
        workloads += [Workload("grid", f"{batch} x {length}", [length] * batch) for batch, length in sizes]
    for files in (options.lengths, options.workloads):
        if len({path.stem for path in files}) < len(files):
            raise ValueError("results go by their file's name, so two files need different ones")
    workloads += [Workload("lengths", path.stem, read_lengths(path)) for path in options.lengths]
    for path in options.workloads:
        for batch, total in read_rows(path, "batch", "total_tokens"):
            lengths = [(total + i) // batch for i in range(batch)]  # as even as can be
            workloads.append(Workload(path.stem, f"{batch} / {total}", lengths))
    for workload in workloads:
        if not any(workload.lengths):
            raise ValueError(f"{workload.group}: '{workload.name}' has no cached token")
    return workloads


def read_lengths(path: Path) -> list[int]:
    """A length a line. A spreadsheet's #N/A or #DIV/0! is no comment."""
    lines = (re.sub(r"#(?!N/A|\S+[!?]$).*", "", line.strip()).strip() for line in read_lines(path))
    return [whole_number(path, number, text) for number, text in enumerate(lines, start=1) if text]


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path}: expected UTF-8 text; save it as that") from None


def read_rows(path: Path, *columns: str) -> list[list[int]]:
    """The named columns of a table whose first line is its header."""
    lines = read_lines(path) or [""]
    header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
    names = [name.strip().lower().replace(" ", "_") for name in header]
    if not set(columns) <= set(names):
        raise ValueError(f"{path}: line 1: expected the columns {' and '.join(columns)}, got {lines[0]!r}")
    table = []
    for number, row in enumerate(rows, start=2):
        if "".join(row).strip():
            if len(row) != len(names):
                raise ValueError(f"{path}: line {number}: expected {len(names)} columns, got {len(row)}")
            table.append([whole_number(path, number, row[names.index(column)].strip()) for column in columns])
    if not table:
        raise ValueError(f"{path}: holds no workload")
    return table


def whole_number(path: Path, line: int, text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{path}: line {line}: expected a whole number, got {text!r}")
    return int(text)


def tabulate(results: list[Result]) -> dict[str, dict[str, dict[str, Result]]]:
    """By title, library and workload."""
    tables: dict[str, dict[str, dict[str, Result]]] = {}
    for result in results:
        title = f"{result.group}, {result.cache}, page size {result.page_size}"
        tables.setdefault(title, {}).setdefault(result.library, {})[result.workload] = result
    return tables


def print_table(title: str, columns: dict[str, dict[str, Result]]) -> None:
    def line(name: str, cells: Iterator[str]) -> None:
        print(f"{name:<24}" + "".join(f"{cell:>12}" for cell in cells))

    print(f"\n{title}")
    line("microseconds", iter(columns))
    for name in next(iter(columns.values())):
        line(name, ("failed" if c[name].failure else f"{c[name].microseconds:.1f}" for c in columns.values()))
    logs = [[math.log(result.microseconds) for result in column.values()] for column in columns.values()]
    line("geometric mean", (f"{math.exp(statistics.fmean(values)):.1f}" for values in logs))
    line("largest relative error", (f"{max(r.relative_error for r in c.values()):.4f}" for c in columns.values()))
    for library, column in columns.items():
        for failure in dict.fromkeys(result.failure for result in column.values() if result.failure):
            print(f"{library}: {failure}")


def plot(tables: dict[str, dict[str, dict[str, Result]]], heading: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2 * len(tables)), layout="constrained")
    figure.suptitle(heading)
    for axes, (title, columns) in zip(figure.subplots(len(tables), squeeze=False)[:, 0], tables.items(), strict=True):
        for library, column in columns.items():
            colour = f"C{list(LIBRARIES).index(library)}"
            axes.plot(list(column), [r.microseconds for r in column.values()], "o", color=colour, label=library)
        axes.set(title=title, yscale="log", ylabel="microseconds per call")
        axes.tick_params("x", rotation=90 if len(column) > 10 else 0, labelsize=8)
        axes.grid(alpha=0.3, which="both", axis="y")
        axes.legend()
    figure.savefig(path, dpi=110)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    installed = [name for name in LIBRARIES if name == "mla" or (ON_GPU and importlib.util.find_spec(name))]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--grid", action="store_true", help="the grid as well as the files")
    add("--lengths", nargs="+", action="extend", type=Path, default=[], metavar="FILE")
    add("--workloads", nargs="+", action="extend", type=Path, default=[], metavar="CSV", help="tokens shared evenly")
    add("--cache", nargs="+", choices=("bf16", "fp8"), default=["bf16", "fp8"], help="q is bf16 in both")
    add("--page-size", nargs="+", type=positive, default=[1, 64])
    add("--heads", type=positive, default=16)
    add("--replays", type=positive, default=15)
    add("--libraries", nargs="+", choices=installed, default=installed)
    add("--out", type=Path, help="a folder for results.csv and plot.png (default: a new one in build/compare)")
    options = parser.parse_args()
    if options.heads > 256:
        parser.error(f"argument --heads: expected 1 to 256, got {options.heads}")
    options.out = options.out or Path("build/compare", time.strftime("%Y%m%d-%H%M%S"))
    if earlier := [name for name in ("results.csv", "plot.png") if (options.out / name).exists()]:
        parser.error(f"{options.out / earlier[0]} exists already; give another --out")
    try:
        workloads = read_workloads(options)
        options.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.manual_seed(0)
    heading = f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, {options.heads} heads"
    print(f"{heading}: timing {', '.join(options.libraries)}", flush=True)
    results = []
    with (options.out / "results.csv").open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, list(Result.__annotations__))
        writer.writeheader()
        for result in measure_all(options, workloads):
            writer.writerow(vars(result))
            results.append(result)
    tables = tabulate(results)
    for title, columns in tables.items():
        print_table(title, columns)
    if not importlib.util.find_spec("matplotlib"):
        print("\nno plot: matplotlib is not installed")
    elif tables:
        plot(tables, heading, options.out / "plot.png")
    print(f"\nresults are in {options.out}")
    if any(result.failure for result in results if result.library == "mla"):
        sys.exit("mla gave a wrong output")


if __name__ == "__main__":
    main()
