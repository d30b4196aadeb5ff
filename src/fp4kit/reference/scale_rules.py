"""The ways to choose a block's scale byte. Arithmetic is fp32, in the order written.

Every divisor is a tensor, because on a GPU torch divides by a number through its reciprocal.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import E2M1_MAX, Format

# With the block's peak at m * 2^p, the scale is 2^(p - 2). A rule adds this to the peak's fp32
# mantissa, so that a carry into the exponent doubles the scale.
MANTISSA_CARRY = {
    "floor": 0,  # never: the OCP Microscaling specification
    "even": 0x200000,  # m >= 1.75
    "rceil": 0x3FFFFF,  # m > 1.5, so that nothing clips
    "ceil": 0x7FFFFF,  # m > 1
}

# The global scale is the matrix's peak divided by this. The last two leave room above the peak's
# own block scale for the larger ones they may prefer. Half of absmax's keeps absmax's candidates.
PEAK_OVER_GLOBAL_SCALE = {"fp8": 448.0, "absmax": 6 * 448.0, "four_over_six": 6 * 256.0, "search": 6 * 224.0}

# With the peak under 3.5 scales only the codes up to 3 are used, and half the scale has all of them.
SEARCH_LEAST_PEAK = 3.5
# Up to this byte, half of an E4M3 scale may not exist, so that argument fails.
E4M3_LAST_UNHALVABLE_BYTE = 15


def choose_scales(magnitudes: Tensor, format: Format, rule: str, global_scale: Tensor) -> Tensor:
    """Finite magnitudes [..., block] to scale bytes [..., 1]."""
    peak = magnitudes.amax(-1, keepdim=True)
    if format.scale_type == "e8m0":
        if rule == "search":
            return _search(magnitudes, peak, _power_of_two(peak, "even"), format, global_scale)
        return _power_of_two(peak, rule)

    def fitting(top: float) -> Tensor:
        return formats.encode_e4m3(peak / (top * global_scale))

    if rule == "search":
        largest = fitting(SEARCH_LEAST_PEAK).clamp(min=E4M3_LAST_UNHALVABLE_BYTE)
        scales = _search(magnitudes, peak, largest, format, global_scale)
    elif rule == "four_over_six":
        scales = _better_of(magnitudes, fitting(E2M1_MAX), fitting(4.0), format, global_scale)
    else:
        scales = fitting(E2M1_MAX)
    return torch.where(peak == 0, formats.E4M3_ONE_BYTE, scales)


def _power_of_two(peak: Tensor, rule: str) -> Tensor:
    exponent = (peak.view(torch.int32) + MANTISSA_CARRY[rule]) >> 23
    return (exponent - 2).clamp(0, formats.E8M0_MAX_FINITE_BYTE).to(torch.uint8)


def _in_units_of(magnitudes: Tensor, scale: Tensor) -> Tensor:
    """Errors are compared in these units, where their squares neither overflow nor vanish."""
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
    magnitudes: Tensor, peak: Tensor, largest: Tensor, format: Format, global_scale: Tensor
) -> Tensor:
    """Walks down from `largest` until clipping the peak alone costs more than the best so far."""
    smallest = 0 if format.scale_type == "e8m0" else 1
    unit = format.decode_scales(largest)
    values = _in_units_of(magnitudes, unit * global_scale)
    peak = _in_units_of(peak, unit * global_scale)
    best = candidate = largest
    least_error = _squared_error(values, torch.ones_like(unit))
    while True:
        has_next = candidate > smallest
        candidate = candidate - has_next.to(torch.uint8)
        scale = format.decode_scales(candidate) / unit
        clipping_error = (peak - E2M1_MAX * scale).clamp(min=0).square()
        if not (has_next & (clipping_error < least_error)).any():
            return best
        error = _squared_error(values, scale)
        best = torch.where(error < least_error, candidate, best)
        least_error = torch.minimum(error, least_error)
