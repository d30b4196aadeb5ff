"""The product, computed in fp64 and rounded once."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.reference.quantize import dequantize, finite_peak, global_scale_for, quantize


def round_activations(x: Tensor, format: Format, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Rows [M, K] on the format's grid: exact bf16 values, and NVFP4's global scales [M]."""
    rule = format.activation_rule
    global_scale = None
    if input_scale is not None:
        global_scale = input_scale.expand(len(x), 1)
    elif format.has_global_scale:
        global_scale = global_scale_for(finite_peak(x), rule)
    values = dequantize(*quantize(x, format, rule, global_scale), format, None).bfloat16()
    return values, None if global_scale is None else global_scale.squeeze(-1)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activations: Format | None = None,
    input_scale: Tensor | None = None,
    out_dtype: torch.dtype = torch.float64,
) -> Tensor:
    """Rows [M, K] times a dequantised weight [N, K], transposed."""
    rows = x.double()
    if activations is not None:
        values, row_scales = round_activations(x, activations, input_scale)
        rows = values.double() if row_scales is None else values.double() * row_scales[:, None]
    y = rows @ weight.double().T
    return (y if bias is None else y + bias).to(out_dtype)
