"""Quantising and dequantising in tiles."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.formats import Format
from fp4kit.kernels.cpu.tiling import TILE_ELEMENTS, TileViews, spans, tiles
from fp4kit.packed import Packed, as_matrices


def matrix_peaks(x: Tensor) -> Tensor:
    """The largest finite magnitude in each of the matrices [matrices, N, K]."""
    matrices, n, k = x.shape
    peaks = x.new_zeros(matrices, dtype=torch.float32)
    for tile in tiles(matrices, n, 0, k):
        peaks[tile.matrices].clamp_(min=reference.finite_peak(x[tile]).amax((1, 2)))
    return peaks


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Fills `out`, which brings the format and the global scale, from x [matrices, N, K]."""
    matrices, n, k = x.shape
    views = TileViews(out)
    for tile in tiles(matrices, n, 0, k):
        codes, scales, global_scale = views[tile]
        codes[:], scales[:] = reference.quantize(x[tile], out.format, rule, global_scale)


def dequantize(packed: Packed, out: Tensor, first_column: int) -> None:
    """Fills `out` [matrices, N, columns] with the values from `first_column` on."""
    matrices, n, _ = as_matrices(packed.shape)
    views = TileViews(packed)
    for tile in tiles(matrices, n, first_column, first_column + out.shape[-1]):
        codes, scales, global_scale = views[tile]
        columns = slice(tile.columns.start - first_column, tile.columns.stop - first_column)
        out[tile.matrices, tile.rows, columns] = reference.dequantize(
            codes, scales, packed.format, global_scale, out.dtype
        )


def round_activations(x: Tensor, format: Format, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    m, k = x.shape
    values = x.new_empty((m, k), dtype=torch.bfloat16)
    scales = x.new_empty(m, dtype=torch.float32) if format.has_global_scale else None
    for rows in spans(0, m, max(1, TILE_ELEMENTS // k)):
        values[rows], row_scales = reference.round_activations(x[rows], format, input_scale)
        if scales is not None and row_scales is not None:
            scales[rows] = row_scales
    return values, scales
