"""The product, with one tile of the weight expanded at a time."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.kernels.cpu.tiling import TileViews, tiles
from fp4kit.layouts import PORTABLE
from fp4kit.packed import Packed


def linear(x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor) -> None:
    n, k = w.shape
    rows = x.float()
    if w.layout is not PORTABLE:
        codes, scales = w.layout.to_portable(w.codes, w.scales, w.shape, w.format)
        w = dataclasses.replace(w, layout=PORTABLE, codes=codes, scales=scales)
    views = TileViews(w)
    for tile in tiles(1, n, 0, k):
        codes, scales, global_scale = views[tile]
        weights = reference.dequantize(codes, scales, w.format, None, corrections=views.corrections(tile))[0]
        if tile.columns.start == 0:
            total = rows.new_zeros((len(rows), len(weights)))
        # In place, which also keeps autocast from narrowing the operands.
        total.addmm_(rows[:, tile.columns], weights.T)
        if tile.columns.stop < k:
            continue
        if global_scale is not None:
            total *= global_scale[0].T
        if x_scales is not None:
            total *= x_scales[:, None]
        out[:, tile.rows] = total if bias is None else torch.add(total, bias[tile.rows])
