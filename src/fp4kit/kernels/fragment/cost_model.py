"""Estimates a config's time in microseconds, from three fitted costs per tile and a few shared constants.

All but Ada's FP8 tile were fitted on an H200, at M from 1 to 4096 and over 28 weights: 9 for the residual
tiles, and 7 up to M = 2048 for W8A16. `benchmarks/fit_cost_model.py` measures and fits them again. The tables
also list every tile there is.
"""

from __future__ import annotations

from typing import NamedTuple

from fp4kit.kernels.fragment.config import GROUP_M, Config, MmaConfig, MmaTile, WgmmaConfig, WgmmaTile
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, ceil_div

# An H200's. On a GPU with less bandwidth, the estimates merely overweight the arithmetic.
BYTES_PER_MICROSECOND = 4.2e6
L2_BYTES = 50e6


def _memory_time(problem: GemmProblem) -> float:
    format = problem.format
    bytes_per_weight = 1 if format.is_fp8 else 0.5 + 1 / format.block_size + format.has_corrections
    return problem.n * problem.k * bytes_per_weight / BYTES_PER_MICROSECOND


def _overlapped(first: float, second: float) -> float:
    """Returns the time of two concurrent activities: a smooth maximum, 19% higher if they are equal."""
    return float((first**4 + second**4) ** 0.25)


def estimate(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> float:
    """Returns the GEMM's time. For an FP8 tile, that includes quantising x."""
    gemm = (
        _mma_time(config, problem, gpu)
        if isinstance(config, MmaConfig)
        else _wgmma_time(config, problem, gpu)
    )
    return gemm + act_quant_time(problem) if config.tile.is_fp8 else gemm


# --- The mma.sync kernel


class MmaCost(NamedTuple):
    # A CTA's prologue and epilogue.
    cta: float
    # A step's latency, which the CTAs of a wave overlap, and its issue time, which they do not.
    step_latency: float
    step_work: float


# For small M. All warps lie along K.
MMA_DECODE_TILES = {
    MmaTile(8, 16, warps=8, warps_k=8, stages=4, ctas_per_sm=4): MmaCost(0.30, 0.034, 0.110),
    MmaTile(8, 32, warps=8, warps_k=8, stages=4, ctas_per_sm=3): MmaCost(0.37, 0.054, 0.201),
    MmaTile(8, 32, warps=4, warps_k=4, stages=3, ctas_per_sm=6): MmaCost(0.17, 0.134, 0.077),
    MmaTile(8, 64, warps=4, warps_k=4, stages=3, ctas_per_sm=4): MmaCost(0.18, 0.130, 0.183),
    MmaTile(16, 32, warps=8, warps_k=8, stages=3, ctas_per_sm=2): MmaCost(0.43, 0.043, 0.278),
    MmaTile(16, 64, warps=4, warps_k=4, stages=3, ctas_per_sm=3): MmaCost(0.30, 0.141, 0.217),
}
# For larger M on GPUs without wgmma.
MMA_WIDE_TILES = {
    MmaTile(32, 128, warps=4, warps_k=1, stages=4, ctas_per_sm=3): MmaCost(0.00, 0.085, 0.179),
    MmaTile(64, 128, warps=4, warps_k=1, stages=4, ctas_per_sm=2): MmaCost(0.00, 0.123, 0.288),
}
# For the FP8 tensor cores of Ada. It is not fitted, because Hopper only emulates this MMA. Beside the same
# tile in 16 bits, a step has half the MMAs and a sixth fewer instructions, and its work lies between the two.
MMA_FP8_TILES = {MmaTile(64, 128, 4, 1, 4, 2, is_fp8=True): MmaCost(0.10, 0.123, 0.190)}
# The tiles that quantise x, read aiter's layout, or both.
MMA_SPECIAL_TILES = {
    MmaTile(8, 32, 8, 8, 4, 3, quantizes_x=True): MmaCost(0.37, 0.054, 0.315),
    MmaTile(16, 32, 8, 8, 3, 2, quantizes_x=True): MmaCost(0.43, 0.043, 0.490),
    MmaTile(16, 64, 4, 4, 3, 3, quantizes_x=True): MmaCost(0.30, 0.141, 0.330),
    MmaTile(8, 32, 8, 8, 4, 3, "aiter", quantizes_x=True): MmaCost(0.37, 0.054, 0.470),
    MmaTile(16, 64, 4, 4, 3, 3, "aiter", quantizes_x=True): MmaCost(0.30, 0.141, 0.520),
    MmaTile(8, 32, 8, 8, 4, 3, "aiter"): MmaCost(0.37, 0.054, 0.335),
    MmaTile(16, 32, 8, 8, 3, 2, "aiter"): MmaCost(0.43, 0.043, 0.420),
}
# For weights with corrections.
MMA_RESIDUAL_DECODE_TILES = {
    MmaTile(8, 16, 8, 8, 3, 3, has_corrections=True): MmaCost(0.17, 0.074, 0.218),
    MmaTile(8, 16, 4, 4, 3, 6, has_corrections=True): MmaCost(0.00, 0.130, 0.102),
    MmaTile(16, 16, 8, 8, 3, 2, has_corrections=True): MmaCost(0.19, 0.070, 0.281),
    MmaTile(16, 32, 4, 4, 3, 3, has_corrections=True): MmaCost(0.20, 0.085, 0.222),
}
MMA_RESIDUAL_WIDE_TILES = {
    MmaTile(32, 32, 4, 4, 3, 2, has_corrections=True): MmaCost(0.78, 0.139, 0.299),
    MmaTile(64, 64, 4, 1, 4, 3, has_corrections=True): MmaCost(0.21, 0.130, 0.232),
    MmaTile(64, 128, 4, 1, 3, 2, has_corrections=True): MmaCost(0.08, 0.169, 0.432),
}
MMA_COSTS = (
    MMA_DECODE_TILES
    | MMA_WIDE_TILES
    | MMA_FP8_TILES
    | MMA_SPECIAL_TILES
    | MMA_RESIDUAL_DECODE_TILES
    | MMA_RESIDUAL_WIDE_TILES
)

MMA_LAUNCH = 0.76
MMA_WAVE = 0.53
# If an SM has room for the next launch too, PDL lets that launch fill its stages early, which saves this.
MMA_PREFETCH_GAIN = 0.091
# The two launches then compete for bandwidth, which costs this fraction of the main loop.
MMA_PREFETCH_CONTENTION = 0.023
# The split-K reduction: its launch, and each partial element.
REDUCE_LAUNCH = 0.9
REDUCE_PER_ELEMENT = 1.45e-6
# Not fitted. It stands for the host time of a second launch, so that a near tie goes to one launch.
REDUCE_HOST_TIME = 0.7


def mma_occupancy(tile: MmaTile, problem: GemmProblem, gpu: DeviceInfo) -> int:
    return min(tile.ctas_per_sm, gpu.max_ctas_per_sm(tile.shared_memory(problem.format)))


def _mma_time(config: MmaConfig, problem: GemmProblem, gpu: DeviceInfo) -> float:
    """Returns the time of the busiest SM, which runs its CTAs in waves of as many as fit."""
    tile, splits, cost = config.tile, config.split_k, MMA_COSTS[config.tile]
    ctas = ceil_div(tile.num_tiles(problem.m, problem.n) * splits, gpu.num_sms)
    waves = ceil_div(ctas, mma_occupancy(tile, problem, gpu))
    steps = ceil_div(problem.k, 64 * tile.warps_k * splits)
    main_loop = _overlapped(
        steps * (waves * cost.step_latency + ctas * cost.step_work), _memory_time(problem)
    )
    time = MMA_LAUNCH + waves * MMA_WAVE + ctas * cost.cta + main_loop
    if config.max_ctas_per_sm == 2 * ctas:
        time += MMA_PREFETCH_CONTENTION * main_loop - MMA_PREFETCH_GAIN * min(1.0, steps / tile.stages)
    if splits > 1:
        time += REDUCE_LAUNCH + REDUCE_HOST_TIME + REDUCE_PER_ELEMENT * splits * problem.m * problem.n
    return time


# --- The wgmma kernel


class WgmmaCost(NamedTuple):
    # One chunk of K: for a CTA that is alone on its SM, and for each of two that share one.
    alone: float
    sharing: float
    # One work tile's prologue and epilogue.
    work_tile: float


WGMMA_PLAIN_TILES = {
    WgmmaTile(16, 128, chunks=4, ctas_per_sm=2): WgmmaCost(0.155, 0.138, 0.96),
    WgmmaTile(32, 64, chunks=4, ctas_per_sm=2): WgmmaCost(0.106, 0.083, 0.72),
    WgmmaTile(32, 128, chunks=4, ctas_per_sm=2): WgmmaCost(0.175, 0.158, 0.82),
    WgmmaTile(48, 128, chunks=2, ctas_per_sm=2): WgmmaCost(0.201, 0.181, 0.89),
    WgmmaTile(64, 64, chunks=2, ctas_per_sm=2): WgmmaCost(0.137, 0.111, 0.76),
    WgmmaTile(64, 128, chunks=2, ctas_per_sm=2): WgmmaCost(0.220, 0.203, 0.90),
    WgmmaTile(80, 128, chunks=1, ctas_per_sm=2): WgmmaCost(0.278, 0.247, 1.05),
    WgmmaTile(96, 64, chunks=1, ctas_per_sm=2): WgmmaCost(0.188, 0.149, 0.84),
    WgmmaTile(112, 128, chunks=2, ctas_per_sm=1): WgmmaCost(0.280, 0.280, 1.40),
    WgmmaTile(128, 128, chunks=2, ctas_per_sm=1): WgmmaCost(0.318, 0.318, 1.52),
    WgmmaTile(160, 128, chunks=2, ctas_per_sm=1): WgmmaCost(0.394, 0.394, 1.76),
    WgmmaTile(192, 128, chunks=2, ctas_per_sm=1): WgmmaCost(0.470, 0.470, 2.00),
    WgmmaTile(256, 128, chunks=1, ctas_per_sm=1, staged_bands=8): WgmmaCost(0.622, 0.622, 2.48),
}
WGMMA_FP8_TILES = {
    WgmmaTile(64, 64, chunks=4, ctas_per_sm=2, is_fp8=True): WgmmaCost(0.111, 0.097, 1.14),
    WgmmaTile(96, 64, chunks=2, ctas_per_sm=2, is_fp8=True): WgmmaCost(0.133, 0.119, 1.21),
    WgmmaTile(96, 128, chunks=4, ctas_per_sm=1, is_fp8=True, staged_bands=3): WgmmaCost(0.212, 0.212, 1.52),
    WgmmaTile(128, 64, chunks=2, ctas_per_sm=2, is_fp8=True): WgmmaCost(0.146, 0.134, 1.29),
    WgmmaTile(128, 128, chunks=4, ctas_per_sm=1, is_fp8=True): WgmmaCost(0.244, 0.244, 1.58),
    WgmmaTile(160, 128, chunks=2, ctas_per_sm=1, is_fp8=True, staged_bands=10): WgmmaCost(0.278, 0.278, 1.80),
    WgmmaTile(192, 128, chunks=2, ctas_per_sm=1, is_fp8=True, staged_bands=12): WgmmaCost(0.308, 0.308, 2.01),
    WgmmaTile(256, 128, chunks=2, ctas_per_sm=1, is_fp8=True, staged_bands=8): WgmmaCost(0.390, 0.390, 2.51),
}
WGMMA_AITER_TILES = {
    WgmmaTile(64, 64, 2, 2, "aiter"): WgmmaCost(0.185, 0.155, 0.76),
    WgmmaTile(64, 128, 2, 2, "aiter"): WgmmaCost(0.270, 0.255, 0.90),
    WgmmaTile(128, 128, 2, 1, "aiter"): WgmmaCost(0.375, 0.375, 1.52),
}
WGMMA_RESIDUAL_TILES = {
    WgmmaTile(16, 64, 2, 2, has_corrections=True): WgmmaCost(0.178, 0.132, 0.77),
    WgmmaTile(32, 64, 2, 2, has_corrections=True): WgmmaCost(0.184, 0.150, 0.72),
    WgmmaTile(64, 64, 1, 2, has_corrections=True): WgmmaCost(0.245, 0.197, 0.83),
    WgmmaTile(96, 128, 2, 1, has_corrections=True): WgmmaCost(0.401, 0.401, 1.15),
    WgmmaTile(128, 128, 1, 1, has_corrections=True): WgmmaCost(0.509, 0.509, 0.97),
    WgmmaTile(192, 128, 1, 1, has_corrections=True): WgmmaCost(0.622, 0.622, 1.13),
    WgmmaTile(256, 128, 1, 1, has_corrections=True): WgmmaCost(0.747, 0.747, 1.24),
}
WGMMA_W8A16_TILES = {
    WgmmaTile(32, 64, 2, 2, "portable"): WgmmaCost(0.136, 0.103, 0.74),
    WgmmaTile(32, 128, 2, 2, "portable"): WgmmaCost(0.229, 0.200, 0.95),
    WgmmaTile(64, 64, 2, 2, "portable"): WgmmaCost(0.157, 0.127, 1.36),
    WgmmaTile(64, 128, 2, 1, "portable"): WgmmaCost(0.241, 0.241, 1.49),
    WgmmaTile(96, 128, 2, 1, "portable"): WgmmaCost(0.294, 0.294, 1.67),
    WgmmaTile(128, 128, 2, 1, "portable"): WgmmaCost(0.357, 0.357, 1.59),
    WgmmaTile(192, 128, 1, 1, "portable"): WgmmaCost(0.507, 0.507, 1.67),
    WgmmaTile(256, 128, 1, 1, "portable", staged_bands=8): WgmmaCost(0.659, 0.659, 2.35),
}
WGMMA_COSTS = (
    WGMMA_PLAIN_TILES | WGMMA_FP8_TILES | WGMMA_AITER_TILES | WGMMA_RESIDUAL_TILES | WGMMA_W8A16_TILES
)

WGMMA_LAUNCH = 1.2
# Paid if the CTAs leave no room on their SMs, so that the next launch cannot prefetch under PDL.
WGMMA_NO_PREFETCH = 0.48
# Stream-K's launch is cooperative, so behind the launch that quantises x, less of a prologue is hidden.
FP8_STREAM_K_WORK_TILES = 0.8
# From the release of a stage until TMA has filled it again.
REFILL_LATENCY = 0.39
# Reducing partials: once, for each CTA that shares a tile, and for each megabyte of accumulator.
CLUSTER_REDUCE = 0.26
CLUSTER_REDUCE_PER_MB = 33.0
STREAM_K_REDUCE = 0.6
STREAM_K_REDUCE_PER_PEER = 0.27
STREAM_K_REDUCE_PER_MB = 8.7
# The rest are fractions of the main loop's time.
# The clock falls as the tensor cores draw power, so idle SMs give the busy ones some speed back.
IDLE_SM_REFUND = 0.27
# A larger cluster must fit within one GPC, which leaves gaps that the next launch's CTAs crowd into.
CLUSTER_CROWDING = 0.098
# Stream-K's CTAs are at different places along K, which costs this much for each L2 that x fills.
STREAM_K_L2_MISSES = 0.052


def _leaves_room(config: WgmmaConfig, gpu: DeviceInfo) -> bool:
    """Whether the next launch's CTAs fit beside this one's."""
    return config.num_ctas <= gpu.num_sms and gpu.max_ctas_per_sm(config.shared_memory) > 1


def _wgmma_main_loop(config: WgmmaConfig, problem: GemmProblem, gpu: DeviceInfo) -> float:
    tile, cost = config.tile, WGMMA_COSTS[config.tile]
    tiles, steps = tile.num_tiles(problem.m, problem.n), tile.steps(problem.k)
    ctas_per_sm = ceil_div(config.num_ctas, gpu.num_sms)
    # A stage refills while the consumers work through the others, one of which they release late.
    refill = REFILL_LATENCY / (tile.chunks * (tile.stages(problem.format, config.shared_memory) - 1.5))
    step = tile.chunks * _overlapped(cost.alone if ctas_per_sm == 1 else 2 * cost.sharing, refill)

    whole_steps = ceil_div(tiles - config.split_tiles, config.num_ctas) * steps
    split_steps = ceil_div(config.split_tiles * steps, config.num_ctas)
    utilisation = tiles * steps / ((whole_steps + split_steps) * ctas_per_sm * gpu.num_sms)
    slowdown = 1 - IDLE_SM_REFUND * (1 - utilisation)
    if config.cluster_size > 2 and _leaves_room(config, gpu):
        slowdown *= 1 + CLUSTER_CROWDING * utilisation**2
    x_bytes = min(problem.m, GROUP_M * tile.block_m) * problem.k * (1 if tile.is_fp8 else 2)
    l2_misses = STREAM_K_L2_MISSES * x_bytes / L2_BYTES if config.is_stream_k else 0
    return (whole_steps + split_steps * (1 + l2_misses)) * step * slowdown


def _wgmma_reduction(config: WgmmaConfig, gpu: DeviceInfo) -> float:
    megabytes = ceil_div(config.num_ctas, gpu.num_sms) * config.tile.acc_bytes / 1e6
    if config.is_stream_k:
        peers = max(1.0, config.num_ctas / config.split_tiles)
        return STREAM_K_REDUCE + (1 + peers) * (STREAM_K_REDUCE_PER_PEER + STREAM_K_REDUCE_PER_MB * megabytes)
    return CLUSTER_REDUCE + CLUSTER_REDUCE_PER_MB * megabytes if config.cluster_size > 1 else 0.0


def _wgmma_time(config: WgmmaConfig, problem: GemmProblem, gpu: DeviceInfo) -> float:
    work_tiles = max(1.0, config.tile.num_tiles(problem.m, problem.n) / config.num_ctas)
    work_tiles += FP8_STREAM_K_WORK_TILES * (config.tile.is_fp8 and config.is_stream_k)
    return (
        WGMMA_LAUNCH
        + (0.0 if _leaves_room(config, gpu) else WGMMA_NO_PREFETCH)
        + _overlapped(_wgmma_main_loop(config, problem, gpu), _memory_time(problem))
        + work_tiles * WGMMA_COSTS[config.tile].work_tile
        + _wgmma_reduction(config, gpu)
    )


# --- Quantised activations

# A separate launch that quantises a few rows of x, overlapped by PDL.
ACT_QUANT_LAUNCH = 0.9
# Quantising x to FP8, which needs each row's amax: the launch, and each element.
FP8_QUANT_LAUNCH = 0.67
FP8_QUANT_PER_ELEMENT = 7.3e-7
# The upconverting GEMM's launches, and one column of K for a 128 x 128 tile on one SM.
UPCONVERT_LAUNCHES = 8.0
UPCONVERT_COLUMN = 3.4e-3


def act_quant_time(problem: GemmProblem) -> float:
    return FP8_QUANT_LAUNCH + FP8_QUANT_PER_ELEMENT * problem.m * problem.k


def upconvert_time(problem: GemmProblem, gpu: DeviceInfo) -> float:
    """Returns `gemm_upconvert`'s time, less that of quantising x to bf16, which a 16-bit GEMM needs."""
    waves = ceil_div(ceil_div(problem.m, 128) * ceil_div(problem.n, 128), gpu.num_sms)
    # Upconverting moves 1.6 bytes per weight, and writing x as FP8 saves one byte per element.
    memory = (1.6 * problem.n - problem.m) * problem.k / BYTES_PER_MICROSECOND
    return UPCONVERT_LAUNCHES + memory + waves * problem.k * UPCONVERT_COLUMN
