"""Triton kernels that quantise, repack and dequantise, for any layout on any GPU."""

from fp4kit.kernels.convert.activations import round_activations
from fp4kit.kernels.convert.quantize import matrix_peaks, quantize
from fp4kit.kernels.convert.repack import dequantize, repack, scale_ranges

__all__ = ["dequantize", "matrix_peaks", "quantize", "repack", "round_activations", "scale_ranges"]
