"""FP8 weights: E4M3 elements under fp32 scales."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format

_BELOW_BF16 = 0xFFFF


def row_scales(x: Tensor) -> Tensor:
    """Returns the scales [..., 1] under which each row's amax just fits. A row that is not finite gets NaN.

    They are rounded up to bf16, since other readers hold them in the model's dtype.
    """
    amax = x.abs().amax(-1, keepdim=True).float()
    bits = (amax.double() / formats.E4M3_MAX).float().clamp_(min=formats.FP32_MIN_NORMAL).view(torch.int32)
    scales = (bits + _BELOW_BF16 & ~_BELOW_BF16).view(torch.float32)
    return scales.where(amax > 0, 1.0).where(amax.isfinite(), torch.nan)


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes [..., K] and a scale for each row."""
    return formats.encode_fp8(x / (scales := row_scales(x))), scales


def dequantize_fp8(
    codes: Tensor, scales: Tensor, format: Format, dtype: torch.dtype = torch.float32, first_column: int = 0
) -> Tensor:
    """Returns the values, saturating. `scales` cover whole rows, of which `codes` may be some columns."""
    if format.block_size:
        columns = torch.arange(first_column, first_column + codes.shape[-1], device=codes.device)
        scales = scales[..., columns // format.block_size]
    limit = torch.finfo(dtype).max
    return formats.decode_fp8(codes).mul_(scales).clamp_(-limit, limit).to(dtype)
