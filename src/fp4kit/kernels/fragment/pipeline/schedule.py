"""Deals out the steps of K, so that every block gets the same amount of work (stream-K).

The first `shared_tiles` tiles are laid end to end and cut into one equal run of steps for each block.
The others are dealt out whole. A stint is one block's unbroken work on one tile:

    tiles    |       0       |       1       |       2       |       3       | 4 | 5 | 6
    blocks   |         0          |          1         |          2          | 0 | 1 | 2

A block goes through its run backwards. So it first works out the sums that the next block will
want, and last the tile for which it wants sums itself, and it only ever waits for earlier blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment.pipeline import tile as tiling

GROUP_M = gl.constexpr(tiling.GROUP_M)


class Divisor(NamedTuple):
    """Real divisions, one after another, would hold up the first copy for most of a microsecond."""

    value: gl.tensor
    # 2^62 / value, rounded up.
    reciprocal: gl.tensor


class Schedule(NamedTuple):
    blocks: Divisor
    # The steps that a whole tile takes.
    steps: Divisor
    # The tiles in a full group, and the tiles of x in the last group.
    group_size: Divisor
    last_height: Divisor
    tiles_m: gl.tensor
    tiles: gl.tensor
    shared_tiles: gl.tensor
    # The rows of x in a tile.
    rows: gl.tensor


class Share(NamedTuple):
    """This block's run, and how many stints it has there and in all."""

    start: gl.tensor
    end: gl.tensor
    last_shared_tile: gl.tensor
    shared_stints: gl.tensor
    stints: gl.tensor


class Stint(NamedTuple):
    tile: gl.tensor
    first_m: gl.tensor
    first_n: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


@gluon.jit
def divide(dividend: gl.tensor, divisor: Divisor) -> gl.tensor:
    """Exact for any dividend from 0 to 2^31."""
    return gl.umulhi(dividend.to(gl.uint32).to(gl.uint64) << 2, divisor.reciprocal.to(gl.uint64)).to(gl.int32)


@gluon.jit
def share_of_block(plan: Schedule) -> Share:
    block, shared_steps = gl.program_id(0), plan.shared_tiles * plan.steps.value
    start, end = divide(block * shared_steps, plan.blocks), divide((block + 1) * shared_steps, plan.blocks)
    end_tile = divide(end + plan.steps.value - 1, plan.steps)
    shared_stints = end_tile - divide(start, plan.steps)
    whole_stints = divide(plan.tiles - plan.shared_tiles - block + plan.blocks.value - 1, plan.blocks)
    return Share(start, end, end_tile - 1, shared_stints, shared_stints + whole_stints)


@gluon.jit
def leaves_sums(plan: Schedule, share: Share) -> gl.tensor:
    """Whether the run ends inside a tile."""
    return share.end < (share.last_shared_tile + 1) * plan.steps.value


@gluon.jit
def first_helper(plan: Schedule, share: Share) -> gl.tensor:
    """The block that begins the run's first tile, if this one ends it. Otherwise this block."""
    tile_start = (share.last_shared_tile + 1 - share.shared_stints) * plan.steps.value
    helper = gl.program_id(0)
    if share.end >= tile_start + plan.steps.value:
        helper = ((tile_start + 1) * plan.blocks.value - 1) // (plan.shared_tiles * plan.steps.value)
    return helper


@gluon.jit
def stint(plan: Schedule, share: Share, index: gl.tensor, BLOCK_N: gl.constexpr) -> Stint:
    steps = plan.steps.value
    if index < share.shared_stints:
        tile = share.last_shared_tile - index
        first_step = gl.maximum(share.start - tile * steps, 0)
        end_step = gl.minimum(share.end - tile * steps, steps)
    else:
        tile = plan.shared_tiles + (index - share.shared_stints) * plan.blocks.value + gl.program_id(0)
        first_step, end_step = gl.to_tensor(0), steps

    group = divide(tile, plan.group_size)
    place, height = tile - group * plan.group_size.value, gl.minimum(plan.tiles_m - group * GROUP_M, GROUP_M)
    tile_n = gl.where(height == GROUP_M, place // GROUP_M, divide(place, plan.last_height))
    tile_m = group * GROUP_M + place - tile_n * height
    return Stint(tile, tile_m * plan.rows, tile_n * BLOCK_N, first_step, end_step)
