"""Quantises straight into the device's layout, so that no second copy is ever held."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, tiles
from fp4kit.kernels.convert.grid import COLUMNS, ROWS, global_scale_arguments, grid_over, load_row_scales
from fp4kit.kernels.rotation import rotate
from fp4kit.kernels.scale_rules import quantize_tile
from fp4kit.packed import Packed


@triton.jit
def _load_values(x_ptr: tl.tensor, strides: tl.tuple, at: tl.tuple, n: tl.tensor, k: tl.tensor) -> tl.tensor:
    matrix, first_row, first_column = at
    rows = (first_row + tl.arange(0, ROWS))[:, None]
    columns = (first_column + tl.arange(0, COLUMNS))[None, :]
    offsets = matrix * strides[0] + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]
    return codecs.widen(tl.load(x_ptr + offsets, (rows < n) & (columns < k), other=0.0))


@triton.jit(do_not_specialize=["n"])
def peak_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    peaks_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    bits = codecs.magnitude_bits(rotate(_load_values(x_ptr, strides, at, n, k), ROTATION))
    peak = tl.max(tl.where(bits < codecs.FP32_INFINITY_BITS, bits, 0))
    tl.atomic_max(peaks_ptr + at[0], peak, sem="relaxed")


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def quantize_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    RULE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    x = rotate(_load_values(x_ptr, strides, at, n, k), ROTATION)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n)
    codes, scales = quantize_tile(x, row_scales, FORMAT, RULE)

    rows = at[1] + tl.arange(0, ROWS)[:, None]
    columns = at[2] + tl.arange(0, COLUMNS // FORMAT.block_size)[None, :] * FORMAT.block_size
    scales = tl.where((rows < n) & (columns < k), scales, 0)
    tiles.store_tile(codes_ptr, scales_ptr, codes, scales, at, n, k, FORMAT, LAYOUT)


def matrix_peaks(x: Tensor, rotation: int | None) -> Tensor:
    """The largest finite magnitude in each of the matrices [matrices, N, K], once rotated."""
    peak_bits = x.new_zeros(len(x), dtype=torch.int32)
    peak_kernel[grid_over(*x.shape)](x, x.stride(), peak_bits, *x.shape[1:], rotation, **codecs.OPTIONS)
    return peak_bits.view(torch.float32)


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Fills `out`, which brings the format, layout, global scale and rotation, from x [matrices, N, K]."""
    quantize_kernel[grid_over(*x.shape)](
        x,
        x.stride(),
        out.codes,
        out.scales,
        *global_scale_arguments(out),
        *x.shape[1:],
        out.format,
        out.layout.name,
        rule,
        out.rotation,
        **codecs.OPTIONS,
    )
