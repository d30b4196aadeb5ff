"""Launches the dense kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.kernels.binary import Binary, Value, descriptor
from fp4kit.kernels.card import Card
from fp4kit.kernels.dense.kernel import matmul_kernel
from fp4kit.kernels.dense.settings import COLUMNS, Product, Tile
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.tensor_maps import Matrix, describe_matrix

Pair = tuple[int, int]


def _as_stored(pair: Pair, is_transposed: bool) -> Pair:
    return (pair[1], pair[0]) if is_transposed else pair


def blocks_of(tile: Tile, product: Product) -> tuple[Pair, Pair, Pair]:
    """What one load of a, of b and of c takes, which is also what one store does."""
    return (
        _as_stored((tile.block_m, COLUMNS), product.a_is_transposed),
        _as_stored((COLUMNS, tile.block_n), product.b_is_transposed),
        (tile.block_m, COLUMNS),
    )


class DenseLauncher:
    def __init__(self, tile: Tile, product: Product, card: Card) -> None:
        dtype, m, n, k, *transposed, reads_c = product
        blocks = blocks_of(tile, product)
        a, b, out = (descriptor(dtype, block) for block in blocks)
        values = a, b, out if reads_c else None, out, *[Value("fp32")] * 2, *[Value("i32")] * 3
        constants = *transposed, tile, card.is_hopper
        self.binary = Binary(
            matmul_kernel,
            values,
            constants,
            card.capability,
            tile.warps,
            card.is_hopper,
            stages=tile.stages(card),
        )
        shapes = _as_stored((m, k), transposed[0]), _as_stored((k, n), transposed[1]), (m, n)
        # Triton cuts a wider block into copies of one swizzle's width.
        self._a, self._b, self._out = (
            Matrix(2, shape, (rows, COLUMNS), is_swizzled=True)
            for shape, (rows, _) in zip(shapes, blocks, strict=True)
        )
        self._product, self._blocks = product, min(tile.count(m, n), card.multiprocessors)
        self._launch: Launch | None = None

    def __call__(
        self, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor
    ) -> None:
        device_index, (_, m, n, k, a_is_transposed, b_is_transposed, _) = out.get_device(), self._product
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
