"""Cuts a stack of matrices into pieces whose fp32 temporaries stay in cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fp4kit.packed import Packed, as_matrices, row_scales

TILE_ELEMENTS = 1 << 18
TILE_COLUMNS = 1 << 13


class Tile(NamedTuple):
    matrices: slice
    rows: slice
    columns: slice

    def per(self, elements: int) -> tuple[slice, slice, slice]:
        """This tile in a tensor that has one entry for every `elements` columns."""
        columns = slice(self.columns.start // elements, self.columns.stop // elements)
        return self.matrices, self.rows, columns


def spans(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def tiles(matrices: int, n: int, k_start: int, k_stop: int) -> Iterator[Tile]:
    width = max(1, min(k_stop - k_start, TILE_COLUMNS))
    height = max(1, min(n, TILE_ELEMENTS // width))
    depth = TILE_ELEMENTS // (width * height)
    pieces = spans(0, matrices, depth), spans(0, n, height), spans(k_start, k_stop, width)
    return itertools.starmap(Tile, itertools.product(*pieces))


class TileViews:
    """Indexes a portable tensor by tile, giving views of its codes, scales and global scales."""

    def __init__(self, packed: Packed) -> None:
        matrices, n, k = as_matrices(packed.shape)
        self._block_size = packed.format.block_size
        self._codes = packed.codes.view(matrices, n, k // 2)
        self._scales = packed.scales.view(matrices, n, k // self._block_size)
        self._corrections = None if packed.corrections is None else packed.corrections.view(matrices, n, k)
        self._row_scales = row_scales(packed.global_scale, packed.shape)

    def __getitem__(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor | None]:
        outer = self._row_scales
        return (
            self._codes[tile.per(2)],
            self._scales[tile.per(self._block_size)],
            None if outer is None else outer[tile.matrices, tile.rows, None],
        )

    def corrections(self, tile: Tile) -> Tensor | None:
        return None if self._corrections is None else self._corrections[tile]
