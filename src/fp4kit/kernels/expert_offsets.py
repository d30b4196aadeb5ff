"""Cuts each expert's rows of x into tiles, on the device, where the offsets are.

Tiles are numbered through all the experts in order, and an empty expert has none. Each offset is clamped
between the previous one and M, so with any offsets a row belongs to one expert or to the tail, which is
zeroed. Both Triton and Gluon kernels call these functions. The caller passes `lanes`, an `arange`, because
Gluon's needs a layout.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

# The experts that one scan covers: four for each lane of a warp.
SCAN_WIDTH = tl.constexpr(128)


def scan_width(experts: int) -> int:
    """Returns the lanes of a Triton kernel's scan: a power of two, and no more than the experts need."""
    return min(SCAN_WIDTH.value, max(16, triton.next_power_of_2(experts)))


class ExpertOffsets(NamedTuple):
    ends: tl.tensor
    experts: tl.tensor
    # The number of rows of x.
    rows: tl.tensor


class ExpertTile(NamedTuple):
    """A tile's expert and range of rows. Past the last tile, the range is empty."""

    expert: tl.tensor
    first_m: tl.tensor
    end_m: tl.tensor


class Cumulative(NamedTuple):
    """A running count of rows and tiles, over the experts so far."""

    rows: tl.tensor
    tiles: tl.tensor


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)


@triton.jit
def _clamped_ends(offsets: ExpertOffsets, experts: tl.tensor, least: tl.tensor) -> tl.tensor:
    stated = tl.load(offsets.ends + experts, (experts >= 0) & (experts < offsets.experts), 0)
    return tl.associative_scan(tl.minimum(tl.maximum(stated, least), offsets.rows), 0, _larger)


@triton.jit
def scan_experts(
    offsets: ExpertOffsets, experts: tl.tensor, before: Cumulative, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """Returns where consecutive experts' rows and tiles start, where they end, and the new total."""
    first_rows = _clamped_ends(offsets, experts - 1, before.rows)
    end_rows = _clamped_ends(offsets, experts, before.rows)
    tiles = (end_rows - first_rows + (BLOCK_M - 1)) // BLOCK_M
    end_tiles = before.tiles + tl.cumsum(tiles, 0)
    total = Cumulative(tl.max(end_rows, 0), before.tiles + tl.sum(tiles, 0))
    return Cumulative(first_rows, end_tiles - tiles), Cumulative(end_rows, end_tiles), total


@triton.jit
def find_tile(offsets: ExpertOffsets, tile: tl.tensor, lanes: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Returns the `ExpertTile` with this index, and the first row of the tail."""
    first, expert, first_m, end_m = tile * 0, tile * 0, tile * 0, tile * 0
    total = Cumulative(first, first)
    while first < offsets.experts:
        starts, ends, total = scan_experts(offsets, first + lanes, total, BLOCK_M)
        has_tile = (starts.tiles <= tile) & (tile < ends.tiles)
        expert += tl.sum(tl.where(has_tile, first + lanes, 0), 0)
        first_m += tl.sum(tl.where(has_tile, starts.rows + (tile - starts.tiles) * BLOCK_M, 0), 0)
        end_m += tl.sum(tl.where(has_tile, ends.rows, 0), 0)
        first += lanes.shape[0]
    return ExpertTile(expert, first_m, end_m), total.rows


@triton.jit
def clear_tail(
    out_ptr: tl.tensor, first_row: tl.tensor, rows: tl.tensor, width: tl.tensor, lanes: tl.tensor
) -> None:
    """Zeroes the output rows past the last offset. All CTAs along the grid's first axis share the work."""
    SIZE: tl.constexpr = lanes.shape[0]
    first = first_row.to(tl.int64) * width + tl.program_id(0).to(tl.int64) * SIZE
    end = rows.to(tl.int64) * width
    while first < end:
        tl.store(out_ptr + first + lanes, 0.0, first + lanes < end)
        first += tl.num_programs(0).to(tl.int64) * SIZE


@triton.jit
def locate(
    out_ptr: tl.tensor,
    offsets: ExpertOffsets,
    width: tl.tensor,
    SCAN_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[ExpertTile, tl.tensor]:
    """Zeroes a Triton CTA's share of the tail, and returns its `ExpertTile` and first output column."""
    across = tl.cdiv(width, COLUMNS)
    tile, tail = find_tile(offsets, tl.program_id(0) // across, tl.arange(0, SCAN_WIDTH), ROWS)
    clear_tail(out_ptr, tail, offsets.rows, width, tl.arange(0, 1024))
    return tile, tl.program_id(0) % across * COLUMNS
