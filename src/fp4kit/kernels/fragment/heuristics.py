"""Chooses a config, as a pure function of the problem and the GPU. It needs no Triton.

For a dense GEMM it lists the legal configs, estimates each with `cost_model`, and takes the fastest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import MXFP4, Format
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import ExactDtype
from fp4kit.kernels.fragment import cost_model
from fp4kit.kernels.fragment.config import (
    MAX_ROWS_OF_FP32_TOTALS,
    MAX_SPLIT_K,
    Config,
    GroupedTile,
    GroupedWgmmaTile,
    MmaConfig,
    MmaTile,
    Tile,
    WgmmaConfig,
    WgmmaTile,
)
from fp4kit.kernels.problem import DeviceInfo, Fusion, GemmProblem, ceil_div

# --- The legal configs

FP8_CAPABILITIES = (89, 90)
CLUSTER_SIZES = (2, 3, 4, 6, 8)
SMS_PER_GPC = 16
# Enough for a few CTAs of the kernel that quantises x.
ACT_QUANT_SHARED_MEMORY = 16 << 10
# What a total of 16 bits leaves in the accumulator grows with K. Past this, it would cost accuracy.
MAX_K_OF_HALF_TOTALS = 1 << 16
MAX_ROWS_WITH_BLOCK_SCALES = 128
W8A16_DECODE_ROWS = 8


def tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles for the fragment layout and 16-bit x."""
    large = cost_model.WGMMA_PLAIN_TILES if gpu.has_wgmma else cost_model.MMA_WIDE_TILES
    return [*cost_model.MMA_DECODE_TILES, *large]


def fp8_tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles for the fragment layout and FP8 x. Ampere has none."""
    if gpu.capability not in FP8_CAPABILITIES:
        return []
    return [*(cost_model.WGMMA_FP8_TILES if gpu.has_wgmma else cost_model.MMA_FP8_TILES)]


def special_tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles that quantise x or read aiter's layout."""
    return [*cost_model.MMA_SPECIAL_TILES, *(cost_model.WGMMA_AITER_TILES if gpu.has_wgmma else ())]


def residual_tiles_for(gpu: DeviceInfo) -> list[Tile]:
    """Returns the tiles for a weight with corrections. With any of them, the GEMM is one launch."""
    large = cost_model.WGMMA_RESIDUAL_TILES if gpu.has_wgmma else cost_model.MMA_RESIDUAL_WIDE_TILES
    return [*cost_model.MMA_RESIDUAL_DECODE_TILES, *large]


def takes_scales(tile: WgmmaTile, format: Format) -> bool:
    """An FP8 weight's block scales need a second accumulator, and each step must lie within one block."""
    has_room = tile.block_m <= MAX_ROWS_WITH_BLOCK_SCALES
    return not format.block_size or (has_room and format.block_size % (64 * tile.chunks) == 0)


def w8a16_tiles_for(format: Format) -> list[Tile]:
    """Returns Hopper's tiles for an FP8 weight."""
    return [tile for tile in cost_model.WGMMA_W8A16_TILES if takes_scales(tile, format)]


def supports_w8a16_wgmma(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    is_legal = gpu.has_wgmma and problem.operand_dtype.itemsize == 2 and problem.k % 16 == 0
    return is_legal and bool(w8a16_tiles_for(problem.format))


def is_small_for_w8a16_wgmma(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    """Whether `gemm_w8a16`'s kernel is faster on its own, since it needs no reduction between CTAs.

    It is not in a decoder's step, where it takes half as long again. Its loads wait in L1, which the kernels
    that it overlaps there probably shrink by their shared memory.
    """
    return problem.experts is None and problem.m <= W8A16_DECODE_ROWS and problem.n <= 2 * 16 * gpu.num_sms


def mma_candidates(tile: MmaTile, problem: GemmProblem, gpu: DeviceInfo) -> Iterator[MmaConfig]:
    occupancy, tiles = cost_model.mma_occupancy(tile, problem, gpu), tile.num_tiles(problem.m, problem.n)
    chunks = ceil_div(problem.k, 64)
    # Four CTAs keep any SM busy, and bound the partials to some tens of megabytes.
    max_splits = max(1, min(4 * gpu.num_sms // tiles, MAX_SPLIT_K)) if tile.allows_split_k else 1
    for splits in range(1, max_splits + 1):
        has_empty_split = ceil_div(chunks, ceil_div(chunks, splits)) < splits
        if has_empty_split or occupancy == 0:
            continue
        # With PDL, CTAs pile onto the first SMs to come free, which costs up to 40%. So cap each SM at
        # its even share, or at twice that to leave room for the next launch.
        share = ceil_div(tiles * splits, gpu.num_sms)
        yield MmaConfig(tile, splits, share if gpu.has_pdl and share < occupancy else None)
        if gpu.has_pdl and 2 * share <= occupancy:
            yield MmaConfig(tile, splits, 2 * share)


def _max_clusters(size: int, gpu: DeviceInfo) -> int:
    """Returns how many clusters surely run at once, at one CTA per SM. One GPC may be short of SMs."""
    if size == 2:
        return gpu.num_sms // 2
    return (gpu.num_sms // SMS_PER_GPC - 1) * (SMS_PER_GPC // size)


def _can_split(ctas: int, steps: int) -> bool:
    """Whether every CTA gets a step, and the scheduler's 32-bit product of the two cannot overflow."""
    return ctas <= steps < (1 << 31) // (ctas + 1)


def wgmma_candidates(tile: WgmmaTile, problem: GemmProblem, gpu: DeviceInfo) -> Iterator[WgmmaConfig]:
    tiles, steps = tile.num_tiles(problem.m, problem.n), tile.steps(problem.k)
    if tile.is_fp8 and tile.block_m > MAX_ROWS_OF_FP32_TOTALS and problem.k > MAX_K_OF_HALF_TOTALS:
        return
    for max_ctas_per_sm in range(1, tile.ctas_per_sm + 1):
        smem = gpu.shared_memory_per_cta(max_ctas_per_sm)
        if tile.leaves_room_for_act_quant and max_ctas_per_sm == 1:
            smem -= ACT_QUANT_SHARED_MEMORY
        # Behind the launch that quantises x, spare room does harm. `_without_room_for_next` says why.
        for ctas_per_sm in range(max_ctas_per_sm if tile.is_fp8 else 1, max_ctas_per_sm + 1):
            most, fewest = ctas_per_sm * gpu.num_sms, (ctas_per_sm - 1) * gpu.num_sms + 1
            if tiles >= fewest:
                yield WgmmaConfig(tile, min(tiles, most), smem)
            # Stream-K takes the last full wave too, so that most CTAs' ranges are longer than a tile.
            split_tiles = min(tiles, most + tiles % most)
            if tiles % most and _can_split(most, split_tiles * steps):
                yield WgmmaConfig(tile, most, smem, split_tiles)
            for size in CLUSTER_SIZES:
                fits = fewest <= tiles * size and tiles <= ctas_per_sm * _max_clusters(size, gpu)
                if (
                    fits
                    and _can_split(tiles * size, tiles * steps)
                    and tile.fits_cluster_partials(size, smem)
                ):
                    yield WgmmaConfig(tile, tiles * size, smem, tiles, size)


def shrink_grid(config: WgmmaConfig, problem: GemmProblem) -> WgmmaConfig:
    """Fits the grid of a config that was chosen for a larger M. The launch is otherwise the same."""
    tile, ctas, smem, size = config.tile, config.num_ctas, config.shared_memory, config.cluster_size
    tiles = tile.num_tiles(problem.m, problem.n)
    if size > 1:
        return WgmmaConfig(tile, tiles * size, smem, tiles, size)
    split_tiles = min(tiles, ctas + tiles % ctas)
    if config.is_stream_k and _can_split(ctas, split_tiles * tile.steps(problem.k)):
        return WgmmaConfig(tile, ctas, smem, split_tiles)
    return WgmmaConfig(tile, min(tiles, ctas), smem)


def estimates(tiles: Iterable[Tile], problem: GemmProblem, gpu: DeviceInfo) -> dict[Config, float]:
    """Returns every legal config of these tiles, with its estimated microseconds."""
    configs: list[Config] = []
    for tile in tiles:
        if isinstance(tile, MmaTile):
            configs += mma_candidates(tile, problem, gpu)
        else:
            configs += wgmma_candidates(tile, problem, gpu)
    return {config: cost_model.estimate(config, problem, gpu) for config in configs}


# --- Dense GEMMs in the fragment layout

# The most kernels that are compiled for one weight, whatever batch sizes it meets.
MAX_COMPILES = 10
# The values of M at which a weight's tiles are compared.
TYPICAL_ROWS = (1, 4, 12, 16, 24, 32, 48, 64, 80, 100, 128, 160, 192, 256, 384, 512, 1024, 2048, 4096, 8192)
# Tuning skips configs whose estimate is more than this many times the best.
WORTH_TIMING = 1.75


@functools.lru_cache(maxsize=1024)
def shortlist(format: Format, n: int, k: int, gpu: DeviceInfo) -> tuple[Tile, ...]:
    """Returns a weight's best `MAX_COMPILES` tiles, by repeatedly dropping the one that helps least."""

    def log_time(tile: Tile, m: int) -> float:
        times = estimates([tile], GemmProblem(format, torch.bfloat16, m, n, k), gpu)
        return math.log(min(times.values(), default=math.inf))

    log_times = {tile: [log_time(tile, m) for m in TYPICAL_ROWS] for tile in tiles_for(gpu)}

    def total_without(dropped: Tile) -> float:
        return sum(map(min, *(times for tile, times in log_times.items() if tile is not dropped)))

    while len(log_times) > MAX_COMPILES:
        del log_times[min(log_times, key=total_without)]
    return tuple(log_times)


def best_config(problem: GemmProblem, gpu: DeviceInfo) -> Config:
    """Returns the fastest config for 16-bit x, and a weight that is FP8 or in the fragment layout."""
    tiles: Iterable[Tile]
    if (format := problem.format).is_fp8:
        tiles = w8a16_tiles_for(format)
    elif format.has_corrections:
        tiles = residual_tiles_for(gpu)
    else:
        tiles = shortlist(format, problem.n, problem.k, gpu)
    times = estimates(tiles, problem, gpu)
    return min(times, key=times.__getitem__)


def best_fp8_config(problem: GemmProblem, gpu: DeviceInfo) -> Config:
    """Returns the fastest config on the FP8 tensor cores."""
    times = estimates(fp8_tiles_for(gpu), problem, gpu)
    return min(times, key=times.__getitem__)


def tunable_configs(problem: GemmProblem, gpu: DeviceInfo) -> dict[Config, float]:
    """Returns the estimates of all configs: on the FP8 tensor cores if x is FP8, and else on the others."""
    return estimates(fp8_tiles_for(gpu) if problem.is_w4a8 else tiles_for(gpu), problem, gpu)


def tuning_candidates(problem: GemmProblem, gpu: DeviceInfo) -> list[Config]:
    """Returns the default config, followed by the others that are worth timing."""
    default = best_fp8_config(problem, gpu) if problem.is_w4a8 else best_config(problem, gpu)
    times = tunable_configs(problem, gpu)
    limit = WORTH_TIMING * min(times.values())
    return [default, *(each for each, time in times.items() if time <= limit and each != default)]


# --- Any activations

# For "auto", the FP8 tensor cores must seem this much faster, so that a tie goes to the exact GEMM. A grouped
# GEMM's estimate is rougher. Its margin is from crossovers on an H200, with 32 and 128 experts.
AUTO_MARGIN = 1.02
GROUPED_AUTO_MARGIN = 1.12


def _best_special(problem: GemmProblem, gpu: DeviceInfo, quantizes_x: bool) -> tuple[Config, float]:
    wanted = problem.layout.name, quantizes_x
    tiles = [tile for tile in special_tiles_for(gpu) if (tile.layout, tile.quantizes_x) == wanted]
    return min(estimates(tiles, problem, gpu).items(), key=lambda pair: pair[1])


def _without_room_for_next(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> Config:
    """Returns the config with no room on its SMs for the next GEMM, for use behind a different kernel.

    A launch that quantises x, or attention, already lets the next GEMM start early. It also occupies some of
    the room, so two CTAs of one GEMM would end up sharing an SM.
    """
    if isinstance(config, MmaConfig):
        return next(
            each for each in mma_candidates(config.tile, problem, gpu) if each.split_k == config.split_k
        )
    if config.num_ctas <= gpu.num_sms:
        return replace(config, shared_memory=gpu.shared_memory_per_cta(1))
    return config


def _may_use_fp8_cores(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    """They accumulate too coarsely for fp32 output."""
    return gpu.capability in FP8_CAPABILITIES and problem.out_dtype != torch.float32


def supports_fp8(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    """Whether the FP8 tiles can multiply this weight."""
    return (
        _may_use_fp8_cores(problem, gpu)
        and problem.layout is FRAGMENT
        and problem.exact_dtype >= ExactDtype.BF16
        and not problem.format.has_corrections
    )


def estimated_times(problem: GemmProblem, gpu: DeviceInfo) -> tuple[float, float]:
    """Returns the times on the FP8 tensor cores, with quantising x, and on the others, without.

    A grouped GEMM counts as a dense one that is as tall as a busy expert and as wide as all of them.
    """
    dense = problem
    if problem.experts is not None:
        mean = problem.m / problem.experts
        rows = min(problem.m, math.ceil(mean + math.sqrt(mean)))
        dense = problem._replace(m=rows, n=problem.n * min(problem.experts, problem.m), experts=None)
    fp8 = cost_model.estimate(best_fp8_config(dense, gpu), dense, gpu)
    fp8 += cost_model.act_quant_time(problem) - cost_model.act_quant_time(dense)
    return fp8, cost_model.estimate(best_config(dense, gpu), dense, gpu)


def is_faster_in_fp8(problem: GemmProblem, fp8: float, sixteen: float) -> bool:
    """Decides for "fp8" or "auto" activations, given times as `estimated_times` returns them."""
    if problem.act_quant.without_auto().changes_x:
        # The other tensor cores need a launch too. It moves four bytes for each element, and not three.
        sixteen += 4 / 3 * cost_model.act_quant_time(problem)
    if problem.is_w4a8:
        return fp8 < sixteen
    return fp8 * (AUTO_MARGIN if problem.experts is None else GROUPED_AUTO_MARGIN) < sixteen


def supports_upconvert(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    """Whether `gemm_upconvert` can run the problem. cuBLAS takes a bias only in the output's dtype."""
    return (
        _may_use_fp8_cores(problem, gpu)
        and problem.format is MXFP4
        and problem.exact_dtype == ExactDtype.FP8
        and problem.act_quant.format == "mxfp4"
        and problem.x_exact_dtype in (None, ExactDtype.FP8)
        and problem.bias_dtype in (None, problem.out_dtype)
    )


def choose_config(problem: GemmProblem, gpu: DeviceInfo, tuned: Config | None = None) -> Config | None:
    """Returns a dense GEMM's config on the 16-bit tensor cores, or None if `gemm_upconvert` is faster.

    The tile says whether the GEMM quantises x itself. `tuned` takes the place of `best_config`.
    """
    act_quant = problem.act_quant
    if problem.format.is_fp8:
        config = best_config(problem, gpu)
        return _without_room_for_next(config, problem, gpu) if act_quant.changes_x else config
    if problem.layout is FRAGMENT:
        config = tuned or best_config(problem, gpu)
        time = cost_model.estimate(config, problem, gpu)
    else:
        config, time = _best_special(problem, gpu, quantizes_x=False)

    if supports_upconvert(problem, gpu) and cost_model.upconvert_time(problem, gpu) < time:
        return None
    if act_quant == ActQuant("mxfp4") and problem.dtype == torch.bfloat16 and not problem.x_is_packed:
        fused, fused_time = _best_special(problem, gpu, quantizes_x=True)
        if fused_time < time + cost_model.ACT_QUANT_LAUNCH:
            return fused
    return _without_room_for_next(config, problem, gpu) if act_quant.changes_x else config


# --- Grouped GEMMs
# The host does not know the offsets, so it goes by the mean rows per expert. Any tile is correct for any
# offsets. The limits are crossovers timed on an H100, with 32 and 128 experts and 1 to 4096 tokens.

GROUPED_DECODE_TILE = MmaTile(8, 32, warps=4, warps_k=4, stages=3, ctas_per_sm=6)
GROUPED_DECODE_ROWS = 2
# Each tile, with the most rows per expert that it suits. Under even routing an expert's rows are within two
# square roots of the mean. The first limits leave that margin, because a second tile would dequantise the
# weight again.
GROUPED_WGMMA_TILES = {
    GroupedWgmmaTile(48, 128, chunks=2, ctas_per_sm=2, narrower=(16, 32)): 38,
    GroupedWgmmaTile(128, 128, chunks=2, ctas_per_sm=1, narrower=(16, 32, 48, 64, 80, 96, 112)): 106,
    GroupedWgmmaTile(160, 128, chunks=2, ctas_per_sm=1, narrower=(32, 96, 112, 128, 144)): 400,
    GroupedWgmmaTile(256, 128, chunks=1, ctas_per_sm=1, narrower=(32, 128, 160, 192, 224)): math.inf,
}
# For FP8 weights. With fewer widths, the first two have registers left for block scales.
GROUPED_W8A16_TILES = {
    GroupedWgmmaTile(32, 128, 2, 2, "portable", narrower=(16,)): 22,
    GroupedWgmmaTile(112, 128, 2, 1, "portable", narrower=(32, 64)): 92,
    GroupedWgmmaTile(256, 128, 1, 1, "portable", narrower=(32, 128, 160, 192, 224)): math.inf,
}
# For GPUs without wgmma.
GROUPED_MMA_TILES = {
    MmaTile(16, 64, warps=4, warps_k=4, stages=3, ctas_per_sm=3): 12,
    MmaTile(32, 128, warps=4, warps_k=1, stages=4, ctas_per_sm=3): 24,
    MmaTile(64, 128, warps=4, warps_k=1, stages=4, ctas_per_sm=2): math.inf,
}
# For the FP8 tensor cores.
GROUPED_FP8_TILE = GroupedWgmmaTile(
    256, 128, 2, 1, is_fp8=True, staged_bands=8, narrower=(80, 128, 144, 176, 208)
)
# A decode CTA searches for its expert before its first load. Below this K, that latency shows once there
# are several waves, and the persistent kernel is faster.
SHORT_K = 1536
MIN_STAGES = 3


def grouped_tiles_for(gpu: DeviceInfo) -> list[GroupedTile]:
    return [GROUPED_DECODE_TILE, *(GROUPED_WGMMA_TILES if gpu.has_wgmma else GROUPED_MMA_TILES)]


def grouped_fp8_tile(problem: GemmProblem, gpu: DeviceInfo) -> GroupedTile | None:
    """Returns the one tile for the FP8 tensor cores, unless there are too many experts or columns for it."""
    if not gpu.has_wgmma:
        return next(iter(cost_model.MMA_FP8_TILES))
    fits = GROUPED_FP8_TILE.stages_for(problem, gpu) >= MIN_STAGES
    return GROUPED_FP8_TILE if fits and problem.k <= MAX_K_OF_HALF_TOTALS else None


def _expected_tiles(tile: GroupedTile, problem: GemmProblem) -> int:
    tiles_m = max(min(problem.num_matrices, problem.m), ceil_div(problem.m, tile.block_m))
    return tiles_m * ceil_div(problem.n, tile.block_n)


def _row_limits(problem: GemmProblem, gpu: DeviceInfo) -> Mapping[Any, float]:
    if not gpu.has_wgmma:
        return GROUPED_MMA_TILES
    limits = GROUPED_WGMMA_TILES
    if problem.format.is_fp8:
        limits = {
            tile: rows for tile, rows in GROUPED_W8A16_TILES.items() if takes_scales(tile, problem.format)
        }
    return {tile: rows for tile, rows in limits.items() if tile.stages_for(problem, gpu) >= MIN_STAGES}


def choose_grouped_tile(problem: GemmProblem, gpu: DeviceInfo) -> GroupedTile:
    """Widens the tile while the rows per expert exceed its limit and every SM would still get a tile."""
    rows, limits, decode = problem.m / problem.num_matrices, _row_limits(problem, gpu), GROUPED_DECODE_TILE
    has_many_waves = _expected_tiles(decode, problem) > 2 * decode.ctas_per_sm * gpu.num_sms
    is_decode = rows <= GROUPED_DECODE_ROWS and not problem.format.is_fp8
    if is_decode and not (gpu.has_wgmma and has_many_waves and problem.k < SHORT_K):
        return decode
    chosen, *wider = limits
    for tile in wider:
        if rows > limits[chosen] and _expected_tiles(tile, problem) >= gpu.num_sms:
            chosen = tile
    return chosen


# --- Fused epilogues

# TMA's targets in shared memory are aligned to this.
TMA_ALIGNMENT = 128
# Taller tiles serve prefill, where other tiles of x reuse the weight from L2.
MAX_STREAMING_ROWS = 32


def _can_gate(tile: Tile, problem: GemmProblem, fusion: Fusion) -> bool:
    if not fusion.pairs_halves:
        return problem.n % 16 == 0
    is_aligned = isinstance(tile, MmaTile) or tile.scale_bytes(problem.format) // 2 % TMA_ALIGNMENT == 0
    return problem.n % 32 == 0 and tile.strips > 1 and is_aligned


def fused_tile(tile: Tile, problem: GemmProblem, fusion: Fusion) -> Tile | None:
    """Returns the tile with this epilogue, or None if it cannot take it or would stay as it is."""
    if tile.layout == "aiter" or tile.has_corrections:
        return None
    if fusion.is_gated and not _can_gate(tile, problem, fusion):
        return None
    # A stream that has not been divided by its RMS could leave fp16's range.
    shares_norms = tile.is_decode and problem.dtype == torch.bfloat16 and problem.experts is None
    if fusion.starts_norm and not (shares_norms and problem.n % 64 == 0):
        return None
    if fusion.finishes_norm and not (shares_norms and problem.k % 64 == 0):
        return None
    if (fusion.starts_norm or fusion.finishes_norm) and problem.act_quant.changes_x:
        return None
    reads_once = problem.m / problem.num_matrices <= tile.block_m <= MAX_STREAMING_ROWS
    fusion = replace(fusion, streams_weight=reads_once)
    if fusion.is_gated and isinstance(tile, WgmmaTile):
        return replace(tile, fusion=fusion, staged_bands=0)
    return None if fusion == tile.fusion else replace(tile, fusion=fusion)


def fused_config(config: Config, problem: GemmProblem, fusion: Fusion, gpu: DeviceInfo) -> Config | None:
    """Returns a dense GEMM's config with this epilogue, or None as `fused_tile` does."""
    if fusion.pairs_halves and config.tile.strips == 1 and not config.tile.has_corrections:
        # A strip is all gate or all up. A wider tile loses less than the gate's own launch would.
        times = estimates([tile for tile in cost_model.MMA_DECODE_TILES if tile.strips > 1], problem, gpu)
        config = min(times, key=times.__getitem__)
    if config.tile.is_decode or (config.tile.is_w8a16 and problem.m <= MAX_STREAMING_ROWS):
        config = _without_room_for_next(config, problem, gpu)
    tile: Any = fused_tile(config.tile, problem, fusion)
    # With `mma.sync`, split-K ends in a launch of its own, which has no epilogue.
    if tile is None or (isinstance(config, MmaConfig) and config.split_k > 1):
        return None
    return replace(config, tile=tile)
