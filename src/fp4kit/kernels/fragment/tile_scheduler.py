"""The wgmma kernel's persistent tile scheduler, with stream-K.

The steps of the first `split_tiles` tiles are laid end to end and cut into one equal range for each CTA. The
other tiles are handed out whole, round-robin. A work tile is one CTA's contiguous steps on one tile:

    tiles   |       0       |       1       |       2       |       3       | 4 | 5 | 6
    CTAs    |         0          |          1         |          2          | 0 | 1 | 2

Each CTA walks its stream-K range in reverse. So it publishes its partial accumulator first, needs its peers'
partials last, and only ever waits for CTAs with a lower index. Split-K over a cluster is the case in which
every tile is split and each range lies within one tile.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import config
from fp4kit.kernels.fragment.config import WgmmaConfig
from fp4kit.kernels.problem import GemmProblem, ceil_div
from fp4kit.kernels.runtime import I32, I64

GROUP_M = gl.constexpr(config.GROUP_M)


class FastDivmod(NamedTuple):
    """A divisor and its reciprocal. A chain of real divisions would delay the first load by most of 1 us."""

    value: gl.tensor
    # 2^62 / value, rounded up.
    reciprocal: gl.tensor


class Schedule(NamedTuple):
    """The scheduler's parameters, computed on the host."""

    ctas: FastDivmod
    # The steps in a whole tile.
    steps: FastDivmod
    # The tiles in a full group of GROUP_M tiles of x, and the tiles of x in the last group.
    group_size: FastDivmod
    last_group_m: FastDivmod
    tiles_m: gl.tensor
    tiles: gl.tensor
    split_tiles: gl.tensor
    # The rows of x in a tile, which may be fewer than block_m.
    rows: gl.tensor


FAST_DIVMOD_TYPE = FastDivmod(I32, I64)
SCHEDULE_TYPE = Schedule(*[FAST_DIVMOD_TYPE] * 4, *[I32] * 4)


class CtaRange(NamedTuple):
    """This CTA's stream-K range of steps, and its number of work tiles: in that range, and in all."""

    start: gl.tensor
    end: gl.tensor
    last_split_tile: gl.tensor
    split_work_tiles: gl.tensor
    work_tiles: gl.tensor


class WorkTile(NamedTuple):
    tile: gl.tensor
    first_m: gl.tensor
    first_n: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


def fast_divmod(value: int) -> FastDivmod:
    return FastDivmod(value, ceil_div(1 << 62, value))


def make_schedule(chosen: WgmmaConfig, problem: GemmProblem) -> Schedule:
    tile = chosen.tile
    tiles_m, tiles_n = ceil_div(problem.m, tile.block_m), ceil_div(problem.n, tile.block_n)
    return Schedule(
        ctas=fast_divmod(chosen.num_ctas),
        steps=fast_divmod(tile.steps(problem.k)),
        group_size=fast_divmod(config.GROUP_M * tiles_n),
        last_group_m=fast_divmod(tiles_m % config.GROUP_M or config.GROUP_M),
        tiles_m=tiles_m,
        tiles=tiles_m * tiles_n,
        split_tiles=chosen.split_tiles,
        # Tiles share x's rows evenly, because TMA is slow to zero-fill rows past the edge.
        rows=ceil_div(problem.m, tiles_m),
    )


@gluon.jit
def divide(dividend: gl.tensor, divisor: FastDivmod) -> gl.tensor:
    """Divides exactly, for any dividend from 0 to 2^31."""
    return gl.umulhi(dividend.to(gl.uint32).to(gl.uint64) << 2, divisor.reciprocal.to(gl.uint64)).to(gl.int32)


@gluon.jit
def cta_range(schedule: Schedule) -> CtaRange:
    cta, split_steps = gl.program_id(0), schedule.split_tiles * schedule.steps.value
    start, end = divide(cta * split_steps, schedule.ctas), divide((cta + 1) * split_steps, schedule.ctas)
    end_tile = divide(end + schedule.steps.value - 1, schedule.steps)
    split = end_tile - divide(start, schedule.steps)
    whole = divide(schedule.tiles - schedule.split_tiles - cta + schedule.ctas.value - 1, schedule.ctas)
    return CtaRange(start, end, end_tile - 1, split, split + whole)


@gluon.jit
def has_partial(schedule: Schedule, own: CtaRange) -> gl.tensor:
    """Whether this CTA's range ends inside a tile, so that it must publish a partial accumulator."""
    return own.end < (own.last_split_tile + 1) * schedule.steps.value


@gluon.jit
def first_peer(schedule: Schedule, own: CtaRange) -> gl.tensor:
    """Returns the CTA that starts the range's first tile if this CTA finishes it, or else this CTA."""
    tile_start = (own.last_split_tile + 1 - own.split_work_tiles) * schedule.steps.value
    peer = gl.program_id(0)
    if own.end >= tile_start + schedule.steps.value:
        peer = ((tile_start + 1) * schedule.ctas.value - 1) // (schedule.split_tiles * schedule.steps.value)
    return peer


@gluon.jit
def work_tile(schedule: Schedule, own: CtaRange, index: gl.tensor, BLOCK_N: gl.constexpr) -> WorkTile:
    steps = schedule.steps.value
    if index < own.split_work_tiles:
        tile = own.last_split_tile - index
        first_step = gl.maximum(own.start - tile * steps, 0)
        end_step = gl.minimum(own.end - tile * steps, steps)
    else:
        tile = schedule.split_tiles + (index - own.split_work_tiles) * schedule.ctas.value + gl.program_id(0)
        first_step, end_step = gl.to_tensor(0), steps

    # Grouped rasterisation, for L2 reuse.
    group = divide(tile, schedule.group_size)
    in_group = tile - group * schedule.group_size.value
    group_m = gl.minimum(schedule.tiles_m - group * GROUP_M, GROUP_M)
    tile_n = gl.where(group_m == GROUP_M, in_group // GROUP_M, divide(in_group, schedule.last_group_m))
    tile_m = group * GROUP_M + in_group - tile_n * group_m
    return WorkTile(tile, tile_m * schedule.rows, tile_n * BLOCK_N, first_step, end_step)
