"""Carries an FP4 matrix through transformers' rules for splitting, joining and reordering a weight's rows.

The rules take plain tensors. So each row becomes its bytes: the codes, the block scales and the global scale.
Bytes are exact in any floating-point dtype that the loader casts them to.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.checkpoints import Entry
from fp4kit.core.formats import FORMATS
from fp4kit.tensor import FP4Tensor


def _widths(entry: Entry) -> tuple[int, int, int]:
    format, k = FORMATS[entry.storage], entry.shape[-1]
    return k // 2, k // format.block_size, 4 * format.has_global_scale


def shape_of(entry: Entry) -> tuple[int, ...]:
    """Returns the shape that the rules see for an entry, FP4 or dense."""
    return (*entry.shape[:-1], sum(_widths(entry))) if entry.scheme else entry.shape


def encode(weight: Tensor) -> Tensor:
    if not isinstance(weight, FP4Tensor):
        return weight
    parts = [weight.codes, weight.scales]
    if weight.global_scale is not None:
        parts.append(
            weight.global_scale.expand(len(weight), 1).flatten().contiguous().view(torch.uint8).view(-1, 4)
        )
    return torch.cat(parts, 1)


def decode(rows: Tensor, like: Entry, dtype: torch.dtype) -> FP4Tensor:
    assert like.scheme is not None
    codes, scales, rest = rows.to(torch.uint8).split(_widths(like), 1)
    scale = rest.flatten().clone().view(torch.float32)[:, None] if rest.numel() else None
    if scale is not None and (scale == scale[0]).all():
        scale = scale[0, 0]
    return FP4Tensor.from_packed(
        codes, scales, like.storage, global_scale=scale, rotation=like.scheme.fused_rotation, dtype=dtype
    )
