"""Triton kernels that quantise, repack and dequantise, for any layout on any GPU."""

from fp4kit.kernels.convert.activations import encode, prepare
from fp4kit.kernels.convert.expand import expand
from fp4kit.kernels.convert.quantize import matrix_peaks, quantize
from fp4kit.kernels.convert.repack import dequantize, repack, scale_ranges

__all__ = ["dequantize", "encode", "expand", "matrix_peaks", "prepare", "quantize", "repack", "scale_ranges"]
