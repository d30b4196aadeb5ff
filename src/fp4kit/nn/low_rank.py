"""`LowRank`: a product of two thin factors that is added to a packed weight, without expanding either."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fp4kit.ops.experts import grouped_mm


class LowRank(NamedTuple):
    """The matrix, or stack of matrices, `up @ down`."""

    # [..., rank, K] and [..., N, rank]
    down: Tensor
    up: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))

    def grouped_linear(self, rows: Tensor, offsets: Tensor) -> Tensor:
        # One copy both casts a factor and gives it the strides that vectorised loads need.
        down, up = (each.new_empty(each.shape, dtype=rows.dtype).copy_(each) for each in self)
        return grouped_mm(grouped_mm(rows, down, offsets), up, offsets)
