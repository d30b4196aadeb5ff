"""The reference, one bounded tile at a time. It runs wherever torch does, on any layout."""

from fp4kit.kernels.cpu.convert import (
    dequantize,
    expand,
    matrix_peaks,
    prepare,
    quantize,
    repack,
    repack_corrections,
    scale_ranges,
)
from fp4kit.kernels.cpu.fake import drop_clipped, fake_quantize
from fp4kit.kernels.cpu.grouped import grouped_gradient, grouped_linear
from fp4kit.kernels.cpu.linear import ExpandedTiles, linear

__all__ = [
    "ExpandedTiles",
    "dequantize",
    "drop_clipped",
    "expand",
    "fake_quantize",
    "grouped_gradient",
    "grouped_linear",
    "linear",
    "matrix_peaks",
    "prepare",
    "quantize",
    "repack",
    "repack_corrections",
    "scale_ranges",
]
