"""`fp4kit.formats` in Triton.

Narrow types are converted with integer arithmetic. That works on cards with no FP8 type, and in
Triton's interpreter, whose own bf16 and E4M3 conversions round wrongly.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit import formats

# Launch options. Triton 3.10 changes this default, and 3.9 warns about it.
OPTIONS = {"enable_fp_fusion": True}

E2M1_MAX = tl.constexpr(formats.E2M1_MAX)
E4M3_MAX = tl.constexpr(formats.E4M3_MAX)
E4M3_MIN = tl.constexpr(formats.E4M3_MIN)
FP32_MAX = tl.constexpr(formats.FP32_MAX)
FP32_INFINITY_BITS = tl.constexpr(0x7F800000)
FP32_NAN_BITS = tl.constexpr(0x7FC00000)

# It divides by its last operand, and leaves the register's other three bytes as they were.
_CDNA4_CONVERT = tl.constexpr("v_cvt_scalef32_pk_fp4_f32 $0, $1, $2, 1.0")
# Its first operand goes to the high four bits.
_BLACKWELL_CONVERT = tl.constexpr("{ .reg .b8 b; cvt.rn.satfinite.e2m1x2.f32 b, $2, $1; cvt.u32.u8 $0, b; }")


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Orders as the magnitude does, with infinity and then NaN last."""
    return bits_of(value) & 0x7FFFFFFF


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    if value.dtype == tl.bfloat16:
        return from_bits(value.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return value.to(tl.float32)


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to nearest, ties to even."""
    if DTYPE == tl.bfloat16:
        bits = tl.where(magnitude_bits(value) > FP32_INFINITY_BITS, FP32_NAN_BITS, bits_of(value))
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        return value.to(DTYPE)


@triton.jit
def saturate(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Clamps to the limit either side of zero, and lets NaN through."""
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))


@triton.jit
def _rounding_addend(
    magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr
) -> tl.tensor:
    """The bits of a power of two whose fp32 ulp is the small float's step at this magnitude."""
    binade = tl.maximum(bits_of(magnitude) & 0x7F800000, (127 + MIN_EXPONENT) << 23)
    return binade + ((23 - MANTISSA_BITS) << 23)


@triton.jit
def _encode(magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, MIN_EXPONENT: tl.constexpr) -> tl.tensor:
    addend = _rounding_addend(magnitude, MANTISSA_BITS, MIN_EXPONENT)
    steps = bits_of(magnitude + from_bits(addend)) - addend
    binades = (addend >> 23) - (127 + MIN_EXPONENT + 23 - MANTISSA_BITS)
    return steps + (binades << MANTISSA_BITS)


@triton.jit
def round_to_e2m1(magnitude: tl.tensor) -> tl.tensor:
    magnitude = tl.minimum(magnitude, E2M1_MAX)
    addend = from_bits(_rounding_addend(magnitude, 1, 0))
    return (magnitude + addend) - addend


@triton.jit
def nearest_unbounded(value: tl.tensor, MANTISSA_BITS: tl.constexpr, least_normal: tl.tensor) -> tl.tensor:
    """Rounds to a small float's grid, with no top. Sums of either sign stay in the addend's binade."""
    ADDEND: tl.constexpr = 1.5 * 2.0 ** (23 - MANTISSA_BITS)
    binade = tl.maximum(from_bits(bits_of(value) & 0x7F800000), least_normal)
    return tl.fma(binade, -ADDEND, tl.fma(binade, ADDEND, value))


@triton.jit
def nearest_e2m1(value: tl.tensor) -> tl.tensor:
    return nearest_unbounded(tl.clamp(value, -E2M1_MAX, E2M1_MAX), 1, 1.0)


@triton.jit
def nearest_e4m3(value: tl.tensor) -> tl.tensor:
    return nearest_unbounded(tl.clamp(value, -E4M3_MAX, E4M3_MAX), 3, 2.0**-6)


@triton.jit
def encode_e2m1(value: tl.tensor) -> tl.tensor:
    return _encode(tl.minimum(tl.abs(value), E2M1_MAX), 1, 0) | tl.where(value < 0, 8, 0)


@triton.jit
def encode_pairs(ratios: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    """[rows, columns] to bytes of two codes, through the FP4 converts of the hardware named, if any."""
    even, odd = tl.split(ratios.reshape(ratios.shape[0], ratios.shape[1] // 2, 2))
    if CONVERTS == "cdna4":
        pairs = tl.inline_asm_elementwise(_CDNA4_CONVERT, "=v,v,v", [even, odd], tl.int32, True, 1)
    elif CONVERTS == "blackwell":
        pairs = tl.inline_asm_elementwise(_BLACKWELL_CONVERT, "=r,f,f", [even, odd], tl.int32, True, 1)
    else:
        pairs = encode_e2m1(even) | encode_e2m1(odd) << 4
    return pairs.to(tl.uint8)


@triton.jit
def decode_e2m1(code: tl.tensor) -> tl.tensor:
    # An fp32 whose bits 31 and 24..22 hold a code equals its value times 2^-126.
    return from_bits((code & 8) << 28 | (code & 7) << 22) * 2.0**126


@triton.jit
def encode_e4m3(scale: tl.tensor) -> tl.tensor:
    return _encode(tl.minimum(tl.maximum(scale, E4M3_MIN), E4M3_MAX), 3, -6)


@triton.jit
def encode_correction(miss: tl.tensor) -> tl.tensor:
    return _encode(tl.minimum(tl.abs(miss), E4M3_MAX), 3, -6) | tl.where(miss < 0, 0x80, 0)


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    bits = (byte & 0x80) << 24 | (byte & 0x7F) << 20
    return from_bits(tl.where((byte & 0x7F) == 0x7F, FP32_NAN_BITS, bits)) * 2.0**120


@triton.jit
def decode_scale(byte: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.scale_type == "e8m0":
        # Byte 0 is 2^-127, which is subnormal in fp32.
        return from_bits(tl.where(byte == 0xFF, FP32_NAN_BITS, tl.maximum(byte << 23, 1 << 22)))
    else:
        return decode_e4m3(byte)


@triton.jit
def apply_scales(elements: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """fp32 [rows, columns] times one fp32 factor for each block, [rows, blocks]."""
    ROWS: tl.constexpr = elements.shape[0]
    COLUMNS: tl.constexpr = elements.shape[1]
    BLOCKS: tl.constexpr = factors.shape[1]
    blocks = elements.reshape(ROWS, BLOCKS, COLUMNS // BLOCKS)
    return (blocks * factors[:, :, None]).reshape(ROWS, COLUMNS)
