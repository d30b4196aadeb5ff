"""A persistent block's table of the experts, in shared memory, in which it looks up each of its tiles.

Entry e holds the rows and the tiles of x that come before expert e. Blocks take tiles in turn, along the
weight first, so those that run together share x and an expert's weights in L2.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels import expert_offsets
from fp4kit.kernels.expert_offsets import Cumulative, ExpertOffsets
from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.grouped import stack
from fp4kit.kernels.fragment.pipeline import schedule
from fp4kit.kernels.fragment.pipeline.schedule import Divisor


class Roster(NamedTuple):
    address: gl.tensor
    experts: gl.tensor
    tiles: gl.tensor
    tiles_n: Divisor


class Stint(NamedTuple):
    expert: gl.tensor
    first_m: gl.tensor
    end_m: gl.tensor
    # The rows, in the tile's grains.
    grains: gl.tensor
    first_n: gl.tensor


@gluon.jit
def write(address: gl.tensor, grouping: ExpertOffsets, tiles_n: Divisor, TILE: gl.constexpr) -> gl.tuple:
    """The roster, which holds from the next barrier on, and the first row of the tail."""
    lanes, total = stack.expert_lanes(), Cumulative(gl.to_tensor(0), gl.to_tensor(0))
    for first in range(0, grouping.experts, stack.WINDOW):
        experts = first + lanes
        _, ends, total = expert_offsets.scan_experts(grouping, experts, total, gl.constexpr(TILE.block_m))
        is_mine = (experts < grouping.experts) & (ptx.thread() < 32)
        ptx.store_two_words(address + (experts + 1) * 8, ends.rows, ends.tiles, is_mine)
    ptx.store_two_words(address, 0, 0, ptx.thread() == 0)
    return Roster(address, grouping.experts, total.tiles * tiles_n.value, tiles_n), total.rows


@gluon.jit
def stint(roster: Roster, tile: gl.tensor, TILE: gl.constexpr) -> Stint:
    tile_m = schedule.divide(tile, roster.tiles_n)
    expert, beyond = gl.to_tensor(0), roster.experts
    while expert + 1 < beyond:
        middle = (expert + beyond) >> 1
        is_reached = ptx.load_word(roster.address + middle * 8 + 4) <= tile_m
        expert, beyond = gl.where(is_reached, middle, expert), gl.where(is_reached, beyond, middle)
    entry = roster.address + expert * 8
    first_row, first_tile = ptx.load_word(entry), ptx.load_word(entry + 4)
    end_row, end_tile = ptx.load_word(entry + 8), ptx.load_word(entry + 12)

    # An expert's tiles share its rows evenly. A narrow one would cost all of the decoding for few of them.
    grains, tiles, index = (
        gl.cdiv(end_row - first_row, TILE.grain),
        end_tile - first_tile,
        tile_m - first_tile,
    )
    least, longer = grains // tiles, grains % tiles
    first_m = first_row + (index * least + gl.minimum(index, longer)) * TILE.grain
    own = least + (index < longer).to(gl.int32)
    first_n = (tile - tile_m * roster.tiles_n.value) * TILE.block_n
    return Stint(expert, first_m, gl.minimum(first_m + own * TILE.grain, end_row), own, first_n)
