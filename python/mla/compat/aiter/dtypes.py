"""aiter's names for torch's number types."""

import torch

__all__ = ["bf16", "fp4x2", "fp8", "fp8_e8m0", "fp16", "fp32", "i8", "i16", "i32", "i64", "u8", "u32", "u64"]

fp8: torch.dtype
"""e4m3fnuz on gfx942, and e4m3fn elsewhere. Found on first use, so that an import does not start the GPU."""

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
fp4x2, fp8_e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
i8, i16, i32, i64 = torch.int8, torch.int16, torch.int32, torch.int64
u8, u32, u64 = torch.uint8, torch.uint32, torch.uint64


def __getattr__(name: str) -> torch.dtype:
    if name != "fp8":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    on_amd = torch.version.hip is not None and torch.cuda.is_available()
    fnuz = on_amd and torch.cuda.get_device_properties().gcnArchName.startswith("gfx942")
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn
