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

_NAME = gl.constexpr("pipeline_kernel")


@gluon.jit
def weight_maps(KERNEL: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Those of the codes, the scales and any corrections."""
    maps: gl.tuple = ()
    for index in gl.static_range(1, 3 + TILE.corrects):
        maps += (hopper.tensor_map(KERNEL, index),)
        hopper.prefetch_map(maps[index - 1])
    return maps


@gluon.jit
def prefetch_tops(
    row_exponents: gl.tensor, first_n: gl.tensor, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> None:
    """The consumers cannot start a stint without these."""
    if FORMAT.scale_type == "e8m0" and TILE.layout == "fragment":
        ptx.execute("prefetch.global.L1 [$1]", ((row_exponents + first_n).to(gl.int64),))


@gluon.jit
def fetch_weights(
    maps: gl.tuple,
    strip: gl.tensor,
    step: gl.tensor,
    cursor: Cursor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> Cursor:
    """Fills a slot with one step of a tile, from its first strip on, and returns the next slot."""
    # The maps count in 8-byte elements, and have a row for each strip, or for each two of aiter's scales.
    CODES: gl.constexpr = TILE.chunks * 64
    CORRECTIONS: gl.constexpr = 2 * CODES * TILE.corrects
    SCALES: gl.constexpr = (256 if TILE.layout == "aiter" else CODES) * 2 // FORMAT.block_size
    _, codes, scales = ring.parts(cursor, TILE)
    ring.claim(cursor, TILE.strips * (CODES + CORRECTIONS + SCALES) * 8)
    hopper.copy_box(codes, maps[0], strip, step * CODES, cursor.full)
    if TILE.corrects:
        hopper.copy_box(cursor.slot + TILE.corrections_place, maps[2], strip, step * CORRECTIONS, cursor.full)
    if TILE.layout == "aiter":
        row, column = strip // 2, step * TILE.chunks // 4 * (2 * SCALES)
    else:
        row, column = strip, step * SCALES
    hopper.copy_box(scales, maps[1], row, column, cursor.full)
    return ring.advance(cursor, FORMAT, TILE)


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
    maps = weight_maps(_NAME, TILE)
    if TILE.layout == "aiter":
        # These are the caller's, and come with no fence.
        ptx.wait_for_previous_launch()
    for index in range(share.stints):
        stint = schedule.stint(plan, share, index, TILE.block_n)
        prefetch_tops(weight.row_exponents, stint.first_n, FORMAT, TILE)
        for step in range(stint.first_step, stint.end_step):
            cursor = fetch_weights(maps, stint.first_n // 16, step, cursor, FORMAT, TILE)


@gluon.jit
def _stream_x(plan: Schedule, share: Share, cursor: Cursor, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Rows that the tile does not use keep whatever the slot held. Their sums are never stored."""
    x_map = hopper.tensor_map(_NAME, 0)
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
