"""Reads MXFP4 weights in aiter's layout, whose chunks lie where the fragment layout's do.

Nobody has surveyed these scales, so each operand is given its true value, in bf16, and any byte is right.
A lane holds eight adjacent columns of a block, and x is put in the order that they decode to.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import alu, ptx
from fp4kit.kernels.fragment.alu import BF16_CODES
from fp4kit.kernels.fragment.indexing import indices

TWO_TO_126 = gl.constexpr(0x7E807E80)
TWO_TO_MINUS_127 = gl.constexpr(0x00400040)


@gluon.jit
def code_pairs(word: gl.tensor) -> gl.tuple:
    """The values of an operand's four pairs. Each half of the word has two codes of row r, then of r + 8."""
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        # One multiplication leaves a copy of the code at bit 6, for its magnitude, and at 12, for its sign.
        shift = pair // 2 * 4
        placed = ((word >> pair % 2 * 8) & 0x000F000F << shift) * (0x1040 >> shift)
        pairs += (alu.multiply_pairs(placed & BF16_CODES, TWO_TO_126, gl.bfloat16),)
    return pairs


@gluon.jit
def factors_of(bytes_: gl.tensor) -> gl.tensor:
    """A pair of E8M0 bytes as bf16. Byte 0 is subnormal, and 255 is NaN, which infinity times zero makes."""
    factors = alu.max_of_bf16(bytes_ << 7, TWO_TO_MINUS_127)
    return alu.multiply_add_bf16(factors, 0, factors)


@gluon.jit
def read_chunks(
    codes: gl.tensor, scales: gl.tensor, strip: gl.tensor, chunk: gl.tensor, is_within_k: gl.tensor
) -> gl.tuple:
    """Four code words and their factors, for each lane.

    `codes` is the chunk's address, and `scales` that of the 128 bytes among which its scales lie.
    `strip` and `chunk` count from the start of the matrix.
    """
    LAYOUT: gl.constexpr = codes.type.layout
    r = indices(8, 2, LAYOUT)
    rows = ptx.load_matrices(codes + (r * 4 + indices(4, 3, LAYOUT)) * 16)
    own = scales + r * 4 + (chunk & 2) + (strip & 1)
    words: gl.tuple = ()
    factors: gl.tuple = ()
    for block in gl.static_range(2):
        upper, lower = rows[2 * block], rows[2 * block + 1]
        words += (alu.pick_bytes(upper, lower, 0x6240), alu.pick_bytes(upper, lower, 0x7351))
        bytes_ = ptx.load_byte(own + block * 64) + (ptx.load_byte(own + block * 64 + 32) << 16)
        # The padding may hold NaN, which zeros in x would not cancel.
        pair = factors_of(gl.where(is_within_k, bytes_, 0))
        factors += (pair, pair)
    return words, factors
