"""Compiles a config twice: to the chip's assembly, and to a program that runs on the simulator."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .configs import Config

ROOT = Path(__file__).resolve().parents[2]
SIM = ROOT / "test" / "sim"
GENERATOR = Path(__file__).resolve().with_name("generator.py")
COMPILER = "clang++-22"


class AuditError(Exception):
    """The audit could not be made. The message says why."""


def _hip_flags() -> list[str]:
    prefix = Path(os.environ.get("MLA_ROCM_DEVICE_LIBS", Path.home() / ".cache/mla/rocm-device-libs"))
    return [
        *("-x", "hip", "-O3", "--cuda-device-only", "-Wno-unused-command-line-argument", "--rocm-path=/usr"),
        f"--rocm-device-lib-path={prefix}/lib/amdgcn/bitcode",
        *("-include", str(ROOT / "cmake/hip-cross/hip52_compat.h")),
    ]


def _escaped(path: Path | str) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class Build:
    """Collects what is wanted, then has Ninja make what is out of date."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._edges: dict[str, str] = {}

    def assembly(self, target: str, config: Config, generator: tuple[str, str] | None = None) -> Path:
        """The decode and reduce kernels: from clang, or from its IR and a (name, library) of generator.py."""
        chosen = f"-DMLA_PROBE_CONFIG={config.source(target)}"
        ir = self._device(target, f"{config.name}.ll", "decode_kernels.hip", [chosen, "-emit-llvm"])
        command: list[Path | str]
        if generator is None:
            output = ir.with_suffix(".s")
            command = [COMPILER, "--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-nogpulib", "-O3", "-S"]
            command += ["-Xclang", "-disable-llvm-passes", ir, "-o", output]
        else:
            output = ir.with_suffix(f".{generator[0]}.s")
            command = [sys.executable, GENERATOR, generator[1], target, ir, output]
        quoted = shlex.join(map(str, command)).replace("$", "$$")
        inputs = f"{target}/{ir.name} | {_escaped(GENERATOR)}"
        self._edges[str(output)] = f"build {target}/{output.name}: run {inputs}\n  line = {quoted}\n"
        return output

    def unoptimised(self, target: str, config: Config) -> Path:
        """The same at -O0, where inline asm gets no operand in a scalar register unless it sees to that itself."""
        chosen = f"-DMLA_PROBE_CONFIG={config.source(target)}"
        return self._device(target, f"{config.name}-O0.s", "decode_kernels.hip", [chosen, "-O0"])

    def other_kernels(self, target: str) -> list[Path]:
        """Those whose resources alone are audited: the small ones, a user's own, and those that hold two loops."""
        return [
            self._device(target, "small.s", "small_kernels.hip", []),
            self._device(target, "fused.s", "../../examples/fused_kernel.cpp", []),
            self._device(target, "automatic.s", "automatic_kernels.hip", []),
        ]

    def probe(self, target: str, config: Config) -> Path:
        host = ["-DMLA_SIMULATOR", f"-I{SIM}/include", "-c"]
        chip = [*host, f"-D__{target}__", "-O1"]
        sources = [*sorted(SIM.glob("machine/*.cpp")), SIM / "probe/inputs.cpp", SIM / "probe/main.cpp"]
        objects = [self._compile(f"{s.stem}.o", s, [*host, "-O2"]) for s in sources if s.stem != "chip"]
        objects.append(self._compile(f"{target}/chip.o", SIM / "machine/chip.cpp", chip))
        program = f"{target}/{config.name}"
        chosen = f"-DMLA_PROBE_CONFIG={config.source(target)}"
        library, flags = self._precompiled(f"{target}/simulated", ["-x", "c++", *chip])
        objects.append(self._compile(f"{program}.o", SIM / "probe/instance.cpp", [*flags, chosen], [library]))
        self._edges[program] = f"build {program}: link {' '.join(objects)}\n"
        return self._directory / program

    def run(self, jobs: int) -> None:
        for tool in (COMPILER, "ninja"):
            if shutil.which(tool) is None:
                raise AuditError(f"{tool} is missing: run `scripts/install build test clang hip-cross`")
        launcher = "CCACHE_SLOPPINESS=pch_defines,time_macros ccache " if shutil.which("ccache") else ""
        self._directory.mkdir(parents=True, exist_ok=True)
        (self._directory / "audit.ninja").write_text(
            f"rule compile\n  command = {launcher}{COMPILER} -std=c++20 $flags -MD -MF $out.d $in -o $out\n"
            "  depfile = $out.d\n  deps = gcc\n"
            "rule run\n  command = $line\n"
            f"rule link\n  command = {COMPILER} $in -lboost_context -pthread -o $out\n" + "".join(self._edges.values())
        )
        command = ["ninja", "--quiet", "-f", "audit.ninja", f"-j{jobs}"]
        done = subprocess.run(command, cwd=self._directory, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise AuditError(f"the build failed\n{done.stdout}{done.stderr}")

    def _device(self, target: str, name: str, source: str, flags: list[str]) -> Path:
        common = [*_hip_flags(), f"--offload-arch={target}", "-S", f"-I{SIM}"]
        library, with_library = self._precompiled(f"{target}/device", common)
        flags = [*(common if "-O0" in flags else with_library), *flags]
        headers: list[Path | str] = [library, *sorted(SIM.glob("probe/*.hpp"))]
        return self._directory / self._compile(f"{target}/{name}", ROOT / "test/audit" / source, flags, headers)

    def _precompiled(self, name: str, flags: list[str]) -> tuple[str, list[str]]:
        """mla.hpp, which is two fifths of a config's time, and the flags that use it."""
        emit = [*flags, "-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp", "-w"]
        headers = sorted(ROOT.glob("include/**/*.hpp"))  # a device-only compilation writes no dependency file
        output = self._compile(f"{name}.pch", ROOT / "include/mla/mla.hpp", emit, headers)
        return output, [*flags, "-Xclang", "-include-pch", "-Xclang", output]

    def _compile(self, output: str, source: Path, flags: list[str], headers: Sequence[Path | str] = ()) -> str:
        quoted = shlex.join([*flags, f"-I{ROOT}/include"]).replace("$", "$$")
        inputs = " ".join([_escaped(source), "|", *map(_escaped, headers)])
        self._edges[output] = f"build {output}: compile {inputs}\n  flags = {quoted}\n"
        return output


def run_probe(program: Path, arguments: Sequence[object]) -> dict[str, list[list[float]]]:
    """The numbers of each line that the probe prints, by the line's name."""
    command = [str(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise AuditError(f"`{shlex.join(command)}` failed with status {done.returncode}\n{done.stderr.strip()}")
    lines = defaultdict(list)
    for name, *numbers in map(str.split, done.stdout.splitlines()):
        lines[name].append([float(number) for number in numbers])
    return lines
