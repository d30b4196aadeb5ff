"""The pipeline kernel's settings for a problem, and how long each should take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp4kit.kernels.fragment.estimating import overlapped, reading_time
from fp4kit.kernels.fragment.pipeline.tile import GROUP_M, PipelineTile
from fp4kit.kernels.fragment.settings import PipelineSettings, Problem, ceil_div
from fp4kit.kernels.problem import DeviceInfo


class Cost(NamedTuple):
    """Microseconds, fitted on an H200: over 28 weights at M from 1 to 4096, or 9 with corrections."""

    # One chunk of K, for a block that has its multiprocessor to itself, and for each of two that share.
    alone: float
    sharing: float
    # Starting a tile and storing it.
    stint: float


PLAIN_TILES = {
    PipelineTile(16, 128, chunks=4, resident=2): Cost(0.155, 0.138, 0.96),
    PipelineTile(32, 64, chunks=4, resident=2): Cost(0.106, 0.083, 0.72),
    PipelineTile(32, 128, chunks=4, resident=2): Cost(0.175, 0.158, 0.82),
    PipelineTile(48, 128, chunks=2, resident=2): Cost(0.201, 0.181, 0.89),
    PipelineTile(64, 64, chunks=2, resident=2): Cost(0.137, 0.111, 0.76),
    PipelineTile(64, 128, chunks=2, resident=2): Cost(0.220, 0.203, 0.90),
    PipelineTile(80, 128, chunks=1, resident=2): Cost(0.278, 0.247, 1.05),
    PipelineTile(96, 64, chunks=1, resident=2): Cost(0.188, 0.149, 0.84),
    PipelineTile(112, 128, chunks=2, resident=1): Cost(0.280, 0.280, 1.40),
    PipelineTile(128, 128, chunks=2, resident=1): Cost(0.318, 0.318, 1.52),
    PipelineTile(160, 128, chunks=2, resident=1): Cost(0.394, 0.394, 1.76),
    PipelineTile(192, 128, chunks=2, resident=1): Cost(0.470, 0.470, 2.00),
    PipelineTile(256, 128, chunks=1, resident=1): Cost(0.622, 0.622, 2.48),
}
AITER_TILES = {
    PipelineTile(64, 64, 2, 2, "aiter"): Cost(0.185, 0.155, 0.76),
    PipelineTile(64, 128, 2, 2, "aiter"): Cost(0.270, 0.255, 0.90),
    PipelineTile(128, 128, 2, 1, "aiter"): Cost(0.375, 0.375, 1.52),
}
CORRECTING_TILES = {
    PipelineTile(16, 64, 2, 2, corrects=True): Cost(0.178, 0.132, 0.77),
    PipelineTile(32, 64, 2, 2, corrects=True): Cost(0.184, 0.150, 0.72),
    PipelineTile(64, 64, 1, 2, corrects=True): Cost(0.245, 0.197, 0.83),
    PipelineTile(96, 128, 2, 1, corrects=True): Cost(0.401, 0.401, 1.15),
    PipelineTile(128, 128, 1, 1, corrects=True): Cost(0.509, 0.509, 0.97),
    PipelineTile(192, 128, 1, 1, corrects=True): Cost(0.622, 0.622, 1.13),
    PipelineTile(256, 128, 1, 1, corrects=True): Cost(0.747, 0.747, 1.24),
}
TILES = PLAIN_TILES | AITER_TILES | CORRECTING_TILES
LAUNCH = 1.2
# Blocks that leave no room for the next launch keep it from filling its rings early.
NO_HEAD_START = 0.48
# From a slot's release until it is full again.
REFILL = 0.39
# Handing sums over: once, for each block that helps with a tile, and for each megabyte of a tile's sums.
CLUSTER = 0.26
CLUSTER_PER_MB = 33.0
DEPOT = 0.6
DEPOT_PER_HELPER = 0.27
DEPOT_PER_MB = 8.7

# The rest are shares of the main loop's time.
# The clock falls as the tensor cores draw power, so an idle multiprocessor is not all lost.
IDLE_REFUND = 0.27
# Larger clusters must fit within a GPC, so they leave gaps, into which the next launch crowds.
CLUSTER_CROWDING = 0.098
# Blocks that share tiles are at different places along K, which costs this much for each L2 that x fills.
OUT_OF_STEP = 0.052
L2_BYTES = 50e6

CLUSTER_SIZES = (2, 3, 4, 6, 8)
GPC_MULTIPROCESSORS = 16


def _most_clusters(size: int, gpu: DeviceInfo) -> int:
    """How many surely run at once, one block to a multiprocessor. Cards have one GPC that is cut short."""
    if size == 2:
        return gpu.num_sms // 2
    return (gpu.num_sms // GPC_MULTIPROCESSORS - 1) * (GPC_MULTIPROCESSORS // size)


def candidates(tile: PipelineTile, problem: Problem, gpu: DeviceInfo) -> Iterator[PipelineSettings]:
    tiles, steps, slots = tile.blocks(problem.m, problem.n), tile.steps(problem.k), gpu.num_sms
    for room in range(1, tile.resident + 1):
        claim = gpu.shared_memory_per_cta(room)
        for per_multiprocessor in range(1, room + 1):
            most, fewest = per_multiprocessor * slots, (per_multiprocessor - 1) * slots + 1
            if tiles >= fewest:
                yield PipelineSettings(tile, min(tiles, most), claim)

            # The last full wave is shared too, so that most runs are longer than a tile.
            shared = min(tiles, most + tiles % most)
            if tiles % most and _can_share(most, shared * steps):
                yield PipelineSettings(tile, most, claim, shared)

            for size in CLUSTER_SIZES:
                fits = fewest <= tiles * size and tiles <= per_multiprocessor * _most_clusters(size, gpu)
                if fits and _can_share(tiles * size, tiles * steps) and tile.has_inbox(size, claim):
                    yield PipelineSettings(tile, tiles * size, claim, tiles, size)


def _can_share(blocks: int, steps: int) -> bool:
    """Every block needs a step, and the schedule multiplies the two in 32 bits."""
    return blocks <= steps < (1 << 31) // (blocks + 1)


def _main_loop(settings: PipelineSettings, problem: Problem, gpu: DeviceInfo) -> float:
    tile, cost = settings.tile, TILES[settings.tile]
    tiles, steps = tile.blocks(problem.m, problem.n), tile.steps(problem.k)
    together = ceil_div(settings.blocks, gpu.num_sms)

    # A slot refills while the consumers work through the others, of which they are slow to release one.
    refill = REFILL / (tile.chunks * (tile.stages(problem.format, settings.shared_memory) - 1.5))
    step = tile.chunks * overlapped(cost.alone if together == 1 else 2 * cost.sharing, refill)

    whole_steps = ceil_div(tiles - settings.shared_tiles, settings.blocks) * steps
    shared_steps = ceil_div(settings.shared_tiles * steps, settings.blocks)
    load = tiles * steps / ((whole_steps + shared_steps) * together * gpu.num_sms)
    slowdown = 1 - IDLE_REFUND * (1 - load)
    if settings.cluster > 2 and _leaves_room(settings, gpu):
        slowdown *= 1 + CLUSTER_CROWDING * load**2
    x_bytes = min(problem.m, GROUP_M * tile.block_m) * problem.k * 2
    out_of_step = OUT_OF_STEP * x_bytes / L2_BYTES if settings.uses_scratch else 0
    return (whole_steps + shared_steps * (1 + out_of_step)) * step * slowdown


def _leaves_room(settings: PipelineSettings, gpu: DeviceInfo) -> bool:
    return settings.blocks <= gpu.num_sms and gpu.max_ctas_per_sm(settings.shared_memory) > 1


def _handover(settings: PipelineSettings, gpu: DeviceInfo) -> float:
    megabytes = ceil_div(settings.blocks, gpu.num_sms) * settings.tile.sum_bytes / 1e6
    if settings.uses_scratch:
        helpers = max(1.0, settings.blocks / settings.shared_tiles)
        return DEPOT + (1 + helpers) * (DEPOT_PER_HELPER + DEPOT_PER_MB * megabytes)
    return CLUSTER + CLUSTER_PER_MB * megabytes if settings.cluster > 1 else 0.0


def estimate(settings: PipelineSettings, problem: Problem, gpu: DeviceInfo) -> float:
    stints = max(1.0, settings.tile.blocks(problem.m, problem.n) / settings.blocks)
    return (
        LAUNCH
        + (0.0 if _leaves_room(settings, gpu) else NO_HEAD_START)
        + overlapped(_main_loop(settings, problem, gpu), reading_time(problem))
        + stints * TILES[settings.tile].stint
        + _handover(settings, gpu)
    )
