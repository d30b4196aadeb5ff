"""The product, computed in fp64 and rounded once."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.formats import E4M3_MAX, FORMATS, Format
from fp4kit.reference.quantize import dequantize, finite_peak, global_scale_for, quantize
from fp4kit.reference.rotation import rotate
from fp4kit.treatment import UNTREATED, Treatment


def relative_error(result: Tensor, exact: Tensor) -> float:
    """In the L2 norm. It is NaN if the result has one, so compare it with `<`."""
    return float(
        (result.to(exact.device, torch.float64) - exact).norm() / exact.double().norm().clamp(min=1e-300)
    )


def _round_to_fp4(x: Tensor, format: Format, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    rule = format.activation_rule
    global_scale = None
    if input_scale is not None:
        global_scale = input_scale.expand(len(x))[:, None]
    elif format.has_global_scale:
        global_scale = global_scale_for(finite_peak(x), rule)
    values = dequantize(*quantize(x, format, rule, global_scale), format, None)
    return values, None if global_scale is None else global_scale.squeeze(-1)


def _round_to_fp8(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if input_scale is None:
        scale = global_scale_for(x.abs().amax(-1, keepdim=True).float(), "fp8")
    else:
        scale = input_scale.expand(len(x))[:, None]
    values = (x.float() / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return values, torch.where(scale.isfinite(), scale, torch.nan).squeeze(-1)


def prepare(x: Tensor, treatment: Treatment, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Rows [M, K] as the product takes them: their values, and any scale for each row [M]."""
    values, row_scales = rotate(x, treatment.rotation), None
    if treatment.rounding == "fp8":
        values, row_scales = _round_to_fp8(values, input_scale)
    elif treatment.rounding is not None:
        values, row_scales = _round_to_fp4(values, FORMATS[treatment.rounding], input_scale)
    return values.to(treatment.result_dtype(x.dtype)), row_scales


def linear(
    x: Tensor, weight: Tensor, treatment: Treatment = UNTREATED, input_scale: Tensor | None = None
) -> Tensor:
    """Rows [M, K] times the values that a weight stores [N, K], transposed, in fp64."""
    values, row_scales = prepare(x, treatment, input_scale)
    rows = values.double() if row_scales is None else values.double() * row_scales[:, None]
    return rows @ weight.double().T
