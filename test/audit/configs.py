"""The configs that are audited."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Config:
    """`own_fp8` is the encoding of the chip's matrix unit, and `other_fp8` the other one."""

    name: str
    members: str  # C++, where they differ from mla::default_config
    rows: int = 16  # of the tile, and the number of heads that fills it
    page_size: int | None = 1  # None: given at run time, along with the head count
    tile: str = ""  # further fields of mla::tile, such as "tokens=64,stages=3"

    @property
    def fields(self) -> dict[str, str]:
        return dict(field.split("=") for field in f"rows={self.rows},{self.tile}".split(",") if field)

    def source(self, target: str) -> str:
        fields = self.fields
        tile = ", ".join(f".{name} = {fields[name]}" for name in TILE_FIELDS if name in fields)
        # The other chip gets one kernel too, which is quicker to compile than three.
        other = "gfx950" if target == "gfx942" else "gfx942"
        members = f"{self.members} static constexpr tile {target}_tile{{{tile}}}, {other}_tile{{.rows = {self.rows}}};"
        if self.page_size is None:
            return members
        return f"{members} static constexpr int heads = {self.rows}, page_size = {self.page_size};"


TILE_FIELDS = ("tokens", "rows", "waves", "stages", "non_temporal")

_FP8 = "using cache = own_fp8;"
_FAST = f"{_FP8} static constexpr auto precision = mla::precision::fast;"
_WHOLE_ROW = "using paging = top_k; static constexpr int rope = 0;"

_FORMATS = {
    "bf16": "",
    "fp16": "using cache = fp16; using query = fp16;",
    "fp8": _FP8,
    "fp8-fast": _FAST,
    "fp8-q-fast": f"{_FAST} using query = own_fp8;",
    "fp8-other": "using cache = other_fp8;",
    "mxfp4": "using cache = mxfp4;",
    "ds_v32-sparse": "using cache = ds_v32; using paging = top_k;",
    "ds_v4-sparse": f"{_WHOLE_ROW} using cache = ds_v4;",
    "ds_v41-sparse": f"{_WHOLE_ROW} using cache = ds_v41;",
    "ds_v41_fp4-sparse": f"{_WHOLE_ROW} using cache = ds_v41_fp4;",
}

# Every format at every height, and a few other shapes.
CONFIGS = {
    config.name: config
    for config in (
        *(
            Config(name if rows == 16 else f"{name}-{rows}-rows", members, rows)
            for rows in (16, 32, 64)
            for name, members in _FORMATS.items()
        ),
        Config("fp8-any-page", _FP8, page_size=None),
        Config("bf16-512+0", "static constexpr int rope = 0;", tile="non_temporal=1"),
        Config("fp8-256+32", f"{_FP8} static constexpr int latent = 256, rope = 32;"),
        Config("fp8-sparse-any-page-64-rows", f"{_FP8} using paging = top_k;", rows=64, page_size=None),
    )
}

# Those that are audited unless others are asked for.
USUAL = (
    *("bf16", "fp8", "fp8-fast", "fp8-other", "fp8-any-page", "mxfp4", "ds_v32-sparse", "ds_v4-sparse"),
    *("ds_v41_fp4-sparse", "bf16-512+0", "fp8-256+32", "fp8-32-rows", "bf16-64-rows", "fp8-64-rows"),
    *("fp8-fast-64-rows", "fp8-q-fast-64-rows", "ds_v32-sparse-64-rows", "fp8-sparse-any-page-64-rows"),
)
