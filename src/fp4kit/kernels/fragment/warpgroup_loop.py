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
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fp4kit.kernels.fragment import ptx, unpack, weight_ring
from fp4kit.kernels.fragment.tile import Tile
from fp4kit.kernels.fragment.weight_ring import WeightRing

# The second name is Triton 3.6's.
copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
X_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


@gluon.constexpr_function
def result_layout(tile: Tile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, tile.block_m, 16])


@gluon.jit
def _fetch_x(
    x: gl.tuple,
    ring: gl.shared_memory_descriptor,
    arrivals: gl.shared_memory_descriptor,
    block: gl.tuple,
    step: gl.tensor,
    slot: gl.tensor,
) -> None:
    """TMA fills whatever lies past the edges of x with zeros."""
    inside = step < block.chunk_count
    mbarrier.expect(arrivals.index(slot), ring.shape[1] * 128, inside)
    corner = [block.first_m, (block.first_chunk + step) * 64]
    copy_tile(x.base, corner, arrivals.index(slot), ring.index(slot), inside)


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
    DTYPE: gl.constexpr = x.base.dtype
    MMA: gl.constexpr = result_layout(TILE)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    STAGES: gl.constexpr = TILE.stages
    AHEAD: gl.constexpr = TILE.steps_ahead

    x_ring = gl.allocate_shared_memory(DTYPE, [STAGES, TILE.block_m, 64], X_LAYOUT)
    arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(STAGES):
        mbarrier.init(arrivals.index(each), count=1)
    for early in gl.static_range(AHEAD):
        _fetch_x(x, x_ring, arrivals, block, early, early)
        async_copy.commit_group()

    sums = hopper.warpgroup_mma_init(gl.full([TILE.block_n, TILE.block_m], 0, gl.float32, MMA))
    second = gl.full([TILE.block_n, 32], 0, DTYPE, OPERAND)
    slot, previous_slot, lap = gl.to_tensor(0), gl.to_tensor(AHEAD), gl.to_tensor(0)
    for step in range(block.chunk_count):
        async_copy.wait_group(AHEAD - 1)
        words, factors = weight_ring.read(weights, slot, FORMAT, DTYPE, TILE)
        first_words, second_words = _halves(words)
        first_factors, second_factors = _halves(factors)
        b = x_ring.index(slot)

        first = _half_operand(first_words, first_factors, DTYPE, OPERAND)
        mbarrier.wait(arrivals.index(slot), lap)
        sums = hopper.warpgroup_mma(first, b.slice(0, 32, dim=1).permute([1, 0]), sums, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[second])

        second = _half_operand(second_words, second_factors, DTYPE, OPERAND)
        sums = hopper.warpgroup_mma(second, b.slice(32, 32, dim=1).permute([1, 0]), sums, is_async=True)

        # The wait above ended the previous step, so once every warp is past it, its slot is free.
        ptx.barrier()
        _fetch_x(x, x_ring, arrivals, block, step + AHEAD, previous_slot)
        weight_ring.fetch(weights, step + AHEAD, previous_slot)
        async_copy.commit_group()

        hopper.warpgroup_mma_wait(1, deps=[first])
        lap ^= (slot == AHEAD).to(gl.int32)
        slot, previous_slot = gl.where(slot == AHEAD, 0, slot + 1), slot

    result, _ = hopper.warpgroup_mma_wait(0, deps=[sums, second])
    # The last copies write zeros, into memory that the epilogue is about to reuse.
    async_copy.wait_group(0)
    for each in gl.static_range(STAGES):
        mbarrier.invalidate(arrivals.index(each))
    return result
