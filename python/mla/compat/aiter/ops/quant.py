"""aiter.ops.quant."""

from torch import Tensor

from mla import _ops
from mla._checks import expect_tensor

__all__ = ["dynamic_per_tensor_quant", "static_per_tensor_quant"]


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes input / scale to `out`, which is fp8."""
    _ops.quantize(expect_tensor("input", input), expect_tensor("out", out), expect_tensor("scale", scale), None)


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """The same, after writing to `scale` the largest magnitude in `input` over the largest of `out`'s type."""
    _ops.quantize(expect_tensor("input", input), expect_tensor("out", out), None, expect_tensor("scale", scale))
