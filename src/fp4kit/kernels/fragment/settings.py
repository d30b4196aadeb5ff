"""Launch settings for the fragment kernel: a pure function of the problem and the card.

The busiest multiprocessor sets the time. It runs its blocks in waves of as many as fit, and a block
takes one step for each chunk of K. The memory system is left out, because every choice reads the
weight once. The figures are microseconds, fitted on an H200 over 20 weights at M from 1 to 1500.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fp4kit.formats import Format
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.tile import MAX_SPLITS, Tile


class Cost(NamedTuple):
    # The blocks that a multiprocessor's registers and shared memory hold at once.
    resident: int
    # Filling the ring, and the epilogue.
    wave: float
    # A step's waiting, which the blocks of a wave do together, and its work, at which they take turns.
    step_latency: float
    step_work: float


# A weight meets one tile for M = 1, at most eight for more, and the sum of parts: ten compiles.
ONE_ROW = {
    Tile(1, 16, warps=8, slices=8, stages=3): Cost(4, 0.27, 0.045, 0.198),
    Tile(1, 32, warps=4, slices=4, stages=4): Cost(3, 0.36, 0.106, 0.110),
    Tile(1, 32, warps=8, slices=8, stages=4): Cost(3, 0.71, 0.071, 0.294),
}
FEW_ROWS = {
    Tile(8, 32, warps=8, slices=8, stages=3): Cost(3, 0.59, 0.050, 0.305),
    Tile(16, 32, warps=4, slices=4, stages=4): Cost(4, 0.58, 0.079, 0.176),
    Tile(16, 128, warps=4, slices=1, stages=4, registers=96): Cost(5, 0.38, 0.107, 0.144),
}
MANY_ROWS = {
    Tile(32, 128, warps=4, slices=1, stages=4): Cost(6, 0.49, 0.098, 0.199),
    Tile(64, 128, warps=4, slices=1, stages=4): Cost(2, 0.57, 0.166, 0.307),
}
MANY_ROWS_ON_HOPPER = {
    Tile(32, 128, warps=4, slices=1, stages=6, uses_wgmma=True): Cost(4, 0.88, 0.150, 0.154),
    Tile(64, 128, warps=4, slices=1, stages=4, uses_wgmma=True): Cost(3, 0.81, 0.157, 0.177),
    Tile(128, 64, warps=4, slices=1, stages=4, uses_wgmma=True): Cost(3, 0.76, 0.116, 0.152),
    Tile(128, 128, warps=4, slices=1, stages=4, uses_wgmma=True): Cost(2, 1.21, 0.070, 0.318),
    Tile(256, 128, warps=8, slices=1, stages=4, uses_wgmma=True): Cost(1, 3.67, 0.304, 0.304),
}
# The launch takes 0.9 on the card. The rest is for its host time, so a near tie goes to one launch.
SUM_LAUNCH = 1.6
SUM_PER_ELEMENT = 1.45e-6
# CUDA keeps this much of a multiprocessor's shared memory for each block.
RESERVED_BYTES = 1024


@dataclass(frozen=True)
class Settings:
    tile: Tile
    splits: int = 1
    # What each block claims, if that is more than it needs.
    shared_memory: int = 0

    def __str__(self) -> str:
        return f"{self.tile}, K in {self.splits} parts" if self.splits > 1 else str(self.tile)


def tiles_for(card: Card) -> dict[Tile, Cost]:
    return ONE_ROW | FEW_ROWS | (MANY_ROWS_ON_HOPPER if card.is_hopper else MANY_ROWS)


def choose(m: int, n: int, k: int, format: Format, card: Card) -> Settings:
    return min(_estimates(m, n, k, format, card), key=lambda estimate: estimate[0])[1]


def _estimates(m: int, n: int, k: int, format: Format, card: Card) -> Iterator[tuple[float, Settings]]:
    chunks, capacity = _ceil_div(k, 64), card.shared_memory + RESERVED_BYTES
    for tile, cost in tiles_for(card).items():
        if (tile in ONE_ROW) != (m == 1):
            continue
        resident = min(cost.resident, capacity // (tile.shared_memory(format) + RESERVED_BYTES))
        # Four blocks keep any multiprocessor busy, and bound the parts to some tens of megabytes.
        most_splits = 4 * card.multiprocessors // tile.blocks(m, n) if tile.may_split else 1
        for wanted in range(1, max(1, min(most_splits, MAX_SPLITS)) + 1):
            chunks_per_split = _ceil_div(chunks, wanted)
            splits = _ceil_div(chunks, chunks_per_split)
            blocks = _ceil_div(tile.blocks(m, n) * splits, card.multiprocessors)
            waves, steps = _ceil_div(blocks, resident), _ceil_div(chunks_per_split, tile.slices)
            time = waves * cost.wave + steps * (waves * cost.step_latency + blocks * cost.step_work)
            if splits > 1:
                time += SUM_LAUNCH + SUM_PER_ELEMENT * splits * m * n
            # An overlapped launch piles onto the first multiprocessors to come free, which costs up
            # to 40%. So its blocks claim enough memory that none can take more than its share.
            yield time, Settings(tile, splits, capacity // (blocks + 1) if card.is_hopper else 0)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
