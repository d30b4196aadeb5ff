"""Quantises straight into the device's layout, so that no second copy is ever held."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, tiles
from fp4kit.kernels.convert.grid import (
    COLUMNS,
    ROWS,
    global_scale_arguments,
    grid_over,
    load_dense,
    load_row_scales,
    tile_for,
)
from fp4kit.kernels.rotation import rotate
from fp4kit.kernels.scale_rules import in_scales
from fp4kit.kernels.variants import launch
from fp4kit.packed import Packed


@triton.jit(do_not_specialize=["n"])
def peak_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    peaks_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tiles.locate(n, k, HEIGHT, WIDTH)
    bits = codecs.magnitude_bits(rotate(load_dense(x_ptr, strides, at, n, k, HEIGHT, WIDTH), ROTATION))
    peak = tl.max(tl.where(bits < codecs.FP32_INFINITY_BITS, bits, 0))
    tl.atomic_max(peaks_ptr + at[0], peak, sem="relaxed")


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def quantize_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    corrections_ptr: tl.tensor,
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
    x = rotate(load_dense(x_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    ratios, scales = in_scales(x, row_scales, FORMAT, RULE)
    codes = codecs.encode_e2m1(ratios)
    if corrections_ptr is not None:
        corrections = codecs.encode_correction(ratios - codecs.decode_e2m1(codes))
        tiles.store_corrections(corrections_ptr, corrections, at, n, k, LAYOUT)

    rows = at[1] + tl.arange(0, ROWS)[:, None]
    columns = at[2] + tl.arange(0, COLUMNS // FORMAT.block_size)[None, :] * FORMAT.block_size
    scales = tl.where((rows < n) & (columns < k), scales, 0)
    tiles.store_tile(codes_ptr, scales_ptr, codes, scales, at, n, k, FORMAT, LAYOUT)


def matrix_peaks(x: Tensor, rotation: int | None) -> Tensor:
    """The largest finite magnitude in each of the matrices [matrices, N, K], once rotated."""
    peak_bits, tile = x.new_zeros(len(x), dtype=torch.int32), tile_for(x.shape[1])
    launch(peak_kernel, grid_over(*x.shape, tile=tile))(
        x, x.stride(), peak_bits, *x.shape[1:], rotation, *tile, **codecs.OPTIONS
    )
    return peak_bits.view(torch.float32)


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Fills `out`, which brings the format, layout, global scale and rotation, from x [matrices, N, K]."""
    launch(quantize_kernel, grid_over(*x.shape))(
        x,
        x.stride(),
        out.codes,
        out.scales,
        out.corrections,
        *global_scale_arguments(out),
        *x.shape[1:],
        out.format,
        out.layout.name,
        rule,
        out.rotation,
        **codecs.OPTIONS,
    )
