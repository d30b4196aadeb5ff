"""The pipeline kernel. It computes the output transposed, which makes the weights wgmma's A operand."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import epilogue, ptx, unpack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.operands import Activations, Weight
from fp4kit.kernels.fragment.pipeline import cluster, depot, hopper, loop, producers, ring, schedule, wgmma
from fp4kit.kernels.fragment.pipeline.depot import Depot
from fp4kit.kernels.fragment.pipeline.schedule import Schedule, Stint
from fp4kit.kernels.fragment.pipeline.tile import BAND, PRODUCER_REGISTERS, PRODUCER_WARPS

_BAND, _PRODUCER_WARPS = gl.constexpr(BAND), gl.constexpr(PRODUCER_WARPS)
_PRODUCER_REGISTERS = gl.constexpr(PRODUCER_REGISTERS)


class Product(NamedTuple):
    x: Activations
    weight: Weight
    bias: gl.tensor
    out: gl.tensor
    # Along K.
    chunks: gl.tensor


@gluon.jit
def _store_band(
    sums: gl.tensor,
    band: gl.tensor,
    row_terms: gl.tuple,
    product: Product,
    plan: Schedule,
    stint: Stint,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> None:
    first_m, end_m = stint.first_m + band * _BAND, gl.minimum(stint.first_m + plan.rows, product.x.rows)
    if first_m < end_m:
        y = epilogue.finish(sums, row_terms, product.x, first_m, FORMAT, DTYPE)
        y = epilogue.in_vectors(y.to(product.out.dtype.element_ty))
        epilogue.store(product.out, y, first_m, stint.first_n, end_m, product.weight.rows)


@gluon.jit
def _consume(
    product: Product,
    plan: Schedule,
    stages: gl.tensor,
    shelves: Depot,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    share, cursor = schedule.share_of_block(plan), ring.start(stages, TILE)
    for index in range(share.stints):
        stint = schedule.stint(plan, share, index, TILE.block_n)
        tops = unpack.load_tops(product.weight, stint.first_n, FORMAT, DTYPE, TILE)
        ptx.wait_for_previous_launch()
        # Any sooner, and a whole queue of launches starts at once and crowds onto a few multiprocessors.
        ptx.start_next_launch()
        rows = stint.first_n + indices(TILE.block_n, 0, wgmma.band_layout(TILE))
        row_terms = epilogue.load_row_terms(product.weight, product.bias, rows, True, FORMAT)

        steps = stint.first_step, stint.end_step
        sums, cursor = loop.multiply(cursor, steps, product.chunks, tops, TILE.bands, FORMAT, DTYPE, TILE)

        if hopper.cluster_size() > 1:
            cluster.scatter(sums, TILE)
            for own in range(hopper.cluster_rank(), TILE.bands, hopper.cluster_size()):
                _store_band(cluster.gather(own, TILE), own, row_terms, product, plan, stint, FORMAT, DTYPE)
        elif stint.end_step < plan.steps.value:
            depot.leave(sums, shelves, TILE)
        else:
            if stint.first_step > 0:
                sums = depot.collect(sums, shelves, plan, share, TILE)
            for band in gl.static_range(len(sums)):
                _store_band(sums[band], band, row_terms, product, plan, stint, FORMAT, DTYPE)


@gluon.jit
def pipeline_kernel(
    # The producers find these by their places in the list.
    x_map: gl.tensor,
    codes_map: gl.tensor,
    scales_map: gl.tensor,
    corrections_map: gl.tensor,
    x_scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    global_scale_ptr: gl.tensor,
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    shelves: Depot,
    m: gl.tensor,
    n: gl.tensor,
    chunks: gl.tensor,
    stages: gl.tensor,
    plan: Schedule,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    weight = Weight(row_exponents_ptr, global_scale_ptr, global_scale_stride, n)
    product = Product(Activations(m, x_scales_ptr), weight, bias_ptr, out_ptr, chunks)
    ring.init(stages, TILE)
    gl.warp_specialize(
        [
            (_consume, (product, plan, stages, shelves, FORMAT, DTYPE, TILE)),
            (producers.produce, (weight, plan, stages, shelves, FORMAT, TILE)),
        ],
        [_PRODUCER_WARPS],
        [_PRODUCER_REGISTERS],
    )
