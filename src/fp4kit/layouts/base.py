"""What every layout provides."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts.tiling import ROW_MAJOR, Shape, Tiling


class Layout(ABC):
    """An arrangement of codes and scale bytes.

    `from_portable` and `to_portable` define it in plain torch. `kernels/tiles.py` reads and writes
    the same arrangement in Triton, and is tested against them.
    """

    name: str
    storage_dtype: torch.dtype
    # Whether there is padding that no kernel writes.
    needs_zeroing: bool = False
    # Of the byte for each element that a format with corrections has.
    corrections: Tiling = ROW_MAJOR

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        """The shapes of the stored codes and scales of a tensor of `shape`."""

    @abstractmethod
    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        """Portable codes and scales to stored ones."""

    @abstractmethod
    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        """Stored codes and scales to portable ones."""
