"""Rounds a tile of x, and writes it in the form that a product takes."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.kernels import codecs
from fp4kit.kernels.scale_rules import E8M0_MAX_FINITE_BYTE, block_scales, power_of_two

# In E5M2 a row's top scale becomes 2^13, so that 6 of it fits, and half of the least is the last bit.
E5M2_TOP_EXPONENT = tl.constexpr(13)
E5M2_LEAST_SCALE = tl.constexpr(2.0**-15)


@triton.constexpr_function
def format_of(rounding: str) -> Format:
    return formats.FORMATS[rounding]


@triton.jit
def e5m2_row_scales(peaks: tl.tensor) -> tl.tensor:
    """They stay normal, so that their reciprocals are finite."""
    return codecs.from_bits(tl.maximum(power_of_two(peaks, "even") - E5M2_TOP_EXPONENT, 1) << 23)


@triton.jit
def _reciprocal_of_binade(value: tl.tensor) -> tl.tensor:
    """Of the power of two at or below a positive value, as near as a normal number comes."""
    return codecs.from_bits(tl.maximum((254 << 23) - (codecs.bits_of(value) & 0x7F800000), 1 << 23))


@triton.jit
def _divided(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`div_rn` for quotients up to 448, in half the instructions, since many share the divisor.

    One step of refinement from a correctly rounded reciprocal rounds correctly (Markstein), if nothing
    underflows. So the divisor is first brought near to 1.
    """
    power = _reciprocal_of_binade(divisor)
    x, divisor = tl.clamp(x * power, -2048.0, 2048.0), divisor * power
    reciprocal = tl.div_rn(1.0, divisor)
    quotient = x * reciprocal
    return tl.fma(tl.fma(quotient, -divisor, x), reciprocal, quotient)


@triton.jit
def over_row_scales(x: tl.tensor, row_scales: tl.tensor) -> tl.tensor:
    """In the blocks whose peaks gave the scales. Otherwise Triton moves x through shared memory."""
    blocks = x.reshape(x.shape[0], x.shape[1] // 16, 16)
    return _divided(blocks, row_scales[:, None, None]).reshape(x.shape)


@triton.jit
def _activation_blocks(x: tl.tensor, row_scales: tl.tensor, ROUNDING: tl.constexpr) -> tl.tuple:
    """Ratios [rows, blocks, block] that are yet to be rounded, and each block's scale byte.

    Under a NaN scale, the ratios may be anything.
    """
    FORMAT: tl.constexpr = format_of(ROUNDING)
    blocks = x.reshape(x.shape[0], x.shape[1] // FORMAT.block_size, FORMAT.block_size)
    scales, _ = block_scales(blocks, row_scales[:, None, None], FORMAT, tl.constexpr(FORMAT.activation_rule))
    if FORMAT.scale_type == "e8m0":
        ratios = blocks * codecs.from_bits((254 - scales) << 23)
    else:
        ratios = _divided(blocks, codecs.decode_scale(scales, FORMAT) * row_scales[:, None, None])
    return ratios, scales


@triton.jit
def encoded(x: tl.tensor, row_scales: tl.tensor, ROUNDING: tl.constexpr, CONVERTS: tl.constexpr) -> tl.tuple:
    """fp32 [rows, columns] to bytes of codes, and scale bytes."""
    ratios, scales = _activation_blocks(x, row_scales, ROUNDING)
    codes = codecs.encode_pairs(ratios.reshape(x.shape), CONVERTS)
    return codes, scales.reshape(scales.shape[0], scales.shape[1]).to(tl.uint8)


@triton.jit
def rounded(x: tl.tensor, row_scales: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """fp32 [rows, columns] on a grid, short of the row scales. bf16 holds these values exactly."""
    if ROUNDING == "fp8":
        return codecs.nearest_e4m3(over_row_scales(x, row_scales))
    else:
        ratios, scales = _activation_blocks(x, row_scales, ROUNDING)
        factors = codecs.decode_scale(scales, format_of(ROUNDING))
        return (codecs.nearest_e2m1(ratios) * factors).reshape(x.shape)


@triton.jit
def rounded_for_e5m2(x: tl.tensor, row_scales: tl.tensor) -> tl.tuple:
    """MXFP4 values over their row scales, and for each row whether E5M2 is too narrow for it."""
    FORMAT: tl.constexpr = format_of("mxfp4")
    blocks, reciprocals = x.reshape(x.shape[0], x.shape[1] // 32, 32), _reciprocal_of_binade(row_scales)
    scales, peaks = block_scales(blocks, 1.0, FORMAT, "even")
    factors = codecs.decode_scale(scales, FORMAT) * reciprocals[:, None, None]
    values = codecs.nearest_unbounded(blocks * reciprocals[:, None, None], 1, factors)
    # Only under the very last scale can a value round up past 6, so that is left to the repair too.
    misfits = ((factors < E5M2_LEAST_SCALE) & (peaks > 0)) | (scales == E8M0_MAX_FINITE_BYTE)
    return values.reshape(x.shape), tl.max(misfits.reshape(blocks.shape[0], blocks.shape[1]).to(tl.int32), 1)


@triton.jit
def shuffled(values: tl.tensor) -> tl.tensor:
    """In aiter's layout lane c has a block's columns from 8c on, each paired with the fourth after it."""
    digits = values.reshape(values.shape[0], values.shape[1] // 32, 4, 2, 4)
    return digits.permute(0, 1, 4, 2, 3).reshape(values.shape)


@triton.jit
def as_bf16(values: tl.tensor) -> tl.tensor:
    """For values that need no rounding."""
    return (codecs.bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def store_rows(
    base: tl.tensor, tile: tl.tensor, rows: tl.tensor, live: tl.tensor, first: tl.tensor, width: tl.tensor
) -> None:
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    tl.store(base + rows[:, None] * width + columns, tile, live[:, None] & (columns < width))
