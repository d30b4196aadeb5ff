"""The layouts in Triton: loads and stores one tile in any of `core/layouts.py`.

A tile is int32 codes [ROWS, COLUMNS] and int32 scale bytes [ROWS, COLUMNS / block]. It starts on a strip and
a chunk, and reads as zero bytes past the edge of its matrix. `at` is its (matrix, first row, first column).
"""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.core import layouts
from fp4kit.kernels import codecs


@triton.constexpr_function
def tiling_of(layout: str, per: int) -> str:
    """Returns the name of a layout's tiling: of its codes if `per` is 2, and otherwise of its scales."""
    tiled = layouts.TILED_LAYOUTS[layout]
    return (tiled.codes if per == 2 else tiled.scales).name


@triton.jit
def locate_tile(n: tl.tensor, k: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Returns this program's `at`. The grid is flat, because only its first axis can exceed 65,535."""
    across, down = tl.cdiv(k, COLUMNS), tl.cdiv(n, ROWS)
    band = tl.program_id(0) // across
    return (band // down).to(tl.int64), band % down * ROWS, tl.program_id(0) % across * COLUMNS


@triton.jit
def byte_offsets(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Returns the offsets of bytes in a stack of matrices, each of n rows of `width` bytes."""
    if TILING == "row major":
        return (matrix * n + rows) * width + columns
    elif TILING == "aiter codes":
        tile = (matrix * tl.cdiv(n, 16) + rows // 16) * (tl.cdiv(width, 32) * 2) + columns // 16
        return tile * 256 + (rows % 16 * 16 + columns % 16)
    elif TILING == "aiter scales":
        tile = (matrix * tl.cdiv(n, 256) * 8 + rows // 32) * tl.cdiv(width, 8) + columns // 8
        return tile * 256 + (columns % 4 * 64 + rows % 16 * 4 + columns // 4 % 2 * 2 + rows // 16 % 2)
    else:
        tile = (matrix * tl.cdiv(n, 128) + rows // 128) * tl.cdiv(width, 4) + columns // 4
        return tile * 512 + (rows % 32 * 16 + rows // 32 % 4 * 4 + columns % 4)


@triton.jit
def _tiled_offsets(
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
    PER: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Returns offsets and a mask [ROWS, BYTES] into a tensor with one byte per PER columns."""
    matrix, first_row, first_column = at
    rows = first_row + tl.arange(0, ROWS)[:, None]
    # K is a multiple of 16. Telling the compiler so lets it vectorise the loads.
    width = k // 16 * 8 if PER == 2 else k // PER
    columns = tl.multiple_of(first_column // PER, 64 // PER) + tl.arange(0, BYTES)[None, :]
    return byte_offsets(matrix, rows, columns, n, width, tiling_of(LAYOUT, PER)), (rows < n) & (
        columns < width
    )


@triton.jit
def _fragment_offsets(
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    STRIPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tuple:
    """Returns offsets and a mask [STRIPS, CHUNKS, WORDS] into a tensor with WORDS words per chunk."""
    matrix, first_row, first_column = at
    strip_count, chunk_count = tl.cdiv(n, 16), tl.cdiv(k, 64)
    strips = first_row // 16 + tl.arange(0, STRIPS)[:, None, None]
    chunks = first_column // 64 + tl.arange(0, CHUNKS)[None, :, None]
    offsets = ((matrix * strip_count + strips) * chunk_count + chunks) * WORDS
    return offsets + tl.arange(0, WORDS)[None, None, :], (strips < strip_count) & (chunks < chunk_count)


@triton.jit
def _rotate_right(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    word = word.to(tl.uint32, bitcast=True)
    return (word >> BITS | word << (32 - BITS)).to(tl.int32, bitcast=True)


@triton.jit
def _read_pair(placed: tl.tensor) -> tl.tensor:
    """Extracts the codes at bits 15 and 8..6 of each half, along a new last axis."""
    both = (placed >> 6 & 0x00070007) | (placed >> 12 & 0x00080008)
    return tl.join(both & 0xF, both >> 16)


@triton.jit
def _place_pair(both: tl.tensor) -> tl.tensor:
    """Moves the codes at the bottom of each half to its bits 15 and 8..6."""
    return (both & 0x00070007) << 6 | (both & 0x00080008) << 12


@triton.jit
def _unpack_words(words: tl.tensor) -> tl.tensor:
    """Unpacks fragment words into codes, along three new axes: element, row half, column half."""
    left = tl.join(_read_pair(words), _read_pair(_rotate_right(words, 3)))
    right = tl.join(
        _read_pair(_rotate_right(words, 6)), _read_pair((words & 0x001B001B) * 0x6010 + 0x60206020)
    )
    return tl.join(left, right)


@triton.jit
def _pack_words(codes: tl.tensor) -> tl.tensor:
    """Packs the last three axes of codes (row half, column half, element) into fragment words."""
    even, odd = tl.split(codes)
    left, right = tl.split(even | odd << 16)
    pair0, pair1 = tl.split(left)
    pair2, pair3 = tl.split(right)
    rotated = _rotate_right(_place_pair(pair1), 29) | _rotate_right(_place_pair(pair2), 26)
    left_over = (pair3 & 0x00060006) << 2 | (pair3 & 0x00010001) << 1 | (pair3 >> 3 & 0x00010001)
    return _place_pair(pair0) | rotated | left_over


@triton.jit
def load_tile(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Loads a tile's codes and scale bytes."""
    BLOCKS: tl.constexpr = COLUMNS // FORMAT.block_size
    if LAYOUT != "fragment":
        offsets, mask = _tiled_offsets(at, n, k, ROWS, COLUMNS // 2, 2, LAYOUT)
        pairs = tl.load(codes_ptr + offsets, mask, other=0).to(tl.int32)
        codes = tl.join(pairs & 0xF, pairs >> 4)
        offsets, mask = _tiled_offsets(at, n, k, ROWS, BLOCKS, FORMAT.block_size, LAYOUT)
        scales = tl.load(scales_ptr + offsets, mask, other=0).to(tl.int32)
    else:
        STRIPS: tl.constexpr = ROWS // 16
        CHUNKS: tl.constexpr = COLUMNS // 64
        SCALE_WORDS: tl.constexpr = 32 // FORMAT.block_size
        offsets, mask = _fragment_offsets(at, n, k, STRIPS, CHUNKS, 128)
        words = tl.load(codes_ptr + offsets, mask, other=0).reshape(STRIPS, CHUNKS, 8, 4, 4)
        codes = _unpack_words(words).permute(0, 6, 2, 1, 4, 7, 3, 5)
        offsets, mask = _fragment_offsets(at, n, k, STRIPS, CHUNKS, 8 * SCALE_WORDS)
        words = tl.load(scales_ptr + offsets, mask, other=0).reshape(STRIPS, CHUNKS, 8, SCALE_WORDS)
        scales = tl.join(tl.join(words, words >> 8), tl.join(words >> 16, words >> 24)) & 0xFF
        scales = scales.permute(0, 5, 2, 1, 3, 4)
    return codes.reshape(ROWS, COLUMNS), scales.reshape(ROWS, BLOCKS)


@triton.jit
def _correction_offsets(
    at: tl.tuple, n: tl.tensor, k: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    if LAYOUT == "fragment":
        return _fragment_offsets(at, n, k, ROWS // 16, COLUMNS // 64, 1024)
    else:
        matrix, first_row, first_column = at
        rows, columns = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
        return (matrix * n + rows) * k + columns, (rows < n) & (columns < k)


@triton.jit
def decode_elements(
    codes: tl.tensor,
    corrections_ptr: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Decodes a tile's codes to fp32, and adds any corrections."""
    ROWS: tl.constexpr = codes.shape[0]
    COLUMNS: tl.constexpr = codes.shape[1]
    elements = codecs.decode_e2m1(codes)
    if corrections_ptr is not None:
        offsets, mask = _correction_offsets(at, n, k, LAYOUT, ROWS, COLUMNS)
        stored = tl.load(corrections_ptr + offsets, mask, other=0)
        if LAYOUT == "fragment":
            stored = stored.reshape(ROWS // 16, COLUMNS // 64, 16, 4, 8, 2).permute(0, 2, 1, 4, 3, 5)
        elements += codecs.decode_e4m3(stored.reshape(ROWS, COLUMNS).to(tl.int32))
    return elements


@triton.jit
def store_corrections(
    pointer: tl.tensor, corrections: tl.tensor, at: tl.tuple, n: tl.tensor, k: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    ROWS: tl.constexpr = corrections.shape[0]
    COLUMNS: tl.constexpr = corrections.shape[1]
    offsets, mask = _correction_offsets(at, n, k, LAYOUT, ROWS, COLUMNS)
    stored = corrections.to(tl.uint8)
    if LAYOUT == "fragment":
        stored = stored.reshape(ROWS // 16, 16, COLUMNS // 64, 8, 4, 2).permute(0, 2, 1, 4, 3, 5)
    tl.store(pointer + offsets, stored.reshape(offsets.shape), mask)


@triton.jit
def load_values(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    corrections_ptr: tl.tensor = None,
) -> tl.tensor:
    """Loads and dequantises a tile to fp32, without any global scale."""
    codes, scales = load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    elements = decode_elements(codes, corrections_ptr, at, n, k, LAYOUT)
    return codecs.apply_scales(elements, codecs.decode_scale(scales, FORMAT))


@triton.jit
def store_tile(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Stores a tile. Values past the edge of the matrix may become padding, so they must be zero."""
    ROWS: tl.constexpr = codes.shape[0]
    COLUMNS: tl.constexpr = codes.shape[1]
    if LAYOUT != "fragment":
        even, odd = tl.split(codes.reshape(ROWS, COLUMNS // 2, 2))
        offsets, mask = _tiled_offsets(at, n, k, ROWS, COLUMNS // 2, 2, LAYOUT)
        tl.store(codes_ptr + offsets, (even | odd << 4).to(tl.uint8), mask)
        offsets, mask = _tiled_offsets(at, n, k, ROWS, scales.shape[1], FORMAT.block_size, LAYOUT)
        tl.store(scales_ptr + offsets, scales.to(tl.uint8), mask)
    else:
        STRIPS: tl.constexpr = ROWS // 16
        CHUNKS: tl.constexpr = COLUMNS // 64
        SCALE_WORDS: tl.constexpr = 32 // FORMAT.block_size
        codes = codes.reshape(STRIPS, 2, 8, CHUNKS, 4, 2, 4, 2).permute(0, 3, 2, 6, 4, 1, 5, 7)
        offsets, mask = _fragment_offsets(at, n, k, STRIPS, CHUNKS, 128)
        tl.store(codes_ptr + offsets, _pack_words(codes).reshape(STRIPS, CHUNKS, 128), mask)
        scales = scales.reshape(STRIPS, 2, 8, CHUNKS, SCALE_WORDS, 2).permute(0, 3, 2, 4, 1, 5)
        first, second = tl.split(scales)
        upper, lower = tl.split(first | second << 8)
        words = (upper | lower << 16).reshape(STRIPS, CHUNKS, 8 * SCALE_WORDS)
        offsets, mask = _fragment_offsets(at, n, k, STRIPS, CHUNKS, 8 * SCALE_WORDS)
        tl.store(scales_ptr + offsets, words, mask)


@triton.jit
def store_rows(
    base: tl.tensor, tile: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, first: tl.tensor, width: tl.tensor
) -> None:
    """Stores a tile into a row-major matrix of `width` columns, from column `first`."""
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    tl.store(base + rows[:, None] * width + columns, tile, row_mask[:, None] & (columns < width))
