"""Companions to the FP4 GEMM: a higher-precision weight, a dense GEMM, attention and L2 control."""

from fp4kit.extras.attention import attention
from fp4kit.extras.l2 import L2Cache, Placement
from fp4kit.extras.matmul import matmul
from fp4kit.extras.residual import ResidualTensor, quantize_residual, residual_linear
from fp4kit.kernels.l2.window import Window

__all__ = [
    "L2Cache",
    "Placement",
    "ResidualTensor",
    "Window",
    "attention",
    "matmul",
    "quantize_residual",
    "residual_linear",
]
