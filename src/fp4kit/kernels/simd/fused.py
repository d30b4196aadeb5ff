"""Decodes and multiplies in vector registers, in one pass. Lanes run along K, and are added up at the end."""

from __future__ import annotations

from typing import Any

import numpy as np

from fp4kit.formats import Format
from fp4kit.kernels.simd import decode, instructions, ir, product
from fp4kit.kernels.simd.ir import F32, Value, Variable, vector
from fp4kit.kernels.simd.job import Job, at, pasted
from fp4kit.kernels.simd.product import Kernel
from fp4kit.kernels.simd.units import STEP, Tile, Unit

# A tile's rows of x are taken in bands of this size, which is half of the smallest L1.
BAND_BYTES = 16 << 10

scratch_bytes = product.scratch_bytes


def _place(job: Any, values: Value, m: Value, step: Value) -> None:
    (job.staged + m * job.pitch).store(values, step * values.nbytes)


def _totals(vectors: list[Value]) -> Value:
    """A lane for each vector's sum. Both of their numbers are powers of two."""
    whole = ir.joined(vectors)
    while (size := len(whole)) > len(vectors):
        whole = whole.shuffle(range(0, size, 2)) + whole.shuffle(range(1, size, 2))
    return whole


def _sweep(unit: Unit, format: Format, tile: Tile, job: Any, x: Value, sums: Value, *bounds: Value) -> None:
    """Adds one band of a tile's rows of x, times rows of the weight, to the sums."""
    first_row, end_row, first_step, end_step = bounds
    plus_product = instructions.plus_pair_products if unit.takes_bf16 else Value.plus_product
    with ir.loop(first_row, end_row, tile.n) as top:
        # Past the end, the last row stands in, and its sums go unread.
        rows = [decode.Row(format, job, (top + n).at_most(end_row - 1)) for n in range(tile.n)]
        totals = [[Variable(x.constant(vector(F32, unit.lanes), None)) for _ in rows] for _ in range(tile.m)]
        with ir.loop(first_step, end_step) as step:
            # Rows are too short for the hardware to get ahead of, so the next tile's take turns.
            rows[0].prefetch((step & tile.n - 1) + tile.n, step)
            column = x + step * (STEP * unit.operand_bytes)
            for part, weights in enumerate(
                zip(*(decode.weights(unit, row, step) for row in rows), strict=True)
            ):
                for m in range(tile.m):
                    values = (column + job.pitch * m).load(weights[0].raw.type, part * weights[0].nbytes)
                    for total, weight in zip(totals[m], weights, strict=True):
                        total.value = plus_product(total.value, weight, values)
        reduced = _totals([total.value for own in totals for total in own])
        for m in range(tile.m):
            place, own = sums + (job.block_n * m + top - first_row) * 4, range(m * tile.n, (m + 1) * tile.n)
            place.store(place.load(vector(F32, tile.n)) + reduced.shuffle(own))


def _sweep_at_height(unit: Unit, format: Format, height: Value, *arguments: Any) -> None:
    for tile in unit.tiles:
        with ir.when_equal(height, tile.m):
            _sweep(unit, format, tile, *arguments)


def kernel(unit: Unit, format: Format) -> Kernel:
    sweep, tallest = ir.emitted(_sweep_at_height, unit, format), unit.tiles[0].m
    band_steps = BAND_BYTES // (STEP * unit.operand_bytes)

    @pasted
    def multiply(job: Job, m0: int, m1: int, first_row: int, end_row: int, sums: int) -> None:
        for index in range((m1 - m0) * job.block_n):
            at(sums, np.float32)[index] = 0
        m, height, steps = m0, tallest, -(-job.k // STEP)
        while m < m1:
            while height > m1 - m:
                height //= 2
            x, own, band = job.staged + m * job.pitch, sums + 4 * (m - m0) * job.block_n, band_steps // height
            for step in range(0, steps, band):
                sweep(height, job, x, own, first_row, end_row, step, min(step + band, steps))
            m += height

    return product.kernel(unit, format, _place, multiply)
