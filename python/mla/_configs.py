"""What is fixed at compile time. Each config is one small translation unit with one exported function."""

from dataclasses import dataclass, fields
from typing import ClassVar

GPU_TARGETS = ("sm_90a", "gfx942", "gfx950")
DYNAMIC = 0  # a head count or page size that is given at run time


def tile_rows(query_rows: int) -> int:
    """The least tile that holds a request's query rows, or else the largest. All three suit every target."""
    return 16 if query_rows <= 16 else 32 if query_rows <= 32 else 64


def chosen_rows(target: str, query_rows: int, cache: str, tokens: int, compute_units: int) -> int:
    """The tile for a batch whose table has room for `tokens`. A small batch gets a smaller one.

    A library holds one tile, so this repeats mla::detail::wanted_rows. A test keeps the two in step.
    """

    def tokens_per_cu(rows: int) -> int:
        return tokens * -(-query_rows // rows) // compute_units

    if target == "sm_90a":
        fp8 = cache in ("fp8_e4m3fn", "fp8_e4m3fnuz", "ds_v32")
        if tokens_per_cu(16) <= (384 if fp8 else 512):
            return 16
        if fp8 and tokens_per_cu(32) <= 1200:
            return tile_rows(min(query_rows, 32))
    elif tokens_per_cu(16) <= 128:
        return 16
    return tile_rows(query_rows)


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
            'extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_run(void*, const TVMFFIAny* values, int count, TVMFFIAny*) {\n'
            f"  return mla::python::serve({function}, values, count);\n"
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

    def __post_init__(self) -> None:
        """Drops what the target would not gain from, so that such configs share one build."""
        if self.target == "cpu" or self.heads not in (16, 32, 64, 128):
            object.__setattr__(self, "heads", DYNAMIC)
        if self.target == "cpu":
            object.__setattr__(self, "page_size", DYNAMIC)
            object.__setattr__(self, "tile", ())

    def members(self) -> list[str]:
        return [
            *(f"using {name} = mla::{getattr(self, name)}" for name in ("query", "cache", "output", "paging")),
            f"static constexpr int latent = {self.latent}",
            f"static constexpr int rope = {self.rope}",
            f"static constexpr int heads = {_cpp_size(self.heads)}",
            f"static constexpr int page_size = {_cpp_size(self.page_size)}",
            f"static constexpr mla::precision precision = mla::precision::{self.precision}",
            f"static constexpr bool logit_cap = {str(self.logit_cap).lower()}",
            *self._tiles(),
        ]

    def _tiles(self) -> list[str]:
        """A HIP build names both AMD targets, so the other one gets the same rows and adds no kernel."""
        if not self.tile:
            return []
        tiles = {target: (0, tile_rows(self.tile[1])) for target in GPU_TARGETS} | {self.target: self.tile}
        return [f"static constexpr mla::tile {name}_tile{{{', '.join(map(str, t))}}}" for name, t in tiles.items()]


@dataclass(frozen=True)
class Append(Config):
    operation = "append"
    input: str
    cache: str
    latent: int = 512
    rope: int = 64

    def members(self) -> list[str]:
        return [
            f"using cache = mla::{self.cache}",
            f"static constexpr int latent = {self.latent}",
            f"static constexpr int rope = {self.rope}",
        ]

    def template_arguments(self) -> list[str]:
        return ["config", _cpp_type(self.input)]


@dataclass(frozen=True)
class Merge(Config):
    operation = "merge"
    output: str

    def template_arguments(self) -> list[str]:
        return [_cpp_type(self.output)]


@dataclass(frozen=True)
class Quantize(Config):
    operation = "quantize"
    input: str
    cache: str

    def template_arguments(self) -> list[str]:
        return [_cpp_type(self.input), _cpp_type(self.cache)]
