"""The main loop on `mma.sync`, where every warp multiplies on its own.

With more than one slice this is the decode kernel: the warps of a block share a few rows of the
weight and deal out K between them, so even a small weight fills the card with no scratch memory.
With one slice it is the tiled kernel of the cards that have no wgmma.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4kit.kernels.fragment import aiter, ptx, unpack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.warp import ring, rounding, x_operand
from fp4kit.kernels.fragment.warp.ring import Source
from fp4kit.kernels.fragment.warp.tile import WarpTile


@gluon.constexpr_function
def _mma_layout(tile: WarpTile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [*tile.warp_grid, 1], [1, 16, 8])


@gluon.constexpr_function
def _gather_layout(tile: WarpTile) -> gl.BlockedLayout | gl.NVMMADistributedLayout:
    """[slices, n, m] with all of an output's slices in one thread, and lanes along n."""
    if tile.slices == 1:
        return _mma_layout(tile)
    lanes_n = min(32, tile.block_n)
    warps_n = min(tile.warps, tile.block_n // lanes_n)
    return gl.BlockedLayout(
        [tile.slices, 1, 1], [1, lanes_n, 32 // lanes_n], [1, warps_n, tile.warps // warps_n], [1, 2, 0]
    )


@gluon.constexpr_function
def result_layout(tile: WarpTile) -> gl.SliceLayout:
    return gl.SliceLayout(0, _gather_layout(tile))


@gluon.jit
def _read_weights(
    slot: gl.tensor,
    step: gl.tensor,
    block: gl.tuple,
    tops: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    LAYOUT: gl.constexpr = unpack.word_layout(TILE)
    slices, strips = indices(TILE.slices, 0, LAYOUT), indices(TILE.strips, 1, LAYOUT)
    chunks = slices * TILE.strips + strips
    codes, scales = slot + TILE.x_bytes, slot + TILE.scales_place
    if TILE.layout == "aiter":
        is_within_k = step * TILE.slices + slices < block.chunk_count
        strip = block.first_n // 16 + strips
        return aiter.read_chunks(codes + chunks * 512, scales + chunks * 128, strip, slices, is_within_k)
    elif TILE.corrects:
        return unpack.read_corrected_chunks(
            codes, slot + TILE.corrections_place, scales, chunks, FORMAT, DTYPE
        )
    else:
        return unpack.read_chunks(codes, scales, chunks, tops, FORMAT, DTYPE)


@gluon.jit
def _sync(TILE: gl.constexpr) -> None:
    """Among the warps that share x."""
    if TILE.slices == TILE.warps:
        ptx.sync_warp()
    else:
        ptx.sync_block()


@gluon.jit
def multiply(
    weights: gl.tuple,
    x: Source,
    tops: gl.tensor,
    block: gl.tuple,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """This block's sums [n, m]. The first lap of the weights is on its way."""
    MMA: gl.constexpr = _mma_layout(TILE)
    STAGES: gl.constexpr = TILE.stages
    for stage in gl.static_range(STAGES):
        ring.fetch_x(x, stage, FORMAT, TILE)

    sums = gl.full([TILE.slices, TILE.block_n, TILE.block_m], 0, gl.float32, MMA)
    first_slot, steps = ptx.shared_memory(), gl.cdiv(block.chunk_count, TILE.slices)
    for lap_start in range(0, steps, STAGES):
        weights = [ring.next_lap(source, TILE) for source in weights]
        x = ring.next_lap(x, TILE)
        # A lap is unrolled, which turns all of a step's addresses into constant offsets.
        for stage in gl.static_range(STAGES):
            if stage == 0 or lap_start + stage < steps:
                ring.wait(STAGES - 1)
                _sync(TILE)
                slot = first_slot + ring.slot_offset(stage, FORMAT, TILE)
                words, factors = _read_weights(slot, lap_start + stage, block, tops, FORMAT, DTYPE, TILE)
                x_pairs = x_operand.read_block(slot, 0, TILE) + x_operand.read_block(slot, 1, TILE)
                # The slot is in registers now, so it can refill while they are decoded.
                _sync(TILE)
                ring.fetch_weights(weights, stage, FORMAT, TILE)
                ring.fetch_x(x, stage, FORMAT, TILE)
                if TILE.rounds_x:
                    x_pairs = rounding.to_mxfp4(x_pairs[:4], x_pairs[4:])
                for index in gl.static_range(4):
                    a = unpack.tile_operand(words[index], factors[index], DTYPE, TILE)
                    b = x_operand.operand(x_pairs[2 * index], x_pairs[2 * index + 1], DTYPE, TILE)
                    a = gl.convert_layout(a, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
                    b = gl.convert_layout(b, gl.DotOperandLayout(1, MMA, 2), assert_trivial=True)
                    sums = mma_v2(a, b, sums)

    # The last copies write zeros, into memory that the reduction is about to reuse.
    ring.wait(0)
    ptx.sync_block()
    return gl.sum(gl.convert_layout(sums, _gather_layout(TILE)), 0)
