"""The block Hadamard rotation. Its matrix is Sylvester's over sqrt(size), and is its own inverse."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit.formats import FP32_MAX


def rotate(x: Tensor, size: int | None) -> Tensor:
    """In fp32, and in an order that every back end follows, so that all get the same bits.

    Finite values saturate. One that is not finite makes its whole group NaN.
    """
    if size is None:
        return x
    # Dividing first keeps the sums from overflowing, and by a power of two it is exact.
    values = x.float() * (1 / size)
    for stage in range(size.bit_length() - 1):
        first, second = values.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        values = torch.stack((first + second, first - second), -2).flatten(-3)
    return torch.where(values.isfinite(), (values * math.sqrt(size)).clamp_(-FP32_MAX, FP32_MAX), torch.nan)
