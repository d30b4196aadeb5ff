"""Kernels that read a packed tensor: into another layout, into values, or for its range of scales."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, tiles
from fp4kit.kernels.convert.grid import COLUMNS, ROWS, global_scale_arguments, grid_over, load_row_scales
from fp4kit.kernels.rotation import rotate
from fp4kit.kernels.variants import launch
from fp4kit.packed import Packed, as_matrices


@triton.jit(do_not_specialize=["n", "k"])
def repack_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_codes_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    OUT_LAYOUT: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    codes, scales = tiles.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    tiles.store_tile(out_codes_ptr, out_scales_ptr, codes, scales, at, n, k, FORMAT, OUT_LAYOUT)


@triton.jit
def dequantized(
    elements: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    ROTATION: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """A tile's fp32 values, with the rotation undone, and saturated at LIMIT."""
    factors = codecs.decode_scale(scales, FORMAT)
    if FORMAT.has_global_scale:
        values = codecs.apply_scales(
            elements, codecs.saturate(factors * row_scales[:, None], codecs.FP32_MAX)
        )
        return codecs.saturate(rotate(codecs.saturate(values, codecs.FP32_MAX), ROTATION), LIMIT)
    else:
        values = rotate(codecs.apply_scales(elements, factors), ROTATION)
        return tl.where(tl.abs(values) > codecs.FP32_MAX, values, codecs.saturate(values, LIMIT))


@triton.jit(do_not_specialize=["n", "k", "first_column", "matrix_stride", "row_stride"])
def dequantize_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    corrections_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROTATION: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    matrix, row, column = tiles.locate(n, width, ROWS, COLUMNS)
    at = (matrix, row, first_column + column)
    codes, scales = tiles.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    elements = tiles.elements_of(codes, corrections_ptr, at, n, k, LAYOUT)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    values = dequantized(elements, scales, row_scales, FORMAT, ROTATION, LIMIT)

    rows = row + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    values = codecs.narrow(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + (matrix * n + rows) * width + columns, values, (rows < n) & (columns < width))


@triton.jit(do_not_specialize=["n", "k"])
def scale_range_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    lowest_ptr: tl.tensor,
    highest_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = COLUMNS // FORMAT.block_size
    matrix, row, column = tiles.locate(n, 1, ROWS, COLUMNS)
    lowest = tl.full([ROWS, BLOCKS], 0xFF, tl.int32)
    highest = tl.zeros([ROWS, BLOCKS], tl.int32)
    while column < k:
        at = (matrix, row, column)
        codes, scales = tiles.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
        non_zero = tl.max((codes & 7).reshape(ROWS, BLOCKS, FORMAT.block_size), 2) > 0
        matters = non_zero | ((scales & FORMAT.nan_scale_byte) == FORMAT.nan_scale_byte)
        if FORMAT.has_corrections:
            matters |= (column + tl.arange(0, BLOCKS) * FORMAT.block_size < k)[None, :]
        lowest = tl.minimum(lowest, tl.where(matters, scales, 0xFF))
        highest = tl.maximum(highest, tl.where(matters, scales, 0))
        column += COLUMNS
    rows = row + tl.arange(0, ROWS)
    tl.store(lowest_ptr + matrix * n + rows, tl.min(lowest, 1).to(tl.uint8), rows < n)
    tl.store(highest_ptr + matrix * n + rows, tl.max(highest, 1).to(tl.uint8), rows < n)


def repack(packed: Packed, out: Packed) -> None:
    """Copies the codes and scales into the layout of `out`."""
    matrices, n, k = as_matrices(packed.shape)
    launch(repack_kernel, grid_over(matrices, n, k))(
        packed.codes,
        packed.scales,
        out.codes,
        out.scales,
        n,
        k,
        packed.format,
        packed.layout.name,
        out.layout.name,
        **codecs.OPTIONS,
    )


def dequantize(packed: Packed, out: Tensor, first_column: int) -> None:
    """Fills contiguous `out` [matrices, N, columns] from `first_column`, a multiple of 128, on."""
    _, n, k = as_matrices(packed.shape)
    launch(dequantize_kernel, grid_over(*out.shape))(
        packed.codes,
        packed.scales,
        packed.corrections,
        *global_scale_arguments(packed),
        out,
        n,
        k,
        first_column,
        out.shape[-1],
        packed.format,
        packed.layout.name,
        packed.rotation,
        torch.finfo(out.dtype).max,
        **codecs.OPTIONS,
    )


def scale_ranges(packed: Packed) -> tuple[Tensor, Tensor]:
    """Each row's lowest and highest scale byte, leaving out the blocks whose values are all zero."""
    matrices, n, k = as_matrices(packed.shape)
    lowest, highest = (packed.codes.new_empty(matrices * n, dtype=torch.uint8) for _ in range(2))
    launch(scale_range_kernel, grid_over(matrices, n, 1))(
        packed.codes,
        packed.scales,
        lowest,
        highest,
        n,
        k,
        packed.format,
        packed.layout.name,
        **codecs.OPTIONS,
    )
    return lowest, highest
