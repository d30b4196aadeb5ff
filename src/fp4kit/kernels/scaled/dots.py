"""Adds one step to the sums [n, m]. The weight is on the left, whose tile may not be narrow."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import codecs

# With 16-bit x, a row's top MXFP4 scale is moved to 4, where fp16 holds it and the least byte is above 0.
TOP_BYTE = tl.constexpr(129)


@triton.jit
def with_codes(
    w: tl.tensor,
    w_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    sums: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    if FORMAT.scale_type == "e4m3":
        w_scales, x_scales = (
            w_scales.to(tl.float8e4nv, bitcast=True),
            x_scales.to(tl.float8e4nv, bitcast=True),
        )
    return tl.dot_scaled(w, w_scales, "e2m1", x.T, x_scales, "e2m1", sums)


@triton.jit
def _decode_nvfp4(w: tl.tensor, scales: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    """To fp16, which holds every code times every scale."""
    if CONVERTS == "blackwell":
        TEXT: tl.constexpr = """{ .reg .b8 pair; .reg .b32 both; cvt.u8.u16 pair, $2;
            cvt.rn.f16x2.e2m1x2 both, pair; mov.b32 {$0, $1}, both; }"""
        even, odd = tl.inline_asm_elementwise(
            TEXT, "=h,=h,h", [w.to(tl.int16)], (tl.float16, tl.float16), True, 1
        )
        elements = tl.join(even, odd)
    else:
        pairs = w.to(tl.int32)
        elements = codecs.decode_e2m1(tl.join(pairs & 0xF, pairs >> 4)).to(tl.float16)
    factors = scales.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return (elements.reshape(w.shape[0], scales.shape[1], 16) * factors[:, :, None]).reshape(
        w.shape[0], 2 * w.shape[1]
    )


@triton.jit
def with_values(
    w: tl.tensor,
    w_scales: tl.tensor,
    tops: tl.tensor,
    x: tl.tensor,
    sums: tl.tensor,
    FORMAT: tl.constexpr,
    CONVERTS: tl.constexpr,
) -> tl.tensor:
    if FORMAT.scale_type == "e4m3":
        return tl.dot(_decode_nvfp4(w, w_scales, CONVERTS).to(tl.float32).to(x.dtype), x.T, sums)
    else:
        # A block of zeros may have any byte.
        shifted = tl.maximum(tl.minimum(w_scales.to(tl.int32) - tops[:, None], 0) + TOP_BYTE, 1).to(tl.uint8)
        X_FORMAT: tl.constexpr = "bf16" if x.dtype == tl.bfloat16 else "fp16"
        return tl.dot_scaled(w, shifted, "e2m1", x.T, None, X_FORMAT, sums, fast_math=True)


@triton.jit
def unshifted(sums: tl.tensor, tops: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return sums * 2.0 ** (127 - TOP_BYTE) * codecs.decode_scale(tops, FORMAT)[:, None]
