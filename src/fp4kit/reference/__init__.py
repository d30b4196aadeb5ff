"""The specification: quantise and multiply in plain torch, on the portable layout."""

from fp4kit.reference.linear import linear, round_activations
from fp4kit.reference.quantize import dequantize, finite_peak, global_scale_for, quantize

__all__ = ["dequantize", "finite_peak", "global_scale_for", "linear", "quantize", "round_activations"]
