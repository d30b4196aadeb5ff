"""The formats in Triton: element and scale codecs, the Hadamard rotation and the scale rules.

This mirrors `core/formats.py` and `reference/quantization.py`, which explains the rules. A fixed scale rule
gives the reference's exact bytes, because every division here is correctly rounded and no multiply feeds an
add that the compiler could fuse.

Narrow types are converted with integer arithmetic. That works on GPUs with no FP8 type, and in Triton's
interpreter, whose own bf16 and E4M3 conversions round wrongly.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.core import formats
from fp4kit.reference import quantization

# Options for every launch. Triton 3.10 changes this default, and 3.9 warns about it.
OPTIONS = {"enable_fp_fusion": True}

E2M1_MAX = tl.constexpr(formats.E2M1_MAX)
E4M3_MAX = tl.constexpr(formats.E4M3_MAX)
E4M3_MIN = tl.constexpr(formats.E4M3_MIN)
FP32_MAX = tl.constexpr(formats.FP32_MAX)
FP32_INFINITY_BITS = tl.constexpr(0x7F800000)
FP32_NAN_BITS = tl.constexpr(0x7FC00000)

# Divides by its last operand, and leaves the other three bytes of the register unchanged.
_CDNA4_CONVERT = tl.constexpr("v_cvt_scalef32_pk_fp4_f32 $0, $1, $2, 1.0")
# The first source operand goes to the high nibble.
_BLACKWELL_CONVERT = tl.constexpr("{ .reg .b8 b; cvt.rn.satfinite.e2m1x2.f32 b, $2, $1; cvt.u32.u8 $0, b; }")


@triton.jit
def bits_of(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(value: tl.tensor) -> tl.tensor:
    """Returns an integer that sorts like |value|, with infinity and then NaN last."""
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
    """Returns the bits of a power of two whose fp32 ulp is the small float's step at this magnitude."""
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
def nearest_unbounded(value: tl.tensor, MANTISSA_BITS: tl.constexpr, min_normal: tl.tensor) -> tl.tensor:
    """Rounds to a small float's grid without saturating. The 1.5 keeps either sign in one binade."""
    ADDEND: tl.constexpr = 1.5 * 2.0 ** (23 - MANTISSA_BITS)
    binade = tl.maximum(from_bits(bits_of(value) & 0x7F800000), min_normal)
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
def encode_e2m1x2(ratios: tl.tensor, FP4_CVT: tl.constexpr) -> tl.tensor:
    """Encodes [rows, columns] as two codes per byte, with the named hardware's FP4 `cvt`, if any."""
    even, odd = tl.split(ratios.reshape(ratios.shape[0], ratios.shape[1] // 2, 2))
    if FP4_CVT == "cdna4":
        pairs = tl.inline_asm_elementwise(_CDNA4_CONVERT, "=v,v,v", [even, odd], tl.int32, True, 1)
    elif FP4_CVT == "blackwell":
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
def encode_correction(error: tl.tensor) -> tl.tensor:
    return _encode(tl.minimum(tl.abs(error), E4M3_MAX), 3, -6) | tl.where(error < 0, 0x80, 0)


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
    """Multiplies fp32 [rows, columns] by one fp32 factor per block, [rows, blocks]."""
    ROWS: tl.constexpr = elements.shape[0]
    COLUMNS: tl.constexpr = elements.shape[1]
    BLOCKS: tl.constexpr = factors.shape[1]
    blocks = elements.reshape(ROWS, BLOCKS, COLUMNS // BLOCKS)
    return (blocks * factors[:, :, None]).reshape(ROWS, COLUMNS)


# --- Rotation


@triton.jit
def _butterflies(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = x.reshape(x.shape[0], x.shape[1] // (2 * STRIDE), 2, STRIDE)
    # Triton has no shuffle. An integer sum minus one term compiles to one, or within a thread to nothing.
    bits = bits_of(pairs)
    partners = from_bits(tl.sum(bits, 2, keep_dims=True) - bits)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, None, :, None]
    return tl.fma(pairs, signs, partners).reshape(x.shape)


@triton.jit
def rotate(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Applies the block Hadamard rotation to fp32 [rows, columns]. A SIZE of None does nothing."""
    if SIZE is not None:
        x *= 1 / SIZE
        for stage in tl.static_range(7):
            if (1 << stage) < SIZE:
                x = _butterflies(x, 1 << stage)
        x = tl.fma(x, 0.0, tl.clamp(x * SIZE**0.5, -FP32_MAX, FP32_MAX))
    return x


# --- Scale rules


FP32_MIN_NORMAL = tl.constexpr(formats.FP32_MIN_NORMAL)
E4M3_ONE_BYTE = tl.constexpr(formats.E4M3_ONE_BYTE)
E8M0_MAX_FINITE_BYTE = tl.constexpr(formats.E8M0_MAX_FINITE_BYTE)
E4M3_LAST_UNHALVABLE_BYTE = tl.constexpr(quantization.E4M3_LAST_UNHALVABLE_BYTE)
SEARCH_MIN_AMAX = tl.constexpr(quantization.SEARCH_MIN_AMAX)


@triton.constexpr_function
def _mantissa_carry(rule: str) -> int:
    return quantization.MANTISSA_CARRY[rule]


@triton.constexpr_function
def _amax_over_global_scale(rule: str) -> float:
    return quantization.AMAX_OVER_GLOBAL_SCALE[rule]


@triton.jit
def global_scale_for(amax: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    scale = tl.maximum(tl.div_rn(amax, _amax_over_global_scale(RULE)), FP32_MIN_NORMAL)
    return tl.where(bits_of(amax) == 0, 1.0, scale)


@triton.jit
def power_of_two(amax: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    exponent = (bits_of(amax) + _mantissa_carry(RULE)) >> 23
    return tl.minimum(tl.maximum(exponent - 2, 0), E8M0_MAX_FINITE_BYTE)


@triton.jit
def _fitting(amax: tl.tensor, TOP: tl.constexpr, global_scale: tl.tensor) -> tl.tensor:
    return encode_e4m3(tl.div_rn(amax, global_scale * TOP))


@triton.jit
def _in_units_of(magnitudes: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(magnitudes, scale), 2.0**32)


@triton.jit
def _squared_error(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # The reciprocal can only misround a tie, where both neighbours have the same error.
    error = round_to_e2m1(values * (1.0 / scale)) * scale - values
    return tl.sum(error * error, 2, keep_dims=True)


@triton.jit
def _better_of(
    magnitudes: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    global_scale: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    unit = decode_scale(first, FORMAT)
    values = _in_units_of(magnitudes, unit * global_scale)
    first_error = _squared_error(values, 1.0)
    second_error = _squared_error(values, tl.div_rn(decode_scale(second, FORMAT), unit))
    return tl.where(second_error < first_error, second, first)


@triton.jit
def _search(
    magnitudes: tl.tensor, largest: tl.tensor, global_scale: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Tries a fixed number of scales, from `largest` down, so that a warp's lanes do not diverge.

    Doubling a scale adds at most a quarter of its square to each other element's error. The amax gains more
    than that once it exceeds 8 scales in a block of 16, or 9 in a block of 32. The range from 3.5 scales to
    there is two E8M0 bytes, or twelve E4M3 bytes, or all fifteen unhalvable ones.
    """
    CANDIDATES: tl.constexpr = 2 if FORMAT.scale_type == "e8m0" else E4M3_LAST_UNHALVABLE_BYTE
    unit = decode_scale(largest, FORMAT)
    values = _in_units_of(magnitudes, unit * global_scale)
    best, min_error = largest, _squared_error(values, 1.0)
    for step in range(1, CANDIDATES):
        candidate = tl.maximum(largest - step, 0)
        error = _squared_error(values, tl.div_rn(decode_scale(candidate, FORMAT), unit))
        best = tl.where(error < min_error, candidate, best)
        min_error = tl.minimum(error, min_error)
    return best


@triton.jit
def _choose_scales(
    magnitudes: tl.tensor,
    amax: tl.tensor,
    global_scale: tl.tensor,
    FORMAT: tl.constexpr,
    RULE: tl.constexpr,
) -> tl.tensor:
    if FORMAT.scale_type == "e8m0":
        if RULE == "search":
            scales = _search(magnitudes, power_of_two(amax, "even"), global_scale, FORMAT)
        else:
            scales = power_of_two(amax, RULE)
    else:
        if RULE == "search":
            largest = _fitting(amax, SEARCH_MIN_AMAX, global_scale)
            largest = tl.maximum(largest, E4M3_LAST_UNHALVABLE_BYTE)
            scales = _search(magnitudes, largest, global_scale, FORMAT)
        elif RULE == "four_over_six":
            six, four = _fitting(amax, E2M1_MAX, global_scale), _fitting(amax, 4.0, global_scale)
            scales = _better_of(magnitudes, six, four, global_scale, FORMAT)
        else:
            scales = _fitting(amax, E2M1_MAX, global_scale)
        scales = tl.where(amax == 0, E4M3_ONE_BYTE, scales)
    return scales


@triton.jit
def block_scales(
    blocks: tl.tensor, global_scale: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr
) -> tl.tuple:
    """Returns the scale byte and the amax of each fp32 block [rows, blocks, block]."""
    amax_bits = tl.max(magnitude_bits(blocks), 2, keep_dims=True)
    finite = amax_bits < FP32_INFINITY_BITS
    amax = tl.where(finite, from_bits(amax_bits), 0.0)
    scales = _choose_scales(tl.abs(blocks), amax, global_scale, FORMAT, RULE)
    return tl.where(finite, scales, FORMAT.nan_scale_byte), amax


@triton.jit
def scaled_values(x: tl.tensor, row_scales: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr) -> tl.tuple:
    """Chooses scale bytes for fp32 [rows, columns], and returns x divided by its scales, and the bytes.

    `row_scales` are the global scales [rows]. A block with a NaN scale gives zeros.
    """
    blocks = x.reshape(x.shape[0], x.shape[1] // FORMAT.block_size, FORMAT.block_size)
    global_scale = row_scales[:, None, None]
    scales, _ = block_scales(blocks, global_scale, FORMAT, RULE)
    if FORMAT.scale_type == "e8m0":
        # The reciprocal of a power of two is exact.
        ratios = blocks * decode_scale(254 - scales, FORMAT)
    else:
        ratios = tl.div_rn(blocks, decode_scale(scales, FORMAT) * global_scale)
    ratios = tl.where(scales == FORMAT.nan_scale_byte, 0.0, ratios)
    return ratios.reshape(x.shape), scales.reshape(blocks.shape[0], blocks.shape[1])
