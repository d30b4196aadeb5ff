"""Rows of a weight to fp32, before any global scale, for torch to multiply."""

from __future__ import annotations

from typing import Any

from fp4kit.formats import Format
from fp4kit.kernels.simd import decode, ir
from fp4kit.kernels.simd.ir import Value
from fp4kit.kernels.simd.job import MULTIPLYING, Job, count, pasted
from fp4kit.kernels.simd.product import Kernel
from fp4kit.kernels.simd.units import STEP, Unit


def _expand_row(unit: Unit, format: Format, job: Any, n: Value) -> None:
    row, places = decode.Row(format, job, n), [unit.order.index(column) for column in range(STEP)]
    with ir.loop(job.first_step, job.end_step) as step:
        row.prefetch(2, step)
        weights = ir.joined(list(decode.weights(unit, row, step))).shuffle(places)
        (job.out + n * job.pitch).store(weights, (step - job.first_step) * weights.nbytes)


def kernel(unit: Unit, format: Format) -> Kernel:
    expand_row = ir.emitted(_expand_row, unit, format)

    @pasted
    def expand(job: Job) -> None:
        top = count(job, MULTIPLYING) * job.block_n
        while top < job.n:
            for n in range(top, min(top + job.block_n, job.n)):
                expand_row(job, n)
            top = count(job, MULTIPLYING) * job.block_n

    return expand
