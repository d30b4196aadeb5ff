"""The public verbs, and their registration with torch and on FP4Tensor."""

from fp4kit.ops import tensor_ops
from fp4kit.ops.linear import explain, linear
from fp4kit.ops.quantize import quantize

__all__ = ["explain", "linear", "quantize", "tensor_ops"]
