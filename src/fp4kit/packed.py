"""The parts of a quantised tensor, kept together as kernels take them."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts import Layout

PARTS = ("codes", "scales", "global_scale", "row_exponents", "corrections")
# Every layout stores this many rows of a matrix together.
BAND_ROWS = 256


class Reach(enum.IntEnum):
    """The narrowest type that holds all of a tensor's weights exactly, as the fast kernels decode them."""

    # Nobody has looked at the scales.
    UNKNOWN = -1
    FP32 = 0
    BF16 = 1
    FP16 = 2
    FP8 = 3


@dataclass(slots=True, eq=False)
class Packed:
    format: Format
    layout: Layout
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    # fp32: one element, one for each matrix, or one for each row. None for MXFP4.
    global_scale: Tensor | None
    # uint8: each row's largest scale byte among its non-zero blocks. Only MXFP4 for fast kernels has it.
    row_exponents: Tensor | None = None
    reach: Reach = Reach.UNKNOWN
    # The codes hold the values after a block Hadamard rotation of this size.
    rotation: int | None = None
    # uint8: an E4M3 byte for each element, if the format has them.
    corrections: Tensor | None = None

    @classmethod
    def empty(
        cls,
        format: Format,
        layout: Layout,
        shape: tuple[int, ...],
        global_scale: Tensor | None,
        device: torch.device,
        rotation: int | None = None,
    ) -> Packed:
        allocate = torch.zeros if layout.needs_zeroing else torch.empty
        codes, scales = (
            allocate(storage_shape, dtype=layout.storage_dtype, device=device)
            for storage_shape in layout.storage_shapes(shape, format)
        )
        packed = cls(format, layout, shape, codes, scales, global_scale, rotation=rotation)
        if format.has_corrections:
            packed.corrections = codes.new_empty(layout.corrections.padded(shape), dtype=torch.uint8)
        return packed

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def with_parts(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """The same, with each tensor replaced. `change` gets them in falling order of size."""
        result = dataclasses.replace(self)
        for name, part in sorted(self.tensors.items(), key=lambda item: -item[1].nbytes):
            setattr(result, name, change(part))
        return result

    def band(self, matrix: int, first: int, stop: int) -> Packed:
        """A view of one matrix's rows, from a multiple of `BAND_ROWS` to another or to the end."""
        matrices, _, k = as_matrices(self.shape)
        shape = stop - first, k

        def stored(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
            return *self.layout.storage_shapes(shape, self.format), self.layout.corrections.padded(shape)

        def cut(part: Any, above: tuple[int, ...], own: tuple[int, ...]) -> Any:
            return (
                None
                if part is None
                else part.view(matrices, -1)[matrix, math.prod(above) :][: math.prod(own)].view(own)
            )

        codes, scales, corrections = map(
            cut, (self.codes, self.scales, self.corrections), stored((first, k)), stored(shape)
        )
        global_scale = row_scales(self.global_scale, self.shape)
        global_scale = None if global_scale is None else global_scale[matrix, first:stop, None].contiguous()
        return Packed(
            self.format,
            self.layout,
            shape,
            codes,
            scales,
            global_scale,
            None,
            self.reach,
            self.rotation,
            corrections,
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A shape as (matrices, N, K). A vector is one row."""
    *batch, n, k = (1, *shape)
    return math.prod(batch), n, k


def global_scale_strides(stack: Packed) -> tuple[int, int]:
    """From one matrix's to the next, and from one row's to the next, in a stack [matrices, N, K]."""
    if stack.global_scale is None:
        return 0, 0
    *_, matrices, rows, _ = (1, 1, 1, *stack.global_scale.shape)
    return rows * (matrices > 1), int(rows > 1)


def row_scales(global_scale: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """A global scale spread to [matrices, N]."""
    if global_scale is None:
        return None
    return global_scale.expand(*shape[:-1], 1).reshape(as_matrices(shape)[:2])
