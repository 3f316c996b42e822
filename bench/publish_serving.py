#!/usr/bin/env python3
"""Rewrites the table of times in docs/serving.md from docs/serving.json, which bench/serve_vllm.py writes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
OURS, BATCHES = "MLA_KERNELS", ("1", "8", "32", "128")


def rows(results: dict[str, Any]) -> Iterator[str]:
    timed = {tuple(case.split(":")): result for case, result in results.items() if "microseconds" in result}
    for case in sorted(timed, key=lambda case: (case[0], case[2], int(case[1]), case[3:])):
        model, heads, cache, backend, *variant = case
        stock = [result for other, result in timed.items() if other[:3] == case[:3] and other[3] != OURS]
        if backend != OURS:
            continue
        cells = [" ".join([model, cache.replace("auto", "bf16"), *variant]), heads]
        for batch in BATCHES:
            ours, best = timed[case]["microseconds"][batch], min(result["microseconds"][batch] for result in stock)
            cells.append(f"{ours:.0f}/{best:.0f}" if ours < best else f"{ours:.0f}/**{best:.0f}**")
        yield f"| {' | '.join(cells)} | {timed[case]['error']:.2f}/{min(result['error'] for result in stock):.2f} |\n"


def main() -> None:
    results = json.loads((DOCS / "serving.json").read_text())
    head = f"| {results['setting']['gpu']} | Heads | Batch {' | '.join(BATCHES)} | Error |\n|---|{'--:|' * 6}\n"
    page = DOCS / "serving.md"
    text, found = re.subn(r"^\|.*\| Heads \|.*\n(\|.*\n)+", head + "".join(rows(results)), page.read_text(), flags=re.M)
    if found != 1:
        raise SystemExit(f"{page} must have one table with a column of heads, not {found}")
    page.write_text(text)


if __name__ == "__main__":
    main()
