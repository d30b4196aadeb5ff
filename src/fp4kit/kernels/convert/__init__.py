"""Triton kernels that quantise, repack and dequantise, for any layout on any GPU."""

from fp4kit.kernels.act_quant import encode_activations, quantize_activations, unpack_activations
from fp4kit.kernels.quantize import (
    dequantize,
    drop_clipped,
    fake_quantize,
    matrix_amax,
    quantize,
    repack,
    scale_ranges,
)

__all__ = [
    "dequantize",
    "drop_clipped",
    "encode_activations",
    "fake_quantize",
    "matrix_amax",
    "quantize",
    "quantize_activations",
    "repack",
    "scale_ranges",
    "unpack_activations",
]
