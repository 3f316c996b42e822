"""Draws the grid of a run of bench/compare.py on a GPU, as multiples of the floor. publish.py saves the figure."""

import statistics
from typing import Any

from matplotlib.figure import Figure

CACHES = ("bf16", "fp8")
PAGE_SIZE = 64
COLOURS = {"mla": "#1f77b4", "best peer": "#b0b0b0"}


def ratios(results: list[dict[str, Any]], cache: str) -> dict[str, dict[str, float]]:
    """Times over the floor's, by series and shape, and their geometric mean."""
    series: dict[str, dict[str, float]] = {name: {} for name in COLOURS}
    for result in results:
        on_grid = (result["group"], result["cache"], result["page_size"]) == ("grid", cache, PAGE_SIZE)
        if on_grid and result["microseconds"] and result["floor_microseconds"]:
            best = series["mla" if result["library"] == "mla" else "best peer"]
            ratio = result["microseconds"] / result["floor_microseconds"]
            best[result["workload"]] = min(ratio, best.get(result["workload"], ratio))
    if not series["mla"] or series["mla"].keys() != series["best peer"].keys():
        raise ValueError(f"it needs mla, a peer and the floor on the {cache} grid at page size {PAGE_SIZE}")
    return {name: own | {"geometric mean": statistics.geometric_mean(own.values())} for name, own in series.items()}


def draw(run: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    method = "back to back" if run["back_to_back"] else "in a layer"
    figure.suptitle(f"{run['device']}, {method}, {run['heads']} heads, page size {PAGE_SIZE}")
    for axes, cache in zip(figure.subplots(1, 2), CACHES, strict=True):
        series = ratios(run["results"], cache)
        shapes = list(series["mla"])
        for (name, own), shift in zip(series.items(), (-0.2, 0.2), strict=True):
            places = [i + shift for i in range(len(shapes))]
            axes.bar(places, [own[shape] for shape in shapes], 0.4, label=name, color=COLOURS[name])
        axes.axhline(1, color="black", linewidth=1, label="floor: reading the cache")
        axes.set_xticks(range(len(shapes)), shapes, rotation=30, ha="right")
        axes.set(title=f"{cache} cache", ylabel="time / floor (lower is better)")
        axes.legend()
    return figure
