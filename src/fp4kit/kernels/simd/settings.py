"""Which kernel takes a product on a CPU, and in what pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from fp4kit.kernels.simd.units import AMX, AVX512_BF16, Unit

# From this many rows of x for each matrix, another method overtakes the fused kernel.
PANEL_ROWS = {AMX: 5, AVX512_BF16: 12}
EXPANDING_ROWS = 96
# Under this many multiplications, waking other threads costs more than they save.
SHARED_WORK = 1 << 17
BLOCK_M = 256
# Enough blocks for each thread that they all finish at about the same time.
BLOCKS_EACH = 4
# An expanded tile's columns, and its rows for each thread. That is 1 MiB in fp32, for a core's L2.
TILE_SIDE = 512


class Settings(NamedTuple):
    # The module that holds the kernel.
    method: Literal["fused", "panels", "expand"]
    unit: Unit

    def __str__(self) -> str:
        if self.method == "expand":
            return f"{self.unit} tiles into torch's matmul"
        return f"{self.unit} {self.method}"


def candidates(units: Sequence[Unit], dtype: torch.dtype, rows: int) -> Iterator[Settings]:
    """The fastest first, given the units in that order and x's rows for each matrix."""
    for unit in units:
        if unit is AVX512_BF16 and AMX in units:
            continue  # On those cores, `vdpbf16ps` does less in a cycle than fp32's FMA.
        if not unit.takes_bf16:
            if rows >= EXPANDING_ROWS:
                yield Settings("expand", unit)
            yield Settings("fused", unit)
        elif dtype == torch.bfloat16 and rows >= PANEL_ROWS[unit]:
            yield Settings("panels", unit)
        elif dtype == torch.bfloat16 and unit.tiles:
            yield Settings("fused", unit)


def threads_for(m: int, n: int, k: int) -> int:
    """One or all. OpenMP ends the threads that a smaller team leaves out, and torch would restart them."""
    return torch.get_num_threads() if m * n * k >= SHARED_WORK else 1


def blocks_for(m: int, n: int, experts: int, threads: int) -> tuple[int, int]:
    """Rows of x and of the weight. No sum's order depends on the second, so it may follow the threads."""
    block_m = min(BLOCK_M, m + -m % 16)
    down = max(-(-m // block_m), min(m, experts))
    # Each block reads its rows of x anew, which a wider one pays for better.
    widest = max(128, 2 * block_m)
    return block_m, min(max(n * down // (BLOCKS_EACH * threads) & -32, 32), widest)


def expanded_tile() -> tuple[int, int]:
    return TILE_SIDE * torch.get_num_threads(), TILE_SIDE
