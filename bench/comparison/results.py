"""What was measured, as tables, a plot and files."""

import csv
import json
import re
import shlex
import statistics
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    device: str
    versions: dict[str, str]
    libraries: list[str]
    absent: dict[str, str]  # the reason for each peer that could not be imported


@dataclass(frozen=True)
class Result:
    group: str
    cache: str
    page_size: int
    workload: str
    library: str
    microseconds: float | None  # none after a failure
    relative_error: float | None
    failure: str
    floor_microseconds: float | None  # none on the CPU


Table = dict[str, dict[str, Result]]  # by workload and library


def command_line() -> str:
    """This program's, without what names the machine: files go by their names alone."""
    script, *words = (Path(word).name if "/" in word and not word.startswith("--") else word for word in sys.argv)
    text = shlex.join(["python", f"bench/{script}", *words])
    return re.sub(r" ('--(out|commit)=[^']*'|--(out|commit)[ =]('[^']*'|\S+))", "", text)


def save(folder: Path, description: dict[str, object], results: list[Result]) -> None:
    rows = [asdict(result) for result in results]
    (folder / "results.json").write_text(json.dumps(description | {"results": rows}, indent=1) + "\n")
    with (folder / "results.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in fields(Result)])
        writer.writeheader()
        writer.writerows(rows)


def tabulate(results: list[Result]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for result in results:
        title = f"{result.group}, {result.cache}, page size {result.page_size}"
        tables.setdefault(title, {}).setdefault(result.workload, {})[result.library] = result
    return tables


def columns_of(table: Table) -> dict[str, list[float | None]]:
    """The times of the floor, of each library and of the best peer, for each workload."""
    rows = list(table.values())
    libraries = dict.fromkeys(library for row in rows for library in row)
    columns = {name: [row[name].microseconds if name in row else None for row in rows] for name in libraries}
    if len(peers := [times for name, times in columns.items() if name != "mla"]) > 1:
        columns["best peer"] = [min(filter(None, times), default=None) for times in zip(*peers, strict=True)]
    floors = [next(iter(row.values())).floor_microseconds for row in rows]
    return ({"floor": floors} if any(floors) else {}) | columns


def print_table(title: str, table: Table) -> None:
    def line(name: str, cells: Iterable[str]) -> None:
        print(f"{name:<24}" + "".join(f"{cell:>15}" for cell in cells))

    def cell(row: dict[str, Result], column: str, time: float | None) -> str:
        return f"{time:.1f}" if time else "failed" if column in row else "-"

    def mean(times: list[float | None]) -> str:
        return f"{statistics.geometric_mean(filter(None, times)):.1f}" if all(times) else "-"

    def largest_error(column: str) -> str:
        errors = [row[column].relative_error for row in table.values() if column in row]
        known = [error for error in errors if error is not None]
        return f"{max(known):.4f}" if known else "-"

    columns = columns_of(table)
    print(f"\n{title}")
    line("microseconds", columns)
    for i, (workload, row) in enumerate(table.items()):
        line(workload, (cell(row, column, times[i]) for column, times in columns.items()))
    line("geometric mean", map(mean, columns.values()))
    line("largest relative error", map(largest_error, columns))
    failures = (f"{r.library}: {r.failure}" for row in table.values() for r in row.values() if r.failure)
    for failure in dict.fromkeys(failures):
        print(failure)


def plot(tables: dict[str, Table], heading: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2 * len(tables)), layout="constrained")
    figure.suptitle(heading)
    colours: dict[str, str] = {}
    for axes, (title, table) in zip(figure.subplots(len(tables), squeeze=False)[:, 0], tables.items(), strict=True):
        for name, times in columns_of(table).items():
            if name != "best peer":
                colour = colours.setdefault(name, f"C{len(colours)}")
                values = [time or float("nan") for time in times]
                axes.plot(list(table), values, "_" if name == "floor" else "o", color=colour, label=name)
        axes.set(title=title, yscale="log", ylabel="microseconds per call")
        axes.tick_params("x", rotation=90 if len(table) > 10 else 0, labelsize=8)
        axes.grid(alpha=0.3, which="both", axis="y")
        axes.legend()
    figure.savefig(path, dpi=110)
