"""The tiled kernel's main loop on Hopper's wgmma, with the weights as its register operand.

wgmma goes on reading that operand after it is issued. So each step is cut into two halves with
registers of their own: one is decoded while the tensor cores read the other, and a wait that names
an operand keeps its registers from being reused until the wgmma that reads it has ended.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4kit.kernels.fragment import ptx, unpack, weight_ring
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.settings import Tile
from fp4kit.kernels.fragment.weight_ring import WeightRing, copy_async


@gluon.constexpr_function
def result_layout(tile: Tile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tile.block_m, 16])


@gluon.jit
def _fetch_x(slot: gl.shared_memory_descriptor, source: gl.tuple, step: gl.tensor) -> None:
    pointers, live_rows, columns, column_count = source
    copy_async(slot, pointers + step * 64, live_rows & (step * 64 + columns < column_count))
    async_copy.commit_group()


@gluon.jit
def _halves(steps: gl.tensor) -> gl.tuple:
    """[1, strips, 8, 4, 4 steps] to the first two steps and the last two."""
    return gl.split(steps.reshape(1, steps.shape[1], 8, 4, 2, 2).permute(0, 1, 2, 3, 5, 4))


@gluon.jit
def _half_operand(
    words: gl.tensor, factors: gl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    weights = unpack.operand(words, factors, DTYPE)
    return gl.convert_layout(weights.reshape(weights.shape[1], 32), LAYOUT, assert_trivial=True)


@gluon.jit
def multiply(
    x: gl.tuple, weights: WeightRing, block: gl.tuple, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """This block's sums [n, m]. The first `TILE.stages - 1` steps of the weights are on their way."""
    DTYPE: gl.constexpr = x.base.dtype.element_ty
    MMA: gl.constexpr = result_layout(TILE)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    COPY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [TILE.warps, 1], [1, 0])
    AHEAD: gl.constexpr = TILE.stages - 1

    x_ring = gl.allocate_shared_memory(
        DTYPE, [TILE.stages, TILE.block_m, 64], gl.NVMMASharedLayout(128, 16, 2)
    )
    rows = block.first_m + indices(TILE.block_m, 0, COPY)
    columns = indices(64, 1, COPY)
    pointers = x.base + (rows.to(gl.int64) * x.stride + (block.first_chunk * 64 + columns))
    x_source = (pointers, rows < x.rows, columns, block.column_count)
    for early in gl.static_range(AHEAD):
        _fetch_x(x_ring.index(early), x_source, early)

    sums = hopper.warpgroup_mma_init(gl.full([TILE.block_n, TILE.block_m], 0, gl.float32, MMA))
    second = gl.full([TILE.block_n, 32], 0, DTYPE, OPERAND)
    slot, previous_slot = gl.to_tensor(0), gl.to_tensor(AHEAD)
    for step in range(block.chunk_count):
        ptx.wait_for_copies_before_wgmma(AHEAD - 1 + TILE.nofence * 100)
        words, factors = weight_ring.read(weights, slot, FORMAT, DTYPE, TILE)
        first_words, second_words = _halves(words)
        first_factors, second_factors = _halves(factors)
        b = x_ring.index(slot)

        first = _half_operand(first_words, first_factors, DTYPE, OPERAND)
        sums = hopper.warpgroup_mma(first, b.slice(0, 32, dim=1).permute([1, 0]), sums, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[second])

        # That wait ended the previous step, so once every warp is past it, its slot is free.
        ptx.barrier()
        weight_ring.fetch(weights, step + AHEAD, previous_slot)
        _fetch_x(x_ring.index(previous_slot), x_source, step + AHEAD)

        second = _half_operand(second_words, second_factors, DTYPE, OPERAND)
        sums = hopper.warpgroup_mma(second, b.slice(32, 32, dim=1).permute([1, 0]), sums, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[first])
        slot, previous_slot = gl.where(slot == AHEAD, 0, slot + 1), slot

    result, _ = hopper.warpgroup_mma_wait(0, deps=[sums, second])
    # The last copies write zeros, into memory that the epilogue is about to reuse.
    async_copy.wait_group(0)
    return result
