"""Runs clang-tidy on every C++ file of the project, and fails if one was never seen.

Each source is read once, as the build directory compiles it: for the host if it can be, else for the simulator, else
by HIP. The kernels are read again as each GPU's device pass sees them.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
UNCHECKED = {"cmake/hip-cross/hip52_compat.h"}  # its names and style are HIP's
HOST = ["-std=c++20", f"-I{ROOT}/include"]
KINDS = ["host", "simulator", "hip"]


class Unit(NamedTuple):
    name: str
    file: Path
    flags: list[str]
    kind: str = "host"


def built_units(build: Path) -> Iterator[Unit]:
    """A generated unit goes by the name of the first source that it includes."""
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = source = Path(entry["file"])
        if file.suffix == ".cu":
            continue
        if file.is_relative_to(build):
            source = Path(re.findall(r'#include "(.*)"', file.read_text())[0])
        words = shlex.split(entry["command"])
        flags = [word for word in words[1 : words.index("-o")] if not word.startswith(("-W", "-O", "-fsanitize"))]
        kind = "hip" if file.suffix == ".hip" else "simulator" if "-DMLA_SIMULATOR" in flags else "host"
        yield Unit(os.path.relpath(source, ROOT), file, flags, kind)


def tvm_ffi_headers() -> Path:
    """From this Python, or from the environment that scripts/test-python made."""
    if (spec := importlib.util.find_spec("tvm_ffi")) and spec.origin:
        return Path(spec.origin).parent / "include"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mla")
    for found in cache.glob("python-env/lib/python*/site-packages/tvm_ffi/include"):
        return found
    sys.exit("error: the headers of apache-tvm-ffi are missing: run scripts/test-python first")


def choose_units(build: Path) -> list[Unit]:
    built = sorted(built_units(build), key=lambda unit: (KINDS.index(unit.kind), unit.file.stat().st_size))
    hip = next(unit.flags for unit in built if unit.kind == "hip")
    hip = ["-x", "hip", *(flag for flag in hip if not flag.startswith("--offload-arch"))]
    cuda_root = Path(shutil.which("nvcc") or sys.exit("error: nvcc is missing")).resolve().parents[1]
    device = {
        "gfx942": [*hip, "--offload-arch=gfx942", "--cuda-device-only"],
        "gfx950": [*hip, "--offload-arch=gfx950", "--cuda-device-only"],
        "sm_90a": ["-x", "cuda", *HOST, f"--cuda-path={cuda_root}", f"-isystem{cuda_root}/include/cccl"],
    }
    device["sm_90a"] += ["--offload-arch=sm_90a", "--cuda-device-only", "-Wno-unknown-cuda-version"]
    simulator = [f"-I{ROOT}/test/sim/include", *HOST, "-DMLA_SIMULATOR", "-D__gfx950__"]
    probe = [f"-I{ROOT}/test/sim", "-DMLA_PROBE_CONFIG=using cache = mxfp4; static constexpr int heads = 64;"]

    def extra(name: str, flags: list[str], target: str = "") -> Unit:
        return Unit(f"{name} ({target})" if target else name, ROOT / name, flags)

    units = [extra(".ci/tidy_kernels.cpp", flags, target) for target, flags in device.items()]
    units += [
        extra(".ci/tidy_bindings.cpp", [*HOST, f"-isystem{tvm_ffi_headers()}"]),
        extra("test/audit/decode_kernels.hip", [*device["gfx950"], *probe]),
        extra("test/audit/small_kernels.hip", device["gfx942"]),
        extra("test/audit/automatic_kernels.hip", [*device["gfx950"], *probe]),
        extra("test/compile/seams.cpp", simulator),
        extra("test/support/own_format.hpp", ["-xc++-header", *HOST, f"-I{ROOT}/test"]),
        extra("test/host/stand_in/mla/arch/x86/amx.hpp", ["-xc++-header", *HOST]),
        extra("test/sim/probe/instance.cpp", [*simulator, *probe]),
        extra("test/sim/probe/main.cpp", simulator),
        extra("test/packaging/consumer/main.cpp", HOST),
        extra("test/compile/impossible.cpp", HOST),
        extra("test/docs/given.hpp", ["-xc++-header", *simulator]),
        extra("test/surface/gpu.cpp", simulator),
        extra("test/surface/gpu_blocks.cpp", simulator),
        extra("test/surface/tiles.cpp", simulator),
    ]
    for unit in built:
        if all(unit.name != other.name for other in units):
            units.append(unit._replace(flags=device["gfx942"] + include_paths(unit)) if unit.kind == "hip" else unit)
    return units


def include_paths(unit: Unit) -> list[str]:
    return [flag for flag in unit.flags if flag.startswith("-I")]


def tidy(unit: Unit) -> tuple[bool, set[Path]]:
    """Returns whether the unit is clean, and the files that it is made of."""
    start = time.monotonic()
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(unit.file), "--", "-H", *unit.flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    seen = {Path(path).resolve() for path in re.findall(r"^\.+ (.*)$", done.stderr, re.MULTILINE)}
    errors = re.sub(r"^(\.+ |\d+ warnings? ).*\n", "", done.stderr, flags=re.MULTILINE) if done.returncode else ""
    print(f"{time.monotonic() - start:5.1f} s  {unit.name}\n{done.stdout}{errors}", end="", flush=True)
    return done.returncode == 0, seen | {unit.file}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="configured for the CPU and HIP; nothing need be built")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", metavar="REGEX", help="the units whose names match")
    options = parser.parse_args()

    units = [unit for unit in choose_units(options.build.resolve()) if re.search(options.only or "", unit.name)]
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(tidy, units))
    if not options.only:
        patterns = ["*.hpp", "*.cpp", "*.h", "*.hip"]
        tracked = subprocess.check_output(["git", "ls-files", *patterns], cwd=ROOT, text=True).splitlines()
        seen = {path for _, paths in results for path in paths}
        if unseen := [name for name in tracked if ROOT / name not in seen and name not in UNCHECKED]:
            print("error: no unit includes", *unseen)
            return 1
    return 0 if results and all(clean for clean, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
