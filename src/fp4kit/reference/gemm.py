"""Activation quantisation, and the GEMM in fp64."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core.activations import NO_ACT_QUANT, ActQuant
from fp4kit.core.formats import E2M1_MAX, E4M3_MAX, E4M3_MAX_BYTE, FORMATS, Format
from fp4kit.core.packed import FP8_MAX_EXPONENT, FP8_SHIFT_BITS
from fp4kit.reference.quantization import dequantize, finite_amax, global_scale_for, quantize, rotate

# On random data, the FP8 tensor cores' coarse accumulation adds less than this relative L2 error.
FP8_SUMMING_ERROR = 1.5e-3


def relative_error(result: Tensor, exact: Tensor) -> float:
    """Returns the relative L2 error. A NaN in the result makes it NaN, so compare it with `<`."""
    return float(
        (result.to(exact.device, torch.float64) - exact).norm() / exact.double().norm().clamp(min=1e-300)
    )


def _quantize_to_fp4(x: Tensor, format: Format, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    rule = format.activation_rule
    global_scale = None
    if input_scale is not None:
        global_scale = input_scale.expand(len(x))[:, None]
    elif format.has_global_scale:
        global_scale = global_scale_for(finite_amax(x), rule)
    values = dequantize(*quantize(x, format, rule, global_scale), format, None)
    return values, None if global_scale is None else global_scale.squeeze(-1)


def _quantize_to_fp8(x: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if input_scale is None:
        scale = global_scale_for(x.abs().amax(-1, keepdim=True).float(), "fp8")
    else:
        scale = input_scale.expand(len(x))[:, None]
    values = (x.float() / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return values, torch.where(scale.isfinite(), scale, torch.nan).squeeze(-1)


def quantize_activations(
    x: Tensor, act_quant: ActQuant, input_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Rotates and quantises x [M, K]. Returns the values that the GEMM takes, and any row scales [M]."""
    values, row_scales = rotate(x, act_quant.rotation), None
    if act_quant.format == "fp8":
        values, row_scales = _quantize_to_fp8(values, input_scale)
    elif act_quant.format is not None:
        values, row_scales = _quantize_to_fp4(values, FORMATS[act_quant.format], input_scale)
    return values.to(act_quant.result_dtype(x.dtype)), row_scales


def round_weight_to_fp8(codes: Tensor, scales: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """Returns a weight [..., N, K] as the FP8 tensor cores multiply by it, in fp64.

    Each row is divided by a unit that takes its largest block near the top of E4M3's range, and is rounded.
    NVFP4's unit has a factor of 6, so that the codes 6, 3 and 1.5 stay exact.
    """
    values = dequantize(codes, scales, format, None).double()
    is_zero = values.unflatten(-1, (-1, format.block_size)).eq(0).all(-1)
    largest = scales.masked_fill(is_zero, 0).amax(-1, keepdim=True).double()
    if format.scale_type == "e8m0":
        unit = torch.exp2(largest.clamp(min=FP8_MAX_EXPONENT + 1) - 127 - FP8_MAX_EXPONENT)
    else:
        unit = E2M1_MAX / 2 ** (FP8_SHIFT_BITS * ((E4M3_MAX_BYTE - largest) // (8 * FP8_SHIFT_BITS)))
    rounded = (values / unit).float().to(torch.float8_e4m3fn).double() * unit
    return rounded if global_scale is None else rounded * global_scale


def linear(
    x: Tensor, weight: Tensor, act_quant: ActQuant = NO_ACT_QUANT, input_scale: Tensor | None = None
) -> Tensor:
    """Returns `x @ weight.T` in fp64, for x [M, K] and a weight's stored values [N, K]."""
    values, row_scales = quantize_activations(x, act_quant, input_scale)
    rows = values.double() if row_scales is None else values.double() * row_scales[:, None]
    return rows @ weight.double().T
