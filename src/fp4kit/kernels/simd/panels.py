"""The product on bf16 units, for many rows of x. A weight is decoded once for all, into a panel in L1.

The units want one operand with its rows interleaved, which is cheaper to do to x once than to every weight.
So lanes run along x's rows, and the sums are transposed at the end.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fp4kit.formats import Format
from fp4kit.kernels.simd import decode, instructions, ir, product
from fp4kit.kernels.simd.ir import F32, U32, Value, Variable, vector
from fp4kit.kernels.simd.job import Job, at, pasted
from fp4kit.kernels.simd.product import Kernel
from fp4kit.kernels.simd.units import AMX, STEP, Unit

# An AMX register's rows, and the bytes in each, which fill a vector register.
ROWS, ROW_BYTES = 16, 64
# On AMX, four registers hold sums, two hold weights and two hold x.
SPAN = 2 * ROWS
WEIGHTS, X = (4, 5), (6, 7)
# Of the panel, whose sums stay in vector registers.
VECTOR_ROWS = 8
PANEL_STEPS = 16
# The extra cache line spreads the panel's rows over L1's sets.
PANEL_PITCH = (PANEL_STEPS + 1) * ROW_BYTES
PANEL_BYTES, SAVED_BYTES = SPAN * PANEL_PITCH, instructions.Tiles.CONFIGURATION_BYTES


def scratch_bytes(block_m: int, block_n: int) -> int:
    transposed = 4 * block_n * (block_m + ROWS)
    return product.scratch_bytes(block_m, block_n) + SAVED_BYTES + PANEL_BYTES + transposed


def _place(job: Any, values: Value, m: Value, step: Value) -> None:
    """One step of 16 rows fills a register, with a row of it for each pair of columns."""
    start = job.staged + (m & -ROWS) * job.pitch + step * (ROWS * ROW_BYTES) + (m & ROWS - 1) * 4
    for pair in range(ROWS):
        start.store(values.view(U32).shuffle([pair]), pair * ROW_BYTES)


def _fill(
    unit: Unit, format: Format, job: Any, panel: Value, below: Value, ahead: Value, *bounds: Value
) -> None:
    """Meanwhile it fetches the next panel's codes, which are so many rows below and steps ahead."""
    first_row, end_row, first_step, end_step = bounds
    with ir.loop(first_row, first_row + SPAN) as index:
        row = decode.Row(format, job, index.at_most(end_row - 1))
        with ir.loop(first_step, end_step, 4) as step:
            row.prefetch(below, step + ahead)
        with ir.loop(first_step, end_step) as step:
            (weights,) = decode.weights(unit, row, step)
            panel.store(weights, (index - first_row) * PANEL_PITCH + (step - first_step) * ROW_BYTES)


def _on_vectors(
    groups: int, job: Any, panel: Value, x: Value, sums: Value, stride: Value, steps: Value
) -> None:
    """Adds the panel, times one or two groups of 16 rows of x, to the sums."""
    with ir.loop(steps.like(0), steps.like(SPAN), VECTOR_ROWS) as top:
        places = {
            (n, m): sums + (top + n) * stride + m * ROW_BYTES
            for n, m in itertools.product(range(VECTOR_ROWS), range(groups))
        }
        totals = {key: Variable(place.load(vector(F32, ROWS))) for key, place in places.items()}
        with ir.loop(steps.like(0), steps * ROWS) as pair:
            values = [
                (x + job.pitch * (ROWS * m)).load(vector(U32, ROWS), pair * ROW_BYTES) for m in range(groups)
            ]
            for (n, m), total in totals.items():
                weights = (panel + top * PANEL_PITCH + pair * 4).load(vector(U32, 1), n * PANEL_PITCH)
                total.value = instructions.plus_pair_products(total.value, values[m], weights.repeat(ROWS))
        for key, place in places.items():
            place.store(totals[key].value)


def _on_tiles(
    groups: int, job: Any, panel: Value, x: Value, sums: Value, stride: Value, steps: Value
) -> None:
    """The same on AMX."""
    tiles = instructions.Tiles(x)
    places = {
        2 * n + m: sums + stride * (ROWS * n) + m * ROW_BYTES
        for n, m in itertools.product(range(2), range(groups))
    }
    for tile, place in places.items():
        tiles.load(tile, place, stride)
    with ir.loop(steps.like(0), steps) as step:
        for m in range(groups):
            tiles.load(X[m], x + job.pitch * (ROWS * m) + step * (ROWS * ROW_BYTES), ROW_BYTES)
            for n in range(2):
                if m == 0:
                    tiles.load(WEIGHTS[n], panel + n * ROWS * PANEL_PITCH + step * ROW_BYTES, PANEL_PITCH)
                tiles.add_product(2 * n + m, WEIGHTS[n], X[m])
    for tile, place in places.items():
        tiles.store(tile, place, stride)


def kernel(unit: Unit, format: Format) -> Kernel:
    fill, sweep = ir.emitted(_fill, unit, format), _on_tiles if unit is AMX else _on_vectors
    sweep_one, sweep_two = ir.emitted(sweep, 1), ir.emitted(sweep, 2)
    configure = ir.emitted(lambda saved: instructions.Tiles(saved).configure(saved) if unit is AMX else None)
    restore = ir.emitted(lambda saved: instructions.Tiles(saved).restore(saved) if unit is AMX else None)

    @pasted
    def multiply(job: Job, m0: int, m1: int, first_row: int, end_row: int, sums: int) -> None:
        # An expert's rows may start and end inside a group. The sums of its neighbours' go unread.
        first_m, steps = m0 & -ROWS, -(-job.k // STEP)
        stride = 4 * (m1 - first_m + ROWS - 1 & -ROWS)
        saved = sums + job.scratch_bytes - SAVED_BYTES
        panel = saved - PANEL_BYTES
        transposed = panel - job.block_n * stride
        for index in range(job.block_n * stride // 4):
            at(transposed, np.float32)[index] = 0

        configure(saved)
        for step in range(0, steps, PANEL_STEPS):
            depth = min(PANEL_STEPS, steps - step)
            for top in range(first_row, end_row, SPAN):
                below, ahead = (SPAN, 0) if top + SPAN < end_row else (first_row - top, PANEL_STEPS)
                fill(job, panel, below, ahead, top, end_row, step, step + depth)
                for m in range(first_m, m1, SPAN):
                    x = job.staged + m * job.pitch + step * (ROWS * ROW_BYTES)
                    own = transposed + (top - first_row) * stride + 4 * (m - first_m)
                    if m1 - m > ROWS:
                        sweep_two(job, panel, x, own, stride, depth)
                    else:
                        sweep_one(job, panel, x, own, stride, depth)
        restore(saved)

        for m in range(m0, m1):
            for n in range(end_row - first_row):
                total = at(transposed + n * stride, np.float32)[m - first_m]
                at(sums, np.float32)[(m - m0) * job.block_n + n] = total

    return product.kernel(unit, format, _place, multiply)
