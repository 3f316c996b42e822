"""Multi-head latent attention decode for PyTorch, on AMD gfx942 and gfx950, NVIDIA Hopper and the CPU."""

import torch

if torch.__version__ < "2.8.0a0":  # pip cannot check this without replacing a build for ROCm
    raise ImportError(f"mla needs torch 2.8 or later, not {torch.__version__}")

from mla._api import decode, merge, validate
from mla._elementwise import append, gather, quantize, quantize_output
from mla._jit import include_dir
from mla._select import IndexKeys, select_tokens
from mla._views import BlockTable, Cache, ContextShard, PageList, Rotary, Tile, TopK

__version__ = "0.2.0"

__all__ = [
    "BlockTable",
    "Cache",
    "ContextShard",
    "IndexKeys",
    "PageList",
    "Rotary",
    "Tile",
    "TopK",
    "append",
    "decode",
    "gather",
    "include_dir",
    "merge",
    "quantize",
    "quantize_output",
    "select_tokens",
    "validate",
]
