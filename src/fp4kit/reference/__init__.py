"""The specification: quantise and multiply in plain torch, on the portable layout."""

from fp4kit.reference.linear import linear, prepare, relative_error
from fp4kit.reference.quantize import (
    corrections,
    dequantize,
    finite_peak,
    global_scale_for,
    in_scales,
    quantize,
)
from fp4kit.reference.rotation import rotate

__all__ = [
    "corrections",
    "dequantize",
    "finite_peak",
    "global_scale_for",
    "in_scales",
    "linear",
    "prepare",
    "quantize",
    "relative_error",
    "rotate",
]
