"""Chooses launch settings: a pure function of the problem and the card.

Each kernel lists its settings and estimates their times, from a few figures for each tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch

from fp4kit.formats import Format
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.pipeline import choices as pipeline
from fp4kit.kernels.fragment.pipeline.tile import PipelineTile
from fp4kit.kernels.fragment.settings import Problem, Settings
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.fragment.warp.tile import WarpTile

Tile = WarpTile | PipelineTile

# The most kernels that one weight has compiled for it, whatever batch sizes it meets.
MAX_COMPILES = 10
# The batch sizes by which a weight's tiles are judged. Decoding and long prompts count twice.
TYPICAL_ROWS = (
    1,
    4,
    12,
    16,
    24,
    32,
    48,
    64,
    64,
    80,
    100,
    128,
    160,
    192,
    256,
    384,
    512,
    1024,
    2048,
    4096,
    8192,
)


def tiles_for(card: Card) -> list[Tile]:
    return [*warp.SLICED_TILES, *(pipeline.TILES if card.is_hopper else warp.WIDE_TILES)]


def estimates(tiles: Iterable[Tile], problem: Problem, card: Card) -> dict[Settings, float]:
    """Microseconds for every way to run these tiles."""
    times: dict[Settings, float] = {}
    for tile in tiles:
        if isinstance(tile, WarpTile):
            times |= {
                each: warp.estimate(each, problem, card) for each in warp.candidates(tile, problem, card)
            }
        else:
            times |= {
                each: pipeline.estimate(each, problem, card)
                for each in pipeline.candidates(tile, problem, card)
            }
    return times


@functools.lru_cache(maxsize=1024)
def shortlist(format: Format, n: int, k: int, card: Card) -> tuple[Tile, ...]:
    """Drops the tile that is missed least, until few enough are left."""
    problems = [Problem(format, torch.bfloat16, m, n, k) for m in TYPICAL_ROWS]
    log_times = {
        tile: [
            math.log(min(estimates([tile], problem, card).values(), default=math.inf)) for problem in problems
        ]
        for tile in tiles_for(card)
    }

    def total_without(dropped: Tile) -> float:
        return sum(map(min, *(times for tile, times in log_times.items() if tile is not dropped)))

    while len(log_times) > MAX_COMPILES:
        del log_times[min(log_times, key=total_without)]
    return tuple(log_times)


def choose(problem: Problem, card: Card) -> Settings:
    times = estimates(shortlist(problem.format, problem.n, problem.k, card), problem, card)
    return min(times, key=times.__getitem__)


def contenders(problem: Problem, card: Card, within: float = 1.75) -> list[Settings]:
    """What is worth timing: the choice, then all whose estimates are within this factor of the least."""
    times = estimates(tiles_for(card), problem, card)
    limit = within * min(times.values())
    return list(
        dict.fromkeys([choose(problem, card), *(each for each, time in times.items() if time <= limit)])
    )
