"""The main loop on `mma.sync`, where every warp multiplies on its own.

With more than one slice this is the decode kernel: the warps of a block share a few rows of the
weight and deal out K between them, so even a small weight fills the card with no scratch memory.
With one slice it is the tiled kernel of the cards that have no wgmma.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fp4kit.kernels.fragment import unpack, weight_ring
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.tile import Tile
from fp4kit.kernels.fragment.weight_ring import WeightRing, copy_async, copy_layout


@gluon.constexpr_function
def _mma_layout(tile: Tile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [*tile.warp_grid, 1], [1, 16, 8])


@gluon.constexpr_function
def _gather_layout(tile: Tile) -> gl.BlockedLayout | gl.NVMMADistributedLayout:
    """[slices, n, m] with all of an output's slices in one thread, and lanes along n."""
    if tile.slices == 1:
        return _mma_layout(tile)
    lanes_n = min(32, tile.block_n)
    warps_n = min(tile.warps, tile.block_n // lanes_n)
    return gl.BlockedLayout(
        [tile.slices, 1, 1], [1, lanes_n, 32 // lanes_n], [1, warps_n, tile.warps // warps_n], [1, 2, 0]
    )


@gluon.constexpr_function
def result_layout(tile: Tile) -> gl.SliceLayout:
    return gl.SliceLayout(0, _gather_layout(tile))


@gluon.jit
def _fetch_x(slot: gl.shared_memory_descriptor, source: gl.tuple, step: gl.tensor) -> None:
    pointers, live_rows, columns, column_count = source
    first = step * (slot.shape[0] * 64)
    copy_async(slot, pointers + first, live_rows & (first + columns < column_count))
    async_copy.commit_group()


@gluon.jit
def multiply(
    x: gl.tuple, weights: WeightRing, block: gl.tuple, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """This block's sums [n, m]. The first `TILE.stages` steps of the weights are on their way."""
    DTYPE: gl.constexpr = x.base.dtype.element_ty
    MMA: gl.constexpr = _mma_layout(TILE)
    COPY: gl.constexpr = copy_layout(TILE, TILE.block_m, 64, 8)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, min(8, TILE.block_m), [2, 1, 0])

    x_ring = gl.allocate_shared_memory(DTYPE, [TILE.stages, TILE.slices, TILE.block_m, 64], SWIZZLED)
    rows = block.first_m + indices(TILE.block_m, 1, COPY)
    columns = indices(TILE.slices, 0, COPY) * 64 + indices(64, 2, COPY)
    pointers = x.base + (rows.to(gl.int64) * x.stride + (block.first_chunk * 64 + columns))
    x_source = (pointers, rows < x.rows, columns, block.column_count)
    for early in gl.static_range(gl.constexpr(TILE.stages)):
        _fetch_x(x_ring.index(early), x_source, early)

    sums = gl.full([TILE.slices, TILE.block_n, TILE.block_m], 0, gl.float32, MMA)
    slot = 0
    for step in range(gl.cdiv(block.chunk_count, TILE.slices)):
        async_copy.wait_group(TILE.stages - 1)
        words, factors = weight_ring.read(weights, slot, FORMAT, DTYPE, TILE)
        b = x_ring.index(slot).permute([0, 2, 1]).load(gl.DotOperandLayout(1, MMA, 2))
        # The slot is in registers now, so it can refill while they are decoded.
        weight_ring.fetch(weights, step + TILE.stages, slot)
        _fetch_x(x_ring.index(slot), x_source, step + TILE.stages)
        a = unpack.operand(words, factors, DTYPE)
        sums = mma_v2(gl.convert_layout(a, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True), b, sums)
        slot = gl.where(slot == TILE.stages - 1, 0, slot + 1)

    # The last copies write zeros, into memory that the reduction is about to reuse.
    async_copy.wait_group(0)
    return gl.sum(gl.convert_layout(sums, _gather_layout(TILE)), 0)
