"""What is fixed at compile time. Each config is one small translation unit with one exported function."""

from dataclasses import dataclass, fields
from typing import ClassVar

GPU_TARGETS = ("sm_90a", "gfx942", "gfx950")
DYNAMIC = 0  # a head count or page size that is given at run time


def _cpp_type(name: str) -> str:
    return name if name == "float" else f"mla::{name}"


def _cpp_size(size: int) -> str:
    return "mla::dynamic" if size == DYNAMIC else str(size)


@dataclass(frozen=True)
class Config:
    operation: ClassVar[str]
    target: str

    def members(self) -> list[str]:
        """The members of the C++ config type."""
        return []

    def template_arguments(self) -> list[str]:
        return ["config"]

    def source(self) -> str:
        members = "".join(f"  {member};\n" for member in self.members())
        function = f"mla::python::{self.operation}<{', '.join(self.template_arguments())}>"
        return (
            f'#include "{self.operation}.hpp"\n\n'
            f"struct config : mla::default_config {{\n{members}}};\n\n"
            'extern "C" TVM_FFI_DLL_EXPORT\n'
            "int __tvm_ffi_run(void*, const TVMFFIAny* values, int count, TVMFFIAny* result) {\n"
            f"  return mla::python::serve({function}, values, count, *result);\n"
            "}\n"
        )

    def arguments(self) -> str:
        """The arguments of `python -m mla.build` that build this config."""
        words = [self.operation]
        for field in fields(self):
            value, option = getattr(self, field.name), f"--{field.name.replace('_', '-')}"
            if value != field.default:
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                words.append(option if value is True else f"{option} {text}")
        return " ".join(words)


def joins(query: str, cache: str, extra: str) -> bool:
    """Whether one kernel reads top-k lists of both formats, as check/decode.hpp has it."""
    return cache == extra or (query != "fp16" and (cache, extra) in (("ds_v4_fnuz", "ds_v4"), ("ds_v41", "ds_v41_fp4")))


@dataclass(frozen=True)
class Decode(Config):
    operation = "decode"
    query: str
    cache: str
    output: str
    paging: str
    latent: int = 512
    rope: int = 64
    heads: int = DYNAMIC
    page_size: int = DYNAMIC
    tile: tuple[int, ...] = ()
    precision: str = "accurate"
    logit_cap: bool = False
    rows: int = 0
    """Without a tile: which of the library's kernels to hold, as `KernelRows` names it."""
    window: bool = False
    interleaved: bool = False
    """Whether a shard's interleave may be above 1."""
    extra: str = ""
    """The format of a second cache, if `joins` allows it."""

    def __post_init__(self) -> None:
        """Drops what the target would not gain from, so that such configs share one build."""
        if self.target == "cpu" or self.heads not in (16, 32, 64, 128):
            object.__setattr__(self, "heads", DYNAMIC)
        if self.target == "cpu":
            object.__setattr__(self, "page_size", DYNAMIC)
            object.__setattr__(self, "tile", ())
            object.__setattr__(self, "rows", 0)

    def members(self) -> list[str]:
        return [
            *(f"using {name} = {_cpp_type(getattr(self, name))}" for name in ("query", "cache", "output", "paging")),
            f"static constexpr int latent = {self.latent}",
            f"static constexpr int rope = {self.rope}",
            f"static constexpr int heads = {_cpp_size(self.heads)}",
            f"static constexpr int page_size = {_cpp_size(self.page_size)}",
            f"static constexpr mla::precision precision = mla::precision::{self.precision}",
            f"static constexpr bool logit_cap = {str(self.logit_cap).lower()}",
            f"static constexpr bool sliding_window = {str(self.window).lower()}",
            f"static constexpr int shard_interleave = {_cpp_size(DYNAMIC if self.interleaved else 1)}",
            *([f"using extra_cache = {_cpp_type(self.extra)}"] if self.extra else []),
            *self._tiles(),
        ]

    def template_arguments(self) -> list[str]:
        return ["config", str(self.rows)] if self.rows else ["config"]

    def _tiles(self) -> list[str]:
        """A HIP build names both AMD targets, so the other one gets fixed rows too, and only one kernel."""
        if not self.tile:
            return []
        other = f"0, mla::detail::kernel_rows(1, 1, {self.tile[1]}, false)"
        tiles = dict.fromkeys(GPU_TARGETS, other) | {self.target: ", ".join(map(str, self.tile))}
        return [f"static constexpr mla::tile {target}_tile{{{tile}}}" for target, tile in tiles.items()]


@dataclass(frozen=True)
class KernelRows(Config):
    """The headers' choice among decode's GPU kernels, for the host, so that only the chosen one is compiled."""

    operation = "kernel_rows"

    def source(self) -> str:
        return (
            '#include "mla/schedule/thresholds.hpp"\n\n'
            'extern "C" [[gnu::visibility("default")]] int run(int batch, int tokens, int heads, int invariant) {\n'
            "  return mla::detail::kernel_rows(batch, tokens, heads, invariant != 0);\n"
            "}\n"
        )


def _row_members(cache: str, latent: int, rope: int) -> list[str]:
    return [
        f"using cache = mla::{cache}",
        f"static constexpr int latent = {latent}",
        f"static constexpr int rope = {rope}",
    ]


@dataclass(frozen=True)
class Append(Config):
    operation = "append"
    input: str
    cache: str
    latent: int = 512
    rope: int = 64

    def members(self) -> list[str]:
        return _row_members(self.cache, self.latent, self.rope)

    def template_arguments(self) -> list[str]:
        return ["config", _cpp_type(self.input)]


@dataclass(frozen=True)
class Gather(Config):
    operation = "gather"
    output: str
    cache: str
    latent: int = 512
    rope: int = 64

    def members(self) -> list[str]:
        return _row_members(self.cache, self.latent, self.rope)

    def template_arguments(self) -> list[str]:
        return ["config", _cpp_type(self.output)]


@dataclass(frozen=True)
class Merge(Config):
    operation = "merge"
    output: str
    float_parts: bool = False

    def template_arguments(self) -> list[str]:
        return ["float" if self.float_parts else _cpp_type(self.output), _cpp_type(self.output)]


@dataclass(frozen=True)
class Quantize(Config):
    operation = "quantize"
    input: str
    cache: str

    def template_arguments(self) -> list[str]:
        return [_cpp_type(self.input), _cpp_type(self.cache)]


@dataclass(frozen=True)
class QuantizeOutput(Config):
    operation = "quantize_output"
    input: str
    codes: str = "fp8_e4m3fn"

    def template_arguments(self) -> list[str]:
        return [_cpp_type(self.input), _cpp_type(self.codes)]


@dataclass(frozen=True)
class SelectTokens(Config):
    operation = "select_tokens"
    keys: str
    paging: str
    index_heads: int

    def members(self) -> list[str]:
        return [
            f"using keys = mla::{self.keys}",
            f"using paging = mla::{self.paging}",
            f"static constexpr int heads = {self.index_heads}",
        ]


@dataclass(frozen=True)
class AppendKeys(Config):
    operation = "append_keys"
    keys: str
    input: str

    def template_arguments(self) -> list[str]:
        return [f"mla::{self.keys}", _cpp_type(self.input)]
