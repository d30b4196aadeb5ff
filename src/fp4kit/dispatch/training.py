"""Runs `fake_quantize` and its gradient on the device's converters."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.core.packed import as_matrices, row_scales
from fp4kit.dispatch.converters import converters_of
from fp4kit.dispatch.platforms import platform_of


def fake_quantize(
    x: Tensor, format: Format, rule: str, global_scale: Tensor | None, rotation: int | None
) -> tuple[Tensor, Tensor]:
    """The values, and uint8 [..., K/8] with a bit set for each that was clipped."""
    shape, platform = tuple(x.shape), platform_of(x.device)
    out, clipped = x.new_empty(shape), x.new_empty((*shape[:-1], shape[-1] // 8), dtype=torch.uint8)
    if x.numel():
        matrices, n, k = as_matrices(shape)
        outputs = out.view(matrices, n, k), clipped.view(matrices, n, k // 8)
        with platform.current():
            converters_of(platform).fake_quantize(
                x.reshape(matrices, n, k), format, rule, row_scales(global_scale, shape), rotation, *outputs
            )
    return out, clipped


def drop_clipped(dy: Tensor, clipped: Tensor, rotation: int | None) -> Tensor:
    out, platform, k = dy.new_empty(dy.shape), platform_of(dy.device), dy.shape[-1]
    if dy.numel():
        with platform.current():
            converters_of(platform).drop_clipped(
                dy.reshape(1, -1, k), clipped.reshape(1, -1, k // 8), rotation, out.view(1, -1, k)
            )
    return out
