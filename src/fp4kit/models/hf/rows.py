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


def encode(weight: FP4Tensor) -> Tensor:
    parts = [weight.codes, weight.scales]
    if weight.global_scale is not None:
        per_row = weight.global_scale.expand(len(weight), 1).flatten().contiguous()
        parts.append(per_row.view(torch.uint8).view(-1, 4))
    return torch.cat(parts, 1)


def decode(rows: Tensor, like: Entry, dtype: torch.dtype) -> FP4Tensor:
    assert like.scheme is not None
    format, k = FORMATS[like.storage], like.shape[-1]
    widths = [k // 2, k // format.block_size, 4 * format.has_global_scale]
    codes, scales, rest = rows.to(torch.uint8).split(widths, 1)
    scale = rest.flatten().clone().view(torch.float32)[:, None] if rest.numel() else None
    if scale is not None and (scale == scale[0]).all():
        scale = scale[0, 0]
    return FP4Tensor.from_packed(
        codes, scales, like.storage, global_scale=scale, rotation=like.scheme.fused_rotation, dtype=dtype
    )
