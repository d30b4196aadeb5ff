"""Quantising and dequantising in tiles."""

from __future__ import annotations

import dataclasses
import itertools

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.kernels.cpu.tiling import TILE_ELEMENTS, TileViews, spans, tiles
from fp4kit.layouts import PORTABLE
from fp4kit.packed import BAND_ROWS, Packed, as_matrices, row_scales
from fp4kit.treatment import Treatment

REPACKED_ELEMENTS = 1 << 24


def matrix_peaks(x: Tensor, rotation: int | None) -> Tensor:
    """The largest finite magnitude in each of the matrices [matrices, N, K], once rotated."""
    matrices, n, k = x.shape
    peaks = x.new_zeros(matrices, dtype=torch.float32)
    for tile in tiles(matrices, n, 0, k):
        peaks[tile.matrices].clamp_(
            min=reference.finite_peak(reference.rotate(x[tile], rotation)).amax((1, 2))
        )
    return peaks


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Fills `out`, which brings the format, global scale and rotation, from x [matrices, N, K]."""
    matrices, n, k = x.shape
    portable = out if out.layout is PORTABLE else _empty_portable(out)
    views = TileViews(portable)
    for tile in tiles(matrices, n, 0, k):
        codes, scales, global_scale = views[tile]
        values = reference.rotate(x[tile], out.rotation)
        codes[:], scales[:] = reference.quantize(values, out.format, rule, global_scale)
        if (corrections := views.corrections(tile)) is not None:
            corrections[:] = reference.corrections(values, codes, scales, out.format, global_scale)
    if portable is not out:
        repack(portable, out)
        repack_corrections(portable, out)


def dequantize(packed: Packed, out: Tensor, first_column: int) -> None:
    """Fills `out` [matrices, N, columns] with the values from `first_column` on."""
    matrices, n, _ = as_matrices(packed.shape)
    views = TileViews(as_portable(packed))
    for tile in tiles(matrices, n, first_column, first_column + out.shape[-1]):
        codes, scales, global_scale = views[tile]
        columns = slice(tile.columns.start - first_column, tile.columns.stop - first_column)
        out[tile.matrices, tile.rows, columns] = reference.dequantize(
            codes, scales, packed.format, global_scale, out.dtype, packed.rotation, views.corrections(tile)
        )


def repack(packed: Packed, out: Packed) -> None:
    """Copies the codes and scales into the layout of `out`."""
    matrices, n, k = as_matrices(packed.shape)
    height = BAND_ROWS * max(1, REPACKED_ELEMENTS // (BAND_ROWS * k))
    for matrix, rows in itertools.product(range(matrices), spans(0, n, height)):
        source, target = (each.band(matrix, rows.start, rows.stop) for each in (packed, out))
        portable = source.layout.to_portable(source.codes, source.scales, source.shape, source.format)
        target.codes[:], target.scales[:] = out.layout.from_portable(*portable, source.format)


def repack_corrections(packed: Packed, out: Packed) -> None:
    if packed.corrections is not None:
        row_major = packed.layout.corrections.untile(packed.corrections, packed.shape)
        out.corrections = out.layout.corrections.tile(row_major)


def _empty_portable(packed: Packed) -> Packed:
    return Packed.empty(
        packed.format, PORTABLE, packed.shape, packed.global_scale, packed.device, packed.rotation
    )


def as_portable(packed: Packed) -> Packed:
    if packed.layout is PORTABLE:
        return packed
    repack(packed, portable := _empty_portable(packed))
    repack_corrections(packed, portable)
    return portable


def scale_ranges(packed: Packed) -> tuple[Tensor, Tensor]:
    """Each row's lowest and highest scale byte, leaving out the blocks whose values are all zero."""
    portable, format = as_portable(packed), packed.format
    scales = portable.scales.reshape(-1, portable.scales.shape[-1])
    matters = (portable.codes & 0x77).view(*scales.shape, -1).amax(-1) > 0
    matters |= (scales & format.nan_scale_byte == format.nan_scale_byte) | format.has_corrections
    return scales.where(matters, 0xFF).amin(1), scales.where(matters, 0).amax(1)


def prepare(x: Tensor, treatment: Treatment, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Treated rows [M, K], and any scale for each."""
    m, k = x.shape
    values = x.new_empty((m, k), dtype=treatment.result_dtype(x.dtype))
    scales = x.new_empty(m, dtype=torch.float32) if treatment.has_row_scales else None
    for rows in spans(0, m, max(1, TILE_ELEMENTS // k)):
        given = None if input_scale is None else input_scale.expand(m)[rows]
        values[rows], some_scales = reference.prepare(x[rows], treatment, given)
        if scales is not None and some_scales is not None:
            scales[rows] = some_scales
    return values, scales


def expand(x: Packed) -> tuple[Tensor, Tensor | None]:
    """What `prepare` gives, for rows that are quantised already."""
    values = x.codes.new_empty(as_matrices(x.shape), dtype=torch.bfloat16)
    dequantize(dataclasses.replace(x, global_scale=None, rotation=None), values, 0)
    scales = row_scales(x.global_scale, x.shape)
    return values.flatten(0, 1), None if scales is None else scales.flatten()
