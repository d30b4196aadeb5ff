"""Copies x into the type and the order that a unit's decoder gives, padded with zeros to whole steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fp4kit.formats import FP32_MIN_NORMAL
from fp4kit.kernels.simd import floats, ir
from fp4kit.kernels.simd.ir import F32, U16, Value, vector
from fp4kit.kernels.simd.job import STAGED, STAGING, SUBNORMALS, Job, at, count, counted, inlined, pasted
from fp4kit.kernels.simd.units import STEP, Unit

# Stores one step of one row, given the job, the values, the row and the step.
Place = Callable[[Any, Value, Value, Value], None]

# What a thread takes at once. AMX interleaves 16 rows, so no two threads share a cache line.
ROWS, COLUMNS = 16, 512
SCRATCH_BYTES = COLUMNS * 4


def _reorder(unit: Unit, place: Place, job: Any, source: Value, m: Value, step: Value) -> None:
    values = source.load(vector(F32, STEP))
    if unit.takes_bf16:
        place(job, values.view(U16).shuffle([2 * column + 1 for column in unit.order]), m, step)
    else:
        place(job, values.shuffle(unit.order), m, step)


@inlined
def _widen(job: Job, m: int, first: int, width: int, line: int) -> bool:
    """Writes part of a row in fp32, and says whether any of it is subnormal."""
    start, values = m * job.x_row_stride + first * job.x_column_stride, at(line, np.float32)
    floats.read(job.x, job.x_dtype, start, job.x_column_stride, line, width)
    for column in range(width, width + -width % STEP):
        values[column] = 0
    is_subnormal = False
    for column in range(width):
        is_subnormal |= (values[column] != 0) & (abs(values[column]) < np.float32(FP32_MIN_NORMAL))
    return is_subnormal


def stager(unit: Unit, place: Place) -> Callable[[Job, int], None]:
    reorder, takes_bf16 = ir.emitted(_reorder, unit, place), unit.takes_bf16

    @pasted
    def stage(job: Job, line: int) -> None:
        """Returns when all of x is there. It waits only for pieces that another thread has begun."""
        across = -(-job.k // COLUMNS)
        pieces, piece = -(-job.m // ROWS) * across, count(job, STAGING)
        while piece < pieces:
            top, first = piece // across * ROWS, piece % across * COLUMNS
            width = min(COLUMNS, job.k - first)
            for m in range(top, min(top + ROWS, job.m)):
                if _widen(job, m, first, width, line) and takes_bf16:
                    count(job, SUBNORMALS)
                for column in range(0, width, STEP):
                    reorder(job, line + 4 * column, m, (first + column) // STEP)
            count(job, STAGED)
            piece = count(job, STAGING)
        while counted(job, STAGED) < pieces:
            pass

    return stage
