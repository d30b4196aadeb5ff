"""A packed weight as one plain tensor, with a row of bytes for each row of a matrix or expert of a stack.

A row holds its codes, its scales and any global scales, in the portable layout. So code that knows nothing of
packed weights can split, join and store the rows: FSDP's checkpoints do, and so does transformers' loader.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.core.packed import Packed


def standing_alone(portable: Packed) -> Packed:
    """Returns the weight with parts that all have its first axis, so that they can be cut alike."""
    if (scale := portable.global_scale) is not None:
        scale = scale.view((1,) * (len(portable.shape) - scale.dim()) + scale.shape)
        scale = scale.expand(portable.shape[0], *scale.shape[1:]).contiguous()
    return replace(portable, global_scale=scale, row_exponents=None)


def whole_parts(
    codes: Tensor, scales: Tensor, per_row: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Undoes `standing_alone`: a matrix whose rows have equal global scales gets a copy of one."""
    if per_row is None:
        return codes, scales, None
    is_shared = per_row.dim() == 2 and bool((per_row == per_row[0]).all())
    return codes, scales, (per_row[0, 0] if is_shared else per_row).clone()


def join(portable: Packed) -> Tensor:
    """Returns uint8 [rows, bytes]."""
    parts = standing_alone(portable).tensors.values()
    # A part with one column may have any stride there, which a view as bytes refuses.
    dense = (each.flatten(1).clone(memory_format=torch.contiguous_format) for each in parts)
    return torch.cat([each.view(torch.uint8) for each in dense], 1)


def split(rows: Tensor, format: Format, row_shape: Sequence[int]) -> list[Tensor]:
    """Returns copies of the parts that `join` took. `row_shape` is [K], or an expert's [N, K]."""
    *inner, k = row_shape
    (codes, scales), height = format.row_widths(k), math.prod(inner)
    scale_dtype = torch.float32 if format.is_fp8 else torch.uint8
    sizes = [height * codes, height * scales * scale_dtype.itemsize]
    spare = rows.shape[1] - sum(sizes)
    if spare not in ((4, 4 * height) if format.has_global_scale else (0,)):
        raise ValueError(f"rows of {rows.shape[1]} bytes do not hold {list(row_shape)} {format.name} values")
    shapes = (*inner, codes), (*inner, scales), (*[spare // 4] * len(inner), 1)
    parts = zip(
        rows.split([*sizes, spare], 1), (torch.uint8, scale_dtype, torch.float32), shapes, strict=True
    )
    return [
        part.flatten().clone().view(dtype).view(len(rows), *shape)
        for part, dtype, shape in parts
        if part.shape[1]
    ]
