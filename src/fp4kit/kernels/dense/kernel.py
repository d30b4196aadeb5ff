"""`alpha * a @ b + beta * c`, with every operand moved by TMA, which also handles the ragged edges."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import overlap
from fp4kit.kernels.dense import settings

COLUMNS = tl.constexpr(settings.COLUMNS)
# Blocks run through this many tiles of a before the next tile of b, so a wave is square and stays in L2.
GROUP_M = tl.constexpr(16)


@triton.jit
def _locate(tile: tl.tensor, m: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    group_size = GROUP_M * tl.cdiv(n, TILE.block_n)
    group, place = tile // group_size, tile % group_size
    height = tl.minimum(tl.cdiv(m, TILE.block_m) - group * GROUP_M, GROUP_M)
    return (group * GROUP_M + place % height) * TILE.block_m, place // height * TILE.block_n


@triton.jit
def _load(
    matrix: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, IS_TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """The tensor cores read either order from shared memory, so the transpose is free."""
    if IS_TRANSPOSED:
        return matrix.load([column, row]).T
    else:
        return matrix.load([row, column])


@triton.jit
def _store(
    out: tl.tensor_descriptor,
    sums: tl.tensor,
    c: tl.tensor_descriptor,
    scalars: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    """In bands, which leaves the shared memory of a whole tile to one more stage."""
    if sums.shape[1] > COLUMNS:
        HALF: tl.constexpr = sums.shape[1] // 2
        left, right = tl.split(sums.reshape(sums.shape[0], 2, HALF).permute(0, 2, 1))
        _store(out, left, c, scalars, row, column)
        _store(out, right, c, scalars, row, column + HALF)
    else:
        alpha, beta = scalars
        y = alpha * sums
        if c is not None:
            y += beta * c.load([row, column]).to(tl.float32)
        out.store([row, column], y.to(out.dtype))


@triton.jit
def matmul_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    c: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    alpha: tl.tensor,
    beta: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    A_IS_TRANSPOSED: tl.constexpr,
    B_IS_TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Blocks are persistent. The two loops become one, so the next tile loads during this one's epilogue."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    overlap.follow_previous_launch(OVERLAP)
    tiles, steps = tl.cdiv(m, TILE.block_m) * tl.cdiv(n, TILE.block_n), tl.cdiv(k, COLUMNS)
    tl.assume(steps > 0)
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = _locate(tile, m, n, TILE)
        sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            inner = step * COLUMNS
            sums = tl.dot(
                _load(a, row, inner, A_IS_TRANSPOSED), _load(b, inner, column, B_IS_TRANSPOSED), sums
            )
        # Loads run ahead of the epilogue. With a count of its own, it needs none of their values kept.
        stored += tl.num_programs(0)
        row, column = _locate(stored, m, n, TILE)
        _store(out, sums, c, (alpha, beta), row, column)
