"""Stands in for aiter's MLA decode. Each name is here, and also in the submodule where aiter has it."""

from mla.compat.aiter import dtypes
from mla.compat.aiter.mla import mla_decode_fwd
from mla.compat.aiter.ops.attention import (
    get_mla_decode_shape_support,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    mla_decode_stage1_asm_fwd,
    mla_reduce_v1,
)
from mla.compat.aiter.ops.quant import dynamic_per_tensor_quant, static_per_tensor_quant

__all__ = [
    "dtypes",
    "dynamic_per_tensor_quant",
    "get_mla_decode_shape_support",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "mla_decode_fwd",
    "mla_decode_stage1_asm_fwd",
    "mla_reduce_v1",
    "static_per_tensor_quant",
]
