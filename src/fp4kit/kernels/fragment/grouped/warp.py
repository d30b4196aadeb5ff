"""The warp kernel over experts. The grid has as many tiles as any offsets could make, and the spare exit."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels import expert_offsets
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.fragment import epilogue, ptx
from fp4kit.kernels.fragment.grouped import stack as stacks
from fp4kit.kernels.fragment.grouped.stack import Stack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.operands import Activations
from fp4kit.kernels.fragment.warp import loop, ring
from fp4kit.kernels.fragment.warp.kernel import Block


@gluon.jit
def grouped_warp_kernel(
    x_ptr: gl.tensor,
    x_stride: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    global_scale_ptr: gl.tensor,
    expert_stride: gl.tensor,
    row_stride: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    grouping: ExpertOffsets,
    n: gl.tensor,
    k: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    stack = Stack(row_exponents_ptr, global_scale_ptr, expert_stride, row_stride, bias_ptr, n)
    tiles_n, chunks = gl.cdiv(n, TILE.block_n), gl.cdiv(k, 64)
    tile_m, first_n = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n * TILE.block_n
    if PDL:
        # Until the offsets are written, nobody knows which weights to fetch.
        ptx.wait_for_previous_launch()
        ptx.start_next_launch()
    place, tail = expert_offsets.find_tile(
        grouping, tile_m, stacks.expert_lanes(), gl.constexpr(TILE.block_m)
    )

    if place.first_m < place.end_m:
        block = Block(place.first_m, first_n, gl.to_tensor(0), chunks, k)
        chunks_before = place.expert.to(gl.int64) * gl.cdiv(n, 16) * chunks
        codes, scales = (
            codes_ptr + chunks_before * 128,
            scales_ptr + chunks_before * (256 // FORMAT.block_size),
        )
        weights = ring.weight_sources(codes, scales, None, block, n, k, FORMAT, TILE)
        for stage in gl.static_range(gl.constexpr(TILE.stages)):
            ring.fetch_weights(weights, stage, FORMAT, TILE)
        tops = stacks.load_tops(stack, place.expert, first_n, FORMAT, DTYPE, TILE)
        rows = first_n + indices(TILE.block_n, 0, loop.result_layout(TILE))
        row_terms = stacks.load_row_terms(stack, place.expert, rows, FORMAT)

        x_source = ring.x_source(x_ptr, x_stride, place.end_m, block, TILE)
        sums = loop.multiply(weights, x_source, tops, block, FORMAT, DTYPE, TILE)

        y = epilogue.finish(
            sums, row_terms, Activations(place.end_m, x_scales_ptr), place.first_m, FORMAT, DTYPE
        )
        y = y.to(out_ptr.dtype.element_ty)
        if TILE.slices == 1:
            y = epilogue.in_vectors(y)
        epilogue.store(out_ptr, y, place.first_m, first_n, place.end_m, n)
    stacks.clear_tail(out_ptr, tail, grouping.rows, n)
