"""Turns x that is quantised already into the bf16 values that a product takes."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, tiles
from fp4kit.kernels.convert import operand
from fp4kit.kernels.convert.grid import COLUMNS, ROWS, global_scale_arguments, grid_over, load_row_scales
from fp4kit.kernels.variants import launch
from fp4kit.packed import Packed, as_matrices


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def expand_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    live, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    values = tiles.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    operand.store_rows(out_ptr, operand.as_bf16(values), rows, live, first_column, k)
    if FORMAT.has_global_scale:
        row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
        tl.store(row_scales_ptr + rows, row_scales, live & (first_column == 0))


def expand(x: Packed) -> tuple[Tensor, Tensor | None]:
    """Rows [M, K] and any scale for each."""
    matrices, n, k = as_matrices(x.shape)
    values = x.codes.new_empty((matrices * n, k), dtype=torch.bfloat16)
    row_scales = x.codes.new_empty(matrices * n, dtype=torch.float32) if x.format.has_global_scale else None
    launch(expand_kernel, grid_over(matrices, n, k))(
        *(x.codes, x.scales, *global_scale_arguments(x)),
        *(values, row_scales, n, k),
        *(x.format, x.layout.name),
        **codecs.OPTIONS,
    )
    return values, row_scales
