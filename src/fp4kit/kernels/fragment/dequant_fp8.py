"""Dequantises code words to E4M3 A fragments for the FP8 tensor cores, by looking the codes up in tables.

A block has only eight magnitudes. Its scale byte selects them from shared memory, already rounded to E4M3,
and `prmt` looks up four codes at once. A row's tables are scaled so that its largest block lies near the top
of E4M3's range, and the epilogue undoes that in fp32:

    NVFP4   fragment = code * scale / 6 * 64^shift             codes 6, 3 and 1.5 stay exact
    MXFP4   fragment = code * scale * 2^(133 - row_max_exp)    exact within 2^14 of the row's largest scale

`reference.round_weight_to_fp8` defines the values. The weight is in the same layout as for `dequant.py`, but
`ldmatrix` gives lane c all four words of the chunk's fragment c, so that two tables serve its 32 codes. A
chunk's columns then reach the MMA in another order, which `act_quant` gives x too:

    column 16c + 8g + 2j + e   is multiplied at position   16j + 4c + 2e + g
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core import packed
from fp4kit.kernels.fragment import config, ptx
from fp4kit.kernels.fragment.indexing import indices

# Multiplying by this copies a number into all four bytes.
BYTES = gl.constexpr(0x01010101)
SIGNS = gl.constexpr(0x80808080 - (1 << 32))
FP16_ONES = gl.constexpr(0x3C003C00)
MAGNITUDES = gl.constexpr((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
TABLES = gl.constexpr(config.TABLE_BYTES // 8)
MAX_EXPONENT = gl.constexpr(packed.FP8_MAX_EXPONENT)
SHIFT_BITS = gl.constexpr(packed.FP8_SHIFT_BITS)

# --- The tables
# Any scale byte selects a valid table, since a block of zeros may have a larger one than `row_max_exp`.
#
#     NVFP4   table 128 * shift + scale byte
#     MXFP4   table 255 - row_max_exp + scale byte


@gluon.jit
def _power_of_two(exponent: gl.tensor) -> gl.tensor:
    return ((exponent + 127) << 23).to(gl.float32, bitcast=True)


@gluon.jit
def fill_tables(tables: gl.tensor, FORMAT: gl.constexpr) -> None:
    """Writes all the tables to this shared address. They are valid after the next barrier."""
    index = gl.arange(0, TABLES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if FORMAT.scale_type == "e8m0":
        scale = _power_of_two(gl.minimum(gl.maximum(index - 255 + MAX_EXPONENT, -127), 127))
    else:
        # As in `dequant.py`, masking reads subnormal scales too, and multiplying then fixes the bias.
        scale = (index % 128 << 20).to(gl.float32, bitcast=True) * 2.0**120
        scale *= _power_of_two(index // 128 * SHIFT_BITS)
    DIVISOR: gl.constexpr = 1 if FORMAT.scale_type == "e8m0" else 6
    values: gl.tuple = ()
    for code in gl.static_range(8):
        values += (scale * (MAGNITUDES[code] / DIVISOR),)
    ptx.st_shared_v2(tables + index * 8, ptx.cvt_e4m3x4(values[:4]), ptx.cvt_e4m3x4(values[4:]), True)


@gluon.jit
def _shift(row_exponent: gl.tensor) -> gl.tensor:
    """Returns how often an NVFP4 row's scales can be multiplied by 64 without passing 448: 0 to 2 times."""
    return (0x7E - row_exponent) // (8 * SHIFT_BITS)


@gluon.jit
def _first_table(row_exponent: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    if FORMAT.scale_type == "e8m0":
        return 255 - gl.maximum(row_exponent, MAX_EXPONENT + 1)
    else:
        return 128 * _shift(row_exponent)


@gluon.jit
def row_tables(tables: gl.tensor, row_max_exp: gl.tensor, FORMAT: gl.constexpr) -> gl.tuple:
    """Returns the addresses of the tables that scale byte 0 selects, in rows r and r + 8."""
    upper, lower = _first_table(row_max_exp & 0xFF, FORMAT), _first_table(row_max_exp >> 16, FORMAT)
    return ptx.opaque(tables + upper * 8), ptx.opaque(tables + lower * 8)


@gluon.jit
def row_scale(row_exponent: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """Returns what a row's fragments must be multiplied by, apart from any global scale."""
    if FORMAT.scale_type == "e8m0":
        return _power_of_two(gl.maximum(row_exponent.to(gl.int32), MAX_EXPONENT + 1) - 127 - MAX_EXPONENT)
    else:
        return 6 * _power_of_two(-SHIFT_BITS * _shift(row_exponent.to(gl.int32)))


# --- Shared memory to registers


@gluon.jit
def swizzle(offset: gl.tensor) -> gl.tensor:
    """Returns where TMA's 128-byte swizzle puts a vector of codes. It spares `ldmatrix` bank conflicts."""
    return offset ^ (offset >> 3 & 0x70)


@gluon.jit
def read_chunks(
    codes: gl.tensor,
    scales: gl.tensor,
    first_chunks: gl.tensor,
    INDEX: gl.constexpr,
    first_tables: gl.tuple,
    FORMAT: gl.constexpr,
) -> gl.tuple:
    """Returns lane c's four words of fragment c, and their tables for rows r and r + 8.

    It reads chunk INDEX after each of the stage's `first_chunks` [warps_k, strips]. `first_tables` is from
    `row_tables`.
    """
    LAYOUT: gl.constexpr = first_chunks.type.layout
    SCALE_WORDS: gl.constexpr = 32 // FORMAT.block_size
    r, c = indices(8, 2, LAYOUT), indices(4, 3, LAYOUT)
    lane, block = r * 4 + c, c * SCALE_WORDS // 2
    # The swizzle repeats every two chunks, so three registers address any number of them.
    own_codes = ptx.opaque(swizzle((first_chunks + INDEX % 2) * 512 + lane % 8 * 64 + lane // 8 * 16))
    own_scales = ptx.opaque(((first_chunks * 8 + r) * SCALE_WORDS + block // 2) * 4)
    words = ptx.ldmatrix_x4(codes + (own_codes + INDEX // 2 * 1024))
    scale_word = ptx.ld_shared_b32(scales + own_scales + INDEX * 32 * SCALE_WORDS)
    # One dot product picks the lane's scale byte, multiplies it by a table's size and adds the address.
    strides = 8 << block % 2 * 16
    upper = ptx.ld_shared_v2(ptx.dp2a(strides, scale_word, first_tables[0], "lo"))
    lower = ptx.ld_shared_v2(ptx.dp2a(strides, scale_word, first_tables[1], "hi"))
    return words, (upper, lower)


# --- Codes to fragments


@gluon.jit
def _look_up(table: gl.tuple, nibbles: gl.tensor, signs: gl.tensor) -> gl.tensor:
    """Returns four E4M3 bytes, from the magnitudes in the low four nibbles and the top bit of each byte."""
    return ptx.lop3_select(SIGNS, signs, ptx.prmt(table[0], table[1], nibbles))


@gluon.jit
def _high_half(nibbles: gl.tensor) -> gl.tensor:
    """Returns the high half in the low one. As an fp16 multiply by 1, it spares the busy integer pipe."""
    return ptx.mul_x2_by_half(FP16_ONES, nibbles, 1, gl.float16)


@gluon.jit
def fragment(chunk: gl.tuple, INDEX: gl.constexpr) -> gl.tuple:
    """Dequantises two words to the four registers of one of a chunk's two fragments, in 27 instructions.

    A word's bits are placed for the 16-bit decoder, as `core/layouts.py` shows. Gathering the same byte from
    all four halves lets each instruction move that part of four codes:

        bit of each byte    7   6   5   4   3   2   1   0
        high                s0  e2  f2  m2  e1  f1  m1  e0
        middle              e0  f0  m0  s2  e3  f3  s1  m3
        upper               0   e2  f2  m2  0   e0  f0  m0      row r
        lower               0   e3  f3  m3  0   e1  f1  m1      row r + 8
    """
    words, tables = chunk
    first, second = words[2 * INDEX], words[2 * INDEX + 1]
    first_by_7, second_by_7 = first << 7, second << 7
    high, middle = ptx.prmt(first, second, 0x7531), ptx.prmt(first_by_7, second_by_7, 0x7531)
    by_3, by_6 = middle << 3, middle << 6
    upper = ptx.lop3_select(0x70 * BYTES, high, middle >> 5) & 0x77 * BYTES
    # Adding a bit beneath m3 carries it into the place of s1.
    lower = (by_3 & 0x68 * BYTES) + (ptx.lop3_select(0x0E * BYTES, high, 0x10 * BYTES) >> 1) & 0x77 * BYTES
    # The other half of a word holds s1 and s2, so those two bytes change places.
    return (
        _look_up(tables[0], upper, ptx.prmt(high, by_3, 0x4150)),
        _look_up(tables[1], lower, ptx.prmt(by_6, first_by_7, 0x6041)),
        _look_up(tables[0], _high_half(upper), ptx.prmt(high, by_3, 0x6372)),
        _look_up(tables[1], _high_half(lower), ptx.prmt(by_6, second_by_7, 0x6243)),
    )
