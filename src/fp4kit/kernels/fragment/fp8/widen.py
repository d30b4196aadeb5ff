"""Writes MXFP4 fragments out as row-major E4M3 with a scale for each row, exactly if their reach allows."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.formats import MXFP4
from fp4kit.kernels.fragment import ptx, unpack
from fp4kit.kernels.fragment.indexing import indices

FORMAT = gl.constexpr(MXFP4)
# A block takes two strips by eight chunks, and each of its eight warps one chunk of both.
STRIPS = gl.constexpr(2)
CHUNKS = gl.constexpr(8)
# The row's top scale goes to 2^6. The decoder leaves it at 2.
TOP_EXPONENT = gl.constexpr(6)
# [chunks, strips, 8 r, 4 c, 1] as it is read, and [rows, columns] as it is written.
WORDS = gl.constexpr(gl.BlockedLayout([1] * 5, [1, 1, 8, 4, 1], [CHUNKS.value, 1, 1, 1, 1], [4, 3, 2, 1, 0]))
VECTORS = gl.constexpr(gl.BlockedLayout([1, 16], [1, 32], [CHUNKS.value, 1], [1, 0]))


@gluon.jit
def _load_tops(row_exponents: gl.tensor, rows: gl.tensor, n: gl.tensor) -> gl.tensor:
    """None is so low that the row's scale would be subnormal."""
    return gl.maximum(gl.load(row_exponents + gl.minimum(rows, n - 1)).to(gl.int32), TOP_EXPONENT + 1)


@gluon.jit
def widen_kernel(
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    out_ptr: gl.tensor,
    row_scales_ptr: gl.tensor,
    n: gl.tensor,
    out_rows: gl.tensor,
    k: gl.tensor,
    PDL: gl.constexpr,
) -> None:
    """Each matrix has n rows, and `out_rows` in the output: as many, or zeros up to a whole strip."""
    chunk_count = gl.cdiv(k, 64)
    across, down = gl.cdiv(chunk_count, CHUNKS), gl.cdiv(n, 16 * STRIPS)
    band, first_chunk = gl.program_id(0) // across, gl.program_id(0) % across * CHUNKS
    matrix, first_strip = (band // down).to(gl.int64), band % down * STRIPS
    row_exponents_ptr += matrix * n
    if PDL:
        ptx.start_next_launch()
        ptx.wait_for_previous_launch()

    # Strips and chunks past the end repeat the last, and are never stored.
    strips = gl.minimum(first_strip + indices(STRIPS, 1, WORDS), (n - 1) // 16)
    chunks = gl.minimum(first_chunk + indices(CHUNKS, 0, WORDS), chunk_count - 1)
    chunks += (matrix * gl.cdiv(n, 16) + strips) * chunk_count
    r, c = indices(8, 2, WORDS), indices(4, 3, WORDS)
    words = ptx.load_four_global_words(codes_ptr.to(gl.int64) + ((chunks * 8 + r) * 4 + c) * 16)
    upper = strips * 16 + r
    tops = _load_tops(row_exponents_ptr, upper, n) | _load_tops(row_exponents_ptr, upper + 8, n) << 16
    factors = unpack.factors_of(gl.load(scales_ptr + chunks * 8 + r), tops, c, FORMAT, gl.float16)

    steps: gl.tuple = ()
    for step in gl.static_range(4):
        weights = unpack.operand(words[step], factors[step], gl.float16, "fragment")
        steps += ((weights * 2.0 ** (TOP_EXPONENT - 1)).to(gl.float8e4nv),)
    # chunk, row, column, step  ->  row | chunk, step, column
    tile = gl.join(gl.join(steps[0], steps[2]), gl.join(steps[1], steps[3])).permute(1, 0, 3, 4, 2)
    tile = gl.convert_layout(tile.reshape(STRIPS * 16, CHUNKS * 64), VECTORS)

    rows = first_strip * 16 + indices(STRIPS * 16, 0, VECTORS)
    columns = first_chunk * 64 + indices(CHUNKS * 64, 1, VECTORS)
    gl.store(out_ptr + (matrix * out_rows + rows) * k + columns, tile, (rows < out_rows) & (columns < k))
    if first_chunk == 0:
        own = first_strip * 16 + gl.arange(0, STRIPS * 16, gl.BlockedLayout([1], [32], [CHUNKS], [0]))
        bits = (_load_tops(row_exponents_ptr, own, n) - TOP_EXPONENT) << 23
        gl.store(row_scales_ptr + matrix * out_rows + own, bits.to(gl.float32, bitcast=True), own < out_rows)
