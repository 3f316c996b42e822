"""Audits the compiled AMD kernels with no AMD GPU, and fails if one misses a bar. See docs/simulator.md."""

import argparse
import dataclasses
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

from . import assembly, bars, grid, report
from .build import ROOT, AuditError, Build, run_probe
from .chips import CHIPS, Chip
from .configs import CONFIGS, TILE_FIELDS, USUAL, Config
from .figures import measure

# Short, cut, ragged and empty requests, with and without several query tokens.
CHECKS = ([1], [256], [700, 0, 65, 3], ["queries=2", "page_size=3", 130, 2, 333], ["splits=1", 577, 31])


def _tile(text: str) -> str:
    if not re.fullmatch(rf"(({'|'.join(TILE_FIELDS)})=\d+(,|$))*", text):
        raise argparse.ArgumentTypeError(f"must look like tokens=64,stages=3, with fields from {TILE_FIELDS}")
    return text


def _generator(text: str) -> tuple[str, str]:
    name, _, library = text.partition("=")
    if not re.fullmatch(r"[\w.-]+", name) or not Path(library).is_file():
        raise argparse.ArgumentTypeError("must be a name, = and the file of an LLVM library")
    return name, str(Path(library).resolve())


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/audit", description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=f"default: {', '.join(USUAL)}")
    parser.add_argument("--all", action="store_true", help="every format at every height of tile")
    parser.add_argument(
        "--spills",
        action="append",
        type=_generator,
        metavar="NAME=LIBRARY",
        help="only look for spills, also in what this LLVM library makes of clang's IR; scripts/test-rocm gets AMD's",
    )
    parser.add_argument("--target", choices=CHIPS, help="default: both")
    parser.add_argument("--check", action="store_true", help="only run a few calls on the simulator")
    parser.add_argument("--tile", type=_tile, default="", help="try another tile, such as tokens=64,stages=3")
    parser.add_argument("--members", default="", help="C++ members to add to each config")
    parser.add_argument("--build", type=Path, default=ROOT / "build/audit", help="default: build/audit")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    arguments = parser.parse_args()
    for name in set(arguments.configs) - CONFIGS.keys():
        parser.error(f"there is no config {name}; choose from {', '.join(CONFIGS)}")
    return arguments


def _check(chip: Chip, configs: list[Config], build: Build, jobs: int) -> None:
    probes = [build.probe(chip.target, config) for config in configs]
    build.run(jobs)
    for config, probe in zip(configs, probes, strict=True):
        runs = [run_probe(probe, ["decode", f"heads={config.rows}", *call]) for call in CHECKS]
        error = max(run["relative_error"][0][0] for run in runs)
        print(f"{chip.target} {config.name}: right on {len(runs)} calls, relative error up to {error:.2g}")


def _family(kernel: assembly.Kernel) -> str:
    found = re.search(r"\d([a-z_]+)_kernel|\d(fused_[a-z]+)", kernel.name)
    return found[1] or found[2] if found else kernel.name


def _kernels_in(path: Path) -> list[assembly.Kernel]:
    """Those of the other chip have no code here, and a launch bound of one thread."""
    return [kernel for kernel in assembly.parse(path.read_text()) if kernel.resources["max_flat_workgroup_size"] > 1]


def _kernel_of(family: str, kernels: list[assembly.Kernel]) -> assembly.Kernel:
    (found,) = (kernel for kernel in kernels if _family(kernel) == family)
    return found


def _spills(
    chip: Chip, configs: list[Config], build: Build, jobs: int, generators: list[tuple[str, str]]
) -> dict[str, list[bars.Bar]]:
    named = {"clang 22": None} | {generator[0]: generator for generator in generators}
    paths = {c.name: {name: build.assembly(chip.target, c, each) for name, each in named.items()} for c in configs}
    build.run(jobs)
    kernels = {
        config: {name: _kernel_of("decode", _kernels_in(path)) for name, path in versions.items()}
        for config, versions in paths.items()
    }
    print(f"## {chip.target}\n\n{report.spills(kernels)}")
    return {config: bars.of_generators(versions, chip.target) for config, versions in kernels.items()}


def _bars_of_code(kernels: list[assembly.Kernel], chip: Chip) -> list[bars.Bar]:
    return bars.of_resources(kernels) + bars.of_hazards(kernels, chip.target)


def _audit(chip: Chip, configs: list[Config], build: Build, jobs: int, whole: bool) -> dict[str, list[bars.Bar]]:
    """Prints one chip's tables, and returns the bars of each config and family of small kernels."""
    built = {config: (build.assembly(chip.target, config), build.probe(chip.target, config)) for config in configs}
    small = build.other_kernels(chip.target) if whole else []
    if whole:
        build.unoptimised(chip.target, configs[0])
    build.run(jobs)

    audited, microseconds, found = [], {}, {}
    others = [kernel for path in small for kernel in _kernels_in(path)]
    for config, (path, probe) in built.items():
        kernels = _kernels_in(path)
        decode = _kernel_of("decode", kernels)
        others += [kernel for kernel in kernels if kernel is not decode]
        figures = measure(chip, config, decode, _kernel_of("reduce", kernels), probe)
        audited.append(figures)
        found[config.name] = _bars_of_code([decode], chip) + bars.of_main_loop(figures)
        microseconds[config.name] = [grid.call_seconds(figures, probe, *shape) * 1e6 for shape in grid.GRID]
    families = defaultdict(list)
    for kernel in others:
        families[_family(kernel)].append(kernel)

    print(f"## {chip.target} ({chip.card}, {chip.compute_units} CUs): compiled and simulated, not run on the card\n")
    print(report.resources(audited), report.small_kernels(families), sep="\n")
    print(report.instructions(audited), report.clocks(audited), sep="\n")
    print(report.startups(audited), report.grid(microseconds), sep="\n")
    if not whole:
        print(*map(report.opcodes, audited), sep="\n")
    return found | {name: _bars_of_code(kernels, chip) for name, kernels in families.items()}


def _passes(target: str, name: str, bar: bars.Bar) -> bool:
    if bar.reaches(bar.limit):
        return True
    known = bars.SHORTFALLS.get((target, name, bar.name))
    tolerated = known is not None and bar.reaches(known)
    print(f"{'known shortfall' if tolerated else 'FAILED'}: {target} {name}: {bar}")
    return tolerated


def main() -> int:
    arguments = _arguments()
    configs = [
        dataclasses.replace(config, members=config.members + arguments.members, tile=f"{config.tile},{arguments.tile}")
        for config in map(CONFIGS.__getitem__, arguments.configs or (CONFIGS if arguments.all else USUAL))
    ]
    verdicts = []
    try:
        for chip in [CHIPS[arguments.target]] if arguments.target else CHIPS.values():
            build = Build(arguments.build)
            if arguments.check:
                _check(chip, configs, build, arguments.jobs)
                continue
            if arguments.spills:
                found = _spills(chip, configs, build, arguments.jobs, arguments.spills)
            else:
                found = _audit(chip, configs, build, arguments.jobs, whole=not arguments.configs)
            verdicts += [_passes(chip.target, name, bar) for name in found for bar in found[name]]
            print()
    except AuditError as error:
        print(f"audit: {error}", file=sys.stderr)
        return 2
    if verdicts:
        print(f"audit: {verdicts.count(False)} of {len(verdicts)} checks failed")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
