"""The specification: quantisation and GEMM in plain torch, on the portable layout."""

from fp4kit.reference.fp8 import dequantize_fp8, quantize_fp8
from fp4kit.reference.gemm import linear, quantize_activations, relative_error, round_weight_to_fp8
from fp4kit.reference.quantization import (
    corrections,
    dequantize,
    finite_amax,
    global_scale_for,
    quantize,
    rotate,
    scaled_values,
)

__all__ = [
    "corrections",
    "dequantize",
    "dequantize_fp8",
    "finite_amax",
    "global_scale_for",
    "linear",
    "quantize",
    "quantize_activations",
    "quantize_fp8",
    "relative_error",
    "rotate",
    "round_weight_to_fp8",
    "scaled_values",
]
