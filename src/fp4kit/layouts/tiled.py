"""Layouts that move whole bytes: the portable one of checkpoints, aiter's and cuBLAS's.

A byte of codes holds two, with the even element low. Codes and scales each have a `Tiling`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts.base import Layout
from fp4kit.layouts.tiling import ROW_MAJOR, Shape, Tiling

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
