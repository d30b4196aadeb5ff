"""Streams a block's weights through a ring of shared-memory slots.

One step of the stream is one chunk (64 columns) of each of the block's strips, for each slice of K.
Warps are laid over slices first and then over strips, and each lane copies the words it will decode.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4kit.kernels.fragment import unpack
from fp4kit.kernels.fragment.indexing import indices, indices_along
from fp4kit.kernels.fragment.tile import Tile

# The second name is Triton 3.6's.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class WeightRing(NamedTuple):
    words: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    word_ptrs: gl.tensor
    scale_ptrs: gl.tensor
    chunk_count: gl.tensor
    # MXFP4's top exponents, paired as its factors are.
    tops: gl.tensor


@gluon.constexpr_function
def copy_layout(tile: Tile, rows: int, width: int, vector: int) -> gl.BlockedLayout:
    """For copying [slices, rows, width] in 16-byte vectors of `vector` elements."""
    across = width // vector
    down = min(rows, 32 // across)
    lanes = [32 // (across * down), down, across]
    slice_warps = max(1, tile.slices // lanes[0])
    return gl.BlockedLayout([1, 1, vector], lanes, [slice_warps, tile.warps // slice_warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _word_layout(tile: Tile) -> gl.BlockedLayout:
    """[slices, strips, 8 r, 4 c, 4 steps]"""
    return gl.BlockedLayout([1, 1, 1, 1, 4], [1, 1, 8, 4, 1], [*tile.warp_grid, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.constexpr_function
def _flat_word_layout(tile: Tile) -> gl.BlockedLayout:
    """The same, with a chunk's last three axes as one."""
    return gl.BlockedLayout([1, 1, 4], [1, 1, 32], [*tile.warp_grid, 1], [2, 1, 0])


@gluon.constexpr_function
def _scale_layout(tile: Tile, words_per_row: int) -> gl.SliceLayout:
    """[slices, strips, words], with the four lanes of a row reading the same words."""
    parent = gl.BlockedLayout([1, 1, words_per_row, 1], [1, 1, 8, 4], [*tile.warp_grid, 1, 1], [3, 2, 1, 0])
    return gl.SliceLayout(3, parent)


@gluon.jit
def _chunk_pointers(
    base: gl.tensor, block: gl.tuple, n: gl.tensor, k: gl.tensor, WORDS: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = copy_layout(TILE, TILE.strips, WORDS, 4)
    # Strips past the end repeat the last one. Their results are never stored.
    strips = gl.minimum(block.first_n // 16 + indices(TILE.strips, 1, LAYOUT), (n - 1) // 16)
    chunks = strips.to(gl.int64) * gl.cdiv(k, 64) + (block.first_chunk + indices(TILE.slices, 0, LAYOUT))
    return base + (chunks * WORDS + indices(WORDS, 2, LAYOUT))


@gluon.jit
def open_ring(
    weight: gl.tuple,
    block: gl.tuple,
    n: gl.tensor,
    k: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> WeightRing:
    SCALE_WORDS: gl.constexpr = 8 * 32 // FORMAT.block_size
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    if FORMAT.scale_type == "e8m0":
        LAYOUT: gl.constexpr = _word_layout(TILE)
        rows = block.first_n + indices(TILE.strips, 1, LAYOUT) * 16 + indices(8, 2, LAYOUT)
        upper = unpack.top_exponent(gl.load(weight.row_exponents + gl.minimum(rows, n - 1)), DTYPE)
        lower = unpack.top_exponent(gl.load(weight.row_exponents + gl.minimum(rows + 8, n - 1)), DTYPE)
        tops = upper | lower << 16
    else:
        tops = gl.to_tensor(0)
    return WeightRing(
        gl.allocate_shared_memory(gl.int32, [TILE.stages, TILE.slices, TILE.strips, 128], PLAIN),
        gl.allocate_shared_memory(gl.int32, [TILE.stages, TILE.slices, TILE.strips, SCALE_WORDS], PLAIN),
        _chunk_pointers(weight.codes, block, n, k, 128, TILE),
        _chunk_pointers(weight.scales, block, n, k, SCALE_WORDS, TILE),
        block.chunk_count,
        tops,
    )


@gluon.jit
def _fetch_part(
    slot: gl.shared_memory_descriptor, pointers: gl.tensor, step: gl.tensor, chunk_count: gl.tensor
) -> None:
    SLICES: gl.constexpr = pointers.shape[0]
    # A masked copy writes zeros, which decode to zero.
    inside = step * SLICES + indices_along(pointers, 0) < chunk_count
    copy_async(slot, pointers + gl.to_tensor(step).to(gl.int64) * (SLICES * pointers.shape[2]), inside)


@gluon.jit
def fetch(ring: WeightRing, step: gl.tensor, slot: gl.tensor) -> None:
    _fetch_part(ring.words.index(slot), ring.word_ptrs, step, ring.chunk_count)
    _fetch_part(ring.scales.index(slot), ring.scale_ptrs, step, ring.chunk_count)


@gluon.jit
def read(
    ring: WeightRing, slot: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    """The slot's words, and a pair of factors for each: both [slices, strips, 8 r, 4 c, 4 steps]."""
    LAYOUT: gl.constexpr = _word_layout(TILE)
    words = ring.words.index(slot).load(_flat_word_layout(TILE)).reshape(TILE.slices, TILE.strips, 8, 4, 4)
    words = gl.convert_layout(words, LAYOUT, assert_trivial=True)

    scales = ring.scales.index(slot).load(_scale_layout(TILE, 32 // FORMAT.block_size))
    step = indices(4, 4, LAYOUT)
    if FORMAT.scale_type == "e8m0":
        scales = gl.convert_layout(
            scales.reshape(TILE.slices, TILE.strips, 8, 1, 1), LAYOUT, assert_trivial=True
        )
        factors = unpack.e8m0_factors(scales, step // 2, ring.tops, DTYPE)
    else:
        scales = scales.reshape(TILE.slices, TILE.strips, 8, 2, 1)
        scales = gl.join(scales, scales).reshape(TILE.slices, TILE.strips, 8, 1, 4)
        factors = unpack.e4m3_factors(gl.convert_layout(scales, LAYOUT, assert_trivial=True), step % 2, DTYPE)
    return gl.broadcast(words, factors)
