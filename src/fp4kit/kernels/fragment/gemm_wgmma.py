"""The Hopper GEMM for W4A16, W4A8 and W8A16: persistent and warp-specialised, with TMA loads and wgmma.

    out [M, N] = x [M, K] @ dequantize(weight [N, K]).T + bias

It computes the transpose of the output. That makes the weight wgmma's A operand, which may come from
registers, so FP4 is dequantised there and never stored. x is the B operand, read from shared memory, and M
lies on wgmma's N axis, which may be as small as 16 here. The accumulator is a tuple of bands [block_n, 16].

    consumers    one warp per strip of 16 weight rows: dequantise, wgmma, reduce, store
    producers    four warps, one thread in each: TMA for weights, TMA for x, and two for stream-K's flags

K is covered in steps of `TILE.chunks` chunks of 64 columns. Each step passes through one stage:

    shared memory
    0                           Triton's scratch: the producers' arguments, one band of 16-bit output
    barriers_offset             mbarriers: partials received, partial stored, then (full, empty) per stage
    staging_offset              output that waits for TMA, if the tile has `staged_bands`
    tables_offset               FP8 only: `dequant_fp8`'s tables, then x's row scales for each warpgroup
    stages_offset               stage 0, stage 1, ...

    one stage
    0                           x            [x_boxes, block_m, 128 bytes], 128-byte swizzle
    x_bytes                     codes        [strips, chunks, 512 bytes], in fragment order; swizzled for FP8
    corrections_offset          corrections  [strips, chunks, 1024 bytes], if the weight has them
    scales_offset               scales       [strips, chunks, 32 bytes for MXFP4 or 64 for NVFP4]

In W8A16, a stage's codes are [block_n, 64 * chunks bytes], swizzled, and the scales stay in global memory.

M, N, K and the number of stages are run-time values. K is not split, or is split over a cluster and reduced
in distributed shared memory, or is split by stream-K and reduced through a workspace. Partials are always
added in the same order, so results are deterministic.

The file runs in this order: pipeline state, producer, the main loops, reduction, consumer,
kernel, launcher. `config.WgmmaTile` computes the sizes above, `tile_scheduler` assigns the work, and
`epilogue_wgmma` stores it.
"""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.formats import Format
from fp4kit.core.packed import Packed
from fp4kit.kernels.cuda_driver import GridTooLarge
from fp4kit.kernels.fragment import (
    config,
    dequant,
    dequant_fp8,
    epilogue,
    epilogue_wgmma,
    heuristics,
    promotion,
    ptx,
    tile_scheduler,
)
from fp4kit.kernels.fragment.config import WgmmaConfig, WgmmaTile
from fp4kit.kernels.fragment.dequant import Weight
from fp4kit.kernels.fragment.epilogue import Activations
from fp4kit.kernels.fragment.epilogue_wgmma import Output, OutputTile
from fp4kit.kernels.fragment.indexing import indices, weight_row
from fp4kit.kernels.fragment.launch import Launcher, Variant
from fp4kit.kernels.fragment.tile_scheduler import CtaRange, Schedule
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, ceil_div
from fp4kit.kernels.runtime import (
    I32,
    I64,
    TENSOR_MAP,
    KernelSpec,
    Launch,
    Param,
    TmaMatrix,
    flatten,
    make_tma_desc,
)

BAND = gl.constexpr(config.BAND)
PRODUCER_WARPS = gl.constexpr(config.PRODUCER_WARPS)
MAX_ROWS_OF_FP32_TOTALS = gl.constexpr(config.MAX_ROWS_OF_FP32_TOTALS)


# --- Pipeline state
# A stage's `full` barrier completes a phase when x and the weights have landed. Its `empty` barrier
# completes one when every consumer warp has released the stage.


class PipelineState(NamedTuple):
    """The current stage. It holds addresses, which ptxas would otherwise recompute on every step."""

    stage: gl.tensor
    full_barrier: gl.tensor
    phase: gl.tensor
    steps_to_wrap: gl.tensor
    num_stages: gl.tensor


@gluon.constexpr_function
def stage_bytes(tile: WgmmaTile, format: Format) -> int:
    return tile.stage_bytes(format)


@gluon.jit
def first_stage(TILE: gl.constexpr) -> gl.tensor:
    return ptx.smem_base() + TILE.stages_offset


@gluon.jit
def _barrier(index: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return ptx.smem_base() + TILE.barriers_offset + index * 8


@gluon.jit
def _partials_received_barrier(TILE: gl.constexpr) -> gl.tensor:
    return _barrier(0, TILE)


@gluon.jit
def _partial_stored_barrier(TILE: gl.constexpr) -> gl.tensor:
    return _barrier(1, TILE)


@gluon.jit
def _empty_barrier(state: PipelineState) -> gl.tensor:
    return state.full_barrier + 8


@gluon.jit
def _tables(TILE: gl.constexpr) -> gl.tensor:
    return ptx.smem_base() + TILE.tables_offset


@gluon.jit
def init_shared_memory(num_stages: gl.tensor, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Initialises one barrier per thread, and any tables. Consumer warps arrive at the odd barriers."""
    index = ptx.tid()
    if index < 2 + 2 * num_stages:
        arrivals = gl.where(index % 2 == 1, TILE.warps, gl.where(index == 0, 1, 2))
        ptx.mbarrier_init(_barrier(index, TILE), arrivals)
        ptx.fence_mbarrier_init()
    ptx.bar_warp_sync()
    if TILE.is_fp8:
        dequant_fp8.fill_tables(_tables(TILE), FORMAT)


@gluon.jit
def initial_state(num_stages: gl.tensor, TILE: gl.constexpr) -> PipelineState:
    return PipelineState(first_stage(TILE), _barrier(2, TILE), gl.to_tensor(0), num_stages, num_stages)


@gluon.jit
def advance(state: PipelineState, FORMAT: gl.constexpr, TILE: gl.constexpr) -> PipelineState:
    """Returns the state of the next stage. The phase flips each time the stages wrap around."""
    wraps = state.steps_to_wrap == 1
    move = gl.where(wraps, 1 - state.num_stages, 1)
    return PipelineState(
        state.stage + move * stage_bytes(TILE, FORMAT),
        state.full_barrier + move * 16,
        gl.where(wraps, state.phase ^ 1, state.phase),
        state.steps_to_wrap - move,
        state.num_stages,
    )


@gluon.jit
def wait_until_empty(state: PipelineState) -> None:
    # A new barrier counts as having completed the phase before its first, so the first lap never waits.
    ptx.mbarrier_wait(_empty_barrier(state), state.phase ^ 1)


@gluon.jit
def producer_acquire(state: PipelineState, size: gl.tensor) -> None:
    """Waits until the stage is empty, and tells its full barrier to expect `size` more bytes."""
    wait_until_empty(state)
    ptx.mbarrier_arrive_expect_tx(state.full_barrier, size)


# --- Producer


@gluon.jit
def prefetch_weight_maps(SYMBOLS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Prefetches and returns the tensor maps of the codes, and of any scales and corrections."""
    maps: gl.tuple = (ptx.prefetch_tensormap(SYMBOLS, "codes_map"),)
    if not TILE.is_w8a16:
        maps += (ptx.prefetch_tensormap(SYMBOLS, "scales_map"),)
    if TILE.has_corrections:
        maps += (ptx.prefetch_tensormap(SYMBOLS, "corrections_map"),)
    return maps


@gluon.jit
def first_rows(first_n: gl.tensor, n: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Returns the weight's row at which each of a tile's TMA boxes starts. A gated tile may have two."""
    rows: gl.tuple = ()
    for strip in gl.static_range(0, gl.constexpr(TILE.strips), gl.constexpr(TILE.strips_per_box)):
        rows += (weight_row(first_n, strip * 16, n, TILE),)
    return rows


@gluon.jit
def prefetch_row_exponents(
    row_exponents: gl.tensor, start: gl.tensor, rows: gl.tuple, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> None:
    """Prefetches a tile's row exponents into L1, because the consumers cannot start without them."""
    if (FORMAT.scale_type == "e8m0" or TILE.is_fp8) and TILE.layout == "fragment":
        for box in gl.static_range(len(rows)):
            ptx.execute("prefetch.global.L1 [$1]", ((row_exponents + (start + rows[box])).to(gl.int64),))


@gluon.jit
def _load_e4m3(
    codes_map: gl.tensor, rows: gl.tuple, step: gl.tensor, state: PipelineState, TILE: gl.constexpr
) -> None:
    producer_acquire(state, TILE.code_bytes)
    for box in gl.static_range(len(rows)):
        codes = state.stage + (TILE.x_bytes + box * TILE.code_bytes // len(rows))
        column = step * TILE.chunks * 64
        ptx.tma_load_2d(codes, codes_map, rows[box], column, state.full_barrier, TILE.fusion.streams_weight)


@gluon.jit
def _load_fp4(
    maps: gl.tuple,
    strips: gl.tuple,
    step: gl.tensor,
    state: PipelineState,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    # The maps have 8-byte elements and one row per strip. aiter's scales have one row per two strips.
    CODES: gl.constexpr = TILE.chunks * 64
    CORRECTIONS: gl.constexpr = 2 * CODES * TILE.has_corrections
    SCALES: gl.constexpr = (256 if TILE.layout == "aiter" else CODES) * 2 // FORMAT.block_size
    STREAMS: gl.constexpr = TILE.fusion.streams_weight
    producer_acquire(state, TILE.strips * (CODES + CORRECTIONS + SCALES) * 8)
    for box in gl.static_range(len(strips)):
        strip, barrier = strips[box], state.full_barrier
        codes = state.stage + (TILE.x_bytes + box * TILE.strips_per_box * CODES * 8)
        scales = state.stage + (TILE.scales_offset + box * TILE.strips_per_box * SCALES * 8)
        if TILE.is_fp8:
            ptx.tma_load_3d(codes, maps[0], strip, step * TILE.chunks * 4, barrier)
        else:
            ptx.tma_load_2d(codes, maps[0], strip, step * CODES, barrier, STREAMS)
        if TILE.has_corrections:
            corrections = state.stage + TILE.corrections_offset
            ptx.tma_load_2d(corrections, maps[2], strip, step * CORRECTIONS, barrier)
        if TILE.layout == "aiter":
            ptx.tma_load_2d(scales, maps[1], strip // 2, step * TILE.chunks // 4 * (2 * SCALES), barrier)
        else:
            ptx.tma_load_2d(scales, maps[1], strip, step * SCALES, barrier, STREAMS)


@gluon.jit
def map_rows(rows: gl.tuple, expert: gl.tensor, n: gl.tensor, TILE: gl.constexpr) -> gl.tuple:
    """Converts rows of one matrix in a stack to rows of the tensor maps, which for FP4 are strips."""
    if TILE.is_w8a16:
        return [expert * n + row for row in rows]
    else:
        return [expert * gl.cdiv(n, 16) + (row >> 4) for row in rows]


@gluon.jit
def load_weights(
    maps: gl.tuple,
    boxes: gl.tuple,
    step: gl.tensor,
    state: PipelineState,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> PipelineState:
    """Loads one step of a weight tile, whose boxes start at these `map_rows`, and returns the next state."""
    if TILE.is_w8a16:
        _load_e4m3(maps[0], boxes, step, state, TILE)
    else:
        _load_fp4(maps, boxes, step, state, FORMAT, TILE)
    return advance(state, FORMAT, TILE)


@gluon.jit
def load_x(
    x_map: gl.tensor,
    first_m: gl.tensor,
    row: gl.tensor,
    step: gl.tensor,
    state: PipelineState,
    TILE: gl.constexpr,
) -> None:
    """Loads one step of the boxes that start at this row of the tile."""
    for box in gl.static_range(gl.constexpr(TILE.x_boxes)):
        column = (step * TILE.x_boxes + box) * (64 * TILE.chunks // TILE.x_boxes)
        target = state.stage + (box * TILE.block_m + row) * 128
        ptx.tma_load_2d(target, x_map, first_m + row, column, state.full_barrier)


@gluon.jit
def _produce_weights(
    weight: Weight,
    schedule: Schedule,
    own: CtaRange,
    state: PipelineState,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Loads all of this CTA's weights. With PDL it starts early: the previous kernel never writes weights."""
    maps = prefetch_weight_maps(SYMBOLS, TILE)
    if TILE.layout == "aiter":
        # These weights belong to the caller, so the previous kernel may have written them.
        ptx.griddepcontrol_wait()
    for index in range(own.work_tiles):
        work = tile_scheduler.work_tile(schedule, own, index, TILE.block_n)
        rows = first_rows(work.first_n, weight.rows, TILE)
        prefetch_row_exponents(weight.row_exponents, 0, rows, FORMAT, TILE)
        for step in range(work.first_step, work.end_step):
            state = load_weights(maps, map_rows(rows, 0, weight.rows, TILE), step, state, FORMAT, TILE)


@gluon.jit
def _produce_x(
    schedule: Schedule,
    own: CtaRange,
    state: PipelineState,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Loads all of this CTA's x. A stage's unused rows keep stale data, whose results are never stored."""
    x_map = ptx.prefetch_tensormap(SYMBOLS, "x_map")
    for index in range(own.work_tiles):
        work = tile_scheduler.work_tile(schedule, own, index, TILE.block_n)
        ptx.griddepcontrol_wait()
        for step in range(work.first_step, work.end_step):
            producer_acquire(state, schedule.rows * (TILE.x_boxes * 128))
            load_x(x_map, work.first_m, 0, step, state, TILE)
            state = advance(state, FORMAT, TILE)


@gluon.jit
def _producer(
    weight: Weight,
    schedule: Schedule,
    num_stages: gl.tensor,
    workspace: Workspace,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Gives each of the four producer warps its job, which one elected thread then runs."""
    warp, own = ptx.warp_in_warpgroup(), tile_scheduler.cta_range(schedule)
    state = initial_state(num_stages, TILE)
    if ptx.elect_one():
        if warp == 0:
            _produce_weights(weight, schedule, own, state, SYMBOLS, FORMAT, TILE)
        elif warp == 1:
            _produce_x(schedule, own, state, SYMBOLS, FORMAT, TILE)
        elif ptx.cluster_size() == 1:
            if warp == 2:
                _signal_partial(workspace, schedule, own, TILE)
            else:
                _wait_for_peers(workspace, schedule, own, TILE)
    ptx.bar_warp_sync()
    if ptx.cluster_size() > 1:
        # The reduction's cluster barrier counts every thread. Arriving any sooner hangs compute-sanitizer.
        ptx.cluster_arrive_relaxed()
        ptx.cluster_wait()


# --- Main loops


@gluon.constexpr_function
def band_layout(tile: WgmmaTile) -> gl.NVMMADistributedLayout:
    """Returns wgmma's register layout for [block_n, 16]: one band of the accumulator, or one A fragment."""
    return gl.NVMMADistributedLayout([3, 0], [tile.warps, 1], [16, 16, 16])


@gluon.jit
def zero_bands(BANDS: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    acc: gl.tuple = ()
    for _band in gl.static_range(BANDS):
        acc += (gl.full([TILE.block_n, 16], 0, gl.float32, band_layout(TILE)),)
    return acc


@gluon.jit
def _as_operand(weights: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(weights.reshape(TILE.block_n, 16), band_layout(TILE), assert_trivial=True)


@gluon.jit
def _x_descriptor(state: PipelineState, FRAGMENT: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Returns the descriptor of the 32 bytes in each row of x that one of a step's fragments multiplies."""
    return ptx.wgmma_descriptor(state.stage) + (FRAGMENT // 4 * TILE.block_m * 128 + FRAGMENT % 4 * 32) // 16


@gluon.jit
def _read_stage(
    state: PipelineState,
    step: gl.tensor,
    k_chunks: gl.tensor,
    row_max_exp: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Reads a stage's weights into registers: code words and scale factors for each chunk."""
    codes, scales = state.stage + TILE.x_bytes, state.stage + TILE.scales_offset
    strips = indices(TILE.strips, 1, dequant.word_layout(TILE))
    chunks: gl.tuple = ()
    for index in gl.static_range(gl.constexpr(TILE.chunks)):
        in_stage, chunk = strips * TILE.chunks + index, step * TILE.chunks + index
        if TILE.layout == "aiter":
            own_scales = scales + (strips // 2 * 2 + chunk % 2) * 128
            chunks += (
                dequant.read_aiter_chunks(
                    codes + in_stage * 512, own_scales, strips, chunk, chunk < k_chunks
                ),
            )
        elif TILE.is_w8a16:
            chunks += (dequant.read_e4m3_chunks(codes, strips, index, 64 * TILE.chunks),)
        elif TILE.has_corrections:
            corrections = state.stage + TILE.corrections_offset
            chunks += (dequant.read_corrected_chunks(codes, corrections, scales, in_stage, FORMAT, DTYPE),)
        else:
            chunks += (dequant.read_chunks(codes, scales, in_stage, row_max_exp, FORMAT, DTYPE),)
    return chunks


@gluon.jit
def _dequantize_group(
    chunks: gl.tuple, FIRST: gl.constexpr, DTYPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    fragments: gl.tuple = ()
    for index in gl.static_range(FIRST, FIRST + TILE.wgmmas_per_group):
        words, factors = chunks[index // 4]
        weights = dequant.tile_fragment(words[index % 4], factors[index % 4], DTYPE, TILE)
        fragments += (_as_operand(weights, TILE),)
    return fragments


@gluon.jit
def _main_loop_16bit(
    state: PipelineState,
    steps: gl.tuple,
    k_chunks: gl.tensor,
    row_max_exp: gl.tensor,
    BANDS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Keeps two groups of wgmmas in flight while it dequantises the next, which hides the dequantisation."""
    GROUP: gl.constexpr = TILE.wgmmas_per_group
    acc, to_release = zero_bands(BANDS, TILE), gl.to_tensor(0)
    # With a branch around the loop or between its wgmmas, ptxas would wait for each as it is issued.
    gl.assume(steps[0] < steps[1])
    for step in range(steps[0], steps[1]):
        ptx.mbarrier_wait(state.full_barrier, state.phase)
        chunks = _read_stage(state, step, k_chunks, row_max_exp, FORMAT, DTYPE, TILE)
        for first in gl.static_range(0, 4 * TILE.chunks, GROUP):
            fragments = _dequantize_group(chunks, first, DTYPE, TILE)
            acc = ptx.wgmma_group(acc, fragments, _x_descriptor(state, first, TILE), True, DTYPE, PENDING=2)
            if first == GROUP:
                # Only this step's two groups are in flight now, so the previous stage can be released.
                ptx.mbarrier_arrive_warp_if_nonzero(to_release)
        to_release, state = _empty_barrier(state), advance(state, FORMAT, TILE)
    acc = ptx.wgmma_wait_all(acc)
    ptx.mbarrier_arrive_warp(to_release)
    return acc, state


@gluon.jit
def _main_loop_block_scales(
    state: PipelineState,
    steps: gl.tuple,
    scales: gl.tensor,
    BANDS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Sums each step apart, and adds it times its fp32 scale, while other warps use the tensor cores."""
    acc, totals = zero_bands(BANDS, TILE), zero_bands(BANDS, TILE)
    gl.assume(steps[0] < steps[1])
    for step in range(steps[0], steps[1]):
        scale = gl.load(scales + step // (FORMAT.block_size // (64 * TILE.chunks)))
        ptx.mbarrier_wait(state.full_barrier, state.phase)
        chunks = _read_stage(state, step, None, None, FORMAT, DTYPE, TILE)
        for first in gl.static_range(0, 4 * TILE.chunks, gl.constexpr(TILE.wgmmas_per_group)):
            fragments = _dequantize_group(chunks, first, DTYPE, TILE)
            acc = ptx.wgmma_group(
                acc, fragments, _x_descriptor(state, first, TILE), first > 0, DTYPE, PENDING=2
            )
        acc = ptx.wgmma_wait_all(acc)
        ptx.mbarrier_arrive_warp(_empty_barrier(state))
        totals, state = promotion.add(totals, [band * scale for band in acc]), advance(state, FORMAT, TILE)
    return totals, state


@gluon.jit
def _read_fp8_chunk(
    stage: gl.tensor, INDEX: gl.constexpr, tables: gl.tuple, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> gl.tuple:
    codes, scales = stage + TILE.x_bytes, stage + TILE.scales_offset
    first_chunks = indices(TILE.strips, 1, dequant.word_layout(TILE)) * TILE.chunks
    return dequant_fp8.read_chunks(codes, scales, first_chunks, INDEX, tables, FORMAT)


@gluon.jit
def _accumulate_fp8(
    acc: gl.tuple,
    state: PipelineState,
    steps: gl.tensor,
    tables: gl.tuple,
    OVERWRITES: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Adds this many steps to the accumulator, or overwrites it with their sum.

    A barrier, a scale and then a table are three trips to shared memory before a step's first wgmma. So
    each step reads the next one's first chunk ahead, if its stage has landed.
    """
    GROUP: gl.constexpr = TILE.wgmmas_per_group
    to_release, has_landed = gl.to_tensor(0), gl.to_tensor(True)
    ptx.mbarrier_wait(state.full_barrier, state.phase)
    ahead = _read_fp8_chunk(state.stage, 0, tables, FORMAT, TILE)
    gl.assume(steps > 0)
    for _step in range(steps):
        if not has_landed:
            ptx.mbarrier_wait(state.full_barrier, state.phase)
            ahead = _read_fp8_chunk(state.stage, 0, tables, FORMAT, TILE)
        following = advance(state, FORMAT, TILE)
        chunks: gl.tuple = (ahead,)
        for index in gl.static_range(1, gl.constexpr(TILE.chunks)):
            chunks += (_read_fp8_chunk(state.stage, index, tables, FORMAT, TILE),)

        for first in gl.static_range(0, 2 * TILE.chunks, GROUP):
            if first == 2 * (TILE.chunks - 2):
                has_landed = ptx.mbarrier_test_wait(following.full_barrier, following.phase)
            if first == 2 * (TILE.chunks - 1):
                # The address must depend on the test, or the loads could overtake it.
                landed = gl.where(has_landed, following.stage, state.stage)
                ahead = _read_fp8_chunk(landed, 0, tables, FORMAT, TILE)
            fragments: gl.tuple = ()
            for index in gl.static_range(first, first + GROUP):
                registers = dequant_fp8.fragment(chunks[index // 2], index % 2)
                # Each register appears twice, so that the fragment has the shape of a band.
                fragments += (_as_operand(dequant.as_tensor([gl.join(r, r) for r in registers]), TILE),)
            x, is_first_step = _x_descriptor(state, first, TILE), to_release == 0
            accumulates = not OVERWRITES or first > 0 or not is_first_step
            acc = ptx.wgmma_group(acc, fragments, x, accumulates, gl.float8e4nv, PENDING=1)
            if first == 0:
                ptx.mbarrier_arrive_warp_if_nonzero(to_release)
        to_release, state = _empty_barrier(state), following
    acc = ptx.wgmma_wait_all(acc)
    ptx.mbarrier_arrive_warp(to_release)
    return acc, state


@gluon.jit
def _main_loop_fp8(
    state: PipelineState,
    steps: gl.tensor,
    row_max_exp: gl.tensor,
    BANDS: gl.constexpr,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Accumulates for as many columns as the tensor cores' precision allows, promotes, and goes on."""
    INTERVAL: gl.constexpr = promotion.COLUMNS // (64 * TILE.chunks)
    IN_FP32: gl.constexpr = TILE.block_m <= MAX_ROWS_OF_FP32_TOTALS
    acc, tables = zero_bands(BANDS, TILE), dequant_fp8.row_tables(_tables(TILE), row_max_exp, FORMAT)
    totals = acc if IN_FP32 else promotion.zero_halves(acc)
    gl.assume(steps > 0)
    for done in range(0, steps, INTERVAL):
        # LLVM would lose sight of the loop's assumption if it could see the minimum.
        some = ptx.opaque(gl.minimum(steps - done, INTERVAL))
        acc, state = _accumulate_fp8(acc, state, some, tables, IN_FP32, FORMAT, TILE)
        if IN_FP32:
            totals = promotion.add(totals, acc)
        else:
            if done > 0:
                acc = promotion.add_halves(acc, totals)
            if done + INTERVAL < steps:
                acc, totals = promotion.split_off_halves(acc)
    return totals if IN_FP32 else acc, state


@gluon.jit
def main_loop(
    state: PipelineState,
    steps: gl.tuple,
    k_chunks: gl.tensor,
    per_row: gl.tensor,
    BANDS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Accumulates the range `steps`, and returns the sums and the next state.

    `per_row` is each row's `row_max_exp`, or in W8A16 a pointer to its scales.
    """
    if TILE.is_fp8:
        return _main_loop_fp8(state, steps[1] - steps[0], per_row, BANDS, FORMAT, TILE)
    elif TILE.is_w8a16 and FORMAT.block_size:
        return _main_loop_block_scales(state, steps, per_row, BANDS, FORMAT, DTYPE, TILE)
    else:
        return _main_loop_16bit(state, steps, k_chunks, per_row, BANDS, FORMAT, DTYPE, TILE)


# --- Split-K reduction over a cluster
# The cluster's CTAs split one tile's K, so they finish together. Each CTA then reduces some of the bands.


@gluon.jit
def _partial_offsets(TILE: gl.constexpr) -> gl.tensor:
    """Returns the byte offsets at which a band's partials are exchanged, four registers at a time.

    Partials keep their register layout, so a thread only reads what the same thread of another CTA wrote.
    A warp's accesses cover 512 contiguous bytes.
    """
    LAYOUT: gl.constexpr = band_layout(TILE)
    n, m = indices(TILE.block_n, 0, LAYOUT), indices(16, 1, LAYOUT)
    return ((n // 16 * 2 + m // 8) * 32 + n % 8 * 4 + m % 8 // 2) * 16


@gluon.jit
def _cluster_scatter(acc: gl.tuple, TILE: gl.constexpr) -> None:
    """Sends band b to CTA b % size, and waits for the bands that this CTA reduces."""
    size, rank, received = ptx.cluster_size(), ptx.cluster_rank(), _partials_received_barrier(TILE)
    # Once every CTA has arrived, no stage is in use, so the stages can receive the partials.
    ptx.cluster_arrive_relaxed()
    if ptx.tid() == 0:
        ptx.mbarrier_arrive_expect_tx(received, gl.cdiv(TILE.bands - rank, size) * size * TILE.band_bytes)
    ptx.bar_warp_sync()
    ptx.cluster_wait()

    owner, target = gl.to_tensor(0), first_stage(TILE) + rank * TILE.band_bytes
    for band in gl.static_range(len(acc)):
        addresses = ptx.mapa(target, owner) + _partial_offsets(TILE)
        ptx.st_async_f32x4(addresses, acc[band], ptx.mapa(received, owner))
        wraps = owner + 1 == size
        owner = gl.where(wraps, 0, owner + 1)
        target = gl.where(wraps, target + size * TILE.band_bytes, target)
    ptx.mbarrier_wait(received, 0)


@gluon.jit
def _cluster_reduce(band: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Returns the sum of the partials of one of this CTA's bands, added in rank order."""
    addresses = first_stage(TILE) + (band - ptx.cluster_rank()) * TILE.band_bytes + _partial_offsets(TILE)
    total = ptx.ld_shared_f32x4(addresses)
    for sender in range(1, ptx.cluster_size()):
        total += ptx.ld_shared_f32x4(addresses + sender * TILE.band_bytes)
    return total


# --- Stream-K reduction through global memory
# The CTAs that start a tile store their partials, and the CTA that finishes it adds them. Setting a flag and
# polling one each take a round trip to L2, so two spare producer warps do that while the consumers go on.
# Polling could deadlock, since CUDA promises no order in which CTAs start. So the launch is cooperative,
# which keeps every CTA resident, and each CTA stores its partial before it waits for any.


class Workspace(NamedTuple):
    """One partial accumulator per CTA, followed by one 64-bit flag per CTA.

    The memory is never cleared. A set flag holds a random token, and the CTA that sees it resets it, so
    between launches no memory holds the token.
    """

    address: gl.tensor
    token: gl.tensor


@gluon.jit
def _partial_address(workspace: Workspace, cta: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return workspace.address + cta * TILE.acc_bytes


@gluon.jit
def _flag_address(workspace: Workspace, cta: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return _partial_address(workspace, gl.num_programs(0), TILE) + cta * 8


@gluon.jit
def _store_partial(acc: gl.tuple, workspace: Workspace, TILE: gl.constexpr) -> None:
    addresses = _partial_address(workspace, gl.program_id(0), TILE) + _partial_offsets(TILE)
    for band in gl.static_range(len(acc)):
        ptx.st_global_f32x4(addresses + band * TILE.band_bytes, acc[band])
    ptx.bar_warp_sync()
    ptx.mbarrier_arrive_warp(_partial_stored_barrier(TILE))


@gluon.jit
def _signal_partial(workspace: Workspace, schedule: Schedule, own: CtaRange, TILE: gl.constexpr) -> None:
    """Sets this CTA's flag once all consumers have stored the partial. One producer thread runs it."""
    if tile_scheduler.has_partial(schedule, own):
        ptx.mbarrier_wait(_partial_stored_barrier(TILE), 0)
        flag = _flag_address(workspace, gl.program_id(0), TILE)
        ptx.execute("st.release.gpu.global.b64 [$1], $2", (flag, workspace.token))


@gluon.jit
def _wait_for_peers(workspace: Workspace, schedule: Schedule, own: CtaRange, TILE: gl.constexpr) -> None:
    """Polls and resets each peer's flag, then tells the consumers. One producer thread runs it."""
    first_peer = tile_scheduler.first_peer(schedule, own)
    if first_peer < gl.program_id(0):
        ptx.griddepcontrol_wait()
        for peer in range(first_peer, gl.program_id(0)):
            ptx.execute(
                ".reg .b64 seen; .reg .pred up; again: ld.acquire.gpu.global.b64 seen, [$1];"
                "setp.eq.b64 up, seen, $2; @!up bra again; st.relaxed.gpu.global.b64 [$1], 0",
                (_flag_address(workspace, peer, TILE), workspace.token),
            )
        ptx.mbarrier_arrive_expect_tx(_partials_received_barrier(TILE), 0)


@gluon.jit
def _add_peer_partials(
    acc: gl.tuple, workspace: Workspace, schedule: Schedule, own: CtaRange, TILE: gl.constexpr
) -> gl.tuple:
    first_peer = tile_scheduler.first_peer(schedule, own)
    ptx.mbarrier_wait(_partials_received_barrier(TILE), 0)
    for peer in range(first_peer, gl.program_id(0)):
        addresses = _partial_address(workspace, peer, TILE) + _partial_offsets(TILE)
        total: gl.tuple = ()
        for band in gl.static_range(len(acc)):
            total += (acc[band] + ptx.ld_global_f32x4(addresses + band * TILE.band_bytes),)
        acc = total
    return acc


# --- Consumer and kernel


class Gemm(NamedTuple):
    x: Activations
    weight: Weight
    bias: gl.tensor
    out: Output
    k_chunks: gl.tensor


@gluon.jit
def _consumer(
    gemm: Gemm,
    schedule: Schedule,
    num_stages: gl.tensor,
    workspace: Workspace,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Runs the main loop on each of this CTA's work tiles, then reduces any partials and stores."""
    own, state = tile_scheduler.cta_range(schedule), initial_state(num_stages, TILE)
    x, weight, out = gemm.x, gemm.weight, gemm.out
    for index in range(own.work_tiles):
        work = tile_scheduler.work_tile(schedule, own, index, TILE.block_n)
        per_row = dequant.load_row_max_exp(weight, work.first_n, FORMAT, DTYPE, TILE)
        ptx.griddepcontrol_wait()
        # Any sooner, and a whole queue of launches would start at once and crowd onto a few SMs.
        ptx.griddepcontrol_launch_dependents()
        rows = weight_row(work.first_n, indices(TILE.block_n, 0, band_layout(TILE)), out.columns, TILE)
        scale_and_bias = epilogue.load_scale_and_bias(weight, gemm.bias, rows, True, FORMAT, DTYPE)
        if TILE.is_w8a16:
            per_row = weight.global_scale + gl.minimum(rows, weight.rows - 1) * weight.global_scale_stride
        tile = OutputTile(work.first_m, gl.minimum(work.first_m + schedule.rows, x.rows), work.first_n)
        epilogue_wgmma.start_loading_x_scales(x, tile, TILE)

        steps = work.first_step, work.end_step
        acc, state = main_loop(state, steps, gemm.k_chunks, per_row, TILE.bands, FORMAT, DTYPE, TILE)

        epilogue_wgmma.wait_for_x_scales(TILE)
        if ptx.cluster_size() > 1:
            _cluster_scatter(acc, TILE)
            for mine in range(ptx.cluster_rank(), TILE.bands, ptx.cluster_size()):
                total = _cluster_reduce(mine, TILE)
                epilogue_wgmma.store_band(total, mine, scale_and_bias, x, out, tile, FORMAT, DTYPE, TILE)
        elif work.end_step < schedule.steps.value:
            _store_partial(acc, workspace, TILE)
        else:
            if work.first_step > 0:
                acc = _add_peer_partials(acc, workspace, schedule, own, TILE)
            epilogue_wgmma.store_tile(acc, scale_and_bias, x, out, tile, FORMAT, DTYPE, TILE)
    epilogue_wgmma.finish_stores(out)


@gluon.jit
def wgmma_gemm_kernel(
    # The producers reach the tensor maps through SYMBOLS.
    x_map: gl.tensor,
    codes_map: gl.tensor,
    scales_map: gl.tensor,
    corrections_map: gl.tensor,
    out_map: gl.tensor,
    x_scales_ptr: gl.tensor,  # [M] fp32, or None
    row_exponents_ptr: gl.tensor,  # [N] uint8
    global_scale_ptr: gl.tensor,  # fp32: [1] or [N] for NVFP4, and [N, blocks] for FP8
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,  # [N], or None
    out_ptr: gl.tensor,  # [M, N], or [M, N / 2] if the tile is gated
    workspace_ptr: gl.tensor,
    token: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k_chunks: gl.tensor,
    num_stages: gl.tensor,
    schedule: Schedule,
    SYMBOLS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,  # of x, and of the dequantised weights
    TILE: gl.constexpr,
) -> None:
    weight = Weight(row_exponents_ptr, global_scale_ptr, global_scale_stride, n)
    out = Output(out_ptr, n, None if out_map is None else ptx.prefetch_tensormap(SYMBOLS, "out_map"))
    gemm = Gemm(Activations(m, x_scales_ptr), weight, bias_ptr, out, k_chunks)
    workspace = Workspace(workspace_ptr, token)
    init_shared_memory(num_stages, FORMAT, TILE)
    gl.warp_specialize(
        [
            (_consumer, (gemm, schedule, num_stages, workspace, FORMAT, DTYPE, TILE)),
            (_producer, (weight, schedule, num_stages, workspace, SYMBOLS, FORMAT, TILE)),
        ],
        [PRODUCER_WARPS],
        [TILE.producer_registers],
    )


# --- Launcher

# The value of a set flag in a `Workspace`. No result depends on it.
TOKEN = secrets.randbits(63) | 1
GLUON_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}


def strip_matrix(chunk_bytes: int, strips: int, k: int, tile: WgmmaTile) -> TmaMatrix:
    """Describes codes or scales with one row per strip. 8-byte elements keep a box within TMA's 256."""
    width = chunk_bytes // 8
    return TmaMatrix(
        8, (strips, ceil_div(k, 64) * width), (tile.strips_per_box, tile.chunks * width), is_swizzled=False
    )


class TmaMatrices(NamedTuple):
    """What TMA reads and writes."""

    x: TmaMatrix
    codes: TmaMatrix
    scales: TmaMatrix | None
    out: TmaMatrix

    @classmethod
    def of(cls, tile: WgmmaTile, problem: GemmProblem, box_rows: int) -> TmaMatrices:
        m, k, strips = problem.m, problem.k, problem.num_matrices * ceil_div(problem.n, 16)
        x, codes = TmaMatrix(2, (m, k), (box_rows, 64), is_swizzled=True), strip_matrix(512, strips, k, tile)
        out = TmaMatrix(2, (m, problem.n), (config.BAND, 64), is_swizzled=True)
        if tile.is_w8a16:
            shape, box = (problem.num_matrices * problem.n, k), (16 * tile.strips_per_box, 64 * tile.chunks)
            return cls(x, TmaMatrix(1, shape, box, is_swizzled=True), None, out)
        if tile.is_fp8:
            x = TmaMatrix(1, (m, tile.act_format.row_length(k)), (box_rows, 128), is_swizzled=True)
            # A swizzled box is at most 128 bytes wide, so a chunk is four rows.
            stack = strips, 4 * ceil_div(k, 64), 16
            codes = TmaMatrix(8, stack, (tile.strips_per_box, 4 * tile.chunks, 16), is_swizzled=True)
        scales = strip_matrix(1024 // problem.format.block_size, strips, k, tile)
        if tile.layout == "aiter":
            shape, box = (ceil_div(problem.n, 32), ceil_div(k, 256) * 32), (tile.strips // 2, 32)
            scales = TmaMatrix(8, shape, box, is_swizzled=False)
        return cls(x, codes, scales, out)

    def add_maps(self, args: dict[str, Any], stores: bool) -> None:
        args["x_map"] = make_tma_desc(args["x_ptr"], self.x, args["x_stride"])
        args["codes_map"] = make_tma_desc(args["codes_ptr"], self.codes)
        if self.scales:
            args["scales_map"] = make_tma_desc(args["scales_ptr"], self.scales)
        if stores:
            args["out_map"] = make_tma_desc(args["out_ptr"], self.out)


def out_map_param(tile: WgmmaTile, problem: GemmProblem, variant: Variant) -> Param | None:
    """Returns the type of `out_map`, or None if the consumers store the output themselves."""
    return TENSOR_MAP if tile.staged_bands and variant[0].itemsize == 2 and problem.n % 16 == 0 else None


def wgmma_spec(
    kernel: Any, params: dict[str, Any], tile: WgmmaTile, problem: GemmProblem, gpu: DeviceInfo
) -> KernelSpec:
    """Returns the spec of a kernel on this pipeline, given the arguments that are its own."""
    maps = {"x_map": TENSOR_MAP, "codes_map": TENSOR_MAP, "scales_map": None if tile.is_w8a16 else TENSOR_MAP}
    dtype = gl.float8e4nv if tile.is_fp8 else GLUON_DTYPES[problem.operand_dtype]
    return KernelSpec(
        kernel,
        {**maps, "num_stages": I32, "DTYPE": dtype, **params},
        gpu.capability,
        tile.warps,
        pdl=True,
        max_registers=tile.registers,
        triton_shared_memory=tile.barriers_offset,
    )


class WgmmaLauncher(Launcher):
    def __init__(self, chosen: WgmmaConfig, problem: GemmProblem, gpu: DeviceInfo) -> None:
        tile, n, k = chosen.tile, problem.n, problem.k
        super().__init__(
            tile, problem, gpu, chosen.num_ctas * (tile.acc_bytes + 8) if chosen.is_stream_k else 0
        )
        self._config, self._corrections = chosen, strip_matrix(1024, ceil_div(n, 16), k, tile)
        self._unsplit: WgmmaLauncher | None = None

    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        params = {
            **self._common_params(variant),
            "corrections_map": TENSOR_MAP if self.tile.has_corrections else None,
            "out_map": out_map_param(self._config.tile, self._problem, variant),
            "workspace_ptr": I64,
            "token": I64,
            "k_chunks": I32,
            "schedule": tile_scheduler.SCHEDULE_TYPE,
        }
        return [wgmma_spec(wgmma_gemm_kernel, params, self._config.tile, self._problem, self._gpu)]

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        chosen, problem, [spec] = self._config, self._problem, self.kernel_specs(variant)
        fixed = {
            "token": TOKEN,
            "n": problem.n,
            "k_chunks": ceil_div(problem.k, 64),
            "num_stages": chosen.tile.stages(problem.format, chosen.shared_memory),
        }
        return [
            Launch(spec, device_index, fixed, chosen.shared_memory, chosen.cluster_size, chosen.is_stream_k)
        ]

    def _args_for(self, m: int) -> dict[str, Any]:
        problem = self._problem._replace(m=m)
        chosen = self._config if m == self._problem.m else heuristics.shrink_grid(self._config, problem)
        schedule = tile_scheduler.make_schedule(chosen, problem)
        matrices = TmaMatrices.of(chosen.tile, problem, schedule.rows)
        return {"ctas": chosen.num_ctas, "m": m, "matrices": matrices, **flatten({"schedule": schedule})}

    def _launch(self, launches: list[Launch], stream: int, args: dict[str, Any], w: Packed) -> None:
        args["matrices"].add_maps(args, "out_map" in launches[0].names)
        if w.corrections is not None:
            args["corrections_map"] = make_tma_desc(args["corrections_ptr"], self._corrections)
        launches[0](stream, args["ctas"], args)

    def run(self, *args: Any) -> None:  # type: ignore[override]
        """Launches, without stream-K if MPS or a green context has too few SMs to keep it resident."""
        if self._unsplit is None:
            try:
                return super().run(*args)
            except GridTooLarge:
                ctas = min(self._config.num_ctas, self.tile.num_tiles(self._problem.m, self._problem.n))
                unsplit = replace(self._config, num_ctas=ctas, split_tiles=0)
                self._unsplit = WgmmaLauncher(unsplit, self._problem, self._gpu)
        return self._unsplit.run(*args)
