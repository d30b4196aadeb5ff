"""The product, with one tile of the weight expanded at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.kernels.cpu.convert import as_portable
from fp4kit.kernels.cpu.tiling import TileViews, tiles
from fp4kit.packed import Packed, row_scales

# A matrix's rows, its columns, and their weights in fp32 before any global scale. Columns advance first.
ExpandedTiles = Iterator[tuple[slice, slice, Tensor]]


def _by_reference(w: Packed) -> ExpandedTiles:
    n, k = w.shape
    views = TileViews(as_portable(w))
    for tile in tiles(1, n, 0, k):
        codes, scales, _ = views[tile]
        weights = reference.dequantize(codes, scales, w.format, None, corrections=views.corrections(tile))
        yield tile.rows, tile.columns, weights[0]


def linear(
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    expand: Callable[[Packed], ExpandedTiles] = _by_reference,
) -> None:
    wide, global_scales = x.float(), row_scales(w.global_scale, w.shape)
    for rows, columns, weights in expand(w):
        if columns.start == 0:
            total = wide.new_zeros((len(wide), len(weights)))
        # In place, which also keeps autocast from narrowing the operands.
        total.addmm_(wide[:, columns], weights.T)
        if columns.stop < w.shape[1]:
            continue
        if global_scales is not None:
            total *= global_scales[:, rows]
        if x_scales is not None:
            total *= x_scales[:, None]
        out[:, rows] = total if bias is None else torch.add(total, bias[rows])
