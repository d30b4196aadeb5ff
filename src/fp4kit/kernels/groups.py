"""Cuts each expert's rows of x into tiles, from offsets that only the device knows.

Tiles are numbered through all the experts in turn, and an empty expert has none. An offset is held between
the one before it and the end of x, so whatever they are, each row belongs to one expert or to the tail.

Triton and Gluon kernels both call these. They bring `lanes`, a range, since Gluon's needs a layout.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

# The experts that are looked at together: four for each lane of a warp.
WINDOW = tl.constexpr(128)


class Groups(NamedTuple):
    offsets: tl.tensor
    experts: tl.tensor
    # Of x.
    rows: tl.tensor


class Place(NamedTuple):
    """A tile's expert and rows. Past the last tile, there are no rows."""

    expert: tl.tensor
    first_m: tl.tensor
    end_m: tl.tensor


class Total(NamedTuple):
    """Of the experts so far."""

    rows: tl.tensor
    tiles: tl.tensor


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _ends(groups: Groups, experts: tl.tensor, least: tl.tensor) -> tl.tensor:
    stated = tl.load(groups.offsets + experts, (experts >= 0) & (experts < groups.experts), 0)
    return tl.associative_scan(tl.minimum(tl.maximum(stated, least), groups.rows), 0, _larger)


@triton.jit
def window(groups: Groups, experts: tl.tensor, before: Total, BLOCK_M: tl.constexpr) -> tl.tuple:
    """For consecutive experts: where their rows and tiles start, where they end, and the total after them."""
    first_rows, end_rows = _ends(groups, experts - 1, before.rows), _ends(groups, experts, before.rows)
    tiles = (end_rows - first_rows + (BLOCK_M - 1)) // BLOCK_M
    end_tiles = before.tiles + tl.cumsum(tiles, 0)
    total = Total(tl.max(end_rows, 0), before.tiles + tl.sum(tiles, 0))
    return Total(first_rows, end_tiles - tiles), Total(end_rows, end_tiles), total


@triton.jit
def find(groups: Groups, tile: tl.tensor, lanes: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The tile's place, and the first row of the tail."""
    first, expert, first_m, end_m = tile * 0, tile * 0, tile * 0, tile * 0
    total = Total(first, first)
    while first < groups.experts:
        starts, ends, total = window(groups, first + lanes, total, BLOCK_M)
        has_tile = (starts.tiles <= tile) & (tile < ends.tiles)
        expert += tl.sum(tl.where(has_tile, first + lanes, 0), 0)
        first_m += tl.sum(tl.where(has_tile, starts.rows + (tile - starts.tiles) * BLOCK_M, 0), 0)
        end_m += tl.sum(tl.where(has_tile, ends.rows, 0), 0)
        first += lanes.shape[0]
    return Place(expert, first_m, end_m), total.rows


@triton.jit
def clear_tail(
    out_ptr: tl.tensor, first_row: tl.tensor, rows: tl.tensor, width: tl.tensor, lanes: tl.tensor
) -> None:
    """The rows that no expert has give zeros. Every block of the grid's first axis takes a share."""
    SIZE: tl.constexpr = lanes.shape[0]
    first = first_row.to(tl.int64) * width + tl.program_id(0).to(tl.int64) * SIZE
    end = rows.to(tl.int64) * width
    while first < end:
        tl.store(out_ptr + first + lanes, 0.0, first + lanes < end)
        first += tl.num_programs(0).to(tl.int64) * SIZE
