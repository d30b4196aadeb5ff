"""The GEMM on `mma.sync`: W4A16 for small M on Hopper and every M on Ada and Ampere, and W4A8 on Ada.

    out [M, N] = x [M, K] @ dequantize(weight [N, K]).T + bias

It computes the transpose of the output. That makes the weight the A operand, dequantised in registers, and
puts M on the MMA's N axis, which is only 8 wide. A CTA's warps form a grid [warps_k, warps along N]:

    decode tiles    Every warp lies along K and runs its own `cp.async` pipeline, so no warp waits for
                    another until the final reduction. A small weight fills the GPU with no workspace.
    wide tiles      Every warp lies along N, and they share x. K may be split over CTAs, and a second
                    kernel then adds the fp32 partials.

One step covers one chunk of 64 columns for each warp along K. Shared memory is `TILE.stages` stages:

    0                     x            [warps_k, block_m, 64], swizzled in 16-byte vectors
    x_bytes               codes        [warps_k, strips, 512 bytes], in fragment order
    corrections_offset    corrections  [warps_k, strips, 1024 bytes], if the weight has them
    scales_offset         scales       [warps_k, strips, 32 bytes for MXFP4 or 64 for NVFP4]

For FP8 the codes are swizzled too, and `dequant_fp8`'s tables follow the last stage.

Each warp copies the weights that it will dequantise. Gluon's own copies would put a CTA-wide barrier in every
step, so that all warps would load at once and then all dequantise at once.

The file runs in this order: loads, x's fragments, main loop, kernel, split-K reduction, launcher.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4kit.core.formats import Format
from fp4kit.core.packed import Packed
from fp4kit.kernels.fragment import config, dequant, dequant_fp8, epilogue, epilogue_norm, promotion, ptx
from fp4kit.kernels.fragment.config import MmaConfig, MmaTile
from fp4kit.kernels.fragment.dequant import Weight
from fp4kit.kernels.fragment.epilogue import Activations
from fp4kit.kernels.fragment.epilogue_norm import ResidualArgs
from fp4kit.kernels.fragment.indexing import indices, weight_row
from fp4kit.kernels.fragment.launch import WORDS, Launcher, Variant
from fp4kit.kernels.fragment.ptx import HALVES, SIGNS
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, ceil_div
from fp4kit.kernels.runtime import FP32, I32, I32_X16, I64_X16, KernelSpec, Launch, pointer

# CTAs cover this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = gl.constexpr(8)
MAX_SPLIT_K = gl.constexpr(config.MAX_SPLIT_K)
# The outputs that one CTA of the split-K reduction adds up.
REDUCE_BLOCK = gl.constexpr(512)


class WorkTile(NamedTuple):
    """One CTA's output tile and range of K."""

    first_m: gl.tensor
    first_n: gl.tensor
    first_chunk: gl.tensor
    num_chunks: gl.tensor
    num_columns: gl.tensor


# --- Loads


class CopyState(NamedTuple):
    """The 16-byte vectors that the lanes copy for stage 0. A lap is one pass over all the stages."""

    source: gl.tensor
    target: gl.tensor
    # False for a lane that has nothing to copy.
    mask: gl.tensor
    # How many steps, from this one on, have the vector within K.
    steps_left: gl.tensor
    # The source's bytes from one step to the next.
    stride: gl.tensor


@gluon.constexpr_function
def _copy_layout(tile: MmaTile, vectors: int) -> gl.BlockedLayout:
    """Returns [warps_k, rows, vectors], in which each warp copies its own chunk and strips."""
    return gl.BlockedLayout([1, 1, 1], [1, 32 // vectors, vectors], [*tile.warp_grid, 1], [2, 1, 0])


@gluon.constexpr_function
def _stage_offset(stage: int, format: Format, tile: MmaTile) -> int:
    return stage * tile.stage_bytes(format)


@gluon.constexpr_function
def _scale_vectors(format: Format, tile: MmaTile) -> int:
    return tile.scale_vectors(format)


@gluon.jit
def _weight_copy(
    base: gl.tensor,
    work: WorkTile,
    n: gl.tensor,
    k: gl.tensor,
    OFFSET: gl.constexpr,
    VECTORS: gl.constexpr,
    IS_AITER_SCALES: gl.constexpr,
    TILE: gl.constexpr,
) -> CopyState:
    """Sets up the copy, to OFFSET in a stage, of a tensor with VECTORS vectors in each chunk of a strip."""
    # [warps_k, warps along N, a warp's vectors], so that a warp's few scales take a single copy.
    WARPS_N: gl.constexpr = TILE.warps // TILE.warps_k
    LAYOUT: gl.constexpr = _copy_layout(TILE, 32)
    COUNT: gl.constexpr = TILE.strips // WARPS_N * VECTORS
    warp_k, own = indices(TILE.warps_k, 0, LAYOUT), indices(max(COUNT, 32), 2, LAYOUT)
    strips, vectors = own // VECTORS * WARPS_N + indices(WARPS_N, 1, LAYOUT), own % VECTORS

    # Strips past the end repeat the last one. Their results are never stored.
    stored = gl.minimum(weight_row(work.first_n, strips * 16, n, TILE), n - 1) >> 4
    if IS_AITER_SCALES:
        # Two strips share 256 bytes for four chunks, and a step is a whole number of those.
        gl.static_assert(TILE.warps_k % 4 == 0)
        chunks = ((stored // 2).to(gl.int64) * gl.cdiv(k, 256) + warp_k // 4) * 2 + warp_k % 2
    else:
        chunks = stored.to(gl.int64) * gl.cdiv(k, 64) + (work.first_chunk + warp_k)
    target = ((warp_k * TILE.strips + strips) * VECTORS + vectors) * 16
    if TILE.is_fp8 and OFFSET == TILE.x_bytes:
        target = dequant_fp8.swizzle(target)
    source = base.to(gl.int64) + (chunks * VECTORS + vectors) * 16
    steps = gl.cdiv(work.num_chunks - warp_k, TILE.warps_k)
    stride = gl.to_tensor(TILE.warps_k * VECTORS * (8 if IS_AITER_SCALES else 16))
    target = ptx.smem_base() + (OFFSET + target)
    if TILE.fusion.streams_weight:
        # ptxas emits an illegal instruction for a copy that has a cache hint and a uniform register in its
        # address. It cannot split an address that has been through a shuffle.
        target = ptx.shfl_bfly(target, 0)
    return CopyState(source, target, own < COUNT, steps, stride)


@gluon.jit
def weight_copies(
    codes: gl.tensor,
    scales: gl.tensor,
    corrections: gl.tensor,
    work: WorkTile,
    n: gl.tensor,
    k: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Sets up the copies of the codes, any corrections, and the scales."""
    SCALES: gl.constexpr = TILE.scales_offset
    SCALE_VECTORS: gl.constexpr = _scale_vectors(FORMAT, TILE)
    IS_AITER: gl.constexpr = TILE.layout == "aiter"
    first = _weight_copy(codes, work, n, k, gl.constexpr(TILE.x_bytes), 32, False, TILE)
    last = _weight_copy(scales, work, n, k, SCALES, SCALE_VECTORS, IS_AITER, TILE)
    if TILE.has_corrections:
        CORRECTIONS: gl.constexpr = TILE.corrections_offset
        return first, _weight_copy(corrections, work, n, k, CORRECTIONS, 64, False, TILE), last
    else:
        return first, last


@gluon.jit
def _x_offset(warp_k: gl.tensor, rows: gl.tensor, vectors: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Returns a vector's offset in a stage. The swizzle spreads eight rows of one vector over the banks."""
    if TILE.is_fp8:
        return (warp_k * TILE.block_m + rows) * 64 + (vectors ^ rows // 2 % 4) * 16
    else:
        return (warp_k * TILE.block_m + rows) * 128 + (vectors ^ rows % 8) * 16


@gluon.jit
def x_copy(base: gl.tensor, stride: gl.tensor, m: gl.tensor, work: WorkTile, TILE: gl.constexpr) -> CopyState:
    ELEMENT_BYTES: gl.constexpr = 1 if TILE.is_fp8 else 2
    LAYOUT: gl.constexpr = _copy_layout(TILE, 4 * ELEMENT_BYTES)
    warp_k, vectors = indices(TILE.warps_k, 0, LAYOUT), indices(4 * ELEMENT_BYTES, 2, LAYOUT)
    rows, columns = indices(TILE.block_m, 1, LAYOUT), warp_k * 64 + vectors * (16 // ELEMENT_BYTES)
    elements = (work.first_m + rows).to(gl.int64) * stride + (work.first_chunk * 64 + columns)
    target = ptx.smem_base() + _x_offset(warp_k, rows, vectors, TILE)
    # Rows past the end keep stale data. Their results are never stored.
    mask, steps = work.first_m + rows < m, gl.cdiv(work.num_columns - columns, TILE.warps_k * 64)
    source, step_bytes = base.to(gl.int64) + elements * ELEMENT_BYTES, TILE.warps_k * 64 * ELEMENT_BYTES
    return CopyState(source, target, mask, steps, gl.to_tensor(step_bytes))


@gluon.jit
def _next_lap(copy: CopyState, TILE: gl.constexpr) -> CopyState:
    source, steps_left = copy.source + copy.stride * TILE.stages, copy.steps_left - TILE.stages
    return CopyState(source, copy.target, copy.mask, steps_left, copy.stride)


@gluon.jit
def load_weights(copies: gl.tuple, STAGE: gl.constexpr, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Starts loading a stage's weights. Past K, stale bytes stay: they are finite, and x is zero."""
    for index in gl.static_range(gl.constexpr(len(copies))):
        copy = copies[index]
        target, source = copy.target + _stage_offset(STAGE, FORMAT, TILE), copy.source + copy.stride * STAGE
        ptx.cp_async_16(target, source, copy.mask & (copy.steps_left > STAGE), TILE.fusion.streams_weight)


@gluon.jit
def _load_x(copy: CopyState, STAGE: gl.constexpr, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Starts loading a stage's x, with zeros past K, and commits the stage's copies."""
    target, source = copy.target + _stage_offset(STAGE, FORMAT, TILE), copy.source + copy.stride * STAGE
    ptx.cp_async_16_zfill(target, source, copy.mask, copy.steps_left <= STAGE)
    ptx.cp_async_commit_group()


@gluon.jit
def start_loading_x(copy: CopyState, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    for stage in gl.static_range(gl.constexpr(TILE.stages)):
        _load_x(copy, stage, FORMAT, TILE)


# --- x as B fragments


@gluon.constexpr_function
def _x_register_layout(tile: MmaTile) -> gl.BlockedLayout:
    """Returns [warps_k, 1, groups of rows, 8 rows, 4 c]. The warps along N all hold the same values."""
    return gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 1, 8, 4], [*tile.warp_grid, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.jit
def _read_x(stage: gl.tensor, HALF: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """Reads 64 bytes of each row as four words in each lane. That is half of a chunk, or all of it in FP8."""
    LAYOUT: gl.constexpr = _x_register_layout(TILE)
    warp_k, first_rows = indices(TILE.warps_k, 0, LAYOUT), indices(TILE.block_m // 8, 2, LAYOUT) * 8
    row, c = indices(8, 3, LAYOUT), indices(4, 4, LAYOUT)
    if TILE.layout == "aiter":
        # As with the weights, a lane takes eight adjacent columns, and pairs each with the fourth after it.
        first, second, third, last = ptx.ld_shared_v4(
            stage + _x_offset(warp_k, first_rows + row, HALF * 4 + c, TILE)
        )
        return (
            ptx.prmt(first, third, 0x5410),
            ptx.prmt(first, third, 0x7632),
            ptx.prmt(second, last, 0x5410),
            ptx.prmt(second, last, 0x7632),
        )
    else:
        # ldmatrix takes a row's address from each lane: eight rows of one vector, then of the next three.
        lane = row * 4 + c
        return ptx.ldmatrix_x4(stage + _x_offset(warp_k, first_rows + lane % 8, HALF * 4 + lane // 8, TILE))


@gluon.jit
def _x_fragment(first: gl.tensor, second: gl.tensor, DTYPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """Views each lane's two pairs as the tensor [warps_k, 16, m] that they form. No data moves."""
    both = gl.join(ptx.unpack_x2(first, DTYPE), ptx.unpack_x2(second, DTYPE))
    # warp_k, 1, group, row, c, element, half  ->  warp_k | column | row
    return both.permute(0, 1, 6, 4, 5, 2, 3).reshape(TILE.warps_k, 16, TILE.block_m)


@gluon.jit
def _fp8_x_fragment(first: gl.tensor, second: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Views each lane's two words as the tensor [warps_k, 32, m] that they form."""
    both = gl.join(ptx.unpack_e4m3x4(first), ptx.unpack_e4m3x4(second))
    return both.permute(0, 1, 6, 4, 5, 2, 3).reshape(TILE.warps_k, 32, TILE.block_m)


# Pairs of bf16 constants, for quantising x.
EXPONENTS = gl.constexpr(0x7F807F80)
QUARTER = gl.constexpr(0x3E803E80)
ONE = gl.constexpr(0x3F803F80)
SIX = gl.constexpr(0x40C040C0)
# From 94 * 2^p to 98 * 2^p, bf16's ulp is half of 2^p, which is E2M1's step in that binade.
NINETY_SIX = gl.constexpr(0x42C042C0)


@gluon.jit
def _block_amax(left: gl.tuple, right: gl.tuple) -> gl.tensor:
    """Returns the amax of two blocks, as a pair. Each block is spread over four adjacent lanes."""
    own: gl.tuple = ()
    for block in gl.static_range(2):
        pairs = (left, right)[block]
        first = ptx.max_bf16x2(ptx.abs_bf16x2(pairs[0]), ptx.abs_bf16x2(pairs[1]))
        second = ptx.max_bf16x2(ptx.abs_bf16x2(pairs[2]), ptx.abs_bf16x2(pairs[3]))
        own += (ptx.max_bf16x2(first, second),)
    amax = ptx.max_bf16x2(ptx.prmt(own[0], own[1], 0x5410), ptx.prmt(own[0], own[1], 0x7632))
    amax = ptx.max_bf16x2(amax, ptx.shfl_bfly(amax, 1))
    return ptx.max_bf16x2(amax, ptx.shfl_bfly(amax, 2))


@gluon.jit
def _round_to_e2m1(values: gl.tensor) -> gl.tensor:
    binades = ptx.max_bf16x2(values & EXPONENTS, ONE)
    raised = ptx.fma_bf16x2(binades, NINETY_SIX, values)
    rounded = ptx.fma_bf16x2(binades, NINETY_SIX | SIGNS, raised)
    return ptx.max_bf16x2(ptx.min_bf16x2(rounded, SIX), SIX | SIGNS)


@gluon.jit
def quantize_x_to_mxfp4(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    """Quantises and dequantises two blocks of bf16 x, four pairs each per lane, under the "even" rule.

    Every operation is exact except the one that is meant to round, so the values are the reference's.
    """
    amax = _block_amax(left, right)
    # Four times the scale. From 1.75 up, the mantissa carries into the exponent.
    binades = (amax + 0x20 * HALVES) & EXPONENTS
    binades = ptx.min_bf16x2(ptx.max_bf16x2(binades, (2 << 7) * HALVES), (254 << 7) * HALVES)
    reciprocals = SIGNS - binades
    # A non-finite amax, times zero, makes the scale NaN.
    scales = ptx.fma_bf16x2(amax, 0, ptx.mul_x2(binades, QUARTER, gl.bfloat16))
    result: gl.tuple = ()
    for index in gl.static_range(8):
        scaled = ptx.mul_x2_by_half((left + right)[index], reciprocals, index // 4, gl.bfloat16)
        result += (ptx.mul_x2_by_half(_round_to_e2m1(scaled), scales, index // 4, gl.bfloat16),)
    return result


# --- Main loop


@gluon.constexpr_function
def _mma_layout(tile: MmaTile) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [*tile.warp_grid, 1], [1, 16, 8])


@gluon.constexpr_function
def _reduce_layout(tile: MmaTile) -> gl.BlockedLayout | gl.NVMMADistributedLayout:
    """Returns [warps_k, n, m], with all of an output's partials in one thread and lanes along n."""
    if tile.warps_k == 1:
        return _mma_layout(tile)
    lanes_n = min(32, tile.block_n)
    warps_n = min(tile.warps, tile.block_n // lanes_n)
    return gl.BlockedLayout(
        [tile.warps_k, 1, 1], [1, lanes_n, 32 // lanes_n], [1, warps_n, tile.warps // warps_n], [1, 2, 0]
    )


@gluon.constexpr_function
def result_layout(tile: MmaTile) -> gl.SliceLayout:
    return gl.SliceLayout(0, _reduce_layout(tile))


@gluon.jit
def _tables(FORMAT: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    return ptx.smem_base() + _stage_offset(TILE.stages, FORMAT, TILE)


@gluon.jit
def _read_weights(
    stage: gl.tensor,
    step: gl.tensor,
    work: WorkTile,
    row_max_exp: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Reads a stage's weights into registers: four code words, and their scale factors or tables."""
    LAYOUT: gl.constexpr = dequant.word_layout(TILE)
    warp_k, strips = indices(TILE.warps_k, 0, LAYOUT), indices(TILE.strips, 1, LAYOUT)
    chunks = warp_k * TILE.strips + strips
    codes, scales = stage + TILE.x_bytes, stage + TILE.scales_offset
    if TILE.layout == "aiter":
        is_within_k = step * TILE.warps_k + warp_k < work.num_chunks
        strip = work.first_n // 16 + strips
        return dequant.read_aiter_chunks(
            codes + chunks * 512, scales + chunks * 128, strip, warp_k, is_within_k
        )
    elif TILE.is_fp8:
        tables = dequant_fp8.row_tables(_tables(FORMAT, TILE), row_max_exp, FORMAT)
        return dequant_fp8.read_chunks(codes, scales, chunks, 0, tables, FORMAT)
    elif TILE.has_corrections:
        corrections = stage + TILE.corrections_offset
        return dequant.read_corrected_chunks(codes, corrections, scales, chunks, FORMAT, DTYPE)
    else:
        return dequant.read_chunks(codes, scales, chunks, row_max_exp, FORMAT, DTYPE)


@gluon.jit
def _sync_x_sharers(TILE: gl.constexpr) -> None:
    """Synchronises the warps that share a chunk of x. In a decode tile that is a single warp."""
    if TILE.warps_k == TILE.warps:
        ptx.bar_warp_sync()
    else:
        ptx.bar_sync()


@gluon.jit
def _multiply_chunk(
    acc: gl.tensor, chunk: gl.tuple, x_words: gl.tuple, DTYPE: gl.constexpr, TILE: gl.constexpr
) -> gl.tensor:
    """Dequantises a chunk's fragments, and adds their products with x to the accumulator."""
    MMA: gl.constexpr = _mma_layout(TILE)
    PER_WORD: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    for index in gl.static_range(gl.constexpr(TILE.fragments_per_chunk)):
        if TILE.is_fp8:
            a = dequant.as_tensor([ptx.unpack_e4m3x4(each) for each in dequant_fp8.fragment(chunk, index)])
            b = _fp8_x_fragment(x_words[2 * index], x_words[2 * index + 1], TILE)
        else:
            a = dequant.tile_fragment(chunk[0][index], chunk[1][index], DTYPE, TILE)
            b = _x_fragment(x_words[2 * index], x_words[2 * index + 1], DTYPE, TILE)
        a = gl.convert_layout(a, gl.DotOperandLayout(0, MMA, PER_WORD), assert_trivial=True)
        b = gl.convert_layout(b, gl.DotOperandLayout(1, MMA, PER_WORD), assert_trivial=True)
        acc = mma_v2(a, b, acc)
    return acc


@gluon.jit
def main_loop(
    weights: gl.tuple,
    x: CopyState,
    row_max_exp: gl.tensor,
    work: WorkTile,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """Returns this CTA's accumulator [n, m]. The caller has started loading the first lap."""
    STAGES: gl.constexpr = TILE.stages
    if TILE.is_fp8:
        # The first step's barrier makes them valid.
        gl.static_assert(TILE.warps_k == 1)
        dequant_fp8.fill_tables(_tables(FORMAT, TILE), FORMAT)

    acc = gl.full([TILE.warps_k, TILE.block_n, TILE.block_m], 0, gl.float32, _mma_layout(TILE))
    totals = acc
    smem, steps = ptx.smem_base(), gl.cdiv(work.num_chunks, TILE.warps_k)
    for lap_start in range(0, steps, STAGES):
        weights = [_next_lap(copy, TILE) for copy in weights]
        x = _next_lap(x, TILE)
        # A lap is unrolled, which turns all of a step's addresses into constant offsets.
        for stage in gl.static_range(STAGES):
            if stage == 0 or lap_start + stage < steps:
                ptx.cp_async_wait_group(STAGES - 1)
                _sync_x_sharers(TILE)
                address = smem + _stage_offset(stage, FORMAT, TILE)
                chunk = _read_weights(address, lap_start + stage, work, row_max_exp, FORMAT, DTYPE, TILE)
                x_words = _read_x(address, 0, TILE)
                if not TILE.is_fp8:
                    x_words += _read_x(address, 1, TILE)
                # The stage is in registers now, so it can refill during the dequantisation.
                _sync_x_sharers(TILE)
                load_weights(weights, stage, FORMAT, TILE)
                _load_x(x, stage, FORMAT, TILE)

                if TILE.quantizes_x:
                    x_words = quantize_x_to_mxfp4(x_words[:4], x_words[4:])
                acc = _multiply_chunk(acc, chunk, x_words, DTYPE, TILE)
        if TILE.is_fp8 and (lap_start + STAGES) % (promotion.COLUMNS // 64 // STAGES * STAGES) == 0:
            totals, acc = totals + acc, gl.zeros_like(acc)
    if TILE.is_fp8:
        acc += totals

    # The last copies write zeros into memory that the reduction over warps is about to reuse.
    ptx.cp_async_wait_group(0)
    ptx.bar_sync()
    return gl.sum(gl.convert_layout(acc, _reduce_layout(TILE)), 0)


# --- Kernels


@gluon.jit
def _work_tile(
    m: gl.tensor, n: gl.tensor, k: gl.tensor, chunks_per_split: gl.tensor, TILE: gl.constexpr
) -> WorkTile:
    group_size = GROUP_M * gl.cdiv(n, TILE.block_n)
    group, in_group = gl.program_id(0) // group_size, gl.program_id(0) % group_size
    group_m = gl.minimum(gl.cdiv(m, TILE.block_m) - group * GROUP_M, GROUP_M)
    first_chunk = gl.program_id(1) * chunks_per_split
    num_columns = gl.minimum(k - first_chunk * 64, chunks_per_split * 64)
    first_m = (group * GROUP_M + in_group % group_m) * TILE.block_m
    first_n = in_group // group_m * TILE.block_n
    return WorkTile(first_m, first_n, first_chunk, gl.cdiv(num_columns, 64), num_columns)


@gluon.jit
def mma_gemm_kernel(
    x_ptr: gl.tensor,  # [M, K] bf16, fp16 or E4M3
    x_stride: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    corrections_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,  # [M] fp32, or None
    row_exponents_ptr: gl.tensor,  # [N] uint8
    global_scale_ptr: gl.tensor,  # [1] or [N] fp32, for NVFP4
    global_scale_stride: gl.tensor,
    bias_ptr: gl.tensor,  # [N], or None
    squares_ptr: gl.tensor,  # [M, K / 16] fp32, if the tile finishes a norm
    epsilon: gl.tensor,
    residual: ResidualArgs,  # if the tile starts a norm
    out_ptr: gl.tensor,  # [M, N], or [M, N / 2] if the tile is gated
    workspace_ptr: gl.tensor,  # [split_k, M, N] fp32
    partial_size: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    chunks_per_split: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    x = Activations(m, x_scales_ptr)
    weight = Weight(row_exponents_ptr, global_scale_ptr, global_scale_stride, n)
    work = _work_tile(m, n, k, chunks_per_split, TILE)

    if PDL and TILE.layout == "aiter":
        # These weights belong to the caller, so the previous kernel may have written them.
        ptx.griddepcontrol_wait()
    # The previous kernel never writes any other weights, so they are prefetched while it finishes.
    weights = weight_copies(codes_ptr, scales_ptr, corrections_ptr, work, n, k, FORMAT, TILE)
    for stage in gl.static_range(gl.constexpr(TILE.stages)):
        load_weights(weights, stage, FORMAT, TILE)
    row_max_exp = dequant.load_row_max_exp(weight, work.first_n, FORMAT, DTYPE, TILE)
    if PDL:
        ptx.griddepcontrol_wait()
        # Any sooner, and a whole queue of launches would start at once and crowd onto a few SMs.
        ptx.griddepcontrol_launch_dependents()

    rows = weight_row(work.first_n, indices(TILE.block_n, 0, result_layout(TILE)), n, TILE)
    scale_and_bias = epilogue.load_scale_and_bias(
        weight, bias_ptr, rows, gl.program_id(1) == 0, FORMAT, DTYPE
    )
    x_copies = x_copy(x_ptr, x_stride, m, work, TILE)
    start_loading_x(x_copies, FORMAT, TILE)
    # Loaded now, the residual costs no latency. With four warps, it would not fit beside the main loop.
    if TILE.fusion.starts_norm and TILE.warps > 4:
        loaded = epilogue_norm.load_residual(residual, work.first_m, rows, m, n, TILE)
    if TILE.fusion.finishes_norm:
        inverse_rms = epilogue_norm.load_inverse_rms(squares_ptr, epsilon, work.first_m, m, k, TILE)

    acc = main_loop(weights, x_copies, row_max_exp, work, FORMAT, DTYPE, TILE)

    if TILE.fusion.finishes_norm:
        acc = epilogue_norm.finish_norm(acc, inverse_rms)
    y = epilogue.scale_and_add_bias(acc, scale_and_bias, x, work.first_m, FORMAT, DTYPE)
    if TILE.fusion.starts_norm:
        if TILE.warps <= 4:
            loaded = epilogue_norm.load_residual(residual, work.first_m, rows, m, n, TILE)
        y = epilogue_norm.start_norm(y, loaded, residual, work.first_m, work.first_n, m, n)
    if TILE.allows_split_k and gl.num_programs(1) > 1:
        epilogue.store(workspace_ptr + gl.program_id(1) * partial_size, y, work.first_m, work.first_n, m, n)
    else:
        epilogue.store_output(out_ptr, y, work.first_m, work.first_n, m, n, TILE)


@gluon.jit
def split_k_reduce_kernel(
    workspace_ptr: gl.tensor, splits: gl.tensor, out_ptr: gl.tensor, size: gl.tensor, PDL: gl.constexpr
) -> None:
    """Adds the partials in a fixed order. As a separate launch, it needs no counters or atomics."""
    if PDL:
        ptx.griddepcontrol_launch_dependents()
        ptx.griddepcontrol_wait()
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    offsets = gl.program_id(0) * REDUCE_BLOCK + gl.arange(0, REDUCE_BLOCK, LAYOUT)
    total = gl.load(workspace_ptr + offsets, offsets < size, other=0.0)
    for split in gl.static_range(1, MAX_SPLIT_K):
        total += gl.load(
            workspace_ptr + split * size + offsets, (offsets < size) & (split < splits), other=0.0
        )
    gl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)


# --- Launcher


def mma_spec(
    kernel: Any, params: dict[str, Any], tile: MmaTile, problem: GemmProblem, gpu: DeviceInfo
) -> KernelSpec:
    """Returns the spec of a kernel on this main loop, given the arguments that are its own."""
    x_dtype = torch.float8_e4m3fn if tile.is_fp8 else problem.operand_dtype
    x = {"x_ptr": pointer(x_dtype, aligned=True), "x_stride": I64_X16}
    params = {**x, "codes_ptr": WORDS, "scales_ptr": WORDS, "k": I32_X16, "PDL": gpu.has_pdl, **params}
    return KernelSpec(kernel, params, gpu.capability, tile.warps, gpu.has_pdl, tile.registers)


class MmaLauncher(Launcher):
    def __init__(self, chosen: MmaConfig, problem: GemmProblem, gpu: DeviceInfo) -> None:
        chunks = ceil_div(problem.k, 64)
        self._config, self._chunks_per_split = chosen, ceil_div(chunks, chosen.split_k)
        self._splits = ceil_div(chunks, self._chunks_per_split)
        partials = self._splits if self._splits > 1 else 0
        super().__init__(chosen.tile, problem, gpu, partials * problem.m * problem.n * 4)

    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        common, gpu, workspace = self._common_params(variant), self._gpu, pointer(torch.float32, aligned=True)
        fusion, values = self.tile.fusion, pointer(variant[0])
        residual = ResidualArgs(values, FP32, values, values, pointer(torch.float32))
        params = {
            **common,
            "squares_ptr": pointer(torch.float32, aligned=True) if fusion.finishes_norm else None,
            "epsilon": FP32 if fusion.finishes_norm else None,
            "residual": residual if fusion.starts_norm else None,
            "corrections_ptr": WORDS if self.tile.has_corrections else None,
            "workspace_ptr": workspace,
            # M times N is as aligned as N is.
            "partial_size": common["n"],
            "chunks_per_split": I32,
        }
        specs = [mma_spec(mma_gemm_kernel, params, self._config.tile, self._problem, gpu)]
        if self._splits > 1:
            params = dict(
                workspace_ptr=workspace,
                splits=I32,
                out_ptr=common["out_ptr"],
                size=common["n"],
                PDL=gpu.has_pdl,
            )
            specs.append(KernelSpec(split_k_reduce_kernel, params, gpu.capability, 4, gpu.has_pdl))
        return specs

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        problem, tile, cap = self._problem, self._config.tile, self._config.max_ctas_per_sm
        gemm, *reduce = self.kernel_specs(variant)
        k = tile.act_format.row_length(problem.k)
        fixed = dict(n=problem.n, k=k, chunks_per_split=self._chunks_per_split)
        shared_memory = max(
            tile.shared_memory(problem.format), self._gpu.shared_memory_to_cap_ctas(cap) if cap else 0
        )
        return [
            Launch(gemm, device_index, fixed, shared_memory, splits=self._splits),
            *(Launch(spec, device_index, {"splits": self._splits}) for spec in reduce),
        ]

    def _args_for(self, m: int) -> dict[str, Any]:
        n = self._problem.n
        size = m * n if self._splits > 1 else 0
        return {"ctas": self.tile.num_tiles(m, n), "m": m, "partial_size": size, "size": size}

    def _launch(self, launches: list[Launch], stream: int, args: dict[str, Any], w: Packed) -> None:
        launches[0](stream, args["ctas"], args)
        if self._splits > 1:
            launches[1](stream, ceil_div(args["size"], REDUCE_BLOCK.value), args)
