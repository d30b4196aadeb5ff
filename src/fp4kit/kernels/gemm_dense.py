"""What is fixed when the dense kernel is compiled, and the choice of it for a product."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.binary import Binary, Value, descriptor
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.problem import DenseProblem, DeviceInfo
from fp4kit.kernels.tensor_maps import Matrix, describe_matrix

# Of a step along K, and of a band of the result: 128 bytes, which is the width of TMA's swizzle.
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
        return -(-m // self.block_m) * -(-n // self.block_n)

    def stages(self, gpu: DeviceInfo) -> int:
        """As many as fit beside a band of c and a band of the result."""
        room = gpu.shared_memory - BARRIER_BYTES - 2 * self.block_m * COLUMNS * 2
        return min(MAX_STAGES, room // ((self.block_m + self.block_n) * COLUMNS * 2))


# Microseconds for a step, on an H200.
TILES = {
    DenseTile(128, 256, warps=8): 0.79,
    DenseTile(128, 128, warps=4): 0.41,
    DenseTile(64, 128, warps=4): 0.25,
}


def choose_tile(m: int, n: int, gpu: DeviceInfo) -> DenseTile:
    """The tile whose waves take least time."""
    return min(TILES, key=lambda tile: -(-tile.num_tiles(m, n) // gpu.num_sms) * TILES[tile])


# --- Kernel


BLOCK_K = tl.constexpr(COLUMNS)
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
    acc: tl.tensor,
    c: tl.tensor_descriptor,
    scalars: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    """In bands, which leaves the shared memory of a whole tile to one more stage."""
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
    """Blocks are persistent. The two loops become one, so the next tile loads during this one's epilogue."""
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
        # Loads run ahead of the epilogue. With a count of its own, it needs none of their values kept.
        stored += tl.num_programs(0)
        row, column = _locate(stored, m, n, TILE)
        _store(out, acc, c, (alpha, beta), row, column)


# --- Launcher


Pair = tuple[int, int]


def _as_stored(pair: Pair, is_transposed: bool) -> Pair:
    return (pair[1], pair[0]) if is_transposed else pair


def block_shapes(tile: DenseTile, problem: DenseProblem) -> tuple[Pair, Pair, Pair]:
    """What one load of a, of b and of c takes, which is also what one store does."""
    return (
        _as_stored((tile.block_m, COLUMNS), problem.a_is_transposed),
        _as_stored((COLUMNS, tile.block_n), problem.b_is_transposed),
        (tile.block_m, COLUMNS),
    )


class DenseLauncher:
    def __init__(self, tile: DenseTile, problem: DenseProblem, gpu: DeviceInfo) -> None:
        dtype, m, n, k, *transposed, reads_c = problem
        blocks = block_shapes(tile, problem)
        a, b, out = (descriptor(dtype, block) for block in blocks)
        values = a, b, out if reads_c else None, out, *[Value("fp32")] * 2, *[Value("i32")] * 3
        constants = *transposed, tile, gpu.is_hopper
        self.binary = Binary(
            dense_gemm_kernel,
            values,
            constants,
            gpu.capability,
            tile.warps,
            gpu.is_hopper,
            stages=tile.stages(gpu),
        )
        shapes = _as_stored((m, k), transposed[0]), _as_stored((k, n), transposed[1]), (m, n)
        # Triton cuts a wider block into copies of one swizzle's width.
        self._a, self._b, self._out = (
            Matrix(2, shape, (rows, COLUMNS), is_swizzled=True)
            for shape, (rows, _) in zip(shapes, blocks, strict=True)
        )
        self._problem, self._blocks = problem, min(tile.num_tiles(m, n), gpu.num_sms)
        self._launch: Launch | None = None

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor
    ) -> None:
        device_index, (_, m, n, k, a_is_transposed, b_is_transposed, _) = out.get_device(), self._problem
        if self._launch is None:
            self._launch = Launch(self.binary, device_index, (self._blocks, 1))
        self._launch(
            torch._C._cuda_getCurrentRawStream(device_index),
            describe_matrix(a.data_ptr(), self._a, a.stride(int(a_is_transposed))),
            describe_matrix(b.data_ptr(), self._b, b.stride(int(b_is_transposed))),
            0 if c is None else describe_matrix(c.data_ptr(), self._out, c.stride(0)),
            describe_matrix(out.data_ptr(), self._out),
            *(alpha, beta, m, n, k),
        )
