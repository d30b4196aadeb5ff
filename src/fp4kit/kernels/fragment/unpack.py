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

from fp4kit.core import packed
from fp4kit.kernels.fragment import aiter, alu, ptx
from fp4kit.kernels.fragment.alu import BF16_CODES, HALVES, SIGNS
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.operands import Weight
from fp4kit.kernels.fragment.settings import Tile

BF16_UNSHIFTED_BYTE = gl.constexpr(packed.BF16_UNSHIFTED_BYTE)
FIVE_BITS = gl.constexpr(0x001F001F)
SIGNS_BY_3 = gl.constexpr(0x00040004)
FP16_CODES = gl.constexpr(0x8E008E00 - (1 << 32))
BF16_E4M3 = gl.constexpr(0x87F087F0 - (1 << 32))
FP16_E4M3 = gl.constexpr(0xBF80BF80 - (1 << 32))


@gluon.jit
def top_exponent(row_exponent: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """bf16 has the range to leave a row at its true size, unless a scale above 2 forbids it."""
    top = row_exponent.to(gl.int32)
    return gl.maximum(top, BF16_UNSHIFTED_BYTE) if DTYPE == gl.bfloat16 else top


@gluon.constexpr_function
def word_layout(tile: Tile) -> gl.BlockedLayout:
    """[slices, strips, 8 r, 4 c, 1]: the words of one operand."""
    return gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 8, 4, 1], [*tile.warp_grid, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.jit
def load_tops(
    weight: Weight, first_n: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """MXFP4's top exponents for a tile's rows, paired as factors are."""
    if FORMAT.scale_type == "e8m0" and TILE.layout == "fragment":
        rows = first_n + indices(TILE.strips, 1, word_layout(TILE)) * 16 + indices(8, 2, word_layout(TILE))
        upper = top_exponent(gl.load(weight.row_exponents + gl.minimum(rows, weight.rows - 1)), DTYPE)
        lower = top_exponent(gl.load(weight.row_exponents + gl.minimum(rows + 8, weight.rows - 1)), DTYPE)
        return upper | lower << 16
    else:
        return gl.to_tensor(0)


@gluon.jit
def e8m0_factors(scales: gl.tensor, BYTE: gl.constexpr, tops: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Moves each exponent so that the row's top one becomes the type's largest."""
    # An all-zero block may have any scale byte. Each `min` sees that its factor is still finite.
    if DTYPE == gl.bfloat16:
        exponents = alu.min_of_halves(alu.pick_bytes(scales, 0, 0x4240 + BYTE * 0x0101), tops)
        return exponents * (1 << 7) + (254 * HALVES - tops) * (1 << 7)
    else:
        # Exponents have five bits, so they add modulo 32, and carry into the sign.
        shifts = (((256 + 30) * HALVES - tops) & FIVE_BITS) << 10
        factors = (scales & (FIVE_BITS << 8 * BYTE)) * (1 << (10 - 8 * BYTE)) + shifts
        return alu.min_of_halves(alu.abs_of_halves(factors), (30 << 10) * HALVES)


@gluon.jit
def e4m3_factors(scales: gl.tensor, byte: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The same masking trick, which reads subnormal scales too, then multiplications to undo its bias."""
    if DTYPE == gl.bfloat16:
        biased = alu.rotate_right(scales, 32 - 4 + 8 * byte) & 0x07F007F0  # scale * 2^-120
        TWO_TO_119: gl.constexpr = 0x7B007B00
        return alu.multiply_pairs(alu.multiply_pairs(biased, TWO_TO_119, DTYPE), TWO_TO_119, DTYPE)
    else:
        biased = alu.rotate_right(scales, 32 - 7 + 8 * byte) & 0x3F803F80  # scale * 2^-8
        TWO_TO_14: gl.constexpr = 0x74007400
        return alu.multiply_pairs(biased, TWO_TO_14, DTYPE)


@gluon.jit
def _code_pairs(word: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """The word's four pairs in place for DTYPE. `layouts/fragment.py` has the diagram."""
    by_3, left_over = alu.rotate_right(word, 3), word & 0x001B001B
    # Each multiply-add takes pair 3's bits home through its carries. A search found the constants.
    if DTYPE == gl.bfloat16:
        placed = word, by_3, alu.rotate_right(word, 6), left_over * 0x6010 + 0x6020 * HALVES
    else:
        # fp16 wants a magnitude three bits nearer its sign. One merge does that for pairs 1 and 2.
        first, merged = alu.select(SIGNS, word, word << 3), alu.select(SIGNS | SIGNS_BY_3, by_3, word)
        placed = first, merged, alu.rotate_right(merged, 3), left_over * 0x607C + 0x6170 * HALVES
    MASK: gl.constexpr = BF16_CODES if DTYPE == gl.bfloat16 else FP16_CODES
    return placed[0] & MASK, placed[1] & MASK, placed[2] & MASK, placed[3] & MASK


@gluon.jit
def _as_weights(pairs: gl.tuple, DTYPE: gl.constexpr) -> gl.tensor:
    """A lane's four pairs as the tensor that they are: [slices, rows, 16]."""
    left = gl.join(alu.elements_of(pairs[0], DTYPE), alu.elements_of(pairs[1], DTYPE))
    right = gl.join(alu.elements_of(pairs[2], DTYPE), alu.elements_of(pairs[3], DTYPE))
    # slice, strip, r, c, step, element, row half, column half  ->  slice | row | column
    weights = gl.join(left, right).permute(0, 1, 6, 2, 4, 7, 3, 5)
    return weights.reshape(weights.shape[0], weights.shape[1] * 16, 16)


@gluon.jit
def operand(words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Words and their factors [slices, strips, 8 r, 4 c, 1] to weights [slices, rows, 16]."""
    codes = aiter.code_pairs(words) if LAYOUT == "aiter" else _code_pairs(words, DTYPE)
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        pairs += (alu.multiply_by_half(codes[pair], factors, pair % 2, DTYPE),)
    return _as_weights(pairs, DTYPE)


@gluon.jit
def _correction_pair(word: gl.tensor, COLUMN_HALF: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Two E4M3 bytes, times 2^-120 in bf16 or 2^-8 in fp16. Once extended, a sign survives the shift."""
    extended = alu.pick_bytes(word, 0, 0x9180 + COLUMN_HALF * 0x2222)
    return (extended << 4) & BF16_E4M3 if DTYPE == gl.bfloat16 else (extended << 7) & FP16_E4M3


@gluon.jit
def corrected_operand(words: gl.tuple, factors: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """From a word of codes, one of corrections for row r, and one for row r + 8. Each sum is rounded once."""
    # In either type, a correction in place is 2^6 larger than a code of its value.
    TWO_TO_MINUS_6: gl.constexpr = 0x3C803C80 if DTYPE == gl.bfloat16 else 0x24002400
    codes, lesser = _code_pairs(words[0], DTYPE), alu.multiply_pairs(factors, TWO_TO_MINUS_6, DTYPE)
    pairs: gl.tuple = ()
    for pair in gl.static_range(4):
        coarse = alu.multiply_by_half(codes[pair], factors, pair % 2, DTYPE)
        fine = _correction_pair(words[1 + pair % 2], pair // 2, DTYPE)
        pairs += (alu.multiply_by_half_and_add(fine, lesser, pair % 2, coarse, DTYPE),)
    return _as_weights(pairs, DTYPE)


@gluon.jit
def tile_operand(words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    if TILE.corrects:
        return corrected_operand(words, factors, DTYPE)
    else:
        return operand(words, factors, DTYPE, gl.constexpr(TILE.layout))


@gluon.jit
def factors_of(
    scales: gl.tensor, tops: gl.tensor, c: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tuple:
    """A pair for each of a chunk's four operands, from the scale word that lane c of a row has read."""
    if FORMAT.scale_type == "e8m0":
        left, right = e8m0_factors(scales, 0, tops, DTYPE), e8m0_factors(scales, 1, tops, DTYPE)
        return left, left, right, right
    else:
        # A row's four lanes need the same four pairs, so each works out one.
        own = e4m3_factors(scales, c % 2, DTYPE)
        return alu.from_lane(own, 0), alu.from_lane(own, 1), alu.from_lane(own, 2), alu.from_lane(own, 3)


@gluon.jit
def read_chunks(
    codes: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    tops: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """Four code words and their factors, for each lane of some chunks [slices, strips] in shared memory."""
    LAYOUT: gl.constexpr = chunks.type.layout
    SCALE_WORDS: gl.constexpr = 32 // FORMAT.block_size
    c = indices(4, 3, LAYOUT)
    lanes = (chunks * 8 + indices(8, 2, LAYOUT)) * 4 + c
    words = ptx.load_four_words(codes + lanes * 16)
    return words, factors_of(ptx.load_word(scales + lanes * SCALE_WORDS // 4 * 4), tops, c, FORMAT, DTYPE)


@gluon.jit
def read_corrected_chunks(
    codes: gl.tensor,
    corrections: gl.tensor,
    scales: gl.tensor,
    chunks: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """The same, with three words in place of each, as `corrected_operand` takes them."""
    LAYOUT: gl.constexpr = chunks.type.layout
    words, factors = read_chunks(codes, scales, chunks, None, FORMAT, DTYPE)
    address = corrections + ((chunks * 16 + indices(8, 2, LAYOUT)) * 4 + indices(4, 3, LAYOUT)) * 16
    upper, lower = ptx.load_four_words(address), ptx.load_four_words(address + 512)
    triples: gl.tuple = ()
    for step in gl.static_range(4):
        triples += ((words[step], upper[step], lower[step]),)
    return triples, factors
