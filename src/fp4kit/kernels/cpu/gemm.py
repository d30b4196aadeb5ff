"""The CPU GEMM: packing x, the outer loops, and the three inner kernels.

Every thread runs the same function. The threads first pack x into the dtype and column order that the
dequantiser produces, zero-padded to whole steps. They then claim blocks of the output from an atomic counter.
A dense GEMM is a grouped GEMM with one expert.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fp4kit.core.formats import FP32_MIN_NORMAL, MXFP4, Format
from fp4kit.kernels.cpu import dequant, floats, ir
from fp4kit.kernels.cpu.config import AMX, STEP, Isa, RegisterTile
from fp4kit.kernels.cpu.ir import F32, U32, Value, Variable, vector
from fp4kit.kernels.cpu.job import (
    ARRIVED,
    CLAIMED,
    PACKED,
    PACKING,
    SUBNORMALS,
    Job,
    as_pointer,
    fetch_add,
    inline_ir,
    inline_llvm,
    load_acquire,
)

# --- Packing x


# Stores one step of one row of packed x, given the job, the values, the row and the step.
StoreStep = Callable[[Any, Value, Value, Value], None]

# The piece of x that a thread packs at once. AMX interleaves 16 rows, so threads share no cache line.
PACK_ROWS, PACK_COLUMNS = 16, 512
PACK_SCRATCH_BYTES = PACK_COLUMNS * 4


def _reorder(
    isa: Isa, format: Format, store_step: StoreStep, job: Any, source: Value, m: Value, step: Value
) -> None:
    values = source.load(vector(F32, STEP)).shuffle(dequant.column_order(isa, format))
    store_step(job, floats.top_halves(values) if isa.takes_bf16 else values, m, step)


@inline_llvm
def _widen(job: Job, m: int, first: int, width: int, line: int) -> bool:
    """Converts part of a row of x to fp32, and returns whether any of it is subnormal."""
    start, values = m * job.x_row_stride + first * job.x_column_stride, as_pointer(line, np.float32)
    floats.read(job.x, job.x_dtype, start, job.x_column_stride, line, width)
    for column in range(width, width + -width % STEP):
        values[column] = 0
    is_subnormal = False
    for column in range(width):
        is_subnormal |= (values[column] != 0) & (abs(values[column]) < np.float32(FP32_MIN_NORMAL))
    return is_subnormal


def _x_packer(isa: Isa, format: Format, store_step: StoreStep) -> Callable[[Job, int], None]:
    reorder, takes_bf16 = ir.emitted(_reorder, isa, format, store_step), isa.takes_bf16

    @inline_ir
    def pack_x(job: Job, line: int) -> None:
        """Returns when all of x is packed. It waits only for pieces that another thread has claimed."""
        across = -(-job.k // PACK_COLUMNS)
        pieces, piece = -(-job.m // PACK_ROWS) * across, fetch_add(job, PACKING)
        while piece < pieces:
            top, first = piece // across * PACK_ROWS, piece % across * PACK_COLUMNS
            width = min(PACK_COLUMNS, job.k - first)
            for m in range(top, min(top + PACK_ROWS, job.m)):
                if _widen(job, m, first, width, line) and takes_bf16:
                    fetch_add(job, SUBNORMALS)
                for column in range(0, width, STEP):
                    reorder(job, line + 4 * column, m, (first + column) // STEP)
            fetch_add(job, PACKED)
            piece = fetch_add(job, PACKING)
        while load_acquire(job, PACKED) < pieces:
            pass

    return pack_x


# --- Outer loops and epilogue


Kernel = Callable[[Job], None]
# Multiplies one block. Takes the job, the range of x's rows, the range of the weight's rows (numbered through
# all experts) and this thread's scratch, where it leaves the fp32 accumulator [m, block_n].
BlockGemm = Callable[[Job, int, int, int, int, int], None]

# From this E8M0 byte up, even the smallest code dequantises to a normal number.
MIN_NORMAL_SCALE = 2


def fused_scratch_bytes(block_m: int, block_n: int) -> int:
    """Returns a thread's scratch size: the accumulator, then a row of the bias."""
    return max(4 * (block_m + 1) * block_n, PACK_SCRATCH_BYTES)


@inline_llvm
def _epilogue(job: Job, expert: int, m0: int, m1: int, n0: int, width: int, acc: int) -> None:
    """Applies the scales and the bias in fp32, and rounds once."""
    bias, stride = acc + 4 * job.block_m * job.block_n, job.global_scale_row_stride
    scales = as_pointer(
        job.global_scales + 4 * (expert * job.global_scale_expert_stride + n0 * stride), np.float32
    )
    if job.bias:
        floats.read(job.bias, job.bias_dtype, expert * job.n + n0, 1, bias, width)
    for m in range(m0, m1):
        row = acc + 4 * (m - m0) * job.block_n
        totals = as_pointer(row, np.float32)
        x_scale = (
            as_pointer(job.x_scales, np.float32)[m * job.x_scale_stride] if job.x_scales else np.float32(1)
        )
        if job.global_scales and stride:
            for n in range(width):
                totals[n] *= scales[n]
        scale = scales[0] if job.global_scales and not stride else np.float32(1)
        for n in range(width):
            totals[n] = totals[n] * scale * x_scale
        for n in range(width if job.bias else 0):
            totals[n] += as_pointer(bias, np.float32)[n]
        floats.write(row, job.out, job.out_dtype, m * job.out_stride + n0, width)


@inline_llvm
def _has_subnormals(job: Job, first_row: int, end_row: int) -> bool:
    """Whether these MXFP4 rows hold a subnormal weight. An all-zero block has none, whatever its scale."""
    blocks = job.k // 32
    scales, codes, is_suspect = as_pointer(job.scales, np.uint8), as_pointer(job.codes, np.uint8), False
    for block in range(first_row * blocks, end_row * blocks):
        is_suspect |= scales[block] < MIN_NORMAL_SCALE
    for block in range(first_row * blocks, end_row * blocks if is_suspect else 0):
        if scales[block] < MIN_NORMAL_SCALE:
            for byte in range(16 * block, 16 * block + 16):
                if codes[byte] & 0x77:
                    return True
    return False


@inline_llvm
def _end_of(job: Job, expert: int, first: int) -> int:
    """Returns where an expert's rows end, clamped so that any offsets are safe."""
    return min(max(as_pointer(job.offsets, np.int32)[expert], first), job.m) if job.offsets else job.m


@inline_llvm
def _clear_from(job: Job, first: int) -> None:
    row_bytes = job.n * (4 if job.out_dtype == floats.FP32 else 2)
    for index in range(first * row_bytes, job.m * row_bytes):
        as_pointer(job.out, np.uint8)[index] = 0


def _gemm_kernel(isa: Isa, format: Format, store_step: StoreStep, multiply: BlockGemm) -> Kernel:
    """Builds the outer loops: each thread walks all blocks of all experts, and runs those it claims.

    One thread computes each output, in a fixed order, so the result does not depend on the thread count or on
    scheduling.
    """
    pack_x, may_flush_weights = _x_packer(isa, format, store_step), isa.takes_bf16 and format is MXFP4

    @inline_ir
    def gemm(job: Job) -> None:
        scratch = job.scratch + fetch_add(job, ARRIVED) * job.scratch_bytes
        pack_x(job, scratch)
        claimed, passed, first = fetch_add(job, CLAIMED), 0, 0
        across = -(-job.n // job.block_n)
        for expert in range(job.experts):
            end = _end_of(job, expert, first)
            blocks = -(-(end - first) // job.block_m) * across
            while claimed < passed + blocks:
                m0 = first + (claimed - passed) // across * job.block_m
                n0 = (claimed - passed) % across * job.block_n
                m1, width, top = min(m0 + job.block_m, end), min(job.block_n, job.n - n0), expert * job.n + n0
                multiply(job, m0, m1, top, top + width, scratch)
                if may_flush_weights and _has_subnormals(job, top, top + width):
                    fetch_add(job, SUBNORMALS)
                _epilogue(job, expert, m0, m1, n0, width, scratch)
                claimed = fetch_add(job, CLAIMED)
            passed, first = passed + blocks, end
        if claimed == passed:
            _clear_from(job, first)

    return gemm


# --- The fused kernel, for small M


# A tile's rows of x are taken in bands along K of this size, which is half of the smallest L1.
BAND_BYTES = 16 << 10
# Codes are prefetched at least this far ahead. With short rows, one tile passes sooner than DRAM answers.
PREFETCH_BYTES = 4096


def _store_row_major(job: Any, values: Value, m: Value, step: Value) -> None:
    (job.packed_x + m * job.pitch).store(values, step * values.nbytes)


def _fused_tile(
    isa: Isa, format: Format, tile: RegisterTile, job: Any, x: Value, acc: Value, *bounds: Value
) -> None:
    """Accumulates one band of K for a tile's rows of x and a range of the weight's rows."""
    first_row, end_row, first_step, end_step = bounds
    fma = ir.dpbf16ps if isa.takes_bf16 else Value.fma
    tile_bytes = job.k // dequant.codes_per_byte(format) * tile.n
    rows_ahead = (tile_bytes + (PREFETCH_BYTES - 1)) // tile_bytes * tile.n
    with ir.loop(first_row, end_row, tile.n) as top:
        # Rows past the end repeat the last row. Their accumulators are never read.
        rows = [dequant.WeightRow(format, job, (top + n).minimum(end_row - 1)) for n in range(tile.n)]
        totals = [[Variable(x.constant(vector(F32, isa.lanes), None)) for _ in rows] for _ in range(tile.m)]
        with ir.loop(first_step, end_step) as step:
            # Rows are too short for the hardware prefetcher, so prefetch a later tile's rows in turn.
            rows[0].prefetch((step & tile.n - 1) + rows_ahead, step)
            column = x + step * (STEP * isa.operand_bytes)
            for part, weights in enumerate(
                zip(*(dequant.dequantize_step(isa, row, step) for row in rows), strict=True)
            ):
                for m in range(tile.m):
                    values = (column + job.pitch * m).load(weights[0].raw.type, part * weights[0].nbytes)
                    for total, weight in zip(totals[m], weights, strict=True):
                        total.value = fma(total.value, weight, values)
        reduced = dequant.rescaled(ir.reduce_lanes([total.value for own in totals for total in own]), format)
        for m in range(tile.m):
            address = acc + (job.block_n * m + top - first_row) * 4
            own = range(m * tile.n, (m + 1) * tile.n)
            address.store(address.load(vector(F32, tile.n)) + reduced.shuffle(own))


def _fused_tile_of_height(isa: Isa, format: Format, height: Value, *arguments: Any) -> None:
    for tile in isa.tiles:
        with ir.when_equal(height, tile.m):
            _fused_tile(isa, format, tile, *arguments)


def fused_kernel(isa: Isa, format: Format) -> Kernel:
    """Builds a kernel that dequantises and multiplies in registers, with lanes along K."""
    sweep, tallest = ir.emitted(_fused_tile_of_height, isa, format), isa.tiles[0].m
    band_steps = BAND_BYTES // (STEP * isa.operand_bytes)

    @inline_ir
    def multiply(job: Job, m0: int, m1: int, first_row: int, end_row: int, acc: int) -> None:
        for index in range((m1 - m0) * job.block_n):
            as_pointer(acc, np.float32)[index] = 0
        m, height, steps = m0, tallest, -(-job.k // STEP)
        while m < m1:
            while height > m1 - m:
                height //= 2
            x = job.packed_x + m * job.pitch
            own = acc + 4 * (m - m0) * job.block_n
            band = band_steps // height
            for step in range(0, steps, band):
                sweep(height, job, x, own, first_row, end_row, step, min(step + band, steps))
            m += height

    return _gemm_kernel(isa, format, _store_row_major, multiply)


# --- The panel kernel, for large M on AMX and AVX-512 BF16


# An AMX register's rows, and the bytes in each, which fill a vector register.
ROWS, ROW_BYTES = 16, 64
# On AMX, four registers hold accumulators, two hold weights and two hold x.
SPAN = 2 * ROWS
WEIGHTS, X = (4, 5), (6, 7)
# The panel rows whose accumulators fit in AVX-512's registers.
VECTOR_ROWS = 8
PANEL_STEPS = 16
# The extra cache line spreads the panel's rows over L1's sets.
PANEL_PITCH = (PANEL_STEPS + 1) * ROW_BYTES
PANEL_BYTES, SAVED_BYTES = SPAN * PANEL_PITCH, ir.AmxTiles.CONFIGURATION_BYTES


def panel_scratch_bytes(block_m: int, block_n: int) -> int:
    transposed = 4 * block_n * (block_m + ROWS)
    return fused_scratch_bytes(block_m, block_n) + SAVED_BYTES + PANEL_BYTES + transposed


def _store_interleaved(job: Any, values: Value, m: Value, step: Value) -> None:
    """Stores x so that one step of 16 rows fills an AMX register, with a row per pair of columns."""
    start = job.packed_x + (m & -ROWS) * job.pitch + step * (ROWS * ROW_BYTES) + (m & ROWS - 1) * 4
    for pair in range(ROWS):
        start.store(values.view(U32).shuffle([pair]), pair * ROW_BYTES)


def _fill_panel(
    isa: Isa, format: Format, job: Any, panel: Value, below: Value, ahead: Value, *bounds: Value
) -> None:
    """Dequantises a panel, and prefetches the next one, which is `below` rows down and `ahead` steps on."""
    first_row, end_row, first_step, end_step = bounds
    with ir.loop(first_row, first_row + SPAN) as index:
        row = dequant.WeightRow(format, job, index.minimum(end_row - 1))
        with ir.loop(first_step, end_step, 4) as step:
            row.prefetch(below, step + ahead)
        with ir.loop(first_step, end_step) as step:
            (weights,) = dequant.dequantize_step(isa, row, step)
            panel.store(weights, (index - first_row) * PANEL_PITCH + (step - first_step) * ROW_BYTES)


def _panel_on_avx512(
    groups: int, job: Any, panel: Value, x: Value, acc: Value, stride: Value, steps: Value
) -> None:
    """Accumulates the panel times one or two groups of 16 rows of x, with `vdpbf16ps`."""
    with ir.loop(steps.like(0), steps.like(SPAN), VECTOR_ROWS) as top:
        addresses = {
            (n, m): acc + (top + n) * stride + m * ROW_BYTES
            for n, m in itertools.product(range(VECTOR_ROWS), range(groups))
        }
        totals = {key: Variable(address.load(vector(F32, ROWS))) for key, address in addresses.items()}
        with ir.loop(steps.like(0), steps * ROWS) as pair:
            values = [
                (x + job.pitch * (ROWS * m)).load(vector(U32, ROWS), pair * ROW_BYTES) for m in range(groups)
            ]
            for (n, m), total in totals.items():
                weights = (panel + top * PANEL_PITCH + pair * 4).load(vector(U32, 1), n * PANEL_PITCH)
                total.value = ir.dpbf16ps(total.value, values[m], weights.repeat(ROWS))
        for key, address in addresses.items():
            address.store(totals[key].value)


def _panel_on_amx(
    groups: int, job: Any, panel: Value, x: Value, acc: Value, stride: Value, steps: Value
) -> None:
    """Accumulates the panel times one or two groups of 16 rows of x, with `tdpbf16ps`."""
    tiles = ir.AmxTiles(x)
    addresses = {
        2 * n + m: acc + stride * (ROWS * n) + m * ROW_BYTES
        for n, m in itertools.product(range(2), range(groups))
    }
    for tile, address in addresses.items():
        tiles.load(tile, address, stride)
    with ir.loop(steps.like(0), steps) as step:
        for m in range(groups):
            tiles.load(X[m], x + job.pitch * (ROWS * m) + step * (ROWS * ROW_BYTES), ROW_BYTES)
            for n in range(2):
                if m == 0:
                    tiles.load(WEIGHTS[n], panel + n * ROWS * PANEL_PITCH + step * ROW_BYTES, PANEL_PITCH)
                tiles.add_product(2 * n + m, WEIGHTS[n], X[m])
    for tile, address in addresses.items():
        tiles.store(tile, address, stride)


def panel_kernel(isa: Isa, format: Format) -> Kernel:
    """Builds a kernel that dequantises a panel of weights into L1 once, for all of a block's rows of x.

    The bf16 instructions need one operand with interleaved rows. Interleaving x once is cheaper than doing so
    to every weight, so lanes run along x's rows, and the accumulator is transposed at the end.
    """
    fill, sweep = ir.emitted(_fill_panel, isa, format), _panel_on_amx if isa is AMX else _panel_on_avx512
    sweep_one, sweep_two = ir.emitted(sweep, 1), ir.emitted(sweep, 2)
    configure = ir.emitted(lambda saved: ir.AmxTiles(saved).configure(saved) if isa is AMX else None)
    restore = ir.emitted(lambda saved: ir.AmxTiles(saved).restore(saved) if isa is AMX else None)

    @inline_ir
    def multiply(job: Job, m0: int, m1: int, first_row: int, end_row: int, acc: int) -> None:
        # An expert's rows may start and end inside a group. Its neighbours' accumulators are never read.
        first_m, steps = m0 & -ROWS, -(-job.k // STEP)
        stride = 4 * (m1 - first_m + ROWS - 1 & -ROWS)
        saved = acc + job.scratch_bytes - SAVED_BYTES
        panel = saved - PANEL_BYTES
        transposed = panel - job.block_n * stride
        for index in range(job.block_n * stride // 4):
            as_pointer(transposed, np.float32)[index] = 0

        configure(saved)
        for step in range(0, steps, PANEL_STEPS):
            depth = min(PANEL_STEPS, steps - step)
            for top in range(first_row, end_row, SPAN):
                below, ahead = (SPAN, 0) if top + SPAN < end_row else (first_row - top, PANEL_STEPS)
                fill(job, panel, below, ahead, top, end_row, step, step + depth)
                for m in range(first_m, m1, SPAN):
                    x = job.packed_x + m * job.pitch + step * (ROWS * ROW_BYTES)
                    own = transposed + (top - first_row) * stride + 4 * (m - first_m)
                    if m1 - m > ROWS:
                        sweep_two(job, panel, x, own, stride, depth)
                    else:
                        sweep_one(job, panel, x, own, stride, depth)
        restore(saved)

        for m in range(m0, m1):
            for n in range(end_row - first_row):
                total = as_pointer(transposed + n * stride, np.float32)[m - first_m]
                as_pointer(acc, np.float32)[(m - m0) * job.block_n + n] = total

    return _gemm_kernel(isa, format, _store_interleaved, multiply)


# --- The expand kernel, for large M elsewhere


def _expand_row(isa: Isa, format: Format, job: Any, n: Value) -> None:
    row, order = dequant.WeightRow(format, job, n), dequant.column_order(isa, format)
    places = [order.index(column) for column in range(STEP)]
    with ir.loop(job.first_step, job.end_step) as step:
        row.prefetch(2, step)
        weights = dequant.rescaled(ir.concat(list(dequant.dequantize_step(isa, row, step))), format).shuffle(
            places
        )
        (job.out + n * job.pitch).store(weights, (step - job.first_step) * weights.nbytes)


def expand_kernel(isa: Isa, format: Format) -> Kernel:
    """Builds a kernel that dequantises rows to fp32, without any outer scale, for torch to multiply."""
    expand_row = ir.emitted(_expand_row, isa, format)

    @inline_ir
    def expand(job: Job) -> None:
        top = fetch_add(job, CLAIMED) * job.block_n
        while top < job.n:
            for n in range(top, min(top + job.block_n, job.n)):
                expand_row(job, n)
            top = fetch_add(job, CLAIMED) * job.block_n

    return expand


KERNELS = {"fused": fused_kernel, "panels": panel_kernel, "expand": expand_kernel}
SCRATCH_BYTES = {"fused": fused_scratch_bytes, "panels": panel_scratch_bytes}
