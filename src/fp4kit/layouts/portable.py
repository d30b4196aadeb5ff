"""The layout of checkpoints: row-major bytes, two codes a byte with the even element low."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts.base import Layout, Shape


class PortableLayout(Layout):
    name = "portable"
    storage_dtype = torch.uint8

    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        *rows, k = shape
        return (*rows, k // 2), (*rows, k // format.block_size)

    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        return codes, scales

    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        return codes, scales


PORTABLE = PortableLayout()
