"""What the conversion kernels share: one tile size, its grid, and the global scales of its rows."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.packed import Packed, row_scales

ROWS = tl.constexpr(16)
COLUMNS = tl.constexpr(256)


def grid_over(matrices: int, n: int, k: int) -> tuple[int]:
    return (matrices * triton.cdiv(n, ROWS.value) * triton.cdiv(k, COLUMNS.value),)


def global_scale_arguments(packed: Packed) -> tuple[Tensor | None, int, int]:
    """The global scales as [matrices, N], and their two strides."""
    scales = row_scales(packed.global_scale, packed.shape)
    return (None, 0, 0) if scales is None else (scales, scales.stride(0), scales.stride(1))


@triton.jit
def load_row_scales(
    pointer: tl.tensor, matrix_stride: tl.tensor, row_stride: tl.tensor, at: tl.tuple, n: tl.tensor
) -> tl.tensor:
    matrix, first_row, _ = at
    rows = first_row + tl.arange(0, ROWS)
    if pointer is None:
        return tl.full([ROWS], 1.0, tl.float32)
    else:
        return tl.load(pointer + matrix * matrix_stride + rows * row_stride, rows < n, other=1.0)
