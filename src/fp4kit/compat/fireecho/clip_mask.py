"""Holds a mask of clipped values in no more than a bit each."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core import formats


def compress(mask: Tensor) -> Tensor:
    """Compresses a bool [N, K] mask to bits, or to the indices of its true values if those are smaller."""
    index_dtype = torch.int32 if mask.numel() <= 1 << 31 else torch.int64
    if 8 * index_dtype.itemsize * int(mask.count_nonzero()) < mask.numel():
        return mask.flatten().nonzero().flatten().to(index_dtype)
    return formats.pack_bits(mask)


def expand(stored: Tensor, shape: torch.Size) -> Tensor:
    if stored.dtype == torch.uint8:
        return formats.unpack_bits(stored)
    return stored.new_zeros(shape.numel(), dtype=torch.bool).index_fill_(0, stored.long(), True).view(shape)
