"""Dequantises code words and scale bytes to MMA A fragments, exactly, without leaving registers.

Masking a code into a 16-bit float's sign and lowest exponent bits gives its value times 2^-126 in bf16, or
2^-14 in fp16. Each block's factor undoes that and applies the scale. A power of two that would overflow the
factor is left for the epilogue, which applies it in fp32:

    NVFP4   fragment = code * scale * 2^-8                     every positive E4M3 scale fits both types
    MXFP4   fragment = code * scale * 2^(128 - row_max_exp)    row_max_exp is the row's largest scale byte
    FP8     fragment = code                                    its scales are fp32, and multiply the sums

A "pair" is two 16-bit floats in an int32. In a pair of factors, the low half is for row r of a strip and the
high half for row r + 8. `core/layouts.py` shows where each code's bits are.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core import packed
from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.config import Tile
from fp4kit.kernels.fragment.indexing import indices, weight_row
from fp4kit.kernels.fragment.ptx import HALVES, SIGNS

BF16_UNSHIFTED_BYTE = gl.constexpr(packed.BF16_UNSHIFTED_BYTE)
FIVE_BITS = gl.constexpr(0x001F001F)
SIGNS_BY_3 = gl.constexpr(0x00040004)
# The bits of a pair that hold two E2M1 codes, or two E4M3 bytes.
BF16_CODES = gl.constexpr(0x81C081C0 - (1 << 32))
FP16_CODES = gl.constexpr(0x8E008E00 - (1 << 32))
BF16_E4M3 = gl.constexpr(0x87F087F0 - (1 << 32))
FP16_E4M3 = gl.constexpr(0xBF80BF80 - (1 << 32))
BF16_TWO_TO_126 = gl.constexpr(0x7E807E80)
BF16_TWO_TO_MINUS_127 = gl.constexpr(0x00400040)


class Weight(NamedTuple):
    """A weight's per-row data, and its number of rows. An FP8 weight's scales are its global scale."""

    row_exponents: gl.tensor
    global_scale: gl.tensor
    global_scale_stride: gl.tensor
    rows: gl.tensor


@gluon.constexpr_function
def word_layout(tile: Tile) -> gl.BlockedLayout:
    """Returns the layout [warps_k, strips, 8 r, 4 c, 1], in which each lane has one word of a fragment."""
    return gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 8, 4, 1], [*tile.warp_grid, 1, 1, 1], [4, 3, 2, 1, 0])


# --- Scales to factors


@gluon.jit
def max_exponent(row_exponent: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns a row's `row_max_exp`. bf16 has the range to leave a row unshifted unless a scale exceeds 2."""
    exponent = row_exponent.to(gl.int32)
    return gl.maximum(exponent, BF16_UNSHIFTED_BYTE) if DTYPE == gl.bfloat16 else exponent


@gluon.jit
def load_row_max_exp(
    weight: Weight, first_n: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """Loads `row_max_exp` for a tile's rows, paired as factors are. NVFP4 needs it only for FP8."""
    if (FORMAT.scale_type == "e8m0" or TILE.is_fp8) and TILE.layout == "fragment":
        in_tile = indices(TILE.strips, 1, word_layout(TILE)) * 16 + indices(8, 2, word_layout(TILE))
        rows = weight_row(first_n, in_tile, weight.rows, TILE)
        upper = max_exponent(gl.load(weight.row_exponents + gl.minimum(rows, weight.rows - 1)), DTYPE)
        lower = max_exponent(gl.load(weight.row_exponents + gl.minimum(rows + 8, weight.rows - 1)), DTYPE)
        return upper | lower << 16
    else:
        return gl.to_tensor(0)


@gluon.jit
def _e8m0_factors(
    scales: gl.tensor, BYTE: gl.constexpr, row_max_exp: gl.tensor, DTYPE: gl.constexpr
) -> gl.tensor:
    """Returns a pair of factors, shifted so that `row_max_exp` becomes the dtype's largest exponent."""
    # An all-zero block may have any scale byte. Each `min` keeps its factor finite.
    if DTYPE == gl.bfloat16:
        exponents = ptx.min_f16x2(ptx.prmt(scales, 0, 0x4240 + BYTE * 0x0101), row_max_exp)
        return exponents * (1 << 7) + (254 * HALVES - row_max_exp) * (1 << 7)
    else:
        # fp16 exponents have five bits, so they add modulo 32, and carry into the sign.
        shifts = (((256 + 30) * HALVES - row_max_exp) & FIVE_BITS) << 10
        factors = (scales & (FIVE_BITS << 8 * BYTE)) * (1 << (10 - 8 * BYTE)) + shifts
        return ptx.min_f16x2(ptx.abs_f16x2(factors), (30 << 10) * HALVES)


@gluon.jit
def _e4m3_factors(scales: gl.tensor, byte: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns a pair of factors. Masking reads subnormal scales too, and multiplying then fixes the bias."""
    if DTYPE == gl.bfloat16:
        biased = ptx.rotate_right(scales, 32 - 4 + 8 * byte) & 0x07F007F0  # scale * 2^-120
        TWO_TO_119: gl.constexpr = 0x7B007B00
        return ptx.mul_x2(ptx.mul_x2(biased, TWO_TO_119, DTYPE), TWO_TO_119, DTYPE)
    else:
        biased = ptx.rotate_right(scales, 32 - 7 + 8 * byte) & 0x3F803F80  # scale * 2^-8
        TWO_TO_14: gl.constexpr = 0x74007400
        return ptx.mul_x2(biased, TWO_TO_14, DTYPE)


@gluon.jit
def chunk_factors(
    scales: gl.tensor, row_max_exp: gl.tensor, c: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tuple:
    """Returns a pair of factors for each of a chunk's four fragments, from lane c's scale word."""
    if FORMAT.scale_type == "e8m0":
        left = _e8m0_factors(scales, 0, row_max_exp, DTYPE)
        right = _e8m0_factors(scales, 1, row_max_exp, DTYPE)
        return left, left, right, right
    else:
        # A row's four lanes need the same four pairs, so each computes one and shares it.
        own = _e4m3_factors(scales, c % 2, DTYPE)
        return (
            ptx.shfl_idx_quad(own, 0),
            ptx.shfl_idx_quad(own, 1),
            ptx.shfl_idx_quad(own, 2),
            ptx.shfl_idx_quad(own, 3),
        )


@gluon.jit
def aiter_factors(scales: gl.tensor) -> gl.tensor:
    """Converts a pair of E8M0 bytes to bf16. Byte 0 is subnormal, and 255 becomes NaN as infinity times 0.

    Scales in aiter's layout have not been scanned, so they keep their true values and any byte is correct.
    """
    factors = ptx.max_bf16x2(scales << 7, BF16_TWO_TO_MINUS_127)
    return ptx.fma_bf16x2(factors, 0, factors)


# --- Codes to fragments


@gluon.jit
def _code_pairs(word: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """Returns a word's four pairs of codes, each masked into DTYPE's bits."""
    by_3, left_over = ptx.rotate_right(word, 3), word & 0x001B001B
    # Each multiply-add moves pair 3's bits into place through its carries. A search found the constants.
    if DTYPE == gl.bfloat16:
        placed = word, by_3, ptx.rotate_right(word, 6), left_over * 0x6010 + 0x6020 * HALVES
    else:
        # fp16 needs a magnitude three bits nearer its sign. One merge does that for both pairs 1 and 2.
        first = ptx.lop3_select(SIGNS, word, word << 3)
        merged = ptx.lop3_select(SIGNS | SIGNS_BY_3, by_3, word)
        placed = first, merged, ptx.rotate_right(merged, 3), left_over * 0x607C + 0x6170 * HALVES
    MASK: gl.constexpr = BF16_CODES if DTYPE == gl.bfloat16 else FP16_CODES
    return placed[0] & MASK, placed[1] & MASK, placed[2] & MASK, placed[3] & MASK


@gluon.jit
def aiter_code_pairs(word: gl.tensor) -> gl.tuple:
    """Returns four pairs of bf16 values. Each half of the word has two codes of row r, then two of r + 8."""
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        # One multiplication leaves a copy of the code at bit 6, for its magnitude, and at 12, for its sign.
        shift = pair // 2 * 4
        placed = ((word >> pair % 2 * 8) & 0x000F000F << shift) * (0x1040 >> shift)
        pairs += (ptx.mul_x2(placed & BF16_CODES, BF16_TWO_TO_126, gl.bfloat16),)
    return pairs


@gluon.jit
def as_tensor(pairs: gl.tuple) -> gl.tensor:
    """Views each lane's four registers, unpacked, as the tensor [warps_k, rows, columns] that they form."""
    left, right = gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3])
    # warp_k, strip, r, c, 1, element, row half, column half  ->  warp_k | row | column
    weights = gl.join(left, right).permute(0, 1, 6, 2, 4, 7, 3, 5)
    return weights.reshape(weights.shape[0], weights.shape[1] * 16, 8 * weights.shape[7])


@gluon.jit
def fragment(words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Dequantises words and factors in `word_layout` to weights [warps_k, rows, 16]."""
    codes = aiter_code_pairs(words) if LAYOUT == "aiter" else _code_pairs(words, DTYPE)
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        pairs += (ptx.mul_x2_by_half(codes[pair], factors, pair % 2, DTYPE),)
    return as_tensor([ptx.unpack_x2(each, DTYPE) for each in pairs])


@gluon.jit
def _e4m3_pair(word: gl.tensor, COLUMN_HALF: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Returns two E4M3 bytes times 2^-120 in bf16 or 2^-8 in fp16. Sign extension carries the sign."""
    extended = ptx.prmt(word, 0, 0x9180 + COLUMN_HALF * 0x2222)
    return (extended << 4) & BF16_E4M3 if DTYPE == gl.bfloat16 else (extended << 7) & FP16_E4M3


@gluon.jit
def widen_e4m3(word: gl.tensor, HALF: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Converts the two E4M3 bytes in one half of a word to a pair. This outruns the `cvt` instructions."""
    # 2^120 in bf16, or 2^8 in fp16.
    FACTOR: gl.constexpr = 0x7B807B80 if DTYPE == gl.bfloat16 else 0x5C005C00
    return ptx.mul_x2(_e4m3_pair(word, HALF, DTYPE), FACTOR, DTYPE)


@gluon.jit
def corrected_fragment(words: gl.tuple, factors: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Dequantises a word of codes plus the corrections of rows r and r + 8. Each sum is rounded once."""
    # In either dtype, a masked correction is 2^6 larger than a masked code of the same value.
    TWO_TO_MINUS_6: gl.constexpr = 0x3C803C80 if DTYPE == gl.bfloat16 else 0x24002400
    codes, fine_factors = _code_pairs(words[0], DTYPE), ptx.mul_x2(factors, TWO_TO_MINUS_6, DTYPE)
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        coarse = ptx.mul_x2_by_half(codes[pair], factors, pair % 2, DTYPE)
        fine = _e4m3_pair(words[1 + pair % 2], pair // 2, DTYPE)
        pairs += (ptx.fma_x2_by_half(fine, fine_factors, pair % 2, coarse, DTYPE),)
    return as_tensor([ptx.unpack_x2(each, DTYPE) for each in pairs])


@gluon.jit
def tile_fragment(words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Dequantises one fragment of whichever kind of weight the tile reads."""
    if TILE.has_corrections:
        return corrected_fragment(words, factors, DTYPE)
    elif TILE.is_w8a16:
        return as_tensor([ptx.unpack_x2(widen_e4m3(word, 0, DTYPE), DTYPE) for word in words])
    else:
        return fragment(words, factors, DTYPE, gl.constexpr(TILE.layout))


# --- Shared memory to registers
# Each function returns a lane's four code words for one chunk, and their four pairs of factors.


@gluon.jit
def read_chunks(
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    row_max_exp: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """Reads the fragment layout. `chunks` [warps_k, strips] indexes the chunks within the stage."""
    LAYOUT: gl.constexpr = chunks.type.layout
    SCALE_WORDS: gl.constexpr = 32 // FORMAT.block_size
    c = indices(4, 3, LAYOUT)
    lanes = (chunks * 8 + indices(8, 2, LAYOUT)) * 4 + c
    words = ptx.ld_shared_v4(codes + lanes * 16)
    scale_words = ptx.ld_shared_b32(scales + lanes * SCALE_WORDS // 4 * 4)
    return words, chunk_factors(scale_words, row_max_exp, c, FORMAT, DTYPE)


@gluon.jit
def read_corrected_chunks(
    codes: gl.tensor,
    corrections: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """Reads a weight with corrections. Each word becomes the three that `corrected_fragment` takes."""
    LAYOUT: gl.constexpr = chunks.type.layout
    words, factors = read_chunks(codes, scales, chunks, None, FORMAT, DTYPE)
    address = corrections + ((chunks * 16 + indices(8, 2, LAYOUT)) * 4 + indices(4, 3, LAYOUT)) * 16
    upper, lower = ptx.ld_shared_v4(address), ptx.ld_shared_v4(address + 512)
    triples: gl.tuple = ()
    for index in gl.static_range(4):
        triples += ((words[index], upper[index], lower[index]),)
    return triples, factors


@gluon.jit
def read_e4m3_chunks(
    codes: gl.tensor, strips: gl.tensor, CHUNK: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    """Reads an FP8 weight from rows of WIDTH bytes with TMA's swizzle. Each word is four pairs of codes."""
    LAYOUT: gl.constexpr = strips.type.layout
    row = (strips * 16 + indices(8, 2, LAYOUT)) * WIDTH
    first = codes + row + (row >> 3 & (WIDTH - 16)) + 2 * indices(4, 3, LAYOUT)
    words: gl.tuple = ()
    for index in gl.static_range(4):
        upper = first ^ (CHUNK * 64 + index * 16)
        lower = upper + 8 * WIDTH
        words += ([ptx.ld_shared_u16(address) for address in (upper, lower, upper + 8, lower + 8)],)
    return words, (gl.to_tensor(0),) * 4


@gluon.jit
def read_aiter_chunks(
    codes: gl.tensor, scales: gl.tensor, strip: gl.tensor, chunk: gl.tensor, is_within_k: gl.tensor
) -> gl.tuple:
    """Reads MXFP4 in aiter's layout, whose chunks lie where the fragment layout's do.

    A lane gets eight adjacent columns of each block, so x must be reordered to match. `codes` is the chunk's
    address, and `scales` that of the 128 bytes that include its scales. `strip` and `chunk` count from the
    start of the matrix.
    """
    LAYOUT: gl.constexpr = codes.type.layout
    r = indices(8, 2, LAYOUT)
    rows = ptx.ldmatrix_x4(codes + (r * 4 + indices(4, 3, LAYOUT)) * 16)
    own = scales + r * 4 + (chunk & 2) + (strip & 1)
    words: gl.tuple = ()
    factors: gl.tuple = ()
    for block in gl.static_range(2):
        upper, lower = rows[2 * block], rows[2 * block + 1]
        words += (ptx.prmt(upper, lower, 0x6240), ptx.prmt(upper, lower, 0x7351))
        scale_pair = ptx.ld_shared_u8(own + block * 64) + (ptx.ld_shared_u8(own + block * 64 + 32) << 16)
        # The padding may hold NaN, which zeros in x would not cancel.
        pair = aiter_factors(gl.where(is_within_k, scale_pair, 0))
        factors += (pair, pair)
    return words, factors
