"""An attention layer as a server runs it on one rank, and all the libraries that it can come to need."""

import itertools
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace

from mla import _jit, _select
from mla._checks import FP8, LATENT_WIDTHS, MAX_HEADS, either, expect_choice
from mla._configs import Append, Config, Decode, KernelRows, SelectTokens

PAGE_SIZE = 64  # what the back ends ask their engines for
_ROPE_WIDTHS = (32, 64)  # engines lay out the rows of a model without RoPE in several ways
_MOST_QUERIES = 128  # more query tokens in a request choose no other kernel
_V4_WINDOW_PAGE = 64
_INDEX_KEYS = {"gfx942": "shuffled_e4m3fnuz", "gfx950": "shuffled_e4m3fn"}  # as vLLM writes V3.2's on ROCm

_log = logging.getLogger("mla")


@dataclass(frozen=True)
class Layer:
    dtype: str
    cache: str
    latent: int
    rope: int
    heads: int
    """Those that one call sees: a rank's own, times the ranks of context parallelism."""
    page_size: int | None
    """None for sparse attention, which reads the pool as a list of rows."""
    index_heads: int | None = None
    """None unless `mla.select_tokens` is the layer's indexer."""
    precision: str = "accurate"

    def __post_init__(self) -> None:
        expect_choice("precision", self.precision, ("accurate", "fast"))
        if self.latent not in LATENT_WIDTHS or self.rope not in _ROPE_WIDTHS:
            raise ValueError(
                f"mla serves a kv_lora_rank of {either(LATENT_WIDTHS)} with a qk_rope_head_dim of "
                f"{either(_ROPE_WIDTHS)}, not {self.latent} with {self.rope}"
            )
        if self.heads > MAX_HEADS:
            raise ValueError(f"mla serves up to {MAX_HEADS} heads on a rank, not {self.heads}")
        if self.cache in ("bf16", "fp16") and self.cache != self.dtype:
            raise ValueError(f"mla needs a 16-bit cache to have the model's type, {self.dtype}, not {self.cache}")
        if self.cache == "ds_v32" and (self.latent, self.rope) != (512, 64):
            raise ValueError(
                f"mla serves V3.2's 656-byte rows with 512 latent and 64 rope values, not {self.latent} and {self.rope}"
            )

    @property
    def rounds_query(self) -> bool:
        """Whether the engine may give q the type of an fp8 cache, which halves the scores' products."""
        return self.precision == "fast" and self.cache in FP8.values()

    def configs(self, target: str) -> list[Config]:
        """Enough for any batch: a GPU kernel is chosen by the query tokens of a request, so this has each of them."""
        paging, queries = ("top_k", 1) if self.page_size is None else ("block_table", _MOST_QUERIES)
        sizes = (self.latent, self.rope, self.heads, self.page_size or 1)
        rows = [0] if target == "cpu" else [_jit.kernel_rows(1, n + 1, self.heads, False) for n in range(queries)]
        query_types = [self.dtype, self.cache] if self.rounds_query else [self.dtype]
        return [
            *(
                Decode(target, query, self.cache, self.dtype, paging, *sizes, precision=self.precision, rows=n)
                for query, n in itertools.product(query_types, sorted(set(rows)))
            ),
            Append(target, self.dtype, self.cache, self.latent, self.rope),
            *_others(target, self.index_heads, _INDEX_KEYS.get(target, "fp8_e4m3fn")),
        ]


@dataclass(frozen=True)
class V4Layers:
    """All the layers of a DeepSeek V4, as vLLM pages them."""

    heads: int
    index_heads: int | None

    def configs(self, target: str) -> list[Config]:
        rows = 0 if target == "cpu" else _jit.kernel_rows(1, 1, self.heads, False)
        cache = "ds_v4_fnuz" if target == "gfx942" else "ds_v4"
        window = Decode(target, "bf16", cache, "bf16", "top_k", 512, 0, self.heads, _V4_WINDOW_PAGE, rows=rows)
        return [window, replace(window, extra="ds_v4"), *_others(target, self.index_heads, "fp8_e4m3fn")]


def serves_indexer(heads: object, width: object, k: object) -> bool:
    return heads in _select.HEADS and width == 128 and isinstance(k, int) and k <= _select._MAX_K


def _others(target: str, index_heads: int | None, keys: str) -> list[Config]:
    indexer = [] if index_heads is None else [SelectTokens(target, keys, "block_table", index_heads)]
    return [*indexer, *([] if target == "cpu" else [KernelRows("cpu")])]


def prepare(configs: list[Config]) -> None:
    """Compiles what is missing, side by side, so that no request waits for a compiler."""
    if missing := [config for config in configs if not _is_built(config)]:
        _log.warning("mla: compiling %d libraries into %s", len(missing), _jit.cache_dir())
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            jobs = {pool.submit(_build_in_child, config): config for config in missing}
            for count, job in enumerate(as_completed(jobs), 1):
                if job.result():
                    _log.warning("mla: [%d/%d] compiled %s", count, len(missing), jobs[job].arguments())
    # Where a child failed, this raises the reason, or gets round a folder that cannot be written.
    for config in configs:
        _jit._library(config)


def _build_in_child(config: Config) -> bool:
    """A new interpreter: an engine's worker holds a GPU and may be a daemon, so it can neither fork nor spawn."""
    command = [sys.executable, "-m", "mla.build", *config.arguments().split()]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _is_built(config: Config) -> bool:
    return _jit._is_whole(_jit.cache_dir() / _jit._file_name(config))
