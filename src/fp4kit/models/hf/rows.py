"""Carries a packed matrix through transformers' rules for splitting, joining and reordering a weight's rows.

The rules take plain tensors. So each row becomes its bytes: the codes, the block scales and the global scale.
Bytes are exact in any floating-point dtype that the loader casts them to.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.checkpoints import Entry
from fp4kit.core.formats import stored_format
from fp4kit.tensor import QuantizedTensor, from_parts


def encode(weight: QuantizedTensor) -> Tensor:
    parts = [weight.codes, weight.scales.view(torch.uint8)]
    if weight.global_scale is not None:
        per_row = weight.global_scale.expand(len(weight), 1).flatten().contiguous()
        parts.append(per_row.view(torch.uint8).view(-1, 4))
    return torch.cat(parts, 1)


def decode(rows: Tensor, like: Entry, dtype: torch.dtype) -> QuantizedTensor:
    assert like.scheme is not None
    format, k = stored_format(like.scheme.format), like.shape[-1]
    codes, scales, rest = rows.to(torch.uint8).tensor_split([format.row_widths(k)[0], format.row_bytes(k)], 1)
    scale = _floats(rest) if rest.numel() else None
    if scale is not None and (scale == scale[0]).all():
        scale = scale[0, 0]
    return from_parts(
        format, codes, _floats(scales) if format.is_fp8 else scales, scale, like.scheme.fused_rotation, dtype
    )


def _floats(rows: Tensor) -> Tensor:
    return rows.flatten().clone().view(torch.float32).view(len(rows), -1)
