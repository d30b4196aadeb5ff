"""The product over experts, one at a time. An expert with no rows is never read."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.kernels.cpu.convert import as_portable
from fp4kit.kernels.cpu.linear import linear
from fp4kit.kernels.cpu.tiling import TileViews, tiles
from fp4kit.kernels.request import Run
from fp4kit.packed import Packed
from fp4kit.reference.experts import bounded


def _each_expert(w: Packed, offsets: Tensor, out: Tensor) -> Iterator[tuple[int, slice, Packed]]:
    """Those that have rows, with the rows and the matrix. The rest of `out` is cleared."""
    ends = bounded(offsets, len(out)).tolist()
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
    product: Run = linear,
) -> None:
    for expert, rows, matrix in _each_expert(w, offsets, out):
        some_scales = None if x_scales is None else x_scales[rows]
        product(x[rows], some_scales, matrix, None if bias is None else bias[expert], out[rows])


def grouped_gradient(dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor) -> None:
    """Of x as the product took it, so before any rotation is undone."""
    _, n, k = w.shape
    for _, rows, matrix in _each_expert(w, offsets, dx):
        some, views = dy[rows].float(), TileViews(matrix)
        total = torch.zeros_like(dx[rows], dtype=torch.float32)
        for tile in tiles(1, n, 0, k):
            codes, scales, global_scale = views[tile]
            weights = reference.dequantize(codes, scales, w.format, global_scale)[0]
            total[:, tile.columns].addmm_(some[:, tile.rows], weights)
        dx[rows] = total
