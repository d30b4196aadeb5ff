"""A matrix of bytes, padded with zeros and cut into tiles. Tiles run along K, and then along N."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]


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
