"""The four warps beside the consumers, each with one thread at work.

Two fill the ring, as far ahead as there are free slots, and two see to the depot's flags.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.operands import Weight
from fp4kit.kernels.fragment.pipeline import depot, hopper, ring, schedule
from fp4kit.kernels.fragment.pipeline.depot import Depot
from fp4kit.kernels.fragment.pipeline.ring import Cursor
from fp4kit.kernels.fragment.pipeline.schedule import Schedule, Share


@gluon.jit
def _stream_weights(
    weight: Weight,
    plan: Schedule,
    share: Share,
    cursor: Cursor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Weights are never written by the launch just ahead, so they fill the ring while it ends."""
    codes_map, scales_map = hopper.tensor_map(1), hopper.tensor_map(2)
    hopper.prefetch_map(codes_map)
    hopper.prefetch_map(scales_map)
    if TILE.corrects:
        corrections_map = hopper.tensor_map(3)
        hopper.prefetch_map(corrections_map)
    if TILE.layout == "aiter":
        # These are the caller's, and come with no fence.
        ptx.wait_for_previous_launch()
    # The maps count in 8-byte elements, and have a row for each strip, or for each two of aiter's scales.
    CODES: gl.constexpr = TILE.chunks * 64
    CORRECTIONS: gl.constexpr = 2 * CODES * TILE.corrects
    SCALES: gl.constexpr = (256 if TILE.layout == "aiter" else CODES) * 2 // FORMAT.block_size
    for index in range(share.stints):
        stint = schedule.stint(plan, share, index, TILE.block_n)
        if FORMAT.scale_type == "e8m0" and TILE.layout == "fragment":
            # The consumers cannot start the stint without these.
            ptx.execute("prefetch.global.L1 [$1]", ((weight.row_exponents + stint.first_n).to(gl.int64),))
        for step in range(stint.first_step, stint.end_step):
            _, codes, scales = ring.parts(cursor, TILE)
            ring.claim(cursor, TILE.strips * (CODES + CORRECTIONS + SCALES) * 8)
            hopper.copy_box(codes, codes_map, stint.first_n // 16, step * CODES, cursor.full)
            if TILE.corrects:
                place = cursor.slot + TILE.corrections_place
                hopper.copy_box(place, corrections_map, stint.first_n // 16, step * CORRECTIONS, cursor.full)
            if TILE.layout == "aiter":
                row, column = stint.first_n // 32, step * TILE.chunks // 4 * (2 * SCALES)
            else:
                row, column = stint.first_n // 16, step * SCALES
            hopper.copy_box(scales, scales_map, row, column, cursor.full)
            cursor = ring.advance(cursor, FORMAT, TILE)


@gluon.jit
def _stream_x(plan: Schedule, share: Share, cursor: Cursor, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Rows that the tile does not use keep whatever the slot held. Their sums are never stored."""
    x_map = hopper.tensor_map(0)
    hopper.prefetch_map(x_map)
    for index in range(share.stints):
        stint = schedule.stint(plan, share, index, TILE.block_n)
        ptx.wait_for_previous_launch()
        for step in range(stint.first_step, stint.end_step):
            x, _, _ = ring.parts(cursor, TILE)
            ring.claim(cursor, plan.rows * (TILE.chunks * 128))
            for chunk in gl.static_range(gl.constexpr(TILE.chunks)):
                column = (step * TILE.chunks + chunk) * 64
                hopper.copy_box(x + chunk * TILE.block_m * 128, x_map, stint.first_m, column, cursor.full)
            cursor = ring.advance(cursor, FORMAT, TILE)


@gluon.jit
def produce(
    weight: Weight,
    plan: Schedule,
    stages: gl.tensor,
    shelves: Depot,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    warp, share, cursor = hopper.warp_in_group(), schedule.share_of_block(plan), ring.start(stages, TILE)
    if hopper.is_elected():
        if warp == 0:
            _stream_weights(weight, plan, share, cursor, FORMAT, TILE)
        elif warp == 1:
            _stream_x(plan, share, cursor, FORMAT, TILE)
        elif hopper.cluster_size() == 1:
            if warp == 2:
                depot.announce(shelves, plan, share, TILE)
            else:
                depot.watch(shelves, plan, share, TILE)
    ptx.sync_warp()
    if hopper.cluster_size() > 1:
        # The consumers meet there, and it counts every thread. Arriving any sooner hangs compute-sanitizer.
        hopper.arrive_at_cluster()
        hopper.wait_for_cluster()
