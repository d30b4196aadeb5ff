"""Quantising and dequantising at once, in tiles, and masking the gradient that comes back."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import formats, reference
from fp4kit.formats import Format
from fp4kit.kernels.cpu.convert import matrix_peaks
from fp4kit.kernels.cpu.tiling import tiles


def fake_quantize(
    x: Tensor,
    format: Format,
    rule: str,
    row_scales: Tensor | None,
    rotation: int | None,
    out: Tensor,
    clipped: Tensor,
) -> None:
    """Fills `out` and `clipped` from x [matrices, N, K], under any global scales [matrices, N]."""
    matrices, n, k = x.shape
    if format.has_global_scale and row_scales is None:
        row_scales = reference.global_scale_for(matrix_peaks(x, rotation), rule)[:, None].expand(-1, n)
    for tile in tiles(matrices, n, 0, k):
        outer = None if row_scales is None else row_scales[tile.matrices, tile.rows, None]
        values = reference.rotate(x[tile], rotation)
        codes, scales = reference.quantize(values, format, rule, outer)
        out[tile] = reference.dequantize(codes, scales, format, outer, out.dtype, rotation)
        ratios = reference.in_scales(values, scales, format, outer)
        clipped[tile.per(8)] = formats.pack_bits(ratios.abs() > formats.CLIPPED_ABOVE)


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor) -> None:
    """Fills `out` with dy [matrices, N, K], less its parts along the values that were clipped."""
    matrices, n, k = dy.shape
    for tile in tiles(matrices, n, 0, k):
        kept = torch.where(formats.unpack_bits(clipped[tile.per(8)]), 0, reference.rotate(dy[tile], rotation))
        out[tile] = reference.rotate(kept, rotation)
