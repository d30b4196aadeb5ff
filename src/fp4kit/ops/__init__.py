"""The public verbs, and their registration with torch and on FP4Tensor."""

from fp4kit.ops import tensor_ops
from fp4kit.ops.fake_quantize import fake_quantize
from fp4kit.ops.grouped import grouped_linear
from fp4kit.ops.linear import explain, linear
from fp4kit.ops.quantize import quantize

__all__ = ["explain", "fake_quantize", "grouped_linear", "linear", "quantize", "tensor_ops"]
