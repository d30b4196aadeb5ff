"""The 16-bit GEMM `alpha * a @ b + beta * c`: persistent, with TMA for every load, store and ragged edge."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.problem import DenseProblem, DeviceInfo, ceil_div
from fp4kit.kernels.runtime import (
    FP32,
    I32,
    KernelSpec,
    Launch,
    TmaMatrix,
    descriptor,
    make_tma_desc,
)

# The columns of one step along K, and of one band of the result: 128 bytes, the width of TMA's swizzle.
COLUMNS = 64
BARRIER_BYTES = 1024
MAX_STAGES = 8


@dataclass(frozen=True)
class DenseTile:
    block_m: int
    block_n: int
    warps: int

    def __str__(self) -> str:
        return f"TMA {self.block_m}x{self.block_n}x{COLUMNS}"

    def num_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def stages(self, gpu: DeviceInfo) -> int:
        """Returns how many stages fit beside one band of c and one band of the result."""
        available = gpu.shared_memory - BARRIER_BYTES - 2 * self.block_m * COLUMNS * 2
        return min(MAX_STAGES, available // ((self.block_m + self.block_n) * COLUMNS * 2))


# The tiles, with the microseconds that one step takes on an H200.
TILES = {
    DenseTile(128, 256, warps=8): 0.79,
    DenseTile(128, 128, warps=4): 0.41,
    DenseTile(64, 128, warps=4): 0.25,
}


def choose_tile(m: int, n: int, gpu: DeviceInfo) -> DenseTile:
    """Returns the tile whose waves take the least time."""
    return min(TILES, key=lambda tile: ceil_div(tile.num_tiles(m, n), gpu.num_sms) * TILES[tile])


# --- Kernel


BLOCK_K = tl.constexpr(COLUMNS)
# CTAs cover this many tiles of a before the next tile of b, so that a wave is square and stays in L2.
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
    """Loads one tile. Tensor cores read either order from shared memory, so the transpose is free."""
    if IS_TRANSPOSED:
        return matrix.load([column, row]).T
    else:
        return matrix.load([row, column])


@triton.jit
def _store(
    out: tl.tensor_descriptor,
    acc: tl.tensor,
    c: tl.tensor_descriptor,
    scalars: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    """Runs the epilogue in bands of columns, which saves enough shared memory for another stage."""
    if acc.shape[1] > BLOCK_K:
        HALF: tl.constexpr = acc.shape[1] // 2
        left, right = tl.split(acc.reshape(acc.shape[0], 2, HALF).permute(0, 2, 1))
        _store(out, left, c, scalars, row, column)
        _store(out, right, c, scalars, row, column + HALF)
    else:
        alpha, beta = scalars
        y = alpha * acc
        if c is not None:
            y += beta * c.load([row, column]).to(tl.float32)
        out.store([row, column], y.to(out.dtype))


@triton.jit
def dense_gemm_kernel(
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
    PDL: tl.constexpr,
) -> None:
    """Computes this CTA's tiles. Triton flattens the two loops, so loads overlap the previous epilogue."""
    BLOCK_M: tl.constexpr = TILE.block_m
    BLOCK_N: tl.constexpr = TILE.block_n
    pdl.pdl_wait(PDL)
    tiles, steps = tl.cdiv(m, TILE.block_m) * tl.cdiv(n, TILE.block_n), tl.cdiv(k, BLOCK_K)
    tl.assume(steps > 0)
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = _locate(tile, m, n, TILE)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for step in range(steps):
            inner = step * BLOCK_K
            acc = tl.dot(_load(a, row, inner, A_IS_TRANSPOSED), _load(b, inner, column, B_IS_TRANSPOSED), acc)
        # The loads run ahead of the epilogue. With its own tile counter, it needs none of their values kept.
        stored += tl.num_programs(0)
        row, column = _locate(stored, m, n, TILE)
        _store(out, acc, c, (alpha, beta), row, column)


# --- Launcher


Pair = tuple[int, int]


def _as_stored(pair: Pair, is_transposed: bool) -> Pair:
    return (pair[1], pair[0]) if is_transposed else pair


def block_shapes(tile: DenseTile, problem: DenseProblem) -> tuple[Pair, Pair, Pair]:
    """Returns the blocks in which a, b and c are loaded. The output is stored in c's."""
    return (
        _as_stored((tile.block_m, COLUMNS), problem.a_is_transposed),
        _as_stored((COLUMNS, tile.block_n), problem.b_is_transposed),
        (tile.block_m, COLUMNS),
    )


class DenseLauncher:
    def __init__(self, tile: DenseTile, problem: DenseProblem, gpu: DeviceInfo) -> None:
        dtype, m, n, k, a_is_transposed, b_is_transposed, reads_c = problem
        blocks = block_shapes(tile, problem)
        a, b, out = (descriptor(dtype, block) for block in blocks)
        params = {
            "a": a,
            "b": b,
            "c": out if reads_c else None,
            "out": out,
            **dict.fromkeys(("alpha", "beta"), FP32),
            **dict.fromkeys(("m", "n", "k"), I32),
            "A_IS_TRANSPOSED": a_is_transposed,
            "B_IS_TRANSPOSED": b_is_transposed,
            "TILE": tile,
            "PDL": gpu.has_pdl,
        }
        self.spec = KernelSpec(
            dense_gemm_kernel, params, gpu.capability, tile.warps, gpu.has_pdl, num_stages=tile.stages(gpu)
        )
        shapes = _as_stored((m, k), a_is_transposed), _as_stored((k, n), b_is_transposed), (m, n)
        # Triton cuts a wider block into copies that are one swizzle wide.
        self._a, self._b, self._out = (
            TmaMatrix(2, shape, (rows, COLUMNS), is_swizzled=True)
            for shape, (rows, _) in zip(shapes, blocks, strict=True)
        )
        self._problem, self._ctas = problem, min(tile.num_tiles(m, n), gpu.num_sms)
        self._launch: Launch | None = None

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor
    ) -> None:
        device_index, (_, m, n, k, a_is_transposed, b_is_transposed, _) = out.get_device(), self._problem
        if self._launch is None:
            self._launch = Launch(self.spec, device_index, {"m": m, "n": n, "k": k})
        args = {
            "a": make_tma_desc(a.data_ptr(), self._a, a.stride(int(a_is_transposed))),
            "b": make_tma_desc(b.data_ptr(), self._b, b.stride(int(b_is_transposed))),
            "c": None if c is None else make_tma_desc(c.data_ptr(), self._out, c.stride(0)),
            "out": make_tma_desc(out.data_ptr(), self._out),
            "alpha": alpha,
            "beta": beta,
        }
        self._launch(torch._C._cuda_getCurrentRawStream(device_index), self._ctas, args)
