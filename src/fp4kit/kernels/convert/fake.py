"""Quantises and dequantises in one pass, for training, and masks the gradient that comes back."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.kernels import codecs, tiles
from fp4kit.kernels.convert.grid import grid_over, load_dense, load_row_scales, scale_arguments, tile_for
from fp4kit.kernels.convert.operand import store_rows
from fp4kit.kernels.convert.quantize import matrix_peaks
from fp4kit.kernels.convert.repack import dequantized
from fp4kit.kernels.rotation import rotate
from fp4kit.kernels.scale_rules import global_scale_for, in_scales
from fp4kit.kernels.variants import launch

CLIPPED_ABOVE = tl.constexpr(formats.CLIPPED_ABOVE)


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def fake_quantize_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    peaks_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    out_ptr: tl.tensor,
    clipped_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
    ROTATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    x = rotate(load_dense(x_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    if peaks_ptr is not None:
        row_scales *= global_scale_for(tl.load(peaks_ptr + matrix), RULE)

    ratios, scales = in_scales(x, row_scales, FORMAT, RULE)
    values = dequantized(codecs.nearest_e2m1(ratios), scales, row_scales, FORMAT, ROTATION, LIMIT)
    clipped = (tl.abs(ratios) > CLIPPED_ABOVE).to(tl.int32).reshape(ROWS, COLUMNS // 8, 8)
    bits = tl.sum(clipped << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8)

    live, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    store_rows(out_ptr, codecs.narrow(values, out_ptr.dtype.element_ty), rows, live, first_column, k)
    store_rows(clipped_ptr, bits, rows, live, first_column // 8, k // 8)


@triton.jit(do_not_specialize=["n"])
def drop_clipped_kernel(
    dy_ptr: tl.tensor,
    strides: tl.tuple,
    clipped_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    live, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    places = first_column // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    bits = tl.load(clipped_ptr + rows[:, None] * (k // 8) + places, live[:, None] & (places < k // 8), 0)
    clipped = (bits.to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :] & 1).reshape(ROWS, COLUMNS)

    dy = rotate(load_dense(dy_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    dx = rotate(tl.where(clipped == 1, 0.0, dy), ROTATION)
    store_rows(out_ptr, codecs.narrow(dx, out_ptr.dtype.element_ty), rows, live, first_column, k)


def fake_quantize(
    x: Tensor,
    format: Format,
    rule: str,
    row_scales: Tensor | None,
    rotation: int | None,
    out: Tensor,
    clipped: Tensor,
) -> None:
    """Fills `out` and `clipped` from x [matrices, N, K], under any global scales [matrices, N]."""
    peaks = matrix_peaks(x, rotation) if format.has_global_scale and row_scales is None else None
    tile = tile_for(x.shape[1])
    launch(fake_quantize_kernel, grid_over(*x.shape, tile=tile))(
        *(x, x.stride(), peaks, *scale_arguments(row_scales)),
        *(out, clipped, *x.shape[1:]),
        *(format, rule, rotation, torch.finfo(out.dtype).max, *tile),
        **codecs.OPTIONS,
    )


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor) -> None:
    """Fills `out` with dy [matrices, N, K], less its parts along the values that were clipped."""
    tile = tile_for(dy.shape[1])
    launch(drop_clipped_kernel, grid_over(*dy.shape, tile=tile))(
        dy, dy.stride(), clipped, out, *dy.shape[1:], rotation, *tile, **codecs.OPTIONS
    )
