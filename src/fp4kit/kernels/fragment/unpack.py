"""Turns code words and scale bytes into MMA operands, exactly, without leaving registers.

Masking a code into a 16-bit float's sign and lowest exponent bits gives its value times 2^-126 in
bf16, or 2^-14 in fp16. The block's factor makes up for that, short of a power of two that would
overflow it, which the epilogue applies in fp32:

    NVFP4   operand = code * scale * 2^-8             every positive E4M3 scale fits both types
    MXFP4   operand = code * scale * 2^(128 - top)    top is the row's largest scale byte

Factors come in pairs: the low half is for row r of a strip and the high half for row r + 8.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx, reach

BF16_UNSHIFTED_BYTE = gl.constexpr(reach.BF16_UNSHIFTED_BYTE)
HALVES = gl.constexpr(0x00010001)
SIGNS = gl.constexpr(0x80008000 - (1 << 32))
BF16_CODES = gl.constexpr(0x81C081C0 - (1 << 32))
FP16_MAGNITUDES = gl.constexpr(0x0E000E00)


@gluon.jit
def top_exponent(row_exponent: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """bf16 has the range to leave a row at its true size, unless a scale above 2 forbids it."""
    top = row_exponent.to(gl.int32)
    return gl.maximum(top, BF16_UNSHIFTED_BYTE) if DTYPE == gl.bfloat16 else top


@gluon.jit
def e8m0_factors(scales: gl.tensor, byte: gl.tensor, tops: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Moves each exponent so that the row's top one becomes the type's largest."""
    # An all-zero block may have any scale byte, and must still get a finite factor.
    exponents = ptx.min_of_halves(ptx.spread_bytes(scales, byte), tops)
    if DTYPE == gl.bfloat16:
        return exponents * (1 << 7) + (254 * HALVES - tops) * (1 << 7)
    else:
        floors = ptx.max_of_halves(tops, 30 * HALVES) - 30 * HALVES
        return ptx.max_of_halves(exponents, floors) * (1 << 10) + (30 * HALVES - tops) * (1 << 10)


@gluon.jit
def e4m3_factors(scales: gl.tensor, byte: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The same masking trick, which reads subnormal scales too, then multiplications to undo its bias."""
    if DTYPE == gl.bfloat16:
        biased = gl.where(byte == 0, scales << 4, scales >> 4) & 0x07F007F0  # scale * 2^-120
        TWO_TO_119: gl.constexpr = 0x7B007B00
        return ptx.multiply_pairs(ptx.multiply_pairs(biased, TWO_TO_119, DTYPE), TWO_TO_119, DTYPE)
    else:
        biased = gl.where(byte == 0, scales << 7, scales >> 1) & 0x3F803F80  # scale * 2^-8
        TWO_TO_14: gl.constexpr = 0x74007400
        return ptx.multiply_pairs(biased, TWO_TO_14, DTYPE)


@gluon.jit
def _code_pairs(word: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """The word's four pairs in place for DTYPE. `layouts/fragment.py` has the diagram."""
    by_3, by_6 = ptx.rotate_right(word, 3), ptx.rotate_right(word, 6)
    if DTYPE == gl.bfloat16:
        # Three shifts at once: m and f by 3, e by 8 and s by 14. No two copies overlap, so nothing carries.
        gathered = (word & 0x001B001B) * 0x4108
        return word & BF16_CODES, by_3 & BF16_CODES, by_6 & BF16_CODES, gathered & BF16_CODES
    else:
        # fp16 wants the magnitude three bits higher, which is where the previous rotation left it.
        return (
            (word & SIGNS) | (word << 3 & FP16_MAGNITUDES),
            (by_3 & SIGNS) | (word & FP16_MAGNITUDES),
            (by_6 & SIGNS) | (by_3 & FP16_MAGNITUDES),
            (word << 14 & SIGNS) | ((word & 0x00190019) * 0x0840 & FP16_MAGNITUDES),
        )


@gluon.jit
def operand(words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Words and their factors [slices, strips, 8 r, 4 c, steps] to weights [slices, rows, columns]."""
    pair0, pair1, pair2, pair3 = _code_pairs(words, DTYPE)
    left = gl.join(
        ptx.multiply_by_half(pair0, factors, 0, DTYPE), ptx.multiply_by_half(pair1, factors, 1, DTYPE)
    )
    right = gl.join(
        ptx.multiply_by_half(pair2, factors, 0, DTYPE), ptx.multiply_by_half(pair3, factors, 1, DTYPE)
    )
    # slice, strip, r, c, step, element, row half, column half  ->  slice | row | column
    weights = gl.join(left, right).permute(0, 1, 6, 2, 4, 7, 3, 5)
    return weights.reshape(words.shape[0], words.shape[1] * 16, words.shape[4] * 16)
