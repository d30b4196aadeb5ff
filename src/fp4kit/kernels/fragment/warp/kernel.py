"""The warp kernel. It computes the output transposed, which makes the weights the MMA's A operand."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import epilogue, ptx, unpack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.operands import Activations, Weight
from fp4kit.kernels.fragment.warp import loop, ring
from fp4kit.kernels.fragment.warp.tile import MAX_SPLITS, SUM_BLOCK

# Blocks run through this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = gl.constexpr(8)
PARTS = gl.constexpr(MAX_SPLITS)
OUTPUTS = gl.constexpr(SUM_BLOCK)


class Block(NamedTuple):
    """One block's share of the work."""

    first_m: gl.tensor
    first_n: gl.tensor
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
    return Block(first_m, first_n, first_chunk, gl.cdiv(column_count, 64), column_count)


@gluon.jit
def warp_kernel(
    x_ptr: gl.tensor,
    x_stride: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    corrections_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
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
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    x = Activations(m, x_scales_ptr)
    weight = Weight(row_exponents_ptr, global_scale_ptr, global_scale_stride, n)
    block = _locate(m, n, k, chunks_per_split, TILE)

    if PDL and TILE.layout == "aiter":
        # These weights are the caller's, and come with no fence.
        ptx.wait_for_previous_launch()
    # Other weights are never written by the launch just ahead, so they can fill the ring while it ends.
    weights = ring.weight_sources(codes_ptr, scales_ptr, corrections_ptr, block, n, k, FORMAT, TILE)
    for stage in gl.static_range(gl.constexpr(TILE.stages)):
        ring.fetch_weights(weights, stage, FORMAT, TILE)
    tops = unpack.load_tops(weight, block.first_n, FORMAT, DTYPE, TILE)
    if PDL:
        ptx.wait_for_previous_launch()
        # Any sooner, and a whole queue of launches starts at once and crowds onto a few multiprocessors.
        ptx.start_next_launch()

    rows = block.first_n + indices(TILE.block_n, 0, loop.result_layout(TILE))
    row_terms = epilogue.load_row_terms(weight, bias_ptr, rows, gl.program_id(1) == 0, FORMAT)

    x_source = ring.x_source(x_ptr, x_stride, m, block, TILE)
    sums = loop.multiply(weights, x_source, tops, block, FORMAT, DTYPE, TILE)

    y = epilogue.finish(sums, row_terms, x, block.first_m, FORMAT, DTYPE)
    if TILE.may_split and gl.num_programs(1) > 1:
        epilogue.store(parts_ptr + gl.program_id(1) * part_stride, y, block.first_m, block.first_n, m, n)
    else:
        rounded = y.to(out_ptr.dtype.element_ty)
        if TILE.slices == 1:
            rounded = epilogue.in_vectors(rounded)
        epilogue.store(out_ptr, rounded, block.first_m, block.first_n, m, n)


@gluon.jit
def sum_parts_kernel(
    parts_ptr: gl.tensor, splits: gl.tensor, out_ptr: gl.tensor, size: gl.tensor, PDL: gl.constexpr
) -> None:
    """Adds the parts in order, so the bits repeat. A launch of its own needs no counters or atomics."""
    if PDL:
        ptx.start_next_launch()
        ptx.wait_for_previous_launch()
    offsets = gl.program_id(0) * OUTPUTS + gl.arange(
        0, OUTPUTS, gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    )
    total = gl.load(parts_ptr + offsets, offsets < size, other=0.0)
    for split in gl.static_range(1, PARTS):
        total += gl.load(parts_ptr + split * size + offsets, (offsets < size) & (split < splits), other=0.0)
    gl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)
