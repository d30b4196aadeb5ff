"""What the conversion kernels share: their tiles, and how to load one's values and global scales."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs
from fp4kit.packed import Packed, row_scales

# A whole strip, as the packed layouts need.
ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(256)
TILE = ROWS.value, COLUMNS.value


def tile_for(n: int) -> tuple[int, int]:
    """For the kernels that touch no packed layout. Short matrices would leave most of a strip idle."""
    return (1, 1024) if n < 8 else TILE


def grid_over(matrices: int, n: int, k: int, *, tile: tuple[int, int] = TILE) -> tuple[int]:
    return (matrices * -(-n // tile[0]) * -(-k // tile[1]),)


def scale_arguments(scales: Tensor | None) -> tuple[Tensor | None, int, int]:
    """Global scales [matrices, N], and their two strides."""
    return (None, 0, 0) if scales is None else (scales, scales.stride(0), scales.stride(1))


def global_scale_arguments(packed: Packed) -> tuple[Tensor | None, int, int]:
    return scale_arguments(row_scales(packed.global_scale, packed.shape))


@triton.jit
def load_dense(
    pointer: tl.tensor,
    strides: tl.tuple,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile in fp32, with zeros past the edges."""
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
    matrix, first_row, _ = at
    rows = first_row + tl.arange(0, HEIGHT)
    if pointer is None:
        return tl.full([HEIGHT], 1.0, tl.float32)
    else:
        return tl.load(pointer + matrix * matrix_stride + rows * row_stride, rows < n, other=1.0)
