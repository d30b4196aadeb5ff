"""Triton kernels that quantise, repack, dequantise and fake-quantise tensors, in any layout on any GPU."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.core.packed import Packed, as_matrices, row_scales
from fp4kit.kernels import codecs, layouts
from fp4kit.kernels.codecs import global_scale_for, rotate, scaled_values
from fp4kit.kernels.layouts import store_rows
from fp4kit.kernels.variants import launch

# --- Tiles


# A tile is a whole strip tall, as the packed layouts need.
ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(256)
TILE = ROWS.value, COLUMNS.value


def _tile_for(n: int) -> tuple[int, int]:
    """Returns the tile of a kernel that touches no packed layout. Few rows would leave a strip idle."""
    return (1, 1024) if n < 8 else TILE


def grid_over(matrices: int, n: int, k: int, *, tile: tuple[int, int] = TILE) -> tuple[int]:
    return (matrices * -(-n // tile[0]) * -(-k // tile[1]),)


def global_scale_args(scales: Tensor | None) -> dict[str, Any]:
    """Returns the kernel arguments for global scales [matrices, N]."""
    matrix_stride, row_stride = (0, 0) if scales is None else scales.stride()
    return dict(global_scale_ptr=scales, matrix_stride=matrix_stride, row_stride=row_stride)


def packed_args(packed: Packed) -> dict[str, Any]:
    """Returns the arguments that every kernel on a packed tensor takes, and the launch options."""
    _, n, k = as_matrices(packed.shape)
    return dict(
        codes_ptr=packed.codes,
        scales_ptr=packed.scales,
        n=n,
        k=k,
        FORMAT=packed.format,
        LAYOUT=packed.layout.name,
        **codecs.OPTIONS,
    )


@triton.jit
def _load_dense(
    pointer: tl.tensor,
    strides: tl.tuple,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads a tile as fp32, with zeros past the edges."""
    matrix, first_row, first_column = at
    rows = (first_row + tl.arange(0, HEIGHT))[:, None]
    columns = (first_column + tl.arange(0, WIDTH))[None, :]
    offsets = matrix * strides[0] + rows.to(tl.int64) * strides[1] + columns.to(tl.int64) * strides[2]
    return codecs.widen(tl.load(pointer + offsets, (rows < n) & (columns < k), other=0.0))


@triton.jit
def load_row_scales(
    pointer: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    """Loads the global scale of each row of a tile, or ones if there is none."""
    matrix, first_row, _ = at
    rows = first_row + tl.arange(0, HEIGHT)
    if pointer is None:
        return tl.full([HEIGHT], 1.0, tl.float32)
    else:
        return tl.load(pointer + matrix * matrix_stride + rows * row_stride, rows < n, other=1.0)


# --- Quantise


@triton.jit(do_not_specialize=["n"])
def amax_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    amax_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    bits = codecs.magnitude_bits(rotate(_load_dense(x_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION))
    amax = tl.max(tl.where(bits < codecs.FP32_INFINITY_BITS, bits, 0))
    tl.atomic_max(amax_ptr + at[0], amax, sem="relaxed")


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
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    x = rotate(_load_dense(x_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    ratios, scales = scaled_values(x, row_scales, FORMAT, RULE)
    codes = codecs.encode_e2m1(ratios)
    if corrections_ptr is not None:
        corrections = codecs.encode_correction(ratios - codecs.decode_e2m1(codes))
        layouts.store_corrections(corrections_ptr, corrections, at, n, k, LAYOUT)

    rows = at[1] + tl.arange(0, ROWS)[:, None]
    columns = at[2] + tl.arange(0, COLUMNS // FORMAT.block_size)[None, :] * FORMAT.block_size
    scales = tl.where((rows < n) & (columns < k), scales, 0)
    layouts.store_tile(codes_ptr, scales_ptr, codes, scales, at, n, k, FORMAT, LAYOUT)


def _launch_on_dense(kernel: triton.JITFunction, x: Tensor, rotation: int | None, **args: Any) -> None:
    """Launches a kernel over the tiles of an unquantised x [matrices, N, K]."""
    _, n, k = x.shape
    rows, columns = tile = _tile_for(n)
    launch(
        kernel,
        grid_over(*x.shape, tile=tile),
        strides=x.stride(),
        n=n,
        k=k,
        ROTATION=rotation,
        ROWS=rows,
        COLUMNS=columns,
        **args,
        **codecs.OPTIONS,
    )


def matrix_amax(x: Tensor, rotation: int | None) -> Tensor:
    """Returns the largest finite magnitude in each matrix of x [matrices, N, K], after the rotation."""
    amax_bits = x.new_zeros(len(x), dtype=torch.int32)
    _launch_on_dense(amax_kernel, x, rotation, x_ptr=x, amax_ptr=amax_bits)
    return amax_bits.view(torch.float32)


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Quantises x [matrices, N, K] into `out`, which gives the format, global scale and rotation.

    It writes the final layout directly, so no second copy is ever held.
    """
    launch(
        quantize_kernel,
        grid_over(*x.shape),
        x_ptr=x,
        strides=x.stride(),
        corrections_ptr=out.corrections,
        **packed_args(out),
        **global_scale_args(row_scales(out.global_scale, out.shape)),
        RULE=rule,
        ROTATION=out.rotation,
    )


# --- Repack, dequantise and scan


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
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    codes, scales = layouts.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    layouts.store_tile(out_codes_ptr, out_scales_ptr, codes, scales, at, n, k, FORMAT, OUT_LAYOUT)


@triton.jit
def _dequantize_tile(
    elements: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    FORMAT: tl.constexpr,
    ROTATION: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Scales a tile's elements in fp32, undoes the rotation, and saturates at LIMIT."""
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
    matrix, row, column = layouts.locate_tile(n, width, ROWS, COLUMNS)
    at = (matrix, row, first_column + column)
    codes, scales = layouts.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    elements = layouts.decode_elements(codes, corrections_ptr, at, n, k, LAYOUT)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    values = _dequantize_tile(elements, scales, row_scales, FORMAT, ROTATION, LIMIT)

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
    matrix, row, column = layouts.locate_tile(n, 1, ROWS, COLUMNS)
    lowest = tl.full([ROWS, BLOCKS], 0xFF, tl.int32)
    highest = tl.zeros([ROWS, BLOCKS], tl.int32)
    while column < k:
        at = (matrix, row, column)
        codes, scales = layouts.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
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
    launch(
        repack_kernel,
        grid_over(*as_matrices(packed.shape)),
        **packed_args(packed),
        out_codes_ptr=out.codes,
        out_scales_ptr=out.scales,
        OUT_LAYOUT=out.layout.name,
    )


def dequantize(packed: Packed, out: Tensor, first_column: int) -> None:
    """Dequantises into contiguous `out` [matrices, N, columns], from `first_column`, a multiple of 128."""
    launch(
        dequantize_kernel,
        grid_over(*out.shape),
        **packed_args(packed),
        **global_scale_args(row_scales(packed.global_scale, packed.shape)),
        corrections_ptr=packed.corrections,
        out_ptr=out,
        first_column=first_column,
        width=out.shape[-1],
        ROTATION=packed.rotation,
        LIMIT=torch.finfo(out.dtype).max,
    )


def scale_ranges(packed: Packed) -> tuple[Tensor, Tensor]:
    """Returns each row's lowest and highest scale byte, ignoring blocks whose values are all zero."""
    matrices, n, _ = as_matrices(packed.shape)
    lowest, highest = (packed.codes.new_empty(matrices * n, dtype=torch.uint8) for _ in range(2))
    grid = grid_over(matrices, n, 1)
    launch(scale_range_kernel, grid, **packed_args(packed), lowest_ptr=lowest, highest_ptr=highest)
    return lowest, highest


# --- Fake quantisation


CLIPPED_ABOVE = tl.constexpr(formats.CLIPPED_ABOVE)


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def fake_quantize_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    amax_ptr: tl.tensor,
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
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    x = rotate(_load_dense(x_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
    if amax_ptr is not None:
        row_scales *= global_scale_for(tl.load(amax_ptr + matrix), RULE)

    ratios, scales = scaled_values(x, row_scales, FORMAT, RULE)
    values = _dequantize_tile(codecs.nearest_e2m1(ratios), scales, row_scales, FORMAT, ROTATION, LIMIT)
    clipped = (tl.abs(ratios) > CLIPPED_ABOVE).to(tl.int32).reshape(ROWS, COLUMNS // 8, 8)
    bits = tl.sum(clipped << tl.arange(0, 8)[None, None, :], 2).to(tl.uint8)

    row_mask, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    store_rows(out_ptr, codecs.narrow(values, out_ptr.dtype.element_ty), rows, row_mask, first_column, k)
    store_rows(clipped_ptr, bits, rows, row_mask, first_column // 8, k // 8)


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
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    row_mask, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    places = first_column // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    bits = tl.load(clipped_ptr + rows[:, None] * (k // 8) + places, row_mask[:, None] & (places < k // 8), 0)
    clipped = (bits.to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :] & 1).reshape(ROWS, COLUMNS)

    dy = rotate(_load_dense(dy_ptr, strides, at, n, k, ROWS, COLUMNS), ROTATION)
    dx = rotate(tl.where(clipped == 1, 0.0, dy), ROTATION)
    store_rows(out_ptr, codecs.narrow(dx, out_ptr.dtype.element_ty), rows, row_mask, first_column, k)


def fake_quantize(
    x: Tensor,
    format: Format,
    rule: str,
    row_scales: Tensor | None,
    rotation: int | None,
    out: Tensor,
    clipped: Tensor,
) -> None:
    """Quantises and dequantises x [matrices, N, K] in one pass, and sets a bit for each clipped value.

    `row_scales` are global scales [matrices, N]. Without them, NVFP4 takes one from each matrix's amax.
    """
    amax = matrix_amax(x, rotation) if format.has_global_scale and row_scales is None else None
    _launch_on_dense(
        fake_quantize_kernel,
        x,
        rotation,
        x_ptr=x,
        amax_ptr=amax,
        **global_scale_args(row_scales),
        out_ptr=out,
        clipped_ptr=clipped,
        FORMAT=format,
        RULE=rule,
        LIMIT=torch.finfo(out.dtype).max,
    )


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor) -> None:
    """Writes `fake_quantize`'s gradient: dy [matrices, N, K], zeroed along the clipped values."""
    _launch_on_dense(drop_clipped_kernel, dy, rotation, dy_ptr=dy, clipped_ptr=clipped, out_ptr=out)
