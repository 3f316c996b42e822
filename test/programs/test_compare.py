"""bench/compare.py on batches as engines pad them, beside peers that misbehave, and the publication of its results."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The drop-in, but for a fault that the first request's length chooses.
FAULTY_PEER = """
import os
from mla.compat.flash_mla import get_mla_metadata, flash_mla_with_kvcache as right

def flash_mla_with_kvcache(q, rows, table, lengths, *arguments):
    if lengths[0] == 11:
        raise RuntimeError("eleven is refused")
    if lengths[0] == 12:
        os._exit(3)
    out, lse = right(q, rows, table, lengths, *arguments)
    return (out * 2 if lengths[0] == 13 else out), lse
"""


def compare(folder: Path, flags: str) -> tuple[str, dict[tuple[str, str], dict[str, object]]]:
    """What it prints, and its results by workload and library. Peers are looked for in `folder` first."""
    paths = os.pathsep.join(filter(None, [str(folder), str(ROOT / "python"), os.getenv("PYTHONPATH")]))
    command = [sys.executable, str(ROOT / "bench/compare.py"), *flags.split(), "--replays=1", f"--out={folder}"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((folder / "results.json").read_text())["results"]
    return done.stdout, {(result["workload"], result["library"]): result for result in results}


def test_no_peer_can_end_the_run(tmp_path: Path) -> None:
    (tmp_path / "flash_mla.py").write_text(FAULTY_PEER)
    (tmp_path / "aiter.py").write_text("raise OSError('built for another torch')")
    flags = "--shape 11 12 13 70+0 3x70q1-3 --queries 2 --pad-to 4 --cache bf16 --page-size 64"
    printed, results = compare(tmp_path, flags + " --libraries mla aiter flash_mla")
    assert "aiter is left out: OSError: built for another torch" in printed
    assert {workload: result["failure"] for (workload, library), result in results.items() if library != "mla"} == {
        "11": "RuntimeError: eleven is refused",
        "12": "it ended the process with code 3",
        "13": "wrong output, relative error 1",
        "70+0": "",
    }
    errors = [result["relative_error"] for (_, library), result in results.items() if library == "mla"]
    assert len(errors) == 5
    assert all(isinstance(error, float) and 0 < error < 4e-3 for error in errors)


def test_both_caches_of_v4_and_v41_are_read(tmp_path: Path) -> None:
    (tmp_path / "flash_mla.py").write_text("from mla.compat.flash_mla import *")
    flags = "--shape 2x40 --top-k 64 --pad-to 3 --cache v4 v41 --page-size 2 --heads 8 --libraries mla flash_mla"
    compare(tmp_path, flags)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(r["cache"], r["library"]) for r in results] == [("v4", "mla"), ("v4", "flash_mla"), ("v41", "mla")]
    assert all(0 < result["relative_error"] < 4e-3 for result in results)


def test_a_prefill_chunk_shares_its_rows_and_fast_has_an_fp8_query(tmp_path: Path) -> None:
    (tmp_path / "flash_mla.py").write_text("from mla.compat.flash_mla import *")
    compare(
        tmp_path, "--shape 64q3 --context 100 --cache sparse_bf16 fp8_fast --page-size 64 --libraries mla flash_mla"
    )
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    expected = [("sparse_bf16", "mla"), ("sparse_bf16", "flash_mla"), ("fp8_fast", "mla")]
    assert [(r["cache"], r["library"]) for r in results] == expected
    assert all(0 < result["relative_error"] < 4e-3 for result in results)  # the CPU is accurate at either precision


def test_the_plot_takes_the_best_peer_that_was_right() -> None:
    def result(workload: str, library: str, microseconds: float | None, page_size: int = 64) -> dict[str, object]:
        names = {"group": "grid", "cache": "fp8", "page_size": page_size, "workload": workload, "library": library}
        return names | {"microseconds": microseconds, "floor_microseconds": 2.0}

    ratios = runpy.run_path(str(ROOT / "bench/plot.py"))["ratios"]
    results = [result("a", "mla", 2), result("a", "x", 6), result("a", "y", 4), result("a", "y", 1, page_size=1)]
    results += [result("b", "mla", 8), result("b", "x", 16), result("b", "y", None)]
    assert ratios(results, "fp8") == {
        "mla": {"a": 1, "b": 4, "geometric mean": pytest.approx(2)},
        "best peer": {"a": 2, "b": 8, "geometric mean": pytest.approx(4)},
    }
    with pytest.raises(ValueError, match="needs mla, a peer and the floor on the bf16 grid"):
        ratios(results, "bf16")


def publish(docs: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-B", str(ROOT / "bench/publish.py"), f"--docs={docs}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_the_published_tables_are_those_of_the_data(tmp_path: Path) -> None:
    shutil.copy(ROOT / "docs/results.json", tmp_path)
    assert publish(tmp_path).returncode == 0
    assert (tmp_path / "results.md").read_text() == (ROOT / "docs/results.md").read_text()
    assert (tmp_path / "grid.png").stat().st_size > 0


def test_a_new_run_is_published_if_it_can_be_traced(tmp_path: Path) -> None:
    shutil.copy(ROOT / "docs/results.json", tmp_path)
    (lengths := tmp_path / "chat.txt").write_text("70\n")
    compare(tmp_path / "new", f"--lengths {lengths} --cache bf16 --page-size 64 --commit abc123")
    run = json.loads((path := tmp_path / "new/results.json").read_text())
    (ours,) = run["results"]
    ours["microseconds"] = 20.04
    run["results"] += [ours | {"library": "x", "microseconds": 9}, ours | {"library": "y", "microseconds": None}]

    for change, message in (
        ({"commit": "abc123-dirty"}, "it names no clean commit"),
        ({"results": [ours | {"failure": "wrong output"}]}, "mla failed in it"),
    ):
        path.write_text(json.dumps(run | change))
        assert message in publish(tmp_path, "--add", path).stderr
    path.write_text(json.dumps(run))
    assert "no run holds the grid" in publish(tmp_path, path).stderr
    assert not (tmp_path / "results.md").exists()

    assert publish(tmp_path, "--add", path).returncode == 0
    before, added = (tmp_path / "results.md").read_text().split("\n## CPU, 16 heads\n")
    assert before == (ROOT / "docs/results.md").read_text()
    assert "commit abc123" in added
    command = json.loads((tmp_path / "results.json").read_text())[-1]["command"]
    assert command == "python bench/compare.py --lengths chat.txt --cache bf16 --page-size 64 --replays=1"
    assert added.endswith("| Shape | bf16 `mla` | bf16 peer |\n|---|--:|--:|\n| chat | 20.0 | **9.0** |\n")

    path.write_text(json.dumps(run | {"heads": 128, "results": [ours | {"microseconds": 5}]}))
    assert publish(tmp_path, "--add", path).returncode == 0
    added = (tmp_path / "results.md").read_text().split("\n## CPU, 16 to 128 heads\n")[1]
    assert added.endswith("| 16: chat | 20.0 | **9.0** |\n| 128: chat | 5.0 |  |\n| *Geometric mean* | 10.0 |  |\n")
