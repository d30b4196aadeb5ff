"""Triton kernels that quantise, repack and dequantise, for any layout on any GPU."""

from fp4kit.kernels.convert.activations import encode, prepare
from fp4kit.kernels.convert.expand import expand
from fp4kit.kernels.convert.fake import drop_clipped, fake_quantize
from fp4kit.kernels.convert.quantize import matrix_peaks, quantize
from fp4kit.kernels.convert.repack import dequantize, repack, scale_ranges

__all__ = [
    "dequantize",
    "drop_clipped",
    "encode",
    "expand",
    "fake_quantize",
    "matrix_peaks",
    "prepare",
    "quantize",
    "repack",
    "scale_ranges",
]
