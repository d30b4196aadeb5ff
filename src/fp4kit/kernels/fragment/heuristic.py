"""Chooses launch settings: a pure function of the problem and the card.

Each kernel lists its settings and estimates their times, from a few figures for each tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from types import ModuleType

import torch

from fp4kit.formats import Format
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.pipeline import choices as pipeline
from fp4kit.kernels.fragment.settings import Problem, Settings, Tile
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.fragment.warp.tile import WarpTile

# The most kernels that one weight has compiled for it, whatever batch sizes it meets.
MAX_COMPILES = 10
# The batch sizes by which a weight's tiles are judged.
TYPICAL_ROWS = (1, 4, 12, 16, 24, 32, 48, 64, 80, 100, 128, 160, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
# Settings whose estimates are more than this many times the least are not worth timing.
WORTH_TIMING = 1.75


def tiles_for(card: Card) -> list[Tile]:
    """For the fragment layout, and x as it is."""
    return [*warp.SLICED_TILES, *(pipeline.PLAIN_TILES if card.is_hopper else warp.WIDE_TILES)]


def special_tiles_for(card: Card) -> list[Tile]:
    return [*warp.SPECIAL_TILES, *(pipeline.AITER_TILES if card.is_hopper else ())]


def correcting_tiles_for(card: Card) -> list[Tile]:
    """A product with corrections is one launch, so the wide tiles never split K."""
    return [
        *warp.SLICED_CORRECTING_TILES,
        *(pipeline.CORRECTING_TILES if card.is_hopper else warp.WIDE_CORRECTING_TILES),
    ]


def estimates(tiles: Iterable[Tile], problem: Problem, card: Card) -> dict[Settings, float]:
    """Microseconds for every way to run these tiles."""
    times: dict[Settings, float] = {}
    for tile in tiles:
        kernel: ModuleType = warp if isinstance(tile, WarpTile) else pipeline
        for settings in kernel.candidates(tile, problem, card):
            times[settings] = kernel.estimate(settings, problem, card)
    return times


@functools.lru_cache(maxsize=1024)
def shortlist(format: Format, n: int, k: int, card: Card) -> tuple[Tile, ...]:
    """Drops the tile that is missed least, until few enough are left."""

    def log_time(tile: Tile, m: int) -> float:
        times = estimates([tile], Problem(format, torch.bfloat16, m, n, k), card)
        return math.log(min(times.values(), default=math.inf))

    log_times = {tile: [log_time(tile, m) for m in TYPICAL_ROWS] for tile in tiles_for(card)}

    def total_without(dropped: Tile) -> float:
        return sum(map(min, *(times for tile, times in log_times.items() if tile is not dropped)))

    while len(log_times) > MAX_COMPILES:
        del log_times[min(log_times, key=total_without)]
    return tuple(log_times)


def choose(problem: Problem, card: Card) -> Settings:
    format, _, _, n, k = problem
    tiles = correcting_tiles_for(card) if format.has_corrections else shortlist(format, n, k, card)
    times = estimates(tiles, problem, card)
    return min(times, key=times.__getitem__)


def contenders(problem: Problem, card: Card) -> list[Settings]:
    """The choice, and then the others that are worth timing, from all tiles."""
    choice, times = choose(problem, card), estimates(tiles_for(card), problem, card)
    limit = WORTH_TIMING * min(times.values())
    return [choice, *(each for each, time in times.items() if time <= limit and each != choice)]
