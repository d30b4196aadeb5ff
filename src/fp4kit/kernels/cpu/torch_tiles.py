"""The reference operations in torch, one cache-sized tile at a time, for any device and layout."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import formats
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.layouts import PORTABLE
from fp4kit.core.packed import BAND_ROWS, Packed, as_matrices, row_scales
from fp4kit.kernels.problem import GemmFn
from fp4kit.reference.experts import clamp_offsets

TILE_ELEMENTS = 1 << 18
TILE_COLUMNS = 1 << 13
# On a GPU, smaller tiles would be bound by their launches.
GPU_TILE_ELEMENTS = 1 << 23


class Tile(NamedTuple):
    matrices: slice
    rows: slice
    columns: slice

    def per(self, elements: int) -> tuple[slice, slice, slice]:
        """Returns this tile's slices in a tensor that has one entry per `elements` columns."""
        columns = slice(self.columns.start // elements, self.columns.stop // elements)
        return self.matrices, self.rows, columns


def slices(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def tiles(matrices: int, n: int, k_start: int, k_stop: int, is_gpu: bool = False) -> Iterator[Tile]:
    elements = GPU_TILE_ELEMENTS if is_gpu else TILE_ELEMENTS
    width = max(1, min(k_stop - k_start, TILE_COLUMNS))
    height = max(1, min(n, elements // width))
    depth = elements // (width * height)
    pieces = slices(0, matrices, depth), slices(0, n, height), slices(k_start, k_stop, width)
    return itertools.starmap(Tile, itertools.product(*pieces))


class TileViews:
    """Views of a portable tensor's codes, scales and global scales, indexed by `Tile`."""

    def __init__(self, packed: Packed) -> None:
        matrices, n, k = as_matrices(packed.shape)
        self._format, self._block_size = packed.format, packed.format.block_size
        code_bytes, scales = packed.format.row_widths(k)
        self._codes = packed.codes.view(matrices, n, code_bytes)
        self._scales = packed.scales.view(matrices, n, scales)
        self._corrections = None if packed.corrections is None else packed.corrections.view(matrices, n, k)
        self._row_scales = row_scales(packed.global_scale, packed.shape)

    def __getitem__(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor | None]:
        outer = self._row_scales
        return (
            self._codes[tile.per(2)],
            self._scales[tile.per(self._block_size)],
            None if outer is None else outer[tile.matrices, tile.rows, None],
        )

    def corrections(self, tile: Tile) -> Tensor | None:
        return None if self._corrections is None else self._corrections[tile]

    def values(
        self,
        tile: Tile,
        dtype: torch.dtype = torch.float32,
        rotation: int | None = None,
        is_scaled: bool = True,
    ) -> Tensor:
        """Dequantises a tile. Unless `is_scaled`, the outer scale is left out."""
        if not self._format.is_fp8:
            codes, scales, outer = self[tile]
            outer = outer if is_scaled else None
            return reference.dequantize(
                codes, scales, self._format, outer, dtype, rotation, self.corrections(tile)
            )
        if not (is_scaled or self._block_size):
            return formats.decode_fp8(self._codes[tile])
        scales = self._scales[tile.matrices, tile.rows]
        return reference.dequantize_fp8(self._codes[tile], scales, self._format, dtype, tile.columns.start)


# --- Converters


REPACKED_ELEMENTS = 1 << 24


def matrix_amax(x: Tensor, rotation: int | None) -> Tensor:
    """Returns the largest finite magnitude in each matrix of x [matrices, N, K], after the rotation."""
    matrices, n, k = x.shape
    amaxes = x.new_zeros(matrices, dtype=torch.float32)
    for tile in tiles(matrices, n, 0, k):
        amaxes[tile.matrices].clamp_(
            min=reference.finite_amax(reference.rotate(x[tile], rotation)).amax((1, 2))
        )
    return amaxes


def quantize(x: Tensor, out: Packed, rule: str) -> None:
    """Quantises x [matrices, N, K] into `out`, which gives the format, global scale and rotation."""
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
    """Dequantises into `out` [matrices, N, columns], from `first_column`."""
    matrices, n, _ = as_matrices(packed.shape)
    views = TileViews(as_portable(packed))
    for tile in tiles(matrices, n, first_column, first_column + out.shape[-1], out.is_cuda):
        columns = slice(tile.columns.start - first_column, tile.columns.stop - first_column)
        out[tile.matrices, tile.rows, columns] = views.values(tile, out.dtype, packed.rotation)


def quantize_fp8(x: Tensor) -> Packed:
    """Quantises x [..., N, K] to FP8, with a scale for each row."""
    shape, k = tuple(x.shape), x.shape[-1]
    codes, scales = x.new_empty(shape, dtype=torch.uint8), x.new_ones((*shape[:-1], 1), dtype=torch.float32)
    if x.numel() and not x.is_meta:
        rows, elements = x.reshape(-1, k), GPU_TILE_ELEMENTS if x.is_cuda else TILE_ELEMENTS
        for band in slices(0, len(rows), max(1, elements // k)):
            codes.view(-1, k)[band], scales.view(-1, 1)[band] = reference.quantize_fp8(rows[band])
    return Packed(formats.FP8, PORTABLE, shape, codes, scales, None)


def gather_rows(w: Packed, indices: Tensor, out: Tensor) -> None:
    """Dequantises the rows of w [N, K] at `indices` [M] into `out` [M, K]."""
    w = as_portable(w)
    codes, scales = (part.index_select(0, indices) for part in (w.codes, w.scales))
    scale = None if w.global_scale is None else w.global_scale.expand(w.shape[0], 1).index_select(0, indices)
    dequantize(
        Packed(w.format, PORTABLE, tuple(out.shape), codes, scales, scale, rotation=w.rotation), out[None], 0
    )


def repack(packed: Packed, out: Packed) -> None:
    """Copies the codes and scales into the layout of `out`."""
    matrices, n, k = as_matrices(packed.shape)
    height = BAND_ROWS * max(1, REPACKED_ELEMENTS // (BAND_ROWS * k))
    for matrix, rows in itertools.product(range(matrices), slices(0, n, height)):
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
    """Returns each row's lowest and highest scale byte, ignoring blocks whose values are all zero."""
    portable, format = as_portable(packed), packed.format
    scales = portable.scales.reshape(-1, portable.scales.shape[-1])
    matters = (portable.codes & 0x77).view(*scales.shape, -1).amax(-1) > 0
    matters |= (scales & format.nan_scale_byte == format.nan_scale_byte) | format.has_corrections
    return scales.where(matters, 0xFF).amin(1), scales.where(matters, 0).amax(1)


def quantize_activations(
    x: Tensor, act_quant: ActQuant, input_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Rotates and quantises x [M, K]. Returns the values that the GEMM takes, and any row scales [M]."""
    m, k = x.shape
    values = x.new_empty((m, k), dtype=act_quant.result_dtype(x.dtype))
    scales = x.new_empty(m, dtype=torch.float32) if act_quant.has_row_scales else None
    for rows in slices(0, m, max(1, TILE_ELEMENTS // k)):
        given = None if input_scale is None else input_scale.expand(m)[rows]
        values[rows], some_scales = reference.quantize_activations(x[rows], act_quant, given)
        if scales is not None and some_scales is not None:
            scales[rows] = some_scales
    return values, scales


def unpack_activations(x: Packed) -> tuple[Tensor, Tensor | None]:
    """Returns what `quantize_activations` would, for x that is already quantised."""
    values = x.codes.new_empty(as_matrices(x.shape), dtype=torch.bfloat16)
    dequantize(dataclasses.replace(x, global_scale=None, rotation=None), values, 0)
    scales = row_scales(x.global_scale, x.shape)
    return values.flatten(0, 1), None if scales is None else scales.flatten()


def fake_quantize(
    x: Tensor,
    format: Format,
    rule: str,
    row_scales: Tensor | None,
    rotation: int | None,
    out: Tensor,
    clipped: Tensor,
) -> None:
    """Quantises and dequantises x [matrices, N, K] into `out`, and sets a bit for each clipped value."""
    matrices, n, k = x.shape
    if format.has_global_scale and row_scales is None:
        row_scales = reference.global_scale_for(matrix_amax(x, rotation), rule)[:, None].expand(-1, n)
    for tile in tiles(matrices, n, 0, k):
        outer = None if row_scales is None else row_scales[tile.matrices, tile.rows, None]
        values = reference.rotate(x[tile], rotation)
        codes, scales = reference.quantize(values, format, rule, outer)
        out[tile] = reference.dequantize(codes, scales, format, outer, out.dtype, rotation)
        ratios = reference.scaled_values(values, scales, format, outer)
        clipped[tile.per(8)] = formats.pack_bits(ratios.abs() > formats.CLIPPED_ABOVE)


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None, out: Tensor) -> None:
    """Writes `fake_quantize`'s gradient: dy [matrices, N, K], zeroed along the clipped values."""
    matrices, n, k = dy.shape
    for tile in tiles(matrices, n, 0, k):
        kept = torch.where(formats.unpack_bits(clipped[tile.per(8)]), 0, reference.rotate(dy[tile], rotation))
        out[tile] = reference.rotate(kept, rotation)


# --- GEMMs


# Yields a tile's rows, columns and fp32 weights, without any outer scale. Columns advance first.
ExpandedTiles = Iterator[tuple[slice, slice, Tensor]]


def _by_reference(w: Packed) -> ExpandedTiles:
    n, k = w.shape
    views = TileViews(as_portable(w))
    for tile in tiles(1, n, 0, k):
        yield tile.rows, tile.columns, views.values(tile, is_scaled=False)[0]


def linear(
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    expand: Callable[[Packed], ExpandedTiles] = _by_reference,
) -> None:
    """Runs the GEMM in fp32, with one tile of the weight dequantised at a time."""
    wide, global_scales = x.float(), row_scales(w.outer_scale, w.shape)
    for rows, columns, weights in expand(w):
        if columns.start == 0:
            acc = wide.new_zeros((len(wide), len(weights)))
        # In place, which also keeps autocast from narrowing the operands.
        acc.addmm_(wide[:, columns], weights.T)
        if columns.stop < w.shape[1]:
            continue
        if global_scales is not None:
            acc *= global_scales[:, rows]
        if x_scales is not None:
            acc *= x_scales[:, None]
        out[:, rows] = acc if bias is None else torch.add(acc, bias[rows])


def _each_expert(w: Packed, offsets: Tensor, out: Tensor) -> Iterator[tuple[int, slice, Packed]]:
    """Yields each non-empty expert with its rows and its weight, and zeroes the tail of `out`."""
    ends = clamp_offsets(offsets, len(out)).tolist()
    out[ends[-1] :] = 0
    for expert, (first, end) in enumerate(itertools.pairwise((0, *ends))):
        if first < end:
            yield expert, slice(first, end), as_portable(w.band(expert, 0, w.shape[1]))


def grouped_linear(
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor,
    gemm: GemmFn = linear,
) -> None:
    for expert, rows, matrix in _each_expert(w, offsets, out):
        some_scales = None if x_scales is None else x_scales[rows]
        gemm(x[rows], some_scales, matrix, None if bias is None else bias[expert], out[rows])


def grouped_gradient(dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor) -> None:
    """Writes the gradient with respect to the rotated x."""
    _, n, k = w.shape
    for _, rows, matrix in _each_expert(w, offsets, dx):
        some, views = dy[rows].float(), TileViews(matrix)
        acc = torch.zeros_like(dx[rows], dtype=torch.float32)
        for tile in tiles(1, n, 0, k, dy.is_cuda):
            acc[:, tile.columns].addmm_(some[:, tile.rows], views.values(tile)[0])
        dx[rows] = acc
