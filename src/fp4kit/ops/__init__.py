"""The public functions, their custom operators, and the torch operations that `FP4Tensor` supports."""

from fp4kit.ops import fsdp, tensor_ops
from fp4kit.ops.linear import explain, grouped_linear, linear
from fp4kit.ops.quantize import fake_quantize, quantize

__all__ = ["explain", "fake_quantize", "fsdp", "grouped_linear", "linear", "quantize", "tensor_ops"]
