"""The configs that are audited: each format and precision at each of its tile heights."""

_FAST = "static constexpr auto precision = mla::precision::fast;"

# C++ members, where they differ from mla::default_config. The benchmark has the same names.
_FORMATS = {
    "bf16": "",
    "fp16": "using query = fp16; using cache = fp16; using output = fp16; using paging = block_table;",
    "fp8": "using cache = fp8_e4m3fn;",
    "fp8_fnuz": "using cache = fp8_e4m3fnuz;",
    "fp8_fast": f"using cache = fp8_e4m3fn; {_FAST}",
    "fp8_q_fast": f"using query = fp8_e4m3fn; using cache = fp8_e4m3fn; {_FAST}",
    "mxfp4": "using cache = mxfp4;",
    "sparse": "using cache = ds_v32; using paging = top_k;",
}

CONFIGS = {
    f"{name}-{rows}": f"{members} static constexpr tile sm_90a_tile{{.rows = {rows}}};"
    for name, members in _FORMATS.items()
    for rows in (16, 32, 64)
    if (name, rows) != ("mxfp4", 64)  # does not fit, and gets the kernel of 32
}
# As a user gets them, with a small tile in the kernels for more rows.
CONFIGS |= {f"{name}-auto": _FORMATS[name] for name in ("bf16", "fp8")}
CONFIGS["mxfp4-narrow"] = (
    "using query = fp16; using cache = mxfp4; using output = fp16; using paging = block_table; "
    "static constexpr int latent = 256; static constexpr int rope = 32; static constexpr tile sm_90a_tile{.rows = 16};"
)
CONFIGS["fp8-table-auto"] = f"{_FORMATS['fp8']} using paging = block_table;"
CONFIGS |= {
    f"{cache}-16": f"using cache = {cache}; using paging = {paging}; static constexpr int rope = 0; "
    "static constexpr tile sm_90a_tile{.rows = 16};"
    for cache, paging in (("ds_v4", "top_k_positions"), ("ds_v41", "top_k"), ("ds_v41_fp4", "top_k"))
}
CONFIGS |= {
    f"{cache}-and-{extra}-{rows}": f"using cache = {cache}; using extra_cache = {extra}; using paging = top_k; "
    f"static constexpr int rope = 0; static constexpr tile sm_90a_tile{{.rows = {rows}}};"
    for cache, extra, rows in (("ds_v4_fnuz", "ds_v4", 16), ("ds_v41", "ds_v41_fp4", 64))
}

# The indexer's keys and heads.
INDEXERS = {"indexer-fp8": ("fp8_e4m3fn", 64), "indexer-fp8_fnuz": ("fp8_e4m3fnuz", 32), "indexer-mxfp4": ("mxfp4", 16)}

# Programs in examples/ that have kernels of their own, and how the names of those start.
EXAMPLES = {"fused_kernel": "fused_"}


def source(members: str) -> str:
    return (
        '#include "mla/device/decode.hpp"\n'
        f"namespace mla {{ struct audited : default_config {{ {members} }}; }}\n"
        "template mla::status mla::decode(const decode_args<audited>&, stream);\n"
    )


def indexer_source(keys: str, heads: int) -> str:
    return (
        '#include "mla/device/select.hpp"\n'
        "struct audited : mla::default_select_config {\n"
        f"  using keys = mla::{keys}; static constexpr int heads = {heads};\n"
        "};\n"
        "template mla::status mla::select_tokens(const select_args<audited>&, stream);\n"
    )
