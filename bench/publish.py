#!/usr/bin/env python3
"""Writes the published tables and plot, docs/results.md and docs/grid.png, from docs/results.json.

Given the results.json files of bench/compare.py or bench/compare_cpu.py, it first puts them into that file, in this
order and in place of the runs that it held.
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import plot

DOCS = Path(__file__).resolve().parent.parent / "docs"
INTRODUCTION = """# Measured times

`bench/publish.py` writes this page from [results.json](results.json), which also has the command of each run and
the version and time of each library. Times are in microseconds.
The *peer* is the fastest other library that gave a right result, and is bold where it beats `mla`.
[performance.md](performance.md) has the method.
"""
SETTINGS = {
    "pad_to": "padded to {} requests",
    "top_k": "lists of {}",
    "context": "a context of {} rows",
    "tight_table": "tight tables",
    "non_causal": "no mask",
    "back_to_back": "back to back",
}
KINDS = {"sparse": "sparse", "sparse_bf16": "sparse", "v4": "two caches", "v41": "two caches"}

Run = dict[str, Any]  # a results.json
Times = dict[str, float | None]  # of the floor, mla and the peer
Line = tuple[str, dict[str, Times]]  # a label, and the times of each cache


def read_run(path: Path) -> Run:
    """Refuses a run whose figures could not be traced or trusted."""
    run: Run = json.loads(path.read_text(encoding="utf-8"))
    if not run["commit"] or run["commit"].endswith("-dirty"):
        raise ValueError(f"{path}: it names no clean commit; measure one, and give it with --commit")
    if not run["results"] or any(result["failure"] for result in run["results"] if result["library"] == "mla"):
        raise ValueError(f"{path}: mla failed in it, or nothing ran")
    return run


def times_of(results: list[dict[str, Any]]) -> Times:
    def best(ours: bool) -> float | None:
        times = (result["microseconds"] for result in results if (result["library"] == "mla") == ours)
        return min(filter(None, times), default=None)

    floor = results[0]["floor_microseconds"] if results else None
    return {"floor": floor, "`mla`": best(ours=True), "peer": best(ours=False)}


def mean_of(rows: list[Times]) -> Times:
    """A column with a gap has none."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: statistics.geometric_mean(filter(None, of)) if all(of) else None for name, of in columns.items()}


def table(results: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each workload, and a set of columns for each cache."""

    def distinct(*fields: str) -> list[tuple[Any, ...]]:
        return list(dict.fromkeys(tuple(result[field] for field in fields) for result in results))

    def times(*names: object) -> Times:
        return times_of([r for r in results if (r["rows"], r["group"], r["workload"], r["cache"]) == names])

    def cell(row: Times, name: str) -> str:
        time, ours = row[name], row["`mla`"]
        if time is None:
            return ""
        return f"**{time:.1f}**" if name == "peer" and ours and time < ours else f"{time:.1f}"

    def with_mean(own: list[Line]) -> list[Line]:
        return [*own, ("*Geometric mean*", {cache: mean_of([row[cache] for _, row in own]) for cache in caches})]

    caches, has_rows = [cache for (cache,) in distinct("cache")], len(distinct("rows")) > 1
    lines: list[Line] = []
    for rows, group in distinct("rows", "group"):
        names = [name for *of, name in distinct("rows", "group", "workload") if of == [rows, group]]
        prefix = f"{rows}: " if has_rows else ""
        own = [(prefix + name, {cache: times(rows, group, name, cache) for cache in caches}) for name in names]
        lines += with_mean(own) if group == "grid" else own
    lines = with_mean(lines) if has_rows else lines
    columns = [(c, name) for c in caches for name in times_of([]) if any(row[c][name] for _, row in lines)]
    if ("fp8", "floor") in columns:  # which reads the same rows
        columns = [column for column in columns if column != ("fp8_fast", "floor")]
    yield f"| {'Heads: shape' if has_rows else 'Shape'} | {' | '.join(map(' '.join, columns))} |"
    yield "|---|" + "--:|" * len(columns)
    for label, row in lines:
        yield f"| {label.replace(' x ', 'x')} | " + " | ".join(cell(row[cache], name) for cache, name in columns) + " |"


def conditions(run: Run) -> tuple[object, ...]:
    """Neighbouring runs that agree in these differ only in their rows and shapes, and share a table."""
    caches = list(dict.fromkeys(result["cache"] for result in run["results"]))
    return (caches, *(run.get(key) for key in ("device", "commit", "versions", *SETTINGS)))


def rows_of(run: Run) -> str:
    """Its heads, times its query tokens if it has drafts."""
    return f"{run['heads']}x{run['queries']}" if run.get("queries", 1) > 1 else str(run["heads"])


def section(runs: list[Run]) -> Iterator[str]:
    """With a table for each page size."""
    first, results = runs[0], [result | {"rows": rows_of(run)} for run in runs for result in run["results"]]
    heads = sorted({run["heads"] for run in runs})
    title = [first["device"], f"{heads[0]} heads" if len(heads) == 1 else f"{heads[0]} to {heads[-1]} heads"]
    title += [text.format(first[key]) for key, text in SETTINGS.items() if first.get(key)]
    title += [f"{first['queries']} query tokens"] if len(runs) == 1 and first.get("queries", 1) > 1 else []
    title += dict.fromkeys(KINDS[result["cache"]] for result in results if result["cache"] in KINDS)
    peers = dict.fromkeys(f"`{r['library']}`" for r in results if r["library"] != "mla" and r["microseconds"])
    yield f"\n## {', '.join(title)}\n"
    yield f"Measured at commit {first['commit']}. Peers: {', '.join(peers) or 'none'}."
    for size in dict.fromkeys(result["page_size"] for result in results):
        yield f"\nAt page size {size}:\n"
        yield from table([result for result in results if result["page_size"] == size])


def page(runs: list[Run]) -> str:
    sections = (section(list(alike)) for _, alike in itertools.groupby(runs, conditions))
    return INTRODUCTION + "".join(f"{line}\n" for lines in sections for line in lines)


def stored(runs: list[Run]) -> str:
    """JSON with a result to a line."""

    def one(run: Run) -> str:
        description = json.dumps({name: value for name, value in run.items() if name != "results"})
        return f'{description[:-1]}, "results": [\n  ' + ",\n  ".join(map(json.dumps, run["results"])) + "]}"

    return "[" + ",\n".join(map(one, runs)) + "]\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, metavar="FILE", help="the first with the grid is plotted")
    parser.add_argument("--add", action="store_true", help="keep the runs that it held, before these")
    parser.add_argument("--docs", type=Path, default=DOCS, metavar="FOLDER", help="in place of docs/")
    options = parser.parse_args()
    data = options.docs / "results.json"
    try:
        runs = json.loads(data.read_text(encoding="utf-8")) if options.add or not options.runs else []
        runs += [read_run(path) for path in options.runs]
        grids = [run for run in runs if any(result["group"] == "grid" for result in run["results"])]
        if not grids:
            raise ValueError("no run holds the grid, which the plot shows")
        text, figure = page(runs), plot.draw(grids[0])
        data.write_text(stored(runs), encoding="utf-8")
        (options.docs / "results.md").write_text(text, encoding="utf-8")
        figure.savefig(options.docs / "grid.png", dpi=90)
    except KeyError as error:
        parser.error(f"a run lacks the field {error}")
    except (OSError, ValueError, TypeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
