"""The fragment kernel. It computes the output transposed, which makes the weights the MMA's A operand."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import epilogue, ptx, warp_loop, warpgroup_loop, weight_ring

# Blocks run through this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = gl.constexpr(8)


class Activations(NamedTuple):
    base: gl.tensor
    stride: gl.tensor
    rows: gl.tensor
    row_scales: gl.tensor


class Weight(NamedTuple):
    codes: gl.tensor
    scales: gl.tensor
    row_exponents: gl.tensor
    global_scale: gl.tensor
    global_scale_stride: gl.tensor


class Output(NamedTuple):
    base: gl.tensor
    columns: gl.tensor
    parts: gl.tensor
    part_stride: gl.tensor


class Block(NamedTuple):
    """One block's share of the work."""

    first_m: gl.tensor
    first_n: gl.tensor
    split: gl.tensor
    first_chunk: gl.tensor
    chunk_count: gl.tensor
    column_count: gl.tensor


@gluon.jit
def _locate(
    m: gl.tensor, n: gl.tensor, k: gl.tensor, chunks_per_split: gl.tensor, TILE: gl.constexpr
) -> Block:
    group_size = GROUP_M * gl.cdiv(n, TILE.block_n)
    group, place = gl.program_id(0) // group_size, gl.program_id(0) % group_size
    height = gl.minimum(gl.cdiv(m, TILE.block_m) - group * GROUP_M, GROUP_M)
    first_chunk = gl.program_id(1) * chunks_per_split
    column_count = gl.minimum(k - first_chunk * 64, chunks_per_split * 64)
    first_m, first_n = (group * GROUP_M + place % height) * TILE.block_m, place // height * TILE.block_n
    if TILE.uses_wgmma:
        # TMA is slow to fill rows past the edge, so the last tile moves back over its neighbour.
        # Both then write the same bits to the rows they share.
        first_m = gl.maximum(gl.minimum(first_m, m - TILE.block_m), 0)
    return Block(first_m, first_n, gl.program_id(1), first_chunk, gl.cdiv(column_count, 64), column_count)


@gluon.jit
def fragment_kernel(
    x_ptr: gl.tensor,
    x_stride: gl.tensor,
    x_scales_ptr: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    global_scale_ptr: gl.tensor,
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    parts_ptr: gl.tensor,
    part_stride: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    chunks_per_split: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x_ptr.dtype if TILE.uses_wgmma else x_ptr.dtype.element_ty
    x = Activations(x_ptr, x_stride, m, x_scales_ptr)
    weight = Weight(codes_ptr, scales_ptr, row_exponents_ptr, global_scale_ptr, global_scale_stride)
    block = _locate(m, n, k, chunks_per_split, TILE)

    # Weights are never written by the launch just ahead, so they can fill the ring while it ends.
    ring = weight_ring.open_ring(weight, block, n, k, FORMAT, DTYPE, TILE)
    for step in gl.static_range(gl.constexpr(TILE.steps_ahead)):
        weight_ring.fetch(ring, step, step)
    if OVERLAP:
        ptx.wait_for_previous_launch()
        # Any sooner, and a whole queue of launches starts at once and crowds onto a few multiprocessors.
        ptx.start_next_launch()

    if TILE.uses_wgmma:
        row_terms = epilogue.load_row_terms(
            weight, bias_ptr, block, n, FORMAT, TILE, warpgroup_loop.result_layout(TILE)
        )
        sums = warpgroup_loop.multiply(x, ring, block, FORMAT, TILE)
    else:
        row_terms = epilogue.load_row_terms(
            weight, bias_ptr, block, n, FORMAT, TILE, warp_loop.result_layout(TILE)
        )
        sums = warp_loop.multiply(x, ring, block, FORMAT, TILE)

    y = epilogue.finish(sums, row_terms, x, block, FORMAT, DTYPE)
    epilogue.store(Output(out_ptr, n, parts_ptr, part_stride), y, block, m, TILE)
