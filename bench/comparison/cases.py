"""The batches to time, from the command line and from files."""

import argparse
import csv
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

V4_WINDOW = 128  # tokens, which the caches v4 and v41 add to those that a shape names
SPARSE_CACHES = ("sparse", "sparse_bf16", "v4", "v41")
DENSE_CACHES = ("bf16", "fp8", "fp8_fast")


class Request(NamedTuple):
    length: int  # cached tokens, its query tokens among them; with a sparse cache, the live slots of each query token
    queries: int


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    requests: list[Request]
    padding_tokens: int  # at the end of q


@dataclass(frozen=True)
class Case:
    workload: Workload
    cache: str
    page_size: int


def read_cases(options: argparse.Namespace) -> list[Case]:
    """Those of one kind of cache follow one another, so that its pool is made once."""
    workloads = read_workloads(options)
    return [Case(w, cache, size) for cache, size, w in itertools.product(options.cache, options.page_size, workloads)]


def read_workloads(options: argparse.Namespace) -> list[Workload]:
    workloads = []

    def add(group: str, name: str, requests: list[Request]) -> None:
        if not any(length and queries for length, queries in requests):
            raise ValueError(f"{group}: '{name}' has no cached token, or no query token to see one")
        if options.top_k and max(request.length for request in requests) > options.top_k:
            raise ValueError(f"{group}: '{name}' has more live slots than --top-k allows")
        spare = (options.pad_to or len(requests)) - len(requests)
        if spare < 0:
            raise ValueError(f"{group}: '{name}' has more requests than --pad-to allows")
        workloads.append(Workload(group, name, requests + [Request(0, 0)] * spare, spare * options.queries))

    def requests_of(lengths: list[int]) -> list[Request]:
        return [Request(length, options.queries) for length in lengths]

    if options.grid or not (options.shape or options.lengths or options.workloads):
        for shape in re.findall(r'"(.*?)"', (Path(__file__).parents[1] / "grid.inc").read_text()):
            add("grid", shape.replace("x", " x "), parse_shape(shape, options.queries))
    for shape in dict.fromkeys(options.shape):
        add("shapes", shape, parse_shape(shape, options.queries))
    for files in (options.lengths, options.workloads):
        if len({path.stem for path in files}) < len(files):
            raise ValueError("results go by their file's name, so two files need different ones")
    for path in options.lengths:
        add("lengths", path.stem, requests_of(read_lengths(path)))
    for path in options.workloads:
        for batch, total in read_rows(path, "batch", "total_tokens"):
            add(path.stem, f"{batch} / {total}", requests_of([(total + i) // batch for i in range(batch)]))
    return workloads


def parse_shape(shape: str, queries: int) -> list[Request]:
    """Terms joined by +. A term is LENGTH or BATCHxLENGTH, and may end in qN, or in qM-N for M to N in turn."""
    requests = []
    for term in shape.split("+"):
        match = re.fullmatch(r"(?:([1-9]\d*)x)?(\d+)(?:q(\d+)(?:-(\d+))?)?", term)
        counts = range(int(match[3] or queries), int(match[4] or match[3] or queries) + 1) if match else ()
        if not match or not counts:
            raise ValueError(
                f"in the shape '{shape}', expected a term such as 8192, 4x8192 or 4x8192q1-4, got {term!r}"
            )
        requests += [Request(int(match[2]), counts[i % len(counts)]) for i in range(int(match[1] or 1))]
    return requests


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
