#!/usr/bin/env python3
"""Draws docs/grid.png from the 16-head table of docs/performance.md, so that the figures stand in one place."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
GRID_SHAPES = 8


def read_grid(page: str) -> list[dict[str, str]]:
    """The grid's rows and their mean, by column name."""
    lines = page[page.index("| Shape |") :].splitlines()
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines[: GRID_SHAPES + 3])
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = read_grid((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axes, cache in zip(figure.subplots(1, 2), ("bf16", "fp8"), strict=True):
        series = (("mla", f"{cache}, page 64", -0.2, "#1f77b4"), ("best peer", f"{cache} peer", 0.2, "#b0b0b0"))
        for label, column, shift, colour in series:
            ratios = [float(row[column]) / float(row[f"{cache} floor"]) for row in rows]
            axes.bar([i + shift for i in range(len(rows))], ratios, 0.4, label=label, color=colour)
        axes.axhline(1, color="black", linewidth=1, label="floor: reading the cache")
        axes.set_xticks(range(len(rows)), [row["Shape"] for row in rows], rotation=30, ha="right")
        axes.set(title=f"{cache} cache, 16 heads, page size 64, H100", ylabel="time / floor (lower is better)")
        axes.legend()
    figure.savefig(DOCS / "grid.png", dpi=90)


if __name__ == "__main__":
    main()
