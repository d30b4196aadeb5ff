"""Chooses a grouped kernel's tile: a pure function of the problem and the card.

The host does not know the loads, so it goes by their mean. Any tile is right for any loads, and an elastic
one is quick for most. The limits are from an H100, on 32 and on 128 experts, with 1 to 4096 tokens.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from fp4kit.kernels.fragment.grouped.settings import ElasticTile, GroupedProblem, GroupedTile
from fp4kit.kernels.fragment.settings import ceil_div
from fp4kit.kernels.fragment.warp.tile import WarpTile
from fp4kit.kernels.problem import DeviceInfo

DECODE_TILE = WarpTile(8, 32, warps=4, slices=4, stages=3, resident=6)
# Each with the most rows that an expert should have on average. An even load is within two square roots of
# its mean, so the first ones leave that much room: a second tile would decode the expert again.
ELASTIC_TILES = {
    ElasticTile(48, 128, chunks=2, resident=2, narrower=(16, 32)): 38,
    ElasticTile(128, 128, chunks=2, resident=1, narrower=(16, 32, 48, 64, 80, 96, 112)): 106,
    ElasticTile(160, 128, chunks=2, resident=1, narrower=(32, 96, 112, 128, 144)): 400,
    ElasticTile(256, 128, chunks=1, resident=1, narrower=(32, 128, 160, 192, 224)): math.inf,
}
# For the cards that have no wgmma.
WARP_TILES = {
    WarpTile(16, 64, warps=4, slices=4, stages=3, resident=3): 12,
    WarpTile(32, 128, warps=4, slices=1, stages=4, resident=3): 24,
    WarpTile(64, 128, warps=4, slices=1, stages=4, resident=2): math.inf,
}
DECODE_ROWS = 2
# A block of the decode tile looks for its expert before its first copy. With less K than this, that shows
# once blocks come in waves, and a persistent block does better.
SHORT_K = 1536
LEAST_STAGES = 3


def tiles_for(gpu: DeviceInfo) -> list[GroupedTile]:
    return [DECODE_TILE, *(ELASTIC_TILES if gpu.is_hopper else WARP_TILES)]


def _likely_tiles(tile: GroupedTile, problem: GroupedProblem) -> int:
    tiles_m = max(min(problem.experts, problem.m), ceil_div(problem.m, tile.block_m))
    return tiles_m * ceil_div(problem.n, tile.block_n)


def _limits(problem: GroupedProblem, gpu: DeviceInfo) -> Mapping[Any, float]:
    if not gpu.is_hopper:
        return WARP_TILES
    return {
        tile: most for tile, most in ELASTIC_TILES.items() if tile.stages_beside(problem, gpu) >= LEAST_STAGES
    }


def choose(problem: GroupedProblem, gpu: DeviceInfo) -> GroupedTile:
    """A tile widens while the load is too much for it, and every multiprocessor would still get one."""
    rows, limits = problem.m / problem.experts, _limits(problem, gpu)
    in_waves = _likely_tiles(DECODE_TILE, problem) > 2 * DECODE_TILE.resident * gpu.num_sms
    if rows <= DECODE_ROWS and not (gpu.is_hopper and in_waves and problem.k < SHORT_K):
        return DECODE_TILE
    chosen, *wider = limits
    for tile in wider:
        if rows > limits[chosen] and _likely_tiles(tile, problem) >= gpu.num_sms:
            chosen = tile
    return chosen
