"""Rotates values, chooses block scales, and converts to portable codes and scale bytes and back.

Arithmetic is fp32, in the order written. Every divisor is a tensor, because on a GPU torch divides by a
Python number by multiplying with its reciprocal. `global_scale` is None or an fp32 tensor that broadcasts to
[..., N, 1].
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import E2M1_MAX, FP32_MAX, Format

# --- Rotation


def rotate(x: Tensor, size: int | None) -> Tensor:
    """Applies the block Hadamard rotation: Sylvester's matrix over sqrt(size), which is its own inverse.

    Every backend follows this order of fp32 operations, so all get the same bits. Finite values saturate. A
    non-finite value makes its whole group NaN.
    """
    if size is None:
        return x
    # Dividing first keeps the sums from overflowing, and by a power of two it is exact.
    values = x.float() * (1 / size)
    for stage in range(size.bit_length() - 1):
        first, second = values.unflatten(-1, (-1, 2, 1 << stage)).unbind(-2)
        values = torch.stack((first + second, first - second), -2).flatten(-3)
    return torch.where(values.isfinite(), (values * math.sqrt(size)).clamp_(-FP32_MAX, FP32_MAX), torch.nan)


# --- Scale rules


# With the block's amax at m * 2^p, the scale is 2^(p - 2). A rule adds this to the amax's fp32 mantissa, so
# that a carry into the exponent doubles the scale.
MANTISSA_CARRY = {
    "floor": 0,  # never: the OCP Microscaling specification
    "even": 0x200000,  # m >= 1.75
    "rceil": 0x3FFFFF,  # m > 1.5, so that nothing clips
    "ceil": 0x7FFFFF,  # m > 1
}

# The global scale is the matrix's amax divided by this. The last two rules may prefer a larger block scale
# than absmax does, so they leave headroom. Halving absmax's divisor keeps its candidates.
AMAX_OVER_GLOBAL_SCALE = {"fp8": 448.0, "absmax": 6 * 448.0, "four_over_six": 6 * 256.0, "search": 6 * 224.0}

# With the amax under 3.5 scales only the codes up to 3 are used, and half the scale has all those values.
SEARCH_MIN_AMAX = 3.5
# Up to this byte, half of an E4M3 scale may not exist, so that argument fails.
E4M3_LAST_UNHALVABLE_BYTE = 15


def choose_scales(magnitudes: Tensor, format: Format, rule: str, global_scale: Tensor) -> Tensor:
    """Chooses scale bytes [..., 1] for blocks of finite magnitudes [..., block]."""
    amax = magnitudes.amax(-1, keepdim=True)
    if format.scale_type == "e8m0":
        if rule == "search":
            return _search(magnitudes, amax, _power_of_two(amax, "even"), format, global_scale)
        return _power_of_two(amax, rule)

    def fitting(top: float) -> Tensor:
        return formats.encode_e4m3(amax / (top * global_scale))

    if rule == "search":
        largest = fitting(SEARCH_MIN_AMAX).clamp(min=E4M3_LAST_UNHALVABLE_BYTE)
        scales = _search(magnitudes, amax, largest, format, global_scale)
    elif rule == "four_over_six":
        scales = _better_of(magnitudes, fitting(E2M1_MAX), fitting(4.0), format, global_scale)
    else:
        scales = fitting(E2M1_MAX)
    return torch.where(amax == 0, formats.E4M3_ONE_BYTE, scales)


def _power_of_two(amax: Tensor, rule: str) -> Tensor:
    exponent = (amax.view(torch.int32) + MANTISSA_CARRY[rule]) >> 23
    return (exponent - 2).clamp(0, formats.E8M0_MAX_FINITE_BYTE).to(torch.uint8)


def _in_units_of(magnitudes: Tensor, scale: Tensor) -> Tensor:
    """Divides by a scale, so that squared errors neither overflow nor underflow."""
    return (magnitudes / scale).clamp(max=2.0**32)


def _squared_error(values: Tensor, scale: Tensor) -> Tensor:
    rounded = formats.round_to_e2m1(values / scale).mul_(scale)
    return rounded.sub_(values).square_().sum(-1, keepdim=True)


def _better_of(
    magnitudes: Tensor, first: Tensor, second: Tensor, format: Format, global_scale: Tensor
) -> Tensor:
    unit = format.decode_scales(first)
    values = _in_units_of(magnitudes, unit * global_scale)
    first_error = _squared_error(values, torch.ones_like(unit))
    second_error = _squared_error(values, format.decode_scales(second) / unit)
    return torch.where(second_error < first_error, second, first)


def _search(
    magnitudes: Tensor, amax: Tensor, largest: Tensor, format: Format, global_scale: Tensor
) -> Tensor:
    """Tries scales from `largest` down, until clipping the amax alone costs more than the best so far."""
    smallest = 0 if format.scale_type == "e8m0" else 1
    unit = format.decode_scales(largest)
    values = _in_units_of(magnitudes, unit * global_scale)
    amax = _in_units_of(amax, unit * global_scale)
    best = candidate = largest
    least_error = _squared_error(values, torch.ones_like(unit))
    while True:
        has_next = candidate > smallest
        candidate = candidate - has_next.to(torch.uint8)
        scale = format.decode_scales(candidate) / unit
        clipping_error = (amax - E2M1_MAX * scale).clamp(min=0).square()
        if not (has_next & (clipping_error < least_error)).any():
            return best
        error = _squared_error(values, scale)
        best = torch.where(error < least_error, candidate, best)
        least_error = torch.minimum(error, least_error)


# --- Quantise and dequantise


def finite_amax(x: Tensor) -> Tensor:
    """Returns each row's largest finite magnitude, as fp32 [..., 1]."""
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0).amax(-1, keepdim=True).float()


def global_scale_for(amax: Tensor, rule: str) -> Tensor:
    # The floor keeps every block scale times the global scale above zero.
    scale = amax / torch.full_like(amax, AMAX_OVER_GLOBAL_SCALE[rule])
    return scale.clamp_(min=formats.FP32_MIN_NORMAL).masked_fill_(amax == 0, 1.0)


def quantize(x: Tensor, format: Format, rule: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(-1, (-1, format.block_size))
    outer = blocks.new_ones(()) if global_scale is None else global_scale.unsqueeze(-1)
    finite = blocks.abs().amax(-1, keepdim=True).isfinite()
    blocks = torch.where(finite, blocks, 0.0)
    scales = choose_scales(blocks.abs(), format, rule, outer)
    codes = formats.encode_e2m1(blocks / (format.decode_scales(scales) * outer))
    scales = torch.where(finite, scales, format.nan_scale_byte)
    return formats.pack_nibbles(codes.flatten(-2)), scales.squeeze(-1)


def scaled_values(x: Tensor, scales: Tensor, format: Format, global_scale: Tensor | None) -> Tensor:
    """Returns the values that `quantize` rounds: x divided by its block scale and the global scale."""
    factors = format.decode_scales(scales) * (1.0 if global_scale is None else global_scale)
    return (x.float().unflatten(-1, (-1, format.block_size)) / factors.unsqueeze(-1)).flatten(-2)


def corrections(
    x: Tensor, codes: Tensor, scales: Tensor, format: Format, global_scale: Tensor | None
) -> Tensor:
    """Returns each code's rounding error, as an E4M3 byte."""
    elements = formats.decode_e2m1(formats.unpack_nibbles(codes))
    return formats.encode_fp8(scaled_values(x, scales, format, global_scale) - elements)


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
        elements += formats.decode_fp8(corrections)
    values = elements.unflatten(-1, (-1, format.block_size)).mul_(factors.unsqueeze(-1)).flatten(-2)

    limit = torch.finfo(dtype).max
    if global_scale is not None:
        values = values.clamp_(-formats.FP32_MAX, formats.FP32_MAX)
    values = rotate(values, rotation)
    if dtype != torch.float32:
        # The E8M0 bytes past fp32's range come only from other writers, and stay infinite.
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    return values.to(dtype)
