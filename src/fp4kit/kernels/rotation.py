"""`fp4kit.reference.rotation` in Triton, to the same bits."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import codecs
from fp4kit.kernels.codecs import FP32_MAX


@triton.jit
def _butterflies(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE)
    # Triton has no shuffle. An integer sum less its own term compiles to one, or within a thread to nothing.
    bits = codecs.bits_of(pairs)
    partners = codecs.from_bits(tl.sum(bits, 2, keep_dims=True) - bits)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.fma(pairs, signs, partners).reshape(x.shape)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """fp32 [rows, columns]. A size of None leaves it as it is."""
    if SIZE is not None:
        x *= 1 / SIZE
        for stage in tl.static_range(7):
            if (1 << stage) < SIZE:
                x = _butterflies(x, 1 << stage)
        x = tl.fma(x, 0.0, tl.clamp(x * SIZE**0.5, -FP32_MAX, FP32_MAX))
    return x
