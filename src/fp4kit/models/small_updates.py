"""Keeps a small update to a packed weight, such as a merged adapter, when the weight is quantised again.

Such a weight lies near the values that it had, so rounding to nearest would take it back to them. Stochastic
rounding keeps the update on average, and moves only as many codes as the update is worth.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.tensor import QuantizedTensor

# The attribute of a dense layer that gives the format and rotation which each such weight had.
MARK = "_small_updates"
# An update's norm over the weight's, at which rounding to nearest keeps nine tenths of it with less noise.
LARGE_IN_FP4, LARGE_IN_FP8 = 0.125, 0.035
BAND_ELEMENTS = 1 << 22


def mark(layer: Any, name: str, updated: Tensor, packed: QuantizedTensor) -> None:
    """Marks a dense layer's weight [..., N, K], if it differs from `packed` by a small update."""
    before = packed.dequantize().to(updated.device)
    size, change = (
        torch.linalg.vector_norm(each, dtype=torch.float32) for each in (before, updated - before)
    )
    if 0 < change < size * (LARGE_IN_FP8 if packed._packed.format.is_fp8 else LARGE_IN_FP4):
        vars(layer).setdefault(MARK, {})[name] = packed.format, packed.rotation


def keep(layer: Any, name: str, weight: Tensor, nearest: QuantizedTensor) -> QuantizedTensor:
    """Returns `nearest`, or if that would lose an update, the weight rounded stochastically at its scales."""
    if vars(layer).get(MARK, {}).get(name) != (nearest.format, nearest.rotation) or weight.is_meta:
        return nearest
    packed, generator = nearest._portable(), torch.Generator(weight.device).manual_seed(0)
    outer = weight.new_ones((), dtype=torch.float32) if packed.global_scale is None else packed.global_scale
    parts = weight.detach(), packed.scales, outer.expand(*weight.shape[:-1], 1), packed.codes
    for matrix in zip(*(each if each.dim() == 3 else each[None] for each in parts), strict=True):
        bands = (each.split(max(1, BAND_ELEMENTS // weight.shape[-1])) for each in matrix)
        for values, scales, row_scales, codes in zip(*bands, strict=True):
            blocks = reference.rotate(values, packed.rotation).float().unflatten(1, (scales.shape[1], -1))
            factors = scales if packed.format.is_fp8 else packed.format.decode_scales(scales)
            ratios = blocks / (factors * row_scales)[..., None]
            codes.copy_(_encode(ratios.flatten(1).nan_to_num(), packed.format, generator))
    return nearest._like(packed.codes, packed.scales, packed.global_scale)


def _encode(ratios: Tensor, format: Format, generator: torch.Generator) -> Tensor:
    """Chooses between the codes either side of each value, the nearer more often, and so without bias."""
    positive = torch.arange(0x7F if format.is_fp8 else 8, dtype=torch.uint8, device=ratios.device)
    grid = positive.view(torch.float8_e4m3fn).float() if format.is_fp8 else formats.decode_e2m1(positive)
    below = (torch.bucketize(ratios.abs(), grid, right=True) - 1).clamp_(max=len(grid) - 2)
    uniform = torch.rand(ratios.shape, generator=generator, device=ratios.device)
    codes = (below + (ratios.abs() > torch.lerp(grid[below], grid[below + 1], uniform))).to(torch.uint8)
    signs = (ratios < 0).to(torch.uint8)
    return codes | signs << 7 if format.is_fp8 else formats.pack_nibbles(codes | signs << 3)
