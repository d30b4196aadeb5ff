"""Promotion: moves sums out of an FP8 MMA's accumulator before they grow large enough to swallow products.

The FP8 tensor cores truncate every product to 13 bits below the accumulator's leading bit. Unpromoted, a sum
of products of one sign stops growing after some thousands of columns.

Totals are fp32 where the registers allow. The widest tile has room for only 16 bits of each total, so the
bits below stay in the accumulator. That loses nothing, and leaves it under 2^-7 of the total.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx

# The most columns between two promotions. Sums of one sign then lose 3%, and others about 0.07%.
COLUMNS = gl.constexpr(2048)


@gluon.jit
def add(totals: gl.tuple, acc: gl.tuple) -> gl.tuple:
    sums: gl.tuple = ()
    for band in gl.static_range(len(acc)):
        sums += (totals[band] + acc[band],)
    return sums


@gluon.jit
def _pairs(band: gl.tensor) -> gl.tuple:
    return gl.split(band.reshape(band.shape[0], 8, 2))


@gluon.jit
def _as_floats(halves: gl.tensor) -> gl.tuple:
    return (halves << 16).to(gl.float32, bitcast=True), (halves & -65536).to(gl.float32, bitcast=True)


@gluon.jit
def _as_band(even: gl.tensor, odd: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.join(even, odd).reshape(like.shape), like.type.layout, assert_trivial=True)


@gluon.jit
def zero_halves(acc: gl.tuple) -> gl.tuple:
    """Returns zero totals of 16 bits. Those of an even and an odd row of x share a register."""
    return [gl.zeros_like(_pairs(band)[0], dtype=gl.int32) for band in acc]


@gluon.jit
def add_halves(acc: gl.tuple, halves: gl.tuple) -> gl.tuple:
    """Returns the whole sums in fp32."""
    sums: gl.tuple = ()
    for band in gl.static_range(len(acc)):
        even, odd = _as_floats(halves[band])
        sums += (acc[band] + _as_band(even, odd, acc[band]),)
    return sums


@gluon.jit
def split_off_halves(sums: gl.tuple) -> gl.tuple:
    """Splits fp32 sums exactly into what stays in the accumulator, and totals of 16 bits."""
    acc: gl.tuple = ()
    halves: gl.tuple = ()
    for band in gl.static_range(len(sums)):
        even, odd = _pairs(sums[band].to(gl.int32, bitcast=True))
        halves += (ptx.prmt(even, odd, 0x7632),)
        even, odd = _as_floats(halves[band])
        acc += (sums[band] - _as_band(even, odd, sums[band]),)
    return acc, halves
