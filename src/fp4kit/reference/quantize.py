"""Values to portable codes and scale bytes, and back.

Throughout, `global_scale` is None or an fp32 tensor that broadcasts to [..., N, 1].
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.reference.rotation import rotate
from fp4kit.reference.scale_rules import PEAK_OVER_GLOBAL_SCALE, choose_scales


def finite_peak(x: Tensor) -> Tensor:
    """Each row's largest finite magnitude, as fp32 [..., 1]."""
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True).float()


def global_scale_for(peak: Tensor, rule: str) -> Tensor:
    # The floor keeps every block scale times the global scale above zero.
    scale = peak / torch.full_like(peak, PEAK_OVER_GLOBAL_SCALE[rule])
    return scale.clamp_(min=formats.FP32_MIN_NORMAL).masked_fill_(peak == 0, 1.0)


def quantize(x: Tensor, format: Format, rule: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, format.block_size))
    outer = blocks.new_ones(()) if global_scale is None else global_scale.unsqueeze(-1)
    finite = blocks.abs().amax(-1, keepdim=True).isfinite()
    blocks = torch.where(finite, blocks, 0.0)
    scales = choose_scales(blocks.abs(), format, rule, outer)
    codes = formats.encode_e2m1(blocks / (format.decode_scales(scales) * outer))
    scales = torch.where(finite, scales, format.nan_scale_byte)
    return formats.pack_nibbles(codes.flatten(-2)), scales.squeeze(-1)


def in_scales(x: Tensor, scales: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """What `quantize` rounded: each value over its block's scale and the global scale."""
    factors = format.decode_scales(scales) * (1.0 if global_scale is None else global_scale)
    return (x.float().unflatten(-1, (-1, format.block_size)) / factors.unsqueeze(-1)).flatten(-2)


def corrections(
    x: Tensor, codes: Tensor, scales: Tensor, format: Format, global_scale: Tensor | None
) -> Tensor:
    """An E4M3 byte for what each code misses."""
    elements = formats.decode_e2m1(formats.unpack_nibbles(codes))
    return formats.encode_corrections(in_scales(x, scales, format, global_scale) - elements)


def dequantize(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    global_scale: Tensor | None,
    dtype: torch.dtype = torch.float32,
    rotation: int | None = None,
    corrections: Tensor | None = None,
) -> Tensor:
    factors = format.decode_scales(scales)
    if global_scale is not None:
        factors = (factors * global_scale).clamp_(-formats.FP32_MAX, formats.FP32_MAX)
    elements = formats.decode_e2m1(formats.unpack_nibbles(codes))
    if corrections is not None:
        elements += formats.decode_corrections(corrections)
    values = elements.unflatten(-1, (-1, format.block_size)).mul_(factors.unsqueeze(-1)).flatten(-2)

    limit = torch.finfo(dtype).max
    if global_scale is not None:
        values = values.clamp_(-formats.FP32_MAX, formats.FP32_MAX)
    values = rotate(values, rotation)
    if dtype != torch.float32:
        # The E8M0 bytes past fp32's range come only from other writers, and stay infinite.
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    return values.to(dtype)
