"""Launches the scaled kernel, with whatever goes before it for x and after it for a split K."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fp4kit.kernels import codecs, convert
from fp4kit.kernels.card import Card
from fp4kit.kernels.convert.activations import SCALE_VECTOR
from fp4kit.kernels.request import Request, Route, after_conversion
from fp4kit.kernels.scaled.kernel import SUM_BLOCK, scaled_kernel, sum_parts_kernel
from fp4kit.kernels.scaled.settings import UNITS, Settings, Units
from fp4kit.kernels.variants import launch
from fp4kit.layouts import PORTABLE
from fp4kit.packed import Packed, row_scales
from fp4kit.treatment import Treatment


def _multiply(
    settings: Settings,
    units: Units,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    x_block_scales: Tensor | None = None,
) -> None:
    """`x_scales` has one for each row, unless the kernel rounds x, when it is the input scale."""
    (m, n), k, tile, splits = out.shape, w.shape[1], settings.tile, settings.splits
    x = x if x.stride(1) == 1 else x.contiguous()
    row_and_input_scales = (None, x_scales) if settings.x_kind == "rounds" else (x_scales, None)
    global_scale_stride = int(w.global_scale is not None and w.global_scale.numel() > 1)
    parts = out.new_empty((splits, m, n), dtype=torch.float32) if splits > 1 else None
    launch(scaled_kernel, (tile.blocks(m, n) * splits,))(
        *(x, x.stride(0), x_block_scales, *row_and_input_scales),
        *(w.codes, w.scales, w.row_exponents if settings.x_kind == "values" else None),
        *(w.global_scale, global_scale_stride),
        *((bias, out) if parts is None else (None, parts)),
        *(m, n, k // 2, k // w.format.block_size, triton.cdiv(triton.cdiv(k, tile.block_k), splits)),
        *(w.format, w.layout.name, settings.x_kind, tile, units.converts, units.chiplets),
        CODE_ALIGNMENT=8 if k % 32 else 16,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **units.options,
        **codecs.OPTIONS,
    )
    if parts is not None:
        launch(sum_parts_kernel, (triton.cdiv(m * n, SUM_BLOCK.value),))(
            parts, splits, bias, out, m * n, n, **codecs.OPTIONS
        )


def _codes_of(
    x: Tensor | Packed, treatment: Treatment, input_scale: Tensor | None, units: Units
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Row-major codes and block scales, since a tile of x may have fewer rows than one of tiled scales."""
    if isinstance(x, Tensor):
        return convert.encode(x, treatment, input_scale, units.converts)
    portable = Packed.empty(x.format, PORTABLE, x.shape, None, x.device)
    convert.repack(x, portable)
    scales = row_scales(x.global_scale, x.shape)
    codes, block_scales = (part.view(-1, part.shape[-1]) for part in (portable.codes, portable.scales))
    if padding := -block_scales.shape[1] % SCALE_VECTOR.value:
        block_scales = F.pad(block_scales, (0, padding))
    return codes, block_scales, None if scales is None else scales.flatten().contiguous()


def route_for(settings: Settings, request: Request, card: Card) -> Route:
    units = UNITS[card.architecture]
    product = Route(str(settings), functools.partial(_multiply, settings, units))
    if settings.x_kind != "codes":
        return product if settings.x_kind == "rounds" else after_conversion(product, request, convert)

    def run(
        x: Tensor | Packed, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        codes, block_scales, x_scales = _codes_of(x, request.treatment, input_scale, units)
        _multiply(settings, units, codes, x_scales, w, bias, out, block_scales)

    return Route(f"{'repack x' if request.x_is_packed else request.treatment}, then {settings}", run)
