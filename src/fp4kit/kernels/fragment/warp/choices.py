"""The warp kernel's settings for a problem, and how long each should take.

The busiest multiprocessor sets the time. It runs its blocks in waves of as many as fit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp4kit.kernels.fragment.estimating import overlapped, reading_time
from fp4kit.kernels.fragment.settings import Problem, WarpSettings, ceil_div
from fp4kit.kernels.fragment.warp.tile import MAX_SPLITS, WarpTile
from fp4kit.kernels.problem import DeviceInfo


class Cost(NamedTuple):
    """Microseconds, fitted on an H200."""

    # Filling the ring, and the epilogue.
    block: float
    # A step's waiting, which the blocks of a wave do together, and its work, at which they take turns.
    step_latency: float
    step_work: float


SLICED_TILES = {
    WarpTile(8, 16, warps=8, slices=8, stages=4, resident=4): Cost(0.30, 0.034, 0.110),
    WarpTile(8, 32, warps=8, slices=8, stages=4, resident=3): Cost(0.37, 0.054, 0.201),
    WarpTile(8, 32, warps=4, slices=4, stages=3, resident=6): Cost(0.17, 0.134, 0.077),
    WarpTile(8, 64, warps=4, slices=4, stages=3, resident=4): Cost(0.18, 0.130, 0.183),
    WarpTile(16, 32, warps=8, slices=8, stages=3, resident=2): Cost(0.43, 0.043, 0.278),
    WarpTile(16, 64, warps=4, slices=4, stages=3, resident=3): Cost(0.30, 0.141, 0.217),
}
# For the cards that have no wgmma.
WIDE_TILES = {
    WarpTile(32, 128, warps=4, slices=1, stages=4, resident=3): Cost(0.00, 0.085, 0.179),
    WarpTile(64, 128, warps=4, slices=1, stages=4, resident=2): Cost(0.00, 0.123, 0.288),
}
# Those that round x, and those that read aiter's layout.
SPECIAL_TILES = {
    WarpTile(8, 32, 8, 8, 4, 3, rounds_x=True): Cost(0.37, 0.054, 0.315),
    WarpTile(16, 32, 8, 8, 3, 2, rounds_x=True): Cost(0.43, 0.043, 0.490),
    WarpTile(16, 64, 4, 4, 3, 3, rounds_x=True): Cost(0.30, 0.141, 0.330),
    WarpTile(8, 32, 8, 8, 4, 3, "aiter", rounds_x=True): Cost(0.37, 0.054, 0.470),
    WarpTile(16, 64, 4, 4, 3, 3, "aiter", rounds_x=True): Cost(0.30, 0.141, 0.520),
    WarpTile(8, 32, 8, 8, 4, 3, "aiter"): Cost(0.37, 0.054, 0.335),
    WarpTile(16, 32, 8, 8, 3, 2, "aiter"): Cost(0.43, 0.043, 0.420),
}
# For weights with corrections. The wide ones are again for the cards that have no wgmma.
SLICED_CORRECTING_TILES = {
    WarpTile(8, 16, 8, 8, 3, 3, corrects=True): Cost(0.17, 0.074, 0.218),
    WarpTile(8, 16, 4, 4, 3, 6, corrects=True): Cost(0.00, 0.130, 0.102),
    WarpTile(16, 16, 8, 8, 3, 2, corrects=True): Cost(0.19, 0.070, 0.281),
    WarpTile(16, 32, 4, 4, 3, 3, corrects=True): Cost(0.20, 0.085, 0.222),
}
WIDE_CORRECTING_TILES = {
    WarpTile(32, 32, 4, 4, 3, 2, corrects=True): Cost(0.78, 0.139, 0.299),
    WarpTile(64, 64, 4, 1, 4, 3, corrects=True): Cost(0.21, 0.130, 0.232),
    WarpTile(64, 128, 4, 1, 3, 2, corrects=True): Cost(0.08, 0.169, 0.432),
}
TILES = SLICED_TILES | WIDE_TILES | SPECIAL_TILES | SLICED_CORRECTING_TILES | WIDE_CORRECTING_TILES
LAUNCH = 0.76
WAVE = 0.53
# With room for the next launch, a block starts with a full ring. Its reads then compete with that launch's.
HEAD_START = 0.091
HEAD_START_TOLL = 0.023
# The launch takes 0.9 on the card. The rest is for its host time, so a near tie goes to one launch.
SUM_LAUNCH = 1.6
SUM_PER_ELEMENT = 1.45e-6


def _resident(tile: WarpTile, problem: Problem, gpu: DeviceInfo) -> int:
    return min(tile.resident, gpu.max_ctas_per_sm(tile.shared_memory(problem.format)))


def candidates(tile: WarpTile, problem: Problem, gpu: DeviceInfo) -> Iterator[WarpSettings]:
    resident, tiles = _resident(tile, problem, gpu), tile.blocks(problem.m, problem.n)
    chunks = ceil_div(problem.k, 64)
    # Four blocks keep any multiprocessor busy, and bound the parts to some tens of megabytes.
    most_splits = max(1, min(4 * gpu.num_sms // tiles, MAX_SPLITS)) if tile.may_split else 1
    for splits in range(1, most_splits + 1):
        leaves_a_part_empty = ceil_div(chunks, ceil_div(chunks, splits)) < splits
        if leaves_a_part_empty or resident == 0:
            continue
        # An overlapped launch piles onto the first multiprocessors to come free, which costs up to
        # 40%. So its blocks claim enough memory that none can take more than its share.
        blocks = ceil_div(tiles * splits, gpu.num_sms)
        yield WarpSettings(tile, splits, blocks if gpu.is_hopper and blocks < resident else None)
        if gpu.is_hopper and 2 * blocks <= resident:
            yield WarpSettings(tile, splits, 2 * blocks)


def estimate(settings: WarpSettings, problem: Problem, gpu: DeviceInfo) -> float:
    tile, splits, cost = settings.tile, settings.splits, TILES[settings.tile]
    resident = _resident(tile, problem, gpu)
    blocks = ceil_div(tile.blocks(problem.m, problem.n) * splits, gpu.num_sms)
    waves, steps = ceil_div(blocks, resident), ceil_div(problem.k, 64 * tile.slices * splits)
    work = overlapped(steps * (waves * cost.step_latency + blocks * cost.step_work), reading_time(problem))
    time = LAUNCH + waves * WAVE + blocks * cost.block + work
    if settings.room == 2 * blocks:
        time += HEAD_START_TOLL * work - HEAD_START * min(1.0, steps / tile.stages)
    if splits > 1:
        time += SUM_LAUNCH + SUM_PER_ELEMENT * splits * problem.m * problem.n
    return time
