"""The scripts' own logic, on stand-in machines.

The scripts are copied with the system's paths moved into a folder, and their PATH holds the basic utilities and
stand-ins for all else, so nothing is installed and the real machine does not show through.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UTILITIES = (
    "awk bash cat chmod date dirname env find grep head ln mkdir nproc readlink realpath rm sed sort tail tee timeout "
    "touch tr uname cut sleep"
)
# Each tile takes 10 microseconds, except that one wins, one is wrong and one does not compile.
TUNED = """
case $0 in
  *_32_16_8_3) echo '{"benchmarks": [{"real_time": 8}]}' ;;
  *_32_16_8_3_1) echo '{"benchmarks": [{"real_time": 9}]}' ;;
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
  ln -sf "$SYSTEM/bin/tuned" "$directory/bin/$program"
  [ "$program" != tune_128_16_4_1 ] || printf 'FAILED: %s\\nstatic assertion failed: This tile is large.\\n' "$program"
done"""
CMAKE = """
[ "$1" != --version ] || echo cmake version "${CMAKE_VERSION:-3.25.1}"
[ "$1" != --build ] || { mkdir -p "$2/bin"; ln -sf "$SYSTEM/bin/bench" "$2/bin/bench_hip"; echo '[1/2] Building'; }"""
# Its programs say who compiled them.
COMPILER = """
case " $* " in
  *" -E "*) [ -z "$REFUSAL" ] || { echo "In file included from mla.hpp"; echo "$REFUSAL"; exit 1; } ;;
  *" -o "*) for out; do :; done; printf '#!/bin/sh\\necho "made by %s"\\n' "$0" >"$out"; chmod +x "$out" ;;
esac"""
# The real one, but for pip, pytest and the comparison.
PYTHON = f"""
case "$*" in
  "-m pip install"*) [ -z "$OFFLINE" ] ;;
  "-m pytest"*) echo "7 passed with $ROCM_HOME" ;;
  -m*) ;;
  *compare.py*) echo "timing mla, aiter" ;;
  *) exec "{sys.executable}" -S "$@" ;;
esac"""
# Without --download-only, it installs.
APT_GET = """
[ -z "$OFFLINE" ] || exit 100
case "$*" in *--download-only*) touch "$HOME/.cache/mla/downloads/archives/a.deb" ;; esac"""
DNF = 'case "$*" in *download*) touch "$HOME/.cache/mla/downloads/a.rpm" ;; esac'
UNPACK = 'cd "$HOME/.cache/mla/packages"; mkdir -p usr/include/gtest; touch usr/include/gtest/gtest.h'
TOOLS = {
    "apt-get": APT_GET,
    "bench": "echo a case; echo microseconds; echo 4x1024 5.0",
    "cmake": CMAKE,
    "ctest": 'echo "Test #1: suite.hip ...${OUTCOME:-Passed}"',
    "dpkg-deb": UNPACK,
    "g++": COMPILER,
    "id": 'echo "${USER_ID:-1000}"',
    "ninja": NINJA,
    "python3": PYTHON,
    "rocminfo": "echo Marketing Name: a card",
    "tuned": TUNED,
}
MODULES = ("tvm_ffi", "ninja", "build", "hatchling", "matplotlib", "pytest", "transformers")
TORCH = "import os\n__version__ = '2.9'\nclass cuda:\n    is_available = lambda: 'CUDA_TORCH' not in os.environ"


class Machine:
    """A user without root on Ubuntu with an MI300X and no ROCm, unless a test changes that."""

    def __init__(self, root, folder):
        self.folder, self.checkout, self.system = folder, folder / "a checkout", folder / "system"
        for name in ("scripts", "bench", "examples", ".ci"):
            shutil.copytree(root / name, self.checkout / name)
        for name in ("include", "pyproject.toml"):
            (self.checkout / name).symlink_to(root / name)
        for script in (self.checkout / "scripts").iterdir():
            moved = re.sub(r"(?<![\w/!])(/sys/|/dev/kfd|/opt/rocm|/usr\b)", rf"{self.system}\1", script.read_text())
            script.write_text(moved)
        for name, body in TOOLS.items():
            self.program(f"bin/{name}", body)
        for name in UTILITIES.split():
            (self.system / "bin" / name).symlink_to(shutil.which(name))
        for name in ("dev/kfd", "usr/include/gtest/gtest.h", "usr/include/benchmark/benchmark.h"):
            self.file(name)
        for name in MODULES:
            self.file(f"site/{name}.py")
        self.file("site/torch/__init__.py", TORCH)
        self.gpus(90402)

    def file(self, name, text=""):
        path = self.system / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, body):
        path = self.file(name, f'#!/bin/sh\necho "${{0##*/}} $*" >>"{self.system}/calls"\n{body}\n')
        path.chmod(0o755)
        return path

    def remove(self, *names):
        for name in names:
            (self.system / name).unlink()

    def gpus(self, *versions):
        """The driver's first node is the CPU."""
        shutil.rmtree(self.system / "sys", ignore_errors=True)
        for node, version in enumerate((0, *versions)):
            properties = f"simd_count 1216\ngfx_target_version {version}\nvendor_id 4098\n"
            self.file(f"sys/devices/virtual/kfd/kfd/topology/nodes/{node}/properties", properties)

    def calls(self, tool):
        log = self.system / "calls"
        return [line for line in log.read_text().splitlines() if line.startswith(f"{tool} ")] if log.exists() else []

    def run(self, command, **variables):
        script, *arguments = command.split()
        own = {"PATH": self.system / "bin", "SYSTEM": self.system, "PYTHONPATH": self.system / "site"}
        variables = own | {"HOME": self.folder / "home", "MLA_BUILD_DIR": "built"} | variables
        command = [self.checkout / script, *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=300)


@pytest.fixture
def machine(root, tmp_path):
    return Machine(root, tmp_path)


# Each layout of ROCm returns its compiler.
def in_opt(machine):
    return machine.program("opt/rocm/llvm/bin/clang++", COMPILER)


def from_distribution(machine, folder="usr/lib/llvm-22/bin"):
    body = f'[ "$1" = --rocmpath ] && printf %s "$SYSTEM/usr" || printf %s "$SYSTEM/{folder}"'
    (machine.system / "bin/hipconfig").symlink_to(machine.program("usr/bin/hipconfig", body))
    return machine.program(f"{folder}/clang++", COMPILER)


def from_red_hat(machine):
    machine.file("usr/lib64/rocm/llvm/amdgcn/bitcode/ocml.bc")
    return from_distribution(machine, "usr/lib64/rocm/llvm/bin")


def from_pip(machine, compiler=COMPILER):
    machine.program("bin/rocm-sdk", f'echo "{machine.system}/site/_rocm_sdk_devel"')
    machine.program("bin/hipconfig", f'echo "{machine.system}/site/_rocm_sdk_core"')
    (machine.system / "site/_rocm_sdk_core/lib/llvm/amdgcn/bitcode").mkdir(parents=True)
    link = machine.system / "site/_rocm_sdk_devel/lib/llvm/bin/clang++"
    link.parent.mkdir(parents=True)
    link.symlink_to(machine.program("site/_rocm_sdk_core/lib/llvm/bin/clang++", compiler))
    return link


@pytest.mark.parametrize(
    ("script", "word"),
    [
        ("audit", "--tile"),
        ("audit-hopper", "--against"),
        ("bench", "--replays"),
        ("demo", "--page-size"),
        ("install", "gtest"),
        ("report", "FILE"),
        ("rocm", "ROCM_PATH"),
        ("test", "--strict"),
        ("test-python", "--no-lint"),
        ("test-rocm", "spills"),
        ("tune", "--stages"),
        ("../.ci/run", "nvcc"),
    ],
)
def test_help_needs_no_tool_and_does_no_work(script, word, machine, root):
    (machine.checkout / "test").symlink_to(root / "test")
    machine.remove("bin/g++", "bin/cmake", "bin/ninja", "usr/include/benchmark/benchmark.h")
    done = machine.run(f"scripts/{script} --help")
    assert (done.returncode, done.stderr) == (0, "")
    assert word in done.stdout
    assert "std::" not in done.stdout
    assert not (machine.folder / "built").exists()
    assert not machine.calls("apt-get")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("scripts/install", "name a group"),
        ("scripts/install --all", "there is no group '--all'"),
        ("scripts/report --out", "unknown argument '--out'"),
        ("scripts/report a.md b.md", "unknown argument 'b.md'"),
        ("scripts/report system", "system exists already"),
        ("scripts/report nowhere/a.md", "nowhere is no folder that you can write to"),
        ("scripts/rocm gfx90a", "unknown argument 'gfx90a'"),
        ("scripts/test gpu", "unknown argument 'gpu'"),
        ("scripts/test-rocm gfx942", "unknown argument 'gfx942'"),
        ("scripts/tune --stage 2", "unrecognized arguments: --stage"),
        (".ci/run --quick", "unknown argument '--quick'"),
    ],
)
def test_a_mistake_is_named(command, message, machine):
    in_opt(machine)
    done = machine.run(command)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize("layout", [in_opt, from_distribution, from_red_hat, from_pip])
@pytest.mark.parametrize(("version", "target"), [(90402, "gfx942"), (90500, "gfx950")])
def test_the_demo_needs_only_rocm_in_any_layout(layout, version, target, machine):
    compiler = layout(machine)
    machine.gpus(100306, version)
    machine.remove("bin/g++", "bin/cmake", "bin/python3", "bin/apt-get")
    done = machine.run("scripts/demo --batch 2")
    assert (done.returncode, done.stdout) == (0, f"made by {compiler}\n"), done.stderr
    command = machine.calls("clang++")[-1]
    assert f"--offload-arch={target} " in command
    # Given /usr as the root, a distribution's clang no longer finds its device libraries.
    paths = re.findall(r"--rocm-\S*?path=\S*?/site/(\S+)|(--rocm)", command)
    assert paths == ([("_rocm_sdk_devel", ""), ("_rocm_sdk_core/lib/llvm/amdgcn/bitcode", "")] * (layout is from_pip))


def test_the_order_of_several_rocms(machine):
    def chosen(**variables):
        return Path(machine.run("scripts/rocm", **variables).stdout.splitlines()[1])

    assert from_distribution(machine) == chosen()
    in_system = in_opt(machine)
    assert chosen() == in_system
    machine.remove("bin/hipconfig")
    assert from_pip(machine) == chosen()
    module = machine.program("modules/rocm 7/lib/llvm/bin/clang++", COMPILER)
    assert chosen(ROCM_PATH=module.parents[3]) == chosen(ROCM_HOME=module.parents[3]) == chosen(HIPCXX=module) == module
    machine.program("bin/rocm-sdk", "exit 1")
    assert chosen() == in_system


def on_nvidia(machine, answer):
    machine.gpus()
    machine.program("bin/nvidia-smi", answer)


def without_driver(machine):
    machine.gpus()
    machine.file("sys/bus/pci/devices/0/modalias", "pci:v00001002d000074A1sv00001002sd000074A1bc12sc00i00\n")


@pytest.mark.parametrize(
    ("change", "reason", "is_supported"),
    [
        (lambda m: None, "has a gfx942 GPU, but no ROCm was found", True),
        (lambda m: m.remove("dev/kfd"), "join its group", True),
        (lambda m: m.program("bin/rocm-sdk", "exit 1"), "rocm[devel]", True),
        (lambda m: (in_opt(m), m.gpus(90500)), "takes ROCm 7.0 or later with the headers", True),
        (in_opt, "fatal error: no rocprim", True),
        (lambda m: on_nvidia(m, "echo 9.0"), "has a sm_90a GPU, but nvcc is not", True),
        (lambda m: on_nvidia(m, "echo 8.0"), "has sm_80, and the library is for", False),
        (lambda m: on_nvidia(m, "echo Driver mismatch; exit 18"), "nvidia-smi fails: Driver mismatch", False),
        (lambda m: m.gpus(90010), "has gfx90a, and the library is for", False),
        (without_driver, "the amdgpu driver shows none", False),
    ],
)
def test_what_keeps_a_gpu_from_use_is_said(change, reason, is_supported, machine):
    change(machine)
    for script, code in ("demo", 0), ("report", 2), ("tune", 2), ("test cpp", 1), ("test-python --no-lint", 2):
        done = machine.run(f"scripts/{script}", REFUSAL="fatal error: no rocprim")
        assert reason in done.stderr, script
        assert done.returncode == (code if is_supported or not script.startswith("test") else 0), script


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_part_that_fails_does_not_stop_the_others(jobs, machine):
    machine.program("bin/ctest", "echo a test failed; exit 8")
    for linter in ("ruff", "mypy"):
        machine.file(f"site/{linter}.py")
    done = machine.run("scripts/test cpp python", MLA_TARGET="cpu", MLA_JOBS=jobs)
    assert done.returncode == 1
    assert all(text in done.stdout for text in ("a test failed", "cpp: FAILED", "7 passed", "python: passed"))
    assert ("side by side" in done.stderr) == (jobs == "2")


def test_a_target_can_be_named(machine):
    assert machine.run("scripts/test cpp", MLA_TARGET="cpu").returncode == 0
    machine.gpus()
    assert "no ROCm was found" in machine.run("scripts/demo", MLA_TARGET="gfx950").stderr
    assert "MLA_TARGET must be" in machine.run("scripts/demo", MLA_TARGET="mi300").stderr
    compiler = in_opt(machine)
    assert f"made by {compiler}" in machine.run("scripts/demo", MLA_TARGET="gfx950").stdout


def test_the_demo_takes_the_users_compiler(machine):
    machine.gpus()
    compiler = machine.program("opt/gcc/bin/c++", COMPILER)
    machine.remove("bin/g++")
    assert "CXX names c++-99, which" in machine.run("scripts/demo", CXX="c++-99").stderr
    assert f"made by {compiler}" in machine.run("scripts/demo", CXX=f"{compiler} -g").stdout
    assert not machine.calls("apt-get")


@pytest.mark.parametrize("command", ["bench", "tune --tokens 32 --waves 4 --stages 2"])
def test_timing_needs_no_test_library_root_or_network(command, machine):
    in_opt(machine)
    machine.remove("usr/include/gtest/gtest.h", "usr/include/benchmark/benchmark.h")
    prefix = machine.file("modules/include/benchmark/benchmark.h").parents[2]
    done = machine.run(f"scripts/{command}", CMAKE_PREFIX_PATH=prefix)
    assert done.returncode == 0, done.stderr
    assert not machine.calls("apt-get")


@pytest.mark.parametrize(("manager", "package"), [("apt-get", "libgtest-dev"), ("dnf", "gtest-devel")])
def test_root_installs_a_library_and_a_user_unpacks_it_once(manager, package, machine):
    machine.remove("usr/include/gtest/gtest.h")
    if manager == "dnf":
        machine.remove("bin/apt-get")
        for name, body in ("dnf", DNF), ("rpm2cpio", ""), ("cpio", UNPACK):
            machine.program(f"bin/{name}", body)
    assert machine.run("scripts/install gtest", USER_ID="0").returncode == 0
    assert re.search(f"install (--no-install-recommends )?{package}$", machine.calls(manager)[-1])
    machine.program("bin/sudo", "exit 1")
    assert machine.run("scripts/install gtest").returncode == 0
    assert re.search(f"download.* {package}$", machine.calls(manager)[-1])
    assert machine.run("scripts/install gtest", OFFLINE="1").stderr == ""
    assert f"sudo {manager} install ccache" in machine.run("scripts/install ccache").stderr


def test_an_old_cmake_is_passed_over_for_its_wheel(machine):
    assert machine.run("scripts/install build").stderr == ""
    assert machine.run("scripts/install build", CMAKE_VERSION="3.22.1").returncode == 0
    assert machine.calls("python3")[-1].endswith("/.cache/mla/cmake cmake")
    done = machine.run("scripts/install build", CMAKE_VERSION="3.22.1", OFFLINE="1")
    assert done.returncode == 2
    assert "run 'scripts/install build' on a machine that has one" in done.stderr


def test_the_python_tests_never_pass_on_the_cpu_beside_a_gpu(machine):
    from_pip(machine)
    assert machine.run("scripts/test-python --no-lint").stdout.endswith("/_rocm_sdk_devel\n")
    done = machine.run("scripts/test-python --no-lint", CUDA_TORCH="1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "torch 2.9 does not see the gfx942 GPU" in done.stderr
    shutil.rmtree(machine.system / "site/torch")
    done = machine.run("scripts/test-python")
    assert done.returncode == 2
    assert "install torch for your ROCm" in done.stderr


def test_pip_has_no_reason_to_replace_a_torch(root):
    assert re.findall(r'"torch\b[^"]*"', (root / "pyproject.toml").read_text().partition("[tool.")[0]) == ['"torch"']


def test_the_tuner_sweeps_every_value_of_a_repeated_flag(machine):
    in_opt(machine)
    lines = machine.run("scripts/tune --tokens 32 --waves 4 --stages 1,2 --stages 3").stdout.splitlines()
    assert [line.partition(".stages = ")[2][:1] for line in lines[1:4]] == ["1", "2", "3"]


def test_the_tuner_tries_its_best_tile_with_non_temporal_loads(machine):
    in_opt(machine)
    lines = machine.run("scripts/tune --tokens 32 --waves 8 --stages 2,3").stdout.splitlines()
    assert lines[3].startswith("[4/4] {.tokens = 32, .rows = 16, .waves = 8, .stages = 3, .non_temporal = true}: ")
    assert lines[3].endswith(" 9.0 us")


def test_the_report_holds_the_results_and_no_progress(machine):
    in_opt(machine)
    done = machine.run("scripts/report a.md")
    report = (machine.folder / "a.md").read_text()
    assert done.returncode == 0, report
    for result in ("a card", "made by", "Passed", "4x1024 5.0", "7 passed", "mla, aiter", "This tile is large."):
        assert result in report
    assert "fp8_e4m3fnuz;\n  static constexpr mla::tile gfx942_tile{.tokens = 32, .rows = 16, .waves = 8," in report
    assert "[1/2]" in done.stderr
    assert "[1/2]" not in report
    assert not machine.calls("apt-get")


def test_the_report_fails_on_skipped_tests_and_a_wrong_tile_and_goes_on(machine):
    in_opt(machine)
    assert machine.run("scripts/report a.md", OUTCOME="***Skipped", WRONG="1").returncode == 1
    report = (machine.folder / "a.md").read_text()
    assert report.count("**Failed**") == 2
    for result in ("found no GPU", "4x1024 5.0", "WRONG RESULT on 4x1024", "mla.Tile(32, 16, 8, 3)"):
        assert result in report


def test_with_no_library_and_no_network_the_report_has_the_demo_and_python(machine):
    in_opt(machine)
    machine.remove("usr/include/gtest/gtest.h", "usr/include/benchmark/benchmark.h")
    assert machine.run("scripts/report a.md", OFFLINE="1").returncode == 1
    report = (machine.folder / "a.md").read_text()
    assert re.findall(r"^\| (\w+).* \| done", report, re.MULTILINE) == ["Machine", "Demo", "Python", "Through"]
    assert "libgtest-dev could not be installed" in report
    assert not machine.calls("ctest")


@pytest.mark.parametrize(("refused", "targets"), [("__gfx950__", ["gfx942"]), ("NONE", ["gfx942", "gfx950"])])
def test_cmake_finds_rocm_from_pip_and_the_chips_that_its_headers_know(refused, targets, machine, root):
    """The real CMake and the cross-compiler. The rocPRIM of ROCm 6.4 stops with #error on gfx950."""
    bitcode = Path(os.getenv("MLA_ROCM_DEVICE_LIBS", Path.home() / ".cache/mla/rocm-device-libs"), "lib/amdgcn/bitcode")
    if not (bitcode.is_dir() and shutil.which("clang++-22") and shutil.which("cmake")):
        pytest.skip("needs scripts/install build hip-cross")
    header = machine.file("chips.h", f"#ifdef {refused}\n#error unknown chip\n#endif\n")
    shim = f'-Wno-unused-command-line-argument --rocm-path=/usr -include "{root}/cmake/hip-cross/hip52_compat.h"'
    rocm = from_pip(machine, f'exec clang++-22 "$@" {shim} -include {header}').parents[3]
    shutil.copytree(bitcode, machine.system / "site/_rocm_sdk_core/lib/llvm/amdgcn/bitcode", dirs_exist_ok=True)
    shutil.copytree(root / "cmake/hip-cross/lib/cmake", rocm / "lib/cmake")
    (machine.folder / "venv").mkdir()
    (machine.system / "bin/rocm-sdk").rename(machine.folder / "venv/rocm-sdk")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("ROCM_", "HIP"))}
    variables["PATH"] = f"{machine.folder}/venv:{variables['PATH']}"
    options = ["--preset=hip", "-DMLA_BUILD_TESTS=OFF", "-DMLA_BUILD_BENCHMARKS=OFF"]
    subprocess.run(["cmake", "-S", root, "-B", machine.folder / "built", *options], env=variables, check=True)
    command = json.loads((machine.folder / "built/compile_commands.json").read_text())[0]["command"]
    assert command.startswith(str(rocm))
    assert re.findall(r"--offload-arch=(\w+)", command) == targets
