"""`fp4kit.reference.scale_rules` in Triton, where the reasons are given.

A fixed rule gives the reference's bytes because every division here rounds correctly, and no
product feeds a sum that the compiler could fuse with it.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit import formats
from fp4kit.kernels import codecs
from fp4kit.kernels.codecs import E2M1_MAX
from fp4kit.reference import scale_rules

FP32_MIN_NORMAL = tl.constexpr(formats.FP32_MIN_NORMAL)
E4M3_ONE_BYTE = tl.constexpr(formats.E4M3_ONE_BYTE)
E8M0_MAX_FINITE_BYTE = tl.constexpr(formats.E8M0_MAX_FINITE_BYTE)
E4M3_LAST_UNHALVABLE_BYTE = tl.constexpr(scale_rules.E4M3_LAST_UNHALVABLE_BYTE)
SEARCH_LEAST_PEAK = tl.constexpr(scale_rules.SEARCH_LEAST_PEAK)


@triton.constexpr_function
def _mantissa_carry(rule: str) -> int:
    return scale_rules.MANTISSA_CARRY[rule]


@triton.constexpr_function
def _peak_over_global_scale(rule: str) -> float:
    return scale_rules.PEAK_OVER_GLOBAL_SCALE[rule]


@triton.jit
def global_scale_for(peak: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    scale = tl.maximum(tl.div_rn(peak, _peak_over_global_scale(RULE)), FP32_MIN_NORMAL)
    return tl.where(codecs.bits_of(peak) == 0, 1.0, scale)


@triton.jit
def power_of_two(peak: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    exponent = (codecs.bits_of(peak) + _mantissa_carry(RULE)) >> 23
    return tl.minimum(tl.maximum(exponent - 2, 0), E8M0_MAX_FINITE_BYTE)


@triton.jit
def _fitting(peak: tl.tensor, TOP: tl.constexpr, global_scale: tl.tensor) -> tl.tensor:
    return codecs.encode_e4m3(tl.div_rn(peak, global_scale * TOP))


@triton.jit
def _in_units_of(magnitudes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(magnitudes, scale), 2.0**32)


@triton.jit
def _squared_error(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # The reciprocal can only misround a tie, where both neighbours have the same error.
    miss = codecs.round_to_e2m1(values * (1.0 / scale)) * scale - values
    return tl.sum(miss * miss, 2, keep_dims=True)


@triton.jit
def _better_of(
    magnitudes: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    global_scale: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    unit = codecs.decode_scale(first, FORMAT)
    values = _in_units_of(magnitudes, unit * global_scale)
    first_error = _squared_error(values, 1.0)
    second_error = _squared_error(values, tl.div_rn(codecs.decode_scale(second, FORMAT), unit))
    return tl.where(second_error < first_error, second, first)


@triton.jit
def _search(
    magnitudes: tl.tensor, largest: tl.tensor, global_scale: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Tries a fixed number of scales, from `largest` down, so that the lanes of a warp stay in step.

    Doubling a scale costs each other element at most a quarter of its square. That is less than the
    peak gains, once the peak is past 8 scales in a block of 16, or 9 in a block of 32. From 3.5
    scales to there is two E8M0 bytes, or twelve E4M3 bytes, or all fifteen unhalvable ones.
    """
    CANDIDATES: tl.constexpr = 2 if FORMAT.scale_type == "e8m0" else E4M3_LAST_UNHALVABLE_BYTE
    unit = codecs.decode_scale(largest, FORMAT)
    values = _in_units_of(magnitudes, unit * global_scale)
    best, least_error = largest, _squared_error(values, 1.0)
    for step in range(1, CANDIDATES):
        candidate = tl.maximum(largest - step, 0)
        error = _squared_error(values, tl.div_rn(codecs.decode_scale(candidate, FORMAT), unit))
        best = tl.where(error < least_error, candidate, best)
        least_error = tl.minimum(error, least_error)
    return best


@triton.jit
def _choose_scales(
    magnitudes: tl.tensor,
    peak: tl.tensor,
    global_scale: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    if FORMAT.scale_type == "e8m0":
        if RULE == "search":
            scales = _search(magnitudes, power_of_two(peak, "even"), global_scale, FORMAT)
        else:
            scales = power_of_two(peak, RULE)
    else:
        if RULE == "search":
            largest = _fitting(peak, SEARCH_LEAST_PEAK, global_scale)
            largest = tl.maximum(largest, E4M3_LAST_UNHALVABLE_BYTE)
            scales = _search(magnitudes, largest, global_scale, FORMAT)
        elif RULE == "four_over_six":
            six, four = _fitting(peak, E2M1_MAX, global_scale), _fitting(peak, 4.0, global_scale)
            scales = _better_of(magnitudes, six, four, global_scale, FORMAT)
        else:
            scales = _fitting(peak, E2M1_MAX, global_scale)
        scales = tl.where(peak == 0, E4M3_ONE_BYTE, scales)
    return scales


@triton.jit
def block_scales(
    blocks: tl.tensor, global_scale: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr
) -> tl.tuple:
    """The scale byte and the peak of each of the fp32 blocks [rows, blocks, block]."""
    peak_bits = tl.max(codecs.magnitude_bits(blocks), 2, keep_dims=True)
    finite = peak_bits < codecs.FP32_INFINITY_BITS
    peak = tl.where(finite, codecs.from_bits(peak_bits), 0.0)
    scales = _choose_scales(tl.abs(blocks), peak, global_scale, FORMAT, RULE)
    return tl.where(finite, scales, FORMAT.nan_scale_byte), peak


@triton.jit
def in_scales(x: tl.tensor, row_scales: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr) -> tl.tuple:
    """fp32 [rows, columns] under global scales [rows] to what its codes are to round, and scale bytes.

    Under a NaN scale, that is zero.
    """
    blocks = x.reshape(x.shape[0], x.shape[1] // FORMAT.block_size, FORMAT.block_size)
    global_scale = row_scales[:, None, None]
    scales, _ = block_scales(blocks, global_scale, FORMAT, RULE)
    if FORMAT.scale_type == "e8m0":
        # The reciprocal of a power of two is exact.
        ratios = blocks * codecs.decode_scale(254 - scales, FORMAT)
    else:
        ratios = tl.div_rn(blocks, codecs.decode_scale(scales, FORMAT) * global_scale)
    ratios = tl.where(scales == FORMAT.nan_scale_byte, 0.0, ratios)
    return ratios.reshape(x.shape), scales.reshape(blocks.shape[0], blocks.shape[1])
