"""The grouped GEMM for mixtures of experts, on the main loops of `gemm_mma` and `gemm_wgmma`.

    out [rows of expert e, N] = x [rows of expert e, K] @ dequantize(weight [e, N, K]).T + bias [e]

The offsets are on the device, so each CTA finds its own work, and rows past the last offset are zeroed. K is
never split. Weights are not prefetched before the PDL wait, because the offsets say which ones to load.

    mma.sync    The grid has as many tiles as any offsets could need. Each warp scans the offsets in
                registers, and spare CTAs exit.
    wgmma       A persistent CTA scans the offsets once, into a table after its stages in shared memory,
                and its producers bisect that for each tile. The main loop is compiled at several widths of
                M, and each tile runs the narrowest that holds its rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels import expert_offsets
from fp4kit.kernels.expert_offsets import SCAN_WIDTH, Cumulative, ExpertOffsets
from fp4kit.kernels.fragment import (
    config,
    dequant,
    epilogue,
    epilogue_wgmma,
    gemm_mma,
    gemm_wgmma,
    ptx,
    tile_scheduler,
)
from fp4kit.kernels.fragment.config import GroupedTile, GroupedWgmmaTile, MmaTile
from fp4kit.kernels.fragment.dequant import Weight
from fp4kit.kernels.fragment.epilogue import Activations
from fp4kit.kernels.fragment.epilogue_wgmma import Output, OutputTile
from fp4kit.kernels.fragment.gemm_wgmma import BAND, PRODUCER_WARPS, PipelineState
from fp4kit.kernels.fragment.indexing import indices, scan_lanes, weight_row
from fp4kit.kernels.fragment.launch import Launcher, Variant
from fp4kit.kernels.fragment.tile_scheduler import FastDivmod
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, ceil_div, max_m_tiles
from fp4kit.kernels.runtime import I32, TENSOR_MAP, KernelSpec, Launch, make_tma_desc, pointer

TALL_BOX_ROWS = gl.constexpr(config.TALL_BOX_ROWS)
SLOT_OFFSET = gl.constexpr(config.BARRIER_BYTES // 2)

# --- One expert's data


class ExpertWeights(NamedTuple):
    """The per-row data of all experts. The global scale's strides may be zero."""

    row_exponents: gl.tensor
    global_scale: gl.tensor
    expert_stride: gl.tensor
    row_stride: gl.tensor
    bias: gl.tensor
    # The rows of one expert.
    rows: gl.tensor


@gluon.jit
def _load_row_max_exp(
    weights: ExpertWeights,
    expert: gl.tensor,
    first_n: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    row_exponents = weights.row_exponents
    if row_exponents is not None:
        row_exponents += expert * weights.rows
    return dequant.load_row_max_exp(
        Weight(row_exponents, None, None, weights.rows), first_n, FORMAT, DTYPE, TILE
    )


@gluon.jit
def _load_scale_and_bias(
    weights: ExpertWeights, expert: gl.tensor, rows: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr
) -> gl.tuple:
    row_exponents, global_scale, bias = weights.row_exponents, weights.global_scale, weights.bias
    if global_scale is not None:
        global_scale += expert * weights.expert_stride
    if row_exponents is not None:
        row_exponents += expert * weights.rows
    if bias is not None:
        bias += expert * weights.rows
    weight = Weight(row_exponents, global_scale, weights.row_stride, weights.rows)
    return epilogue.load_scale_and_bias(weight, bias, rows, True, FORMAT, DTYPE)


@gluon.jit
def _clear_tail(
    out_ptr: gl.tensor, first_row: gl.tensor, m: gl.tensor, n: gl.tensor, TILE: gl.constexpr
) -> None:
    lanes = gl.arange(0, 256 * gl.num_warps(), gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    expert_offsets.clear_tail(out_ptr, first_row, m, n >> 1 if TILE.fusion.is_gated else n, lanes)


# --- The mma.sync kernel


@gluon.jit
def grouped_mma_kernel(
    x_ptr: gl.tensor,  # [M, K] bf16, fp16 or E4M3
    x_stride: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,  # [M] fp32, or None
    row_exponents_ptr: gl.tensor,  # [experts, N] uint8, for MXFP4 or FP8
    global_scale_ptr: gl.tensor,  # broadcasts to [experts, N] fp32, for NVFP4
    expert_stride: gl.tensor,
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,  # [experts, N], or None
    out_ptr: gl.tensor,  # [M, N]
    offsets_ptr: gl.tensor,  # [experts] int32
    experts: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    weights = ExpertWeights(
        row_exponents_ptr, global_scale_ptr, expert_stride, global_scale_stride, bias_ptr, n
    )
    tiles_n, chunks = gl.cdiv(n, TILE.block_n), gl.cdiv(k, 64)
    tile_m, first_n = gl.program_id(0) // tiles_n, gl.program_id(0) % tiles_n * TILE.block_n
    if PDL:
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()

    offsets = ExpertOffsets(offsets_ptr, experts, m)
    tile, tail = expert_offsets.find_tile(offsets, tile_m, scan_lanes(), gl.constexpr(TILE.block_m))
    if tile.first_m < tile.end_m:
        work = gemm_mma.WorkTile(tile.first_m, first_n, gl.to_tensor(0), chunks, k)
        chunks_before = tile.expert.to(gl.int64) * gl.cdiv(n, 16) * chunks
        codes = codes_ptr + chunks_before * 128
        scales = scales_ptr + chunks_before * (256 // FORMAT.block_size)
        copies = gemm_mma.weight_copies(codes, scales, None, work, n, k, FORMAT, TILE)
        for stage in gl.static_range(gl.constexpr(TILE.stages)):
            gemm_mma.load_weights(copies, stage, FORMAT, TILE)
        row_max_exp = _load_row_max_exp(weights, tile.expert, first_n, FORMAT, DTYPE, TILE)
        rows = weight_row(first_n, indices(TILE.block_n, 0, gemm_mma.result_layout(TILE)), n, TILE)
        scale_and_bias = _load_scale_and_bias(weights, tile.expert, rows, FORMAT, DTYPE)

        x_copy = gemm_mma.x_copy(x_ptr, x_stride, tile.end_m, work, TILE)
        gemm_mma.start_loading_x(x_copy, FORMAT, TILE)
        acc = gemm_mma.main_loop(copies, x_copy, row_max_exp, work, FORMAT, DTYPE, TILE)

        x = Activations(tile.end_m, x_scales_ptr)
        y = epilogue.scale_and_add_bias(acc, scale_and_bias, x, tile.first_m, FORMAT, DTYPE)
        epilogue.store_output(out_ptr, y, tile.first_m, first_n, tile.end_m, n, TILE)
    _clear_tail(out_ptr, tail, m, n, TILE)


# --- The wgmma kernel's tile scheduler


class GroupedScheduler(NamedTuple):
    """A table in shared memory, whose entry e holds the rows and the tiles of x before expert e.

    CTAs take tiles round-robin, along N first, so that concurrent CTAs share x and an expert's weights in L2.
    """

    table: gl.tensor
    experts: gl.tensor
    tiles: gl.tensor
    tiles_n: FastDivmod


class GroupedWorkTile(NamedTuple):
    expert: gl.tensor
    first_m: gl.tensor
    end_m: gl.tensor
    first_n: gl.tensor


@gluon.jit
def _make_scheduler(
    table: gl.tensor, offsets: ExpertOffsets, tiles_n: FastDivmod, TILE: gl.constexpr
) -> gl.tuple:
    """Writes the table, which is valid after the next barrier. Also returns the first row of the tail."""
    lanes, total = scan_lanes(), Cumulative(gl.to_tensor(0), gl.to_tensor(0))
    for first in range(0, offsets.experts, SCAN_WIDTH):
        experts = first + lanes
        _, ends, total = expert_offsets.scan_experts(offsets, experts, total, gl.constexpr(TILE.block_m))
        is_writer = (experts < offsets.experts) & (ptx.tid() < 32)
        ptx.st_shared_v2(table + (experts + 1) * 8, ends.rows, ends.tiles, is_writer)
    ptx.st_shared_v2(table, 0, 0, ptx.tid() == 0)
    return GroupedScheduler(table, offsets.experts, total.tiles * tiles_n.value, tiles_n), total.rows


@gluon.jit
def _work_tile(scheduler: GroupedScheduler, tile: gl.tensor, TILE: gl.constexpr) -> GroupedWorkTile:
    tile_m = tile_scheduler.divide(tile, scheduler.tiles_n)
    expert, beyond = gl.to_tensor(0), scheduler.experts
    while expert + 1 < beyond:
        middle = (expert + beyond) >> 1
        is_reached = ptx.ld_shared_b32(scheduler.table + middle * 8 + 4) <= tile_m
        expert, beyond = gl.where(is_reached, middle, expert), gl.where(is_reached, beyond, middle)
    entry = scheduler.table + expert * 8
    first_row, first_tile = ptx.ld_shared_b32(entry), ptx.ld_shared_b32(entry + 4)
    end_row, end_tile = ptx.ld_shared_b32(entry + 8), ptx.ld_shared_b32(entry + 12)

    # An expert's tiles share its rows evenly. A narrow last tile would dequantise everything for a few rows.
    boxes = gl.cdiv(end_row - first_row, TILE.box_rows)
    tiles, index = end_tile - first_tile, tile_m - first_tile
    each, extra = boxes // tiles, boxes % tiles
    first_m = first_row + (index * each + gl.minimum(index, extra)) * TILE.box_rows
    own = each + (index < extra).to(gl.int32)
    first_n = (tile - tile_m * scheduler.tiles_n.value) * TILE.block_n
    return GroupedWorkTile(expert, first_m, gl.minimum(first_m + own * TILE.box_rows, end_row), first_n)


@gluon.jit
def _work_tile_slot(state: PipelineState) -> gl.tensor:
    """Returns where the producer leaves a work tile for the consumers, beside the tile's first stage."""
    return state.full_barrier + SLOT_OFFSET


# --- The wgmma kernel


@gluon.jit
def _produce_weights(
    weights: ExpertWeights,
    scheduler: GroupedScheduler,
    steps: gl.tensor,
    state: PipelineState,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Loads weights from the stack as one tall matrix. Strips past an expert's end give unstored results."""
    maps = gemm_wgmma.prefetch_weight_maps(SYMBOLS, TILE)
    for tile in range(gl.program_id(0), scheduler.tiles, gl.num_programs(0)):
        work = _work_tile(scheduler, tile, TILE)
        rows = gemm_wgmma.first_rows(work.first_n, weights.rows, TILE)
        gemm_wgmma.prefetch_row_exponents(
            weights.row_exponents, work.expert * weights.rows, rows, FORMAT, TILE
        )
        boxes = gemm_wgmma.map_rows(rows, work.expert, weights.rows, TILE)
        gemm_wgmma.wait_until_empty(state)
        # With the index of the weight's tile, the consumers' compiler knows that their stores are aligned.
        fields = work.expert, work.first_m, work.end_m, work.first_n // TILE.block_n
        ptx.st_shared_v4(_work_tile_slot(state), fields)
        for step in range(steps):
            state = gemm_wgmma.load_weights(maps, boxes, step, state, FORMAT, TILE)


@gluon.jit
def _produce_x(
    scheduler: GroupedScheduler,
    steps: gl.tensor,
    state: PipelineState,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Loads x in several boxes, because a box's size is fixed on the host and a tile's is not."""
    x_map = ptx.prefetch_tensormap(SYMBOLS, "x_map")
    tall_x_map = ptx.prefetch_tensormap(SYMBOLS, "tall_x_map") if TILE.has_tall_boxes else x_map
    for tile in range(gl.program_id(0), scheduler.tiles, gl.num_programs(0)):
        work = _work_tile(scheduler, tile, TILE)
        rows = gl.cdiv(work.end_m - work.first_m, TILE.box_rows) * TILE.box_rows
        tall_rows = rows // TALL_BOX_ROWS * TALL_BOX_ROWS if TILE.has_tall_boxes else 0
        for step in range(steps):
            gemm_wgmma.producer_acquire(state, rows * (TILE.x_boxes * 128))
            for row in range(0, tall_rows, TALL_BOX_ROWS):
                gemm_wgmma.load_x(tall_x_map, work.first_m, row, step, state, TILE)
            for row in range(tall_rows, rows, TILE.box_rows):
                gemm_wgmma.load_x(x_map, work.first_m, row, step, state, TILE)
            state = gemm_wgmma.advance(state, FORMAT, TILE)


@gluon.jit
def _producer(
    weights: ExpertWeights,
    scheduler: GroupedScheduler,
    steps: gl.tensor,
    num_stages: gl.tensor,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    warp, state = ptx.warp_in_warpgroup(), gemm_wgmma.initial_state(num_stages, TILE)
    if ptx.elect_one():
        if warp == 0:
            _produce_weights(weights, scheduler, steps, state, SYMBOLS, FORMAT, TILE)
        elif warp == 1:
            _produce_x(scheduler, steps, state, SYMBOLS, FORMAT, TILE)
    ptx.bar_warp_sync()


@gluon.constexpr_function
def _width(tile: GroupedWgmmaTile, index: int) -> int:
    return tile.widths[index]


@gluon.jit
def _narrowest_main_loop(
    rows: gl.tensor,
    state: PipelineState,
    steps: gl.tensor,
    per_row: gl.tensor,
    INDEX: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Runs the narrowest main loop, from width INDEX on, that holds the rows. Later bands are zero."""
    WIDTH: gl.constexpr = _width(TILE, INDEX)
    if WIDTH < TILE.block_m and rows > WIDTH:
        acc, state = _narrowest_main_loop(rows, state, steps, per_row, INDEX + 1, FORMAT, DTYPE, TILE)
    else:
        all_steps = gl.to_tensor(0), steps
        acc, state = gemm_wgmma.main_loop(state, all_steps, None, per_row, WIDTH // BAND, FORMAT, DTYPE, TILE)
        acc += gemm_wgmma.zero_bands(TILE.bands - WIDTH // BAND, TILE)
    return acc, state


@gluon.jit
def _consumer(
    weights: ExpertWeights,
    scheduler: GroupedScheduler,
    x_scales_ptr: gl.tensor,
    out: Output,
    steps: gl.tensor,
    num_stages: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    state = gemm_wgmma.initial_state(num_stages, TILE)
    for _tile in range(gl.program_id(0), scheduler.tiles, gl.num_programs(0)):
        # Finding a tile takes half a microsecond, which only the producer can hide.
        ptx.mbarrier_wait(state.full_barrier, state.phase)
        expert, first_m, end_m, tile_n = ptx.ld_shared_v4(_work_tile_slot(state))
        work = GroupedWorkTile(expert, first_m, end_m, tile_n * TILE.block_n)
        per_row = _load_row_max_exp(weights, work.expert, work.first_n, FORMAT, DTYPE, TILE)
        in_tile = indices(TILE.block_n, 0, gemm_wgmma.band_layout(TILE))
        rows = weight_row(work.first_n, in_tile, weights.rows, TILE)
        scale_and_bias = _load_scale_and_bias(weights, work.expert, rows, FORMAT, DTYPE)
        if TILE.is_w8a16:
            in_stack = work.expert * weights.rows + gl.minimum(rows, weights.rows - 1)
            per_row = weights.global_scale + in_stack * weights.row_stride
        x, own = Activations(work.end_m, x_scales_ptr), OutputTile(work.first_m, work.end_m, work.first_n)
        epilogue_wgmma.start_loading_x_scales(x, own, TILE)

        height = ptx.warp_uniform(work.end_m - work.first_m)
        acc, state = _narrowest_main_loop(height, state, steps, per_row, 0, FORMAT, DTYPE, TILE)

        epilogue_wgmma.wait_for_x_scales(TILE)
        epilogue_wgmma.store_tile(acc, scale_and_bias, x, out, own, FORMAT, DTYPE, TILE)
    epilogue_wgmma.finish_stores(out)


@gluon.jit
def grouped_wgmma_kernel(
    # The producers reach the tensor maps through SYMBOLS. The other arguments are as above.
    x_map: gl.tensor,
    tall_x_map: gl.tensor,
    codes_map: gl.tensor,
    scales_map: gl.tensor,
    out_map: gl.tensor,
    x_scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    global_scale_ptr: gl.tensor,
    expert_stride: gl.tensor,
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    offsets_ptr: gl.tensor,
    experts: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    num_stages: gl.tensor,
    tiles_n: FastDivmod,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    weights = ExpertWeights(
        row_exponents_ptr, global_scale_ptr, expert_stride, global_scale_stride, bias_ptr, n
    )
    gemm_wgmma.init_shared_memory(num_stages, FORMAT, TILE)
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    table = gemm_wgmma.first_stage(TILE) + num_stages * gemm_wgmma.stage_bytes(TILE, FORMAT)
    scheduler, tail = _make_scheduler(table, ExpertOffsets(offsets_ptr, experts, m), tiles_n, TILE)
    _clear_tail(out_ptr, tail, m, n, TILE)
    out = Output(out_ptr, n, None if out_map is None else ptx.prefetch_tensormap(SYMBOLS, "out_map"))
    gl.warp_specialize(
        [
            (_consumer, (weights, scheduler, x_scales_ptr, out, steps, num_stages, FORMAT, DTYPE, TILE)),
            (_producer, (weights, scheduler, steps, num_stages, SYMBOLS, FORMAT, TILE)),
        ],
        [PRODUCER_WARPS],
        [TILE.producer_registers],
    )


# --- Launchers


class _GroupedLauncher(Launcher):
    def _common_params(self, variant: Variant) -> dict[str, Any]:
        grouped = {"expert_stride": I32, "offsets_ptr": pointer(torch.int32), "experts": I32}
        if not (self._problem.format.has_global_scale or self.tile.is_w8a16):
            grouped["global_scale_ptr"] = None
        elif not self.tile.is_fp8:
            grouped["row_exponents_ptr"] = None
        return super()._common_params(variant) | grouped

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"experts": self._problem.experts, "n": self._problem.n}

    def _max_tiles(self, m: int) -> int:
        problem, tile = self._problem, self.tile
        return max_m_tiles(m, problem.num_matrices, tile.block_m) * ceil_div(problem.n, tile.block_n)

    def _launch(self, launches: list[Launch], stream: int, args: dict[str, Any], w: Packed) -> None:
        strides = w.scales.stride()[:2] if w.format.is_fp8 else global_scale_strides(w)
        args["expert_stride"], args["global_scale_stride"] = strides
        launches[0](stream, args["ctas"], args)


class GroupedMmaLauncher(_GroupedLauncher):
    tile: MmaTile

    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        params = self._common_params(variant)
        return [gemm_mma.mma_spec(grouped_mma_kernel, params, self.tile, self._problem, self._gpu)]

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        tile, gpu, [spec] = self.tile, self._gpu, self.kernel_specs(variant)
        share = ceil_div(self._max_tiles(self._problem.m), gpu.num_sms)
        cap = gpu.shared_memory_to_cap_ctas(share) if gpu.has_pdl and share < tile.ctas_per_sm else 0
        shared_memory = max(cap, tile.shared_memory(self._problem.format))
        k = tile.act_format.row_length(self._problem.k)
        return [Launch(spec, device_index, {**self._sizes, "k": k}, shared_memory)]

    def _args_for(self, m: int) -> dict[str, Any]:
        return {"ctas": self._max_tiles(m), "m": m}


class GroupedWgmmaLauncher(_GroupedLauncher):
    tile: GroupedWgmmaTile

    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        params = {
            **self._common_params(variant),
            "out_map": gemm_wgmma.out_map_param(self.tile, self._problem, variant),
            "tall_x_map": TENSOR_MAP if self.tile.has_tall_boxes else None,
            "steps": I32,
            "tiles_n": tile_scheduler.FAST_DIVMOD_TYPE,
        }
        return [gemm_wgmma.wgmma_spec(grouped_wgmma_kernel, params, self.tile, self._problem, self._gpu)]

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        tile, gpu, problem, [spec] = self.tile, self._gpu, self._problem, self.kernel_specs(variant)
        fixed = {
            **self._sizes,
            "steps": tile.steps(problem.k),
            "num_stages": tile.stages_for(problem, gpu),
            "tiles_n": tile_scheduler.fast_divmod(ceil_div(problem.n, tile.block_n)),
        }
        return [Launch(spec, device_index, fixed, gpu.shared_memory_per_cta(tile.ctas_per_sm))]

    def _args_for(self, m: int) -> dict[str, Any]:
        tile, problem = self.tile, self._problem._replace(m=m)
        return {
            "ctas": min(self._max_tiles(m), tile.ctas_per_sm * self._gpu.num_sms),
            "m": m,
            "matrices": gemm_wgmma.TmaMatrices.of(tile, problem, tile.box_rows),
            "tall_x": gemm_wgmma.TmaMatrices.of(tile, problem, config.TALL_BOX_ROWS).x,
        }

    def _launch(self, launches: list[Launch], stream: int, args: dict[str, Any], w: Packed) -> None:
        args["matrices"].add_maps(args, "out_map" in launches[0].names)
        if self.tile.has_tall_boxes:
            args["tall_x_map"] = make_tma_desc(args["x_ptr"], args["tall_x"], args["x_stride"])
        super()._launch(launches, stream, args, w)


def grouped_launcher(tile: GroupedTile, problem: GemmProblem, gpu: DeviceInfo) -> Launcher:
    if isinstance(tile, MmaTile):
        return GroupedMmaLauncher(tile, problem, gpu)
    return GroupedWgmmaLauncher(tile, problem, gpu)
