"""Rounds bf16 x to MXFP4 in the MMA's own registers, two values to an instruction.

Every step is exact but the one that is meant to round, so the values are the reference's.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import alu
from fp4kit.kernels.fragment.alu import HALVES, SIGNS

EXPONENTS = gl.constexpr(0x7F807F80)
QUARTER = gl.constexpr(0x3E803E80)
ONE = gl.constexpr(0x3F803F80)
SIX = gl.constexpr(0x40C040C0)
# bf16's step is half of 2^p all the way from 94 * 2^p to 98 * 2^p.
NINETY_SIX = gl.constexpr(0x42C042C0)


@gluon.jit
def _peaks(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """The largest magnitudes of two blocks, as a pair. Four adjacent lanes hold each block between them."""
    own: gl.tuple = ()
    for block in gl.static_range(2):
        pairs = (left, right)[block]
        first = alu.max_of_bf16(alu.abs_of_bf16(pairs[0]), alu.abs_of_bf16(pairs[1]))
        own += (
            alu.max_of_bf16(first, alu.max_of_bf16(alu.abs_of_bf16(pairs[2]), alu.abs_of_bf16(pairs[3]))),
        )
    amaxes = alu.max_of_bf16(alu.pick_bytes(own[0], own[1], 0x5410), alu.pick_bytes(own[0], own[1], 0x7632))
    amaxes = alu.max_of_bf16(amaxes, alu.from_partner(amaxes, 1))
    return alu.max_of_bf16(amaxes, alu.from_partner(amaxes, 2))


@gluon.jit
def _nearest_element(ratios: gl.tensor) -> gl.tensor:
    binades = alu.max_of_bf16(ratios & EXPONENTS, ONE)
    raised = alu.multiply_add_bf16(binades, NINETY_SIX, ratios)
    elements = alu.multiply_add_bf16(binades, NINETY_SIX | SIGNS, raised)
    return alu.max_of_bf16(alu.min_of_bf16(elements, SIX), SIX | SIGNS)


@gluon.jit
def to_mxfp4(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    """A lane's four pairs of each of two blocks, under the `even` rule. Returns all eight."""
    amaxes = _peaks(left, right)
    # Four times the scale. From 1.75 up, the mantissa carries into the exponent.
    binades = (amaxes + 0x20 * HALVES) & EXPONENTS
    binades = alu.min_of_bf16(alu.max_of_bf16(binades, (2 << 7) * HALVES), (254 << 7) * HALVES)
    reciprocals = SIGNS - binades
    # A peak that is not finite, times zero, makes the scale NaN.
    scales = alu.multiply_add_bf16(amaxes, 0, alu.multiply_pairs(binades, QUARTER, gl.bfloat16))
    rounded: gl.tuple = ()
    for index in gl.static_range(8):
        ratios = alu.multiply_by_half((left + right)[index], reciprocals, index // 4, gl.bfloat16)
        rounded += (alu.multiply_by_half(_nearest_element(ratios), scales, index // 4, gl.bfloat16),)
    return rounded
