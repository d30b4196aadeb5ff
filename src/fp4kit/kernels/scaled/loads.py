"""Reads one step of each operand. Past an edge, codes and values are zero."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import tiles


@triton.jit
def load_bytes(
    base: tl.tensor,
    rows: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    BYTES: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """[rows, BYTES] of a matrix whose rows lie in runs of whole vectors."""
    columns = step * BYTES + tl.arange(0, BYTES)[None, :]
    offsets = tiles.byte_offsets(0, rows[:, None], columns, row_count, width, TILING)
    return tl.load(base + offsets, (rows < row_count)[:, None] & (columns < width), other=0)


@triton.jit
def load_values(
    row_ptrs: tl.tensor, live: tl.tensor, step: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    columns = step * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.load(row_ptrs[:, None] + columns, live[:, None] & (columns < k), other=0.0)


@triton.jit
def load_tiled_scales(
    base: tl.tensor,
    first_row: tl.tensor,
    row_count: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """[ROWS, BLOCKS], read as whole tiles. Their order is the units' own, so the permutation is free."""
    HEIGHT: tl.constexpr = 32 if TILING == "aiter scales" else 128
    WIDTH: tl.constexpr = 8 if TILING == "aiter scales" else 4
    bands = first_row // HEIGHT + tl.arange(0, ROWS // HEIGHT)[:, None]
    places = step * (BLOCKS * HEIGHT) + tl.arange(0, BLOCKS * HEIGHT)[None, :]
    band_bytes = tl.cdiv(width, WIDTH) * (WIDTH * HEIGHT)
    inside = (bands * HEIGHT < row_count) & (places < band_bytes)
    stored = tl.load(base + bands.to(tl.int64) * band_bytes + places, inside, other=0)
    if TILING == "aiter scales":
        digits = stored.reshape(ROWS // 32, BLOCKS // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        # aiter leaves its padding as it finds it, and a NaN would outlast the zero codes.
        within_k = step * BLOCKS + tl.arange(0, BLOCKS)[None, :] < width
        return tl.where(within_k, digits.reshape(ROWS, BLOCKS), 0).to(tl.uint8)
    else:
        return stored.reshape(ROWS // 128, BLOCKS // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(ROWS, BLOCKS)
