"""The reference, one bounded tile at a time. It runs wherever torch does, on the portable layout."""

from fp4kit.kernels.cpu.convert import dequantize, matrix_peaks, quantize, round_activations
from fp4kit.kernels.cpu.linear import linear

__all__ = ["dequantize", "linear", "matrix_peaks", "quantize", "round_activations"]
