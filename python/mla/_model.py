"""Reads what matters to attention from a model's config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mla._layer import serves_indexer

_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}


class Model(NamedTuple):
    dtype: str
    latent: int
    rope: int
    heads: int
    sparse: bool
    index_heads: int | None
    """None unless it has an indexer that `mla.select_tokens` serves."""
    ratios: tuple[int, ...]
    """Those at which DeepSeek V4 compresses its context. Other models have none."""


def is_sparse(config: Mapping[str, Any]) -> bool:
    """Whether an indexer chooses the tokens."""
    return "index_topk" in config


def is_v4(config: Mapping[str, Any]) -> bool:
    """Whether the model, or one of its kin, compresses its context."""
    return bool(_ratios(config))


def _ratios(config: Mapping[str, Any]) -> tuple[int, ...]:
    """DeepSeek's checkpoints list one for each layer, and transformers names one for each type of layer."""
    ratios = config.get("compress_ratios") or (config.get("compress_rates") or {}).values()
    return tuple(sorted(set(ratios) - {0}))


def describe(config: Mapping[str, Any], source: object = "the model's config") -> Model:
    def size(name: str, least: int) -> int:
        if type(value := config.get(name)) is not int or value < least:
            raise ValueError(f"{source} is not the config of a model with latent attention: {name} is {value!r}")
        return value

    if ratios := _ratios(config):
        if not set(ratios) <= {4, 128}:
            raise ValueError(f"mla serves DeepSeek V4 in an engine, but not V4.1 or others that compress by {ratios}")
        latent, rope = size("head_dim", 1), 0
    else:
        latent, rope = size("kv_lora_rank", 1), size("qk_rope_head_dim", 0)
    indexer = [config.get(name) for name in ("index_n_heads", "index_head_dim", "index_topk")]
    # Engines run a float32 checkpoint in 16 bits.
    dtype = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "bf16")
    index_heads = indexer[0] if serves_indexer(*indexer) else None
    return Model(dtype, latent, rope, size("num_attention_heads", 1), is_sparse(config), index_heads, ratios)


def read(path: Path) -> Model:
    """`path` is the file or its folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except ValueError as failure:
        raise ValueError(f"{path} is not JSON: {failure}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config: expected a JSON object")
    return describe(config | (config.get("text_config") or {}), path)
