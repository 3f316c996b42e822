"""Builds configs ahead of time, for images that have no compiler. No GPU is needed.

    python -m mla.build --target sm_90a --heads 16 --page-size 64 --paging block_table --cache bf16 fp8_e4m3fn

For the vLLM and SGLang back ends, name the model instead:

    python -m mla.build --target sm_90a --model DeepSeek-V3/config.json --tensor-parallel 8 --cache bf16 fp8_e4m3fn

Options take several values, and every combination is built. The libraries go to MLA_CACHE_DIR, or else to
~/.cache/mla/kernels. Copy that folder into the image.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from mla import _jit, _model, _select
from mla._checks import FP8, HALF, LATENT_WIDTHS, MAX_HEADS, ROPE_WIDTHS, STORED, UNQUANTIZED
from mla._configs import (
    DYNAMIC,
    GPU_TARGETS,
    Append,
    AppendKeys,
    Config,
    Decode,
    Gather,
    KernelRows,
    Merge,
    Quantize,
    QuantizeOutput,
    SelectTokens,
    joins,
)
from mla._layer import PAGE_SIZE, Layer, V4Layers

__all__: list[str] = []

_OPERATIONS = ("decode", "append", "merge", "quantize")
_ONLY_IF_NAMED = ("gather", "quantize_output", "select_tokens", "append_keys")
_WHOLE_ROWS = ("ds_v4", "ds_v4_fnuz", "ds_v41", "ds_v41_fp4")  # these have one width
_FORMATS = (*STORED.values(), "mxfp4", "ds_v32", *_WHOLE_ROWS)
_SET_BY_MODEL = (
    "operations output input paging latent rope heads query_tokens rows tile logit_cap window interleaved "
    "extra codes float_parts keys index_heads"
)
_CHOICE = KernelRows("cpu")  # comes with any decode on a GPU


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def _tile(text: str) -> tuple[int, ...]:
    fields = text.split(",")
    if fields[4:] == ["0"]:
        fields.pop()
    if len(fields) < 4 or fields[4:] not in ([], ["1"]) or not all(map(str.isdigit, fields)) or int(fields[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected TOKENS,ROWS,WAVES,STAGES with ROWS above 0, got {text}")
    return tuple(map(int, fields))


class _Extend(argparse.Action):
    """An option that is given twice keeps both lists of values. argparse's own "extend" would keep the default too."""

    def __call__(self, _parser: object, options: argparse.Namespace, values: Any, _flag: str | None = None) -> None:
        earlier = getattr(options, self.dest)
        setattr(options, self.dest, values if earlier is self.default else [*earlier, *values])


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m mla.build", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    several = functools.partial(add, nargs="+", action=_Extend)
    add(
        "operations",
        nargs="*",
        metavar="OPERATION",
        help=f"any of {', '.join(_OPERATIONS)}, which is the default, and {', '.join(_ONLY_IF_NAMED)}",
    )
    several("--target", required=True, choices=("cpu", *GPU_TARGETS))
    several("--cache", default=["bf16"], choices=_FORMATS)
    several("--query", choices=STORED.values(), help="by default, fp16 over an fp16 cache and otherwise bf16")
    several("--output", choices=UNQUANTIZED.values(), help="of decode, merge and gather; by default, as mla.decode's")
    several(
        "--input", choices=UNQUANTIZED.values(), help="of append, append_keys and quantize; by default, as the output"
    )
    several("--paging", default=["page_list"], choices=("page_list", "block_table", "top_k", "top_k_positions"))
    several("--latent", default=[512], type=int, choices=LATENT_WIDTHS)
    several("--rope", default=[64], type=int, choices=ROPE_WIDTHS)
    several(
        "--heads", type=_positive, help="without it, --rows or --tile serves all head counts but 16, 32, 64 and 128"
    )
    several("--page-size", type=_positive, help="needed for decode on a GPU")
    add("--query-tokens", default=1, type=_positive, help="the most query tokens per request (default: 1)")
    several("--rows", type=_positive, help="the kernels, by their tile's rows; by default, each that a call may choose")
    several("--tile", type=_tile, help="TOKENS,ROWS,WAVES,STAGES[,1], for calls that pass this mla.Tile")
    several("--precision", default=["accurate"], choices=("accurate", "fast"))
    add("--logit-cap", action="store_true", help="for calls with a logit cap")
    add("--window", action="store_true", help="for calls with a sliding window")
    add("--interleaved", action="store_true", help="for shards with an interleave above 1")
    several("--extra", default=[""], metavar="FORMAT", choices=_FORMATS, help="of a second cache behind top_k lists")
    several("--codes", default=["fp8_e4m3fn"], choices=FP8.values(), help="what quantize_output writes")
    add("--float-parts", action="store_true", help="for merges of float32 parts into a 16-bit output")
    several("--keys", default=["fp8_e4m3fn"], choices=_select.KEY_BYTES, help="of select_tokens and append_keys")
    several("--index-heads", default=[64], type=int, choices=_select.HEADS, help="of select_tokens")
    add("--model", type=Path, help="a config.json or its folder: builds all that a server of that model needs")
    several("--tensor-parallel", default=[1], type=_positive, help="with --model: the ranks that share the heads")
    several("--context-parallel", default=[1], type=_positive, help="with --model: the ranks that share the context")
    add("--jobs", default=len(os.sched_getaffinity(0)), type=_positive, help="compilers to run at once")
    options = parser.parse_args(arguments)
    given = {name for name, value in vars(options).items() if value and value is not parser.get_default(name)}
    if options.model:
        if fixed := sorted(given & set(_SET_BY_MODEL.split())):
            parser.error(f"--model decides {fixed[0].replace('_', '-')}: leave that out")
        options.cache = options.cache if "cache" in given else None
        return options
    if given & {"tensor_parallel", "context_parallel"}:
        parser.error("--tensor-parallel and --context-parallel need --model")
    options.operations = options.operations or _OPERATIONS
    if unknown := set(options.operations) - {*_OPERATIONS, *_ONLY_IF_NAMED, _CHOICE.operation}:
        parser.error(f"unknown operation {unknown.pop()}: choose from {', '.join(_OPERATIONS + _ONLY_IF_NAMED)}")
    if max(options.heads or [1]) > MAX_HEADS:
        parser.error(f"argument --heads: expected 1 to {MAX_HEADS}, got {max(options.heads)}")
    sized = options.page_size and (options.heads or options.rows or options.tile)
    if "decode" in options.operations and options.target != ["cpu"] and not sized:
        parser.error("decode on a GPU needs --heads and --page-size")
    return options


def _decode_configs(options: argparse.Namespace, *types: str, latent: int, rope: int) -> Iterator[Config]:
    target, query, cache, output = types
    if query != cache and {query, cache} <= set(HALF.values()):
        return
    for paging, heads, page_size, precision, extra in itertools.product(
        options.paging, options.heads or [DYNAMIC], options.page_size or [DYNAMIC], options.precision, options.extra
    ):
        if extra and not (paging == "top_k" and joins(query, cache, extra)):
            raise ValueError(f"--extra {extra}: no kernel reads it beside {cache} with {paging} and a {query} query")
        sparse = paging.startswith("top_k")
        masks = (options.window and not sparse, options.interleaved, extra)
        for tile, rows in _kernels(options, target, heads, sparse):
            sizes = (latent, rope, heads, page_size)
            yield Decode(target, query, cache, output, paging, *sizes, tile, precision, options.logit_cap, rows, *masks)


def _kernels(options: argparse.Namespace, target: str, heads: int, sparse: bool) -> list[tuple[tuple[int, ...], int]]:
    """The `tile` and `rows` of each config."""
    if target == "cpu":
        return [((), 0)]
    tiles = options.tile or []
    # Images name the library's own kernels as --tile 0,ROWS,0,0 too, which the first release told them to do.
    named = {*(options.rows or []), *(tile[1] for tile in tiles if tile == (0, tile[1], 0, 0))}
    if not (named or tiles):
        queries = 1 if sparse else options.query_tokens
        named = {_jit.kernel_rows(1, tokens, heads, False) for tokens in range(1, queries + 1)}
    existing = {rows for rows in named if _jit.kernel_rows(1, 1, rows, False) == rows}
    if unknown := set(options.rows or []) - existing:
        raise RuntimeError(f"argument --rows: no kernel has {min(unknown)} rows")
    if existing and not (sparse or options.rows):  # under batch invariance, any dense call also loads the tallest
        existing.add(_jit.kernel_rows(1, 1, MAX_HEADS, False))
    return [(tile, 0) for tile in tiles] + [((), rows) for rows in sorted(existing)]


def _indexer_configs(options: argparse.Namespace) -> Iterator[Config]:
    for target, keys in itertools.product(options.target, options.keys):
        yield from (AppendKeys(target, keys, source) for source in options.input or ["bf16"])
        for paging, heads in itertools.product(options.paging, options.index_heads):
            if not paging.startswith("top_k"):
                yield SelectTokens(target, keys, paging, heads)


def _all_operations(options: argparse.Namespace) -> Iterator[Config]:
    yield _CHOICE
    yield from _indexer_configs(options)
    for target, cache, *widths in itertools.product(options.target, options.cache, options.latent, options.rope):
        latent, rope = (512, 0) if cache in _WHOLE_ROWS else widths
        usual = "fp16" if cache == "fp16" else "bf16"
        for query in options.query or [usual]:
            for output in options.output or [query if query in HALF.values() else usual]:
                yield from _decode_configs(options, target, query, cache, output, latent=latent, rope=rope)
                yield Merge(target, output, options.float_parts and output != "float")
                yield Gather(target, output, cache, latent, rope)
                for source in options.input or [output]:
                    yield Append(target, source, cache, latent, rope)
                    yield from (QuantizeOutput(target, source, codes) for codes in options.codes)
                    yield from (Quantize(target, source, to) for to in (query, cache) if to in FP8.values())


def _layers(options: argparse.Namespace) -> Iterator[Layer | V4Layers]:
    model = _model.read(options.model)
    page_sizes = [None] if model.sparse else options.page_size or [PAGE_SIZE]
    for ranks, shards, dtype in itertools.product(
        options.tensor_parallel, options.context_parallel, options.query or [model.dtype]
    ):
        if model.heads % ranks or ranks % shards:
            raise ValueError(
                f"--tensor-parallel {ranks} must divide the model's {model.heads} heads, "
                f"and be a multiple of --context-parallel {shards}"
            )
        if dtype not in HALF.values():
            raise ValueError(f"with --model, --query is the type that the server runs in: bf16 or fp16, not {dtype}")
        heads = model.heads // ranks * shards
        if model.ratios:
            if (dtype, options.cache or ["ds_v4"], shards) != ("bf16", ["ds_v4"], 1):
                raise ValueError("vLLM runs DeepSeek V4 in bf16 over a ds_v4 cache, and without context parallelism")
            yield V4Layers(heads, model.index_heads)
            continue
        index_heads = model.index_heads if shards == 1 else None
        for cache, page_size, precision in itertools.product(options.cache or [dtype], page_sizes, options.precision):
            yield Layer(dtype, cache, model.latent, model.rope, heads, page_size, index_heads, precision)


def _configs(options: argparse.Namespace) -> list[Config]:
    if options.model:
        pairs = itertools.product(_layers(options), options.target)
        return list(dict.fromkeys(config for layer, target in pairs for config in layer.configs(target)))
    return list(dict.fromkeys(config for config in _all_operations(options) if config.operation in options.operations))


def _build(options: argparse.Namespace) -> None:
    configs = _configs(options)
    if "decode" in options.operations and not any(isinstance(config, Decode) for config in configs):
        sys.exit("These options allow no decode: a 16-bit query and cache must agree.")
    if "select_tokens" in options.operations and not any(isinstance(config, SelectTokens) for config in configs):
        sys.exit("These options allow no select_tokens: its --paging is page_list or block_table.")
    if not configs:
        sys.exit("These options allow no config: quantize needs an fp8 --query or --cache.")
    if _CHOICE not in configs and any(isinstance(config, Decode) and config.target != "cpu" for config in configs):
        configs.append(_CHOICE)
    with ProcessPoolExecutor(min(options.jobs, len(configs)), multiprocessing.get_context("fork")) as pool:
        for library in pool.map(_jit.build, configs, itertools.repeat(_jit.cache_dir())):
            print(library)


def _main(arguments: Sequence[str] | None = None) -> None:
    try:
        _build(_parse(arguments))
    except (RuntimeError, OSError, ValueError) as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    _main()
