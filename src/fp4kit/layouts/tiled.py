"""Layouts that move whole bytes: the portable one of checkpoints, aiter's and cuBLAS's.

A byte of codes holds two, with the even element low. Codes and scales are each a matrix of bytes, which
is padded with zeros and cut into tiles. Tiles run along K, and then along N.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts.base import Layout, Shape


@dataclass(frozen=True)
class Tiling:
    name: str
    # The digits that a row's number within its tile splits into, highest first, and then a column's.
    row_digits: tuple[int, ...] = ()
    column_digits: tuple[int, ...] = ()
    # The order in which all of those digits make up a byte's place within its tile.
    order: tuple[int, ...] = ()
    # What the rows and the columns are padded to multiples of.
    padding: tuple[int, int] = (1, 1)

    def padded(self, shape: Shape) -> Shape:
        if not self.order:
            return tuple(shape)
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        return (*batch, rows + -rows % self.padding[0], columns + -columns % self.padding[1])

    def _axes(self, padded: Shape) -> tuple[list[int], list[int]]:
        """The matrices with an axis for each digit, and the order in which those axes are stored."""
        *batch, rows, columns = padded
        down, across = rows // math.prod(self.row_digits), columns // math.prod(self.column_digits)
        sizes = [math.prod(batch), down, *self.row_digits, across, *self.column_digits]
        across_axis = 2 + len(self.row_digits)
        digit_axes = [axis for axis in range(2, len(sizes)) if axis != across_axis]
        return sizes, [0, 1, across_axis, *(digit_axes[digit] for digit in self.order)]

    def tile(self, matrices: Tensor) -> Tensor:
        if not self.order:
            return matrices
        matrices, padded = torch.atleast_2d(matrices), self.padded(matrices.shape)
        matrices = F.pad(matrices, (0, padded[-1] - matrices.shape[-1], 0, padded[-2] - matrices.shape[-2]))
        sizes, stored = self._axes(padded)
        return matrices.reshape(sizes).permute(stored).reshape(padded).contiguous()

    def untile(self, tiles: Tensor, shape: Shape) -> Tensor:
        if not self.order:
            return tiles
        *_, rows, columns = (1, *shape)
        padded = self.padded(shape)
        sizes, stored = self._axes(padded)
        digits = tiles.reshape([sizes[axis] for axis in stored]).movedim(tuple(range(len(stored))), stored)
        return digits.reshape(padded)[..., :rows, :columns].reshape(shape).contiguous()


ROW_MAJOR = Tiling("row major")
# 16 rows of 32 codes, which are what the lanes of one of AMD's matrix instructions read together.
AITER_CODES = Tiling("aiter codes", (16,), (16,), (0, 1), padding=(16, 32))
# 32 rows of 8 scales. A lane's word has rows r and r + 16 of blocks g and g + 4.
AITER_SCALES = Tiling("aiter scales", (2, 16), (2, 4), (3, 1, 2, 0), padding=(256, 8))
# 128 rows of 4 scales, in the order of Blackwell's tensor memory: row r is in lane r % 32.
BLOCKED_SCALES = Tiling("128x4 scales", (4, 32), (4,), (1, 0, 2), padding=(128, 4))


class TiledLayout(Layout):
    storage_dtype = torch.uint8

    def __init__(self, name: str, codes: Tiling, scales: Tiling) -> None:
        self.name, self.codes, self.scales = name, codes, scales
        self.needs_zeroing = scales is not ROW_MAJOR

    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        *rows, k = shape
        return self.codes.padded((*rows, k // 2)), self.scales.padded((*rows, k // format.block_size))

    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        return self.codes.tile(codes), self.scales.tile(scales)

    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        code_shape, scale_shape = PORTABLE.storage_shapes(shape, format)
        return self.codes.untile(codes, code_shape), self.scales.untile(scales, scale_shape)


PORTABLE = TiledLayout("portable", ROW_MAJOR, ROW_MAJOR)
AITER = TiledLayout("aiter", AITER_CODES, AITER_SCALES)
AITER_ACTIVATIONS = TiledLayout("aiter-activations", ROW_MAJOR, AITER_SCALES)
BLOCKED = TiledLayout("blocked", ROW_MAJOR, BLOCKED_SCALES)
TILED_LAYOUTS = {layout.name: layout for layout in (PORTABLE, AITER, AITER_ACTIVATIONS, BLOCKED)}
