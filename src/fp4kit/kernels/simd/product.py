"""The product's outer loops and its epilogue, which every unit shares."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fp4kit.formats import MXFP4, Format
from fp4kit.kernels.simd import floats, staging
from fp4kit.kernels.simd.job import ARRIVED, MULTIPLYING, SUBNORMALS, Job, at, count, inlined, pasted
from fp4kit.kernels.simd.units import Unit

Kernel = Callable[[Job], None]
# Takes the job, x's rows, the weight's as numbered through all experts, and this thread's scratch memory.
# It leaves the fp32 sums at the start of that, with `block_n` of them for each row of x.
Block = Callable[[Job, int, int, int, int, int], None]

# From this E8M0 byte on, the least code gives a normal number.
LEAST_NORMAL_SCALE = 2


def scratch_bytes(block_m: int, block_n: int) -> int:
    """The sums, and a row of the bias after them."""
    return max(4 * (block_m + 1) * block_n, staging.SCRATCH_BYTES)


@inlined
def _finish(job: Job, expert: int, m0: int, m1: int, n0: int, width: int, sums: int) -> None:
    """Applies the scales and the bias in fp32, and rounds once."""
    bias, stride = sums + 4 * job.block_m * job.block_n, job.global_scale_row_stride
    scales = at(job.global_scales + 4 * (expert * job.global_scale_expert_stride + n0 * stride), np.float32)
    if job.bias:
        floats.read(job.bias, job.bias_dtype, expert * job.n + n0, 1, bias, width)
    for m in range(m0, m1):
        row = sums + 4 * (m - m0) * job.block_n
        totals = at(row, np.float32)
        x_scale = at(job.x_scales, np.float32)[m * job.x_scale_stride] if job.x_scales else np.float32(1)
        if job.global_scales and stride:
            for n in range(width):
                totals[n] *= scales[n]
        scale = scales[0] if job.global_scales and not stride else np.float32(1)
        for n in range(width):
            totals[n] = totals[n] * scale * x_scale
        for n in range(width if job.bias else 0):
            totals[n] += at(bias, np.float32)[n]
        floats.write(row, job.out, job.out_dtype, m * job.n + n0, width)


@inlined
def _has_subnormals(job: Job, first_row: int, end_row: int) -> bool:
    """In MXFP4 weights. A block of zeros, which often has the least scale, has none."""
    blocks = job.k // 32
    scales, codes, is_suspect = at(job.scales, np.uint8), at(job.codes, np.uint8), False
    for block in range(first_row * blocks, end_row * blocks):
        is_suspect |= scales[block] < LEAST_NORMAL_SCALE
    for block in range(first_row * blocks, end_row * blocks if is_suspect else 0):
        if scales[block] < LEAST_NORMAL_SCALE:
            for byte in range(16 * block, 16 * block + 16):
                if codes[byte] & 0x77:
                    return True
    return False


@inlined
def _end_of(job: Job, expert: int, first: int) -> int:
    """Where an expert's rows end, whatever the offsets say."""
    return min(max(at(job.offsets, np.int32)[expert], first), job.m) if job.offsets else job.m


@inlined
def _clear_from(job: Job, first: int) -> None:
    row_bytes = job.n * (4 if job.out_dtype == floats.FP32 else 2)
    for index in range(first * row_bytes, job.m * row_bytes):
        at(job.out, np.uint8)[index] = 0


def kernel(unit: Unit, format: Format, place: staging.Place, multiply: Block) -> Kernel:
    """Every thread walks through all blocks of all experts, and stops at those that it has claimed.

    One thread works out each sum, in one order, so neither the threads' number nor their luck changes a bit.
    """
    stage, may_flush_weights = staging.stager(unit, place), unit.takes_bf16 and format is MXFP4

    @pasted
    def product(job: Job) -> None:
        scratch = job.scratch + count(job, ARRIVED) * job.scratch_bytes
        stage(job, scratch)
        claimed, passed, first = count(job, MULTIPLYING), 0, 0
        across = -(-job.n // job.block_n)
        for expert in range(job.experts):
            end = _end_of(job, expert, first)
            blocks = -(-(end - first) // job.block_m) * across
            while claimed < passed + blocks:
                m0 = first + (claimed - passed) // across * job.block_m
                n0 = (claimed - passed) % across * job.block_n
                m1, width, top = min(m0 + job.block_m, end), min(job.block_n, job.n - n0), expert * job.n + n0
                if may_flush_weights and _has_subnormals(job, top, top + width):
                    count(job, SUBNORMALS)
                multiply(job, m0, m1, top, top + width, scratch)
                _finish(job, expert, m0, m1, n0, width, scratch)
                claimed = count(job, MULTIPLYING)
            passed, first = passed + blocks, end
        if claimed == passed:
            _clear_from(job, first)

    return product
