"""The specification: quantise and multiply in plain torch, on the portable layout."""

from fp4kit.reference.linear import linear, prepare
from fp4kit.reference.quantize import dequantize, finite_peak, global_scale_for, quantize
from fp4kit.reference.rotation import rotate

__all__ = ["dequantize", "finite_peak", "global_scale_for", "linear", "prepare", "quantize", "rotate"]
