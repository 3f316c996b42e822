"""Compiles the benchmark for each candidate tile, times and checks each on your shapes, and prints the best config."""

import argparse
import itertools
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SCRIPT = Path(__file__).resolve().parents[1] / "scripts" / "tune"
NOISE = 0.02  # a tile must beat the default by more than this
PATIENCE = 600  # seconds, after which a tile is taken to hang

# The configs of bench/instance.cpp, as a user would write them.
FAST = "static constexpr mla::precision precision = mla::precision::fast;"
CONFIGS = {
    "bf16": [],
    "fp8": ["using cache = mla::fp8_e4m3fn;"],
    "fp8_fnuz": ["using cache = mla::fp8_e4m3fnuz;"],
    "fp8_fast": ["using cache = mla::fp8_e4m3fn;", FAST],
    "fp8_fnuz_fast": ["using cache = mla::fp8_e4m3fnuz;", FAST],
    "fp8_q_fast": ["using query = mla::fp8_e4m3fn;", "using cache = mla::fp8_e4m3fn;", FAST],
    "mxfp4": ["using cache = mla::mxfp4;"],
    "sparse": ["using cache = mla::ds_v32;", "using paging = mla::top_k;"],
}

# What is swept unless a flag says otherwise; 0 leaves a field automatic. The compiler weeds out what cannot work.
SWEEPS = {
    "gfx942": {"tokens": [32, 64, 128], "waves": [4, 8], "stages": [1, 2, 3, 4]},
    "gfx950": {"tokens": [32, 64, 128], "waves": [4, 8], "stages": [1, 2, 3, 4]},
    "sm_90a": {"tokens": [0], "waves": [0], "stages": [2, 3, 4, 5, 6, 8]},
}


class TuneError(Exception):
    """Tuning cannot go on. The message says why."""


class Tile(NamedTuple):
    tokens: int = 0
    rows: int = 0
    waves: int = 0
    stages: int = 0
    non_temporal: int = 0

    @property
    def fields(self) -> tuple[int, ...]:
        return self[: 4 + self.non_temporal]

    @property
    def key(self) -> str:
        return "_".join(map(str, self.fields))

    def __str__(self) -> str:
        values = self._asdict() | {"non_temporal": self.non_temporal and "true"}
        return "{" + ", ".join(f".{name} = {value}" for name, value in values.items() if value) + "}"


DEFAULT = Tile()
SWEPT = Tile._fields[:4]


def numbers(text: str) -> list[int]:
    values = [int(item) for item in text.split(",")]
    if min(values) < 0:
        raise ValueError(text)
    return values


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/tune", description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", choices=CONFIGS, default="bf16")
    parser.add_argument("--shape", action="append", default=[], help="such as 32x8192,65536+63x512 (default: the grid)")
    parser.add_argument("--lengths", action="append", default=[], metavar="FILE", help="a cache length per line")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--queries", type=int, default=1, help="query tokens per request")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--replays", type=int, default=15)
    parser.add_argument("--back-to-back", action="store_true", help="time the calls alone, not in a model's layers")
    parser.add_argument("--tight-table", action="store_true", help="no larger than the batch needs")
    for field in SWEPT:
        parser.add_argument(
            f"--{field}",
            type=numbers,
            action="extend",
            metavar="A,B",
            help=f"the tile's {field} to try; 0 is automatic",
        )
    parser.add_argument("--target", choices=[*SWEEPS, "cpu"], default="cpu", help="default: the GPU that is here")
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--jobs", type=int, default=1, help="parallel compilations (default: one a core)")
    # The CPU back end has no tile, so this only exercises the tuner itself.
    parser.add_argument("--rehearse", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def candidates(options: argparse.Namespace, target: str) -> list[Tile]:
    """The rows that hold all of a request's query rows, and half as many: more workgroups may be the better deal."""
    fitting = next((rows for rows in (16, 32) if rows >= options.heads * options.queries), 64)
    sweep = {**SWEEPS[target], "rows": sorted({max(fitting // 2, 16), fitting})}
    axes = [getattr(options, field) or sweep[field] for field in SWEPT]
    return list(dict.fromkeys([DEFAULT, *(Tile(*values) for values in itertools.product(*axes))]))


def benchmark_flags(options: argparse.Namespace) -> list[str]:
    shapes = options.shape or ([] if options.lengths else [f"{b}x{n}" for b in (4, 32, 64, 256) for n in (1024, 8192)])
    return [
        *(f"--shape={shape}" for shape in shapes),
        *(f"--lengths={file}" for file in options.lengths),
        *(f"--config={options.config}", f"--heads={options.heads}", f"--queries={options.queries}"),
        *(f"--page-size={options.page_size}", f"--replays={options.replays}", "--benchmark_format=json"),
        *(["--back-to-back"] if options.back_to_back else []),
        *(["--tight-table"] if options.tight_table else []),
    ]


def build(directory: Path, tiles: Sequence[Tile], jobs: int) -> dict[str, str]:
    """Returns the library's reason for each tile that it refuses, by key."""
    command = ["ninja", "-C", str(directory), "-k0", f"-j{jobs}", *(f"tune_{tile.key}" for tile in tiles)]
    failures: dict[str, list[str]] = {}
    log: list[str] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as ninja:
        for line in ninja.stdout or ():
            if step := re.match(r"\[\d+/\d+\]", line):
                print(f"compiling {step[0]}", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
                log = []
            elif line.startswith("FAILED:"):
                tile = re.search(r"tune_(\d+(?:_\d+)+)", line)
                log = failures.setdefault(tile[1] if tile else "", [])
            log.append(line)

    reasons = {}
    for key, lines in failures.items():
        sentence = re.search(r"static.assert(?:ion)? failed.*?((?:An?|This) [\w ]*tile.*\.)", "".join(lines))
        if not key or key == DEFAULT.key:
            raise TuneError("the build failed\n" + "".join(lines))
        reasons[key] = sentence[1] if sentence else next((line.strip() for line in lines if "error" in line), "?")
    if ninja.returncode != 0 and not failures:
        raise TuneError("the build failed\n" + "".join(log))
    return reasons


def measure(program: Path, flags: Sequence[str]) -> float:
    """The geometric mean over the shapes, in microseconds."""
    try:
        done = subprocess.run([str(program), *flags], capture_output=True, text=True, check=False, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        raise TuneError(f"it did not end within {PATIENCE} s") from None
    if done.returncode not in (0, 1):
        raise TuneError(done.stderr.strip().rpartition("error: ")[2] or f"it ended with code {done.returncode}")
    cases = json.loads(done.stdout)["benchmarks"]
    for case in cases:
        if case.get("error_occurred"):
            raise TuneError(f"WRONG RESULT on {case['name']}: {case['error_message']}")
    return statistics.geometric_mean(case["real_time"] for case in cases)


def print_config(options: argparse.Namespace, target: str, times: dict[Tile, float]) -> None:
    best = min(times, key=times.__getitem__)
    if times[best] > times[DEFAULT] * (1 - NOISE):
        print(f"\nNo tile beats the default by more than {NOISE:.0%}, so leave it automatic:\n")
        best = DEFAULT
    else:
        print(f"\n{times[best]:.1f} us against the default's {times[DEFAULT]:.1f} us:\n")
    members = [*CONFIGS[options.config], f"static constexpr mla::tile {target}_tile{best};"]
    print("struct my_config : mla::default_config {", *(f"  {member}" for member in members), "};", sep="\n")
    if best != DEFAULT:
        print(f"\nIn Python: mla.decode(..., tile=mla.Tile{best.fields})")


def tune(options: argparse.Namespace) -> int:
    if options.target == "cpu" and not options.rehearse:
        raise TuneError("no MI300, MI350 or Hopper GPU with its toolkit was found, and the CPU has no tile to tune")
    target = "gfx942" if options.target == "cpu" else options.target
    tiles = candidates(options, target)
    directory = options.build / f"tune-{options.target}"
    definitions = [f"-DMLA_BENCH_CONFIGS={options.config}", f"-DMLA_TUNE_TARGET={target}"]
    definitions.append("-DMLA_BENCH_TABLES=" + ("page_list" if options.page_size == 1 else "block_table"))
    hinted = {tile: tile._replace(non_temporal=1) for tile in tiles if target != "sm_90a"}
    definitions.append("-DMLA_TUNE_TILES=" + ";".join(tile.key for tile in [*tiles, *hinted.values()]))
    if subprocess.run(
        [str(SCRIPT), "--configure", options.target, str(directory), *definitions], check=False
    ).returncode:
        raise TuneError("CMake could not configure the build")

    # The default goes first and alone, so that a mistake in the shapes shows before the long build.
    flags = benchmark_flags(options)
    build(directory, [DEFAULT], options.jobs)
    times = {DEFAULT: measure(directory / "bin" / f"tune_{DEFAULT.key}", flags)}
    total = len(tiles) + bool(hinted)
    print(f"[1/{total}] the default: {times[DEFAULT]:.1f} us", flush=True)

    def try_tiles(batch: Sequence[Tile], first: int) -> int:
        """Returns how many failed."""
        refused = build(directory, batch, options.jobs) if batch else {}
        faults = 0
        for number, tile in enumerate(batch, start=first):
            if tile.key in refused:
                outcome = f"does not compile. {refused[tile.key]}"
            else:
                try:
                    times[tile] = measure(directory / "bin" / f"tune_{tile.key}", flags)
                    outcome = f"{times[tile]:.1f} us"
                except TuneError as error:
                    outcome = f"FAILED: {error}"
                    faults += 1
            print(f"[{number}/{total}] {tile}: {outcome}", flush=True)
        return faults

    faults = try_tiles(tiles[1:], 2)
    if hinted:  # the hint changes no instruction but the loads, so only the best shape is tried with it
        faults += try_tiles([hinted[min(times, key=times.__getitem__)]], total)
    print_config(options, target, times)
    return 1 if faults else 0


if __name__ == "__main__":
    try:
        sys.exit(tune(parse_arguments()))
    except TuneError as failure:
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(2)
