"""Chooses launch settings: a pure function of the problem and the card.

Each kernel lists its settings and estimates their times, from a few figures for each tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from types import ModuleType

import torch

from fp4kit.core.formats import Format
from fp4kit.kernels.fragment.pipeline import choices as pipeline
from fp4kit.kernels.fragment.settings import Problem, Settings, Tile
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.fragment.warp.tile import WarpTile
from fp4kit.kernels.problem import DeviceInfo

# The most kernels that one weight has compiled for it, whatever batch sizes it meets.
MAX_COMPILES = 10
# The batch sizes by which a weight's tiles are judged.
TYPICAL_ROWS = (1, 4, 12, 16, 24, 32, 48, 64, 80, 100, 128, 160, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
# Settings whose estimates are more than this many times the least are not worth timing.
WORTH_TIMING = 1.75


def tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """For the fragment layout, and x as it is."""
    return [*warp.SLICED_TILES, *(pipeline.PLAIN_TILES if gpu.is_hopper else warp.WIDE_TILES)]


def special_tiles_for(gpu: DeviceInfo) -> list[Tile]:
    return [*warp.SPECIAL_TILES, *(pipeline.AITER_TILES if gpu.is_hopper else ())]


def correcting_tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """A product with corrections is one launch, so the wide tiles never split K."""
    return [
        *warp.SLICED_CORRECTING_TILES,
        *(pipeline.CORRECTING_TILES if gpu.is_hopper else warp.WIDE_CORRECTING_TILES),
    ]


def estimates(tiles: Iterable[Tile], problem: Problem, gpu: DeviceInfo) -> dict[Settings, float]:
    """Microseconds for every way to run these tiles."""
    times: dict[Settings, float] = {}
    for tile in tiles:
        kernel: ModuleType = warp if isinstance(tile, WarpTile) else pipeline
        for settings in kernel.candidates(tile, problem, gpu):
            times[settings] = kernel.estimate(settings, problem, gpu)
    return times


@functools.lru_cache(maxsize=1024)
def shortlist(format: Format, n: int, k: int, gpu: DeviceInfo) -> tuple[Tile, ...]:
    """Drops the tile that is missed least, until few enough are left."""

    def log_time(tile: Tile, m: int) -> float:
        times = estimates([tile], Problem(format, torch.bfloat16, m, n, k), gpu)
        return math.log(min(times.values(), default=math.inf))

    log_times = {tile: [log_time(tile, m) for m in TYPICAL_ROWS] for tile in tiles_for(gpu)}

    def total_without(dropped: Tile) -> float:
        return sum(map(min, *(times for tile, times in log_times.items() if tile is not dropped)))

    while len(log_times) > MAX_COMPILES:
        del log_times[min(log_times, key=total_without)]
    return tuple(log_times)


def choose(problem: Problem, gpu: DeviceInfo) -> Settings:
    format, _, _, n, k = problem
    tiles = correcting_tiles_for(gpu) if format.has_corrections else shortlist(format, n, k, gpu)
    times = estimates(tiles, problem, gpu)
    return min(times, key=times.__getitem__)


def contenders(problem: Problem, gpu: DeviceInfo) -> list[Settings]:
    """The choice, and then the others that are worth timing, from all tiles."""
    choice, times = choose(problem, gpu), estimates(tiles_for(gpu), problem, gpu)
    limit = WORTH_TIMING * min(times.values())
    return [choice, *(each for each, time in times.items() if time <= limit and each != choice)]
