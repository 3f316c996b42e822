"""The scripts' own logic, in a copy of them that installs nothing, with stand-ins for a GPU and the build tools."""

import os
import shutil
import subprocess

import pytest

# Each tile takes 10 microseconds, except that one wins, one is wrong and one does not compile.
TUNED = """
case $0 in
  *_32_16_8_3) echo '{"benchmarks": [{"real_time": 8}]}' ;;
  *_32_16_8_4) [ -z "$WRONG" ] && echo '{"benchmarks": [{"real_time": 10}]}' && exit
    echo '{"benchmarks": [{"name": "4x1024", "real_time": 1, "error_occurred": true, "error_message": "lse"}]}'
    exit 1 ;;
  *) echo '{"benchmarks": [{"real_time": 10}]}' ;;
esac"""
NINJA = """
directory=$2; shift 4
mkdir -p "$directory/bin"
for program; do
  echo "[1/2] $program"
  ln -sf "$TOOLS/tuned" "$directory/bin/$program"
  [ "$program" != tune_128_16_4_1 ] || printf 'FAILED: %s\\nstatic assertion failed: This tile is large.\\n' "$program"
done"""
CMAKE = """
[ "$1" != --build ] || { mkdir -p "$2/bin"; ln -sf "$TOOLS/bench" "$2/bin/bench_hip"; echo '[1/2] Building'; }"""
TOOLS = {
    "llvm/bin/amdgpu-arch": "echo gfx942",
    "llvm/bin/clang++": "echo a compiler",
    "rocminfo": "echo Marketing Name: a card",
    "cmake": CMAKE,
    "ctest": 'echo "Test #1: suite.hip ...${OUTCOME:-Passed}"',
    "ninja": NINJA,
    "bench": "echo a case; echo microseconds; echo 4x1024 5.0",
    "tuned": TUNED,
}


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def run(root, tmp_path):
    copy, tools = tmp_path / "a checkout", tmp_path / "tools"
    for folder in ("scripts", "bench", ".ci"):
        shutil.copytree(root / folder, copy / folder)
    (copy / "scripts/install").rename(copy / "scripts/real-install")
    write_program(copy / "scripts/install", "")
    for name, body in TOOLS.items():
        write_program(tools / name, body)
    machine = {"PATH": f"{tools}:{os.environ['PATH']}", "ROCM_PATH": str(tools), "TOOLS": str(tools)}

    def run(command, **variables):
        script, *arguments = command.split()
        variables = os.environ | machine | {"MLA_BUILD_DIR": "built"} | variables
        return subprocess.run([copy / script, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("script", ["real-install", "report", "test", "test-python", "tune", "../.ci/run"])
def test_help_does_no_work(script, run, tmp_path):
    done = run(f"scripts/{script} --help")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(done.stdout.splitlines()) > 1
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scripts/real-install", "name a group"),
        ("scripts/real-install --all", "there is no group '--all'"),
        ("scripts/report --out", "unknown argument '--out'"),
        ("scripts/report a.md b.md", "unknown argument 'b.md'"),
        ("scripts/report tools", "tools exists already"),
        ("scripts/report nowhere/a.md", "nowhere is no folder that you can write to"),
        ("scripts/test gpu", "unknown argument 'gpu'"),
        ("scripts/tune --stage 2", "unrecognized arguments: --stage"),
        (".ci/run --quick", "unknown argument '--quick'"),
    ],
)
def test_a_mistake_is_named(command, message, run):
    done = run(command)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_tuner_sweeps_every_value_of_a_repeated_flag(run):
    lines = run("scripts/tune --tokens 32 --waves 4 --stages 1,2 --stages 3").stdout.splitlines()
    assert [line.partition(".stages = ")[2][:1] for line in lines[1:4]] == ["1", "2", "3"]


def test_the_report_holds_the_results_and_no_progress(run, tmp_path):
    done = run("scripts/report a.md")
    report = (tmp_path / "a.md").read_text()
    assert done.returncode == 0, report
    for result in ("a card", "Passed", "4x1024 5.0", "does not compile. This tile is large.", "mla.Tile(32, 16, 8, 3)"):
        assert result in report
    assert "fp8_e4m3fnuz;\n  static constexpr mla::tile gfx942_tile{.tokens = 32, .rows = 16, .waves = 8," in report
    assert "[1/2]" in done.stderr
    assert "[1/2]" not in report


def test_the_report_fails_on_skipped_tests_and_a_wrong_tile_and_goes_on(run, tmp_path):
    assert run("scripts/report a.md", OUTCOME="***Skipped", WRONG="1").returncode == 1
    report = (tmp_path / "a.md").read_text()
    assert report.count("**Failed**") == 2
    for result in ("found no GPU", "4x1024 5.0", "WRONG RESULT on 4x1024", "mla.Tile(32, 16, 8, 3)"):
        assert result in report
