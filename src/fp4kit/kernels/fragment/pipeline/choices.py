"""The pipeline kernel's settings for a problem, and how long each should take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.pipeline.tile import PipelineTile
from fp4kit.kernels.fragment.settings import PipelineSettings, Problem, ceil_div, with_reading


class Cost(NamedTuple):
    """Microseconds, fitted on an H200."""

    # One chunk of K, for a block that has its multiprocessor to itself, and for each of two that share.
    alone: float
    sharing: float
    # Starting a tile and storing it.
    stint: float


TILES = {
    PipelineTile(16, 128, chunks=4, resident=2): Cost(0.155, 0.138, 0.96),
    PipelineTile(32, 64, chunks=4, resident=2): Cost(0.105, 0.082, 0.72),
    PipelineTile(32, 128, chunks=4, resident=2): Cost(0.173, 0.158, 0.82),
    PipelineTile(48, 128, chunks=2, resident=2): Cost(0.200, 0.180, 0.91),
    PipelineTile(64, 64, chunks=2, resident=2): Cost(0.135, 0.110, 0.77),
    PipelineTile(64, 128, chunks=2, resident=2): Cost(0.217, 0.202, 0.92),
    PipelineTile(80, 128, chunks=1, resident=2): Cost(0.276, 0.246, 1.08),
    PipelineTile(96, 64, chunks=1, resident=2): Cost(0.186, 0.148, 0.85),
    PipelineTile(112, 128, chunks=2, resident=1): Cost(0.280, 0.280, 1.46),
    PipelineTile(128, 128, chunks=2, resident=1): Cost(0.316, 0.316, 1.48),
    PipelineTile(160, 128, chunks=2, resident=1): Cost(0.384, 0.384, 1.83),
    PipelineTile(192, 128, chunks=2, resident=1): Cost(0.465, 0.465, 1.96),
    PipelineTile(256, 128, chunks=1, resident=1): Cost(0.634, 0.634, 2.27),
}
REFILL = 0.58
LAUNCH = 1.2
# Blocks that claim a whole multiprocessor cannot fill their rings during the launch ahead.
NO_HEAD_START = 0.54
# Handing sums over: once, and for each megabyte of a tile's sums.
CLUSTER = 0.28
CLUSTER_PER_MB = 31.0
DEPOT = 0.63
DEPOT_PER_HELPER = 0.25
DEPOT_PER_MB = 8.7
# The clock falls as the tensor cores draw power, so this share of an idle multiprocessor is not lost.
IDLE_REFUND = 0.28
# Larger clusters must fit within a GPC, so they leave gaps, into which the next launch crowds.
CLUSTER_CROWDING = 0.13

CLUSTER_SIZES = (2, 3, 4, 6, 8)
GPC_MULTIPROCESSORS = 16


def _most_clusters(size: int, card: Card) -> int:
    """How many surely run at once, one block to a multiprocessor. Cards have one GPC that is cut short."""
    if size == 2:
        return card.multiprocessors // 2
    return (card.multiprocessors // GPC_MULTIPROCESSORS - 1) * (GPC_MULTIPROCESSORS // size)


def candidates(tile: PipelineTile, problem: Problem, card: Card) -> Iterator[PipelineSettings]:
    tiles, steps, slots = tile.blocks(problem.m, problem.n), tile.steps(problem.k), card.multiprocessors
    for room in range(1, tile.resident + 1):
        claim = card.share_of_shared_memory(room)
        for per_multiprocessor in range(1, room + 1):
            most, fewest = per_multiprocessor * slots, (per_multiprocessor - 1) * slots + 1
            if tiles >= fewest:
                yield PipelineSettings(tile, min(tiles, most), claim)

            # The last full wave is shared too, so that most runs are longer than a tile.
            shared = min(tiles, most + tiles % most)
            if tiles % most and _can_share(most, shared * steps):
                yield PipelineSettings(tile, most, claim, shared)

            for size in CLUSTER_SIZES:
                fits = fewest <= tiles * size and tiles <= per_multiprocessor * _most_clusters(size, card)
                if fits and _can_share(tiles * size, tiles * steps) and tile.has_inbox(size, claim):
                    yield PipelineSettings(tile, tiles * size, claim, tiles, size)


def _can_share(blocks: int, steps: int) -> bool:
    """Every block needs a step, and the schedule multiplies the two in 32 bits."""
    return blocks <= steps < (1 << 31) // blocks


def estimate(settings: PipelineSettings, problem: Problem, card: Card) -> float:
    tile, blocks, cost = settings.tile, settings.blocks, TILES[settings.tile]
    tiles, steps = tile.blocks(problem.m, problem.n), tile.steps(problem.k)
    whole_tiles = ceil_div(tiles - settings.shared_tiles, blocks)
    longest = whole_tiles * steps + ceil_div(settings.shared_tiles * steps, blocks)
    per_multiprocessor = ceil_div(blocks, card.multiprocessors)
    has_head_start = settings.shared_memory <= card.share_of_shared_memory(2)

    chunk = cost.alone if per_multiprocessor == 1 else 2 * cost.sharing
    # A slot refills while the consumers work through the others but one.
    refill = REFILL / (tile.chunks * (tile.stages(problem.format, settings.shared_memory) - 1.5))
    chunk = (chunk**4 + refill**4) ** 0.25
    load = tiles * steps / (longest * per_multiprocessor * card.multiprocessors)
    work = longest * tile.chunks * chunk * (1 - IDLE_REFUND * (1 - load))
    if settings.cluster > 2 and has_head_start and per_multiprocessor == 1:
        work *= 1 + CLUSTER_CROWDING * load**2 * (2 * cost.sharing / cost.alone - 1)

    stints = max(1.0, tiles / blocks)
    time = LAUNCH + with_reading(work, problem) + stints * cost.stint
    if not has_head_start or per_multiprocessor > 1:
        time += NO_HEAD_START
    megabytes = per_multiprocessor * tile.sum_bytes / 1e6
    if settings.cluster > 1:
        time += CLUSTER + CLUSTER_PER_MB * megabytes
    elif settings.shared_tiles:
        helpers = max(1.0, blocks / settings.shared_tiles)
        time += DEPOT + (1 + helpers) * (DEPOT_PER_HELPER + DEPOT_PER_MB * megabytes)
    return time
