"""The CPU instruction sets, and the choice of kernel, block sizes and threads for a GEMM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fp4kit.core.formats import Format

# The columns dequantised in one step: two halves, each 8 bytes of codes under one scale.
STEP = 32
HALF = STEP // 2
CACHE_LINE = 64


class RegisterTile(NamedTuple):
    """The accumulators that stay in registers: rows of x by rows of the weight."""

    m: int
    n: int


@dataclass(frozen=True, eq=False)
class Isa:
    """What the kernels need to know about one instruction set."""

    name: str
    # The LLVM features that it needs.
    features: tuple[str, ...]
    # The fp32 lanes in one vector register.
    lanes: int
    # A step's columns, in the order in which they are dequantised. x is packed in the same order.
    order: tuple[int, ...]
    # The fused kernel's tiles, halving down to one row of x.
    tiles: tuple[RegisterTile, ...]
    # Whether it multiplies bf16 pairs and not fp32. Those instructions flush subnormal operands to zero.
    takes_bf16: bool = False

    @property
    def operand_bytes(self) -> int:
        return 2 if self.takes_bf16 else 4

    def __repr__(self) -> str:
        return self.name


def _transposed(rows: int, columns: int) -> tuple[int, ...]:
    """Returns the column order that reads a step as rows x columns matrices, each transposed."""
    return tuple(
        first + row * columns + column
        for first in range(0, STEP, rows * columns)
        for column in range(columns)
        for row in range(rows)
    )


NEON = Isa(
    "neon", ("neon",), 4, _transposed(4, 4), (RegisterTile(4, 2), RegisterTile(2, 2), RegisterTile(1, 4))
)
SSSE3 = Isa("ssse3", ("ssse3",), 4, NEON.order, NEON.tiles)
AVX2 = Isa("avx2", ("avx2", "fma", "f16c"), 8, _transposed(8, 4), NEON.tiles)
AVX512 = Isa(
    "avx512",
    ("avx512f", "avx512bw"),
    16,
    _transposed(2, 8),
    (RegisterTile(8, 2), RegisterTile(4, 4), RegisterTile(2, 4), RegisterTile(1, 4)),
)
AVX512_BF16 = Isa("avx512-bf16", (*AVX512.features, "avx512bf16"), 16, AVX2.order, AVX512.tiles, True)
# Intel's matrix extension.
AMX = Isa("amx", (*AVX512.features, "amx-tile", "amx-bf16"), 16, AVX2.order, (), True)

# The fastest first.
ISAS = (AMX, AVX512_BF16, AVX512, AVX2, SSSE3, NEON)


# From this many rows of x for each matrix, another method overtakes the fused kernel.
PANEL_ROWS = {AMX: 5, AVX512_BF16: 12}
EXPANDING_ROWS = 96
# Below this many multiplications, waking other threads costs more than it saves.
MIN_PARALLEL_WORK = 1 << 17
BLOCK_M = 256
# Enough blocks for each thread that they all finish at about the same time.
BLOCKS_PER_THREAD = 4
# An expanded tile's columns, and its rows for each thread. That is 1 MiB in fp32, for a core's L2.
TILE_SIDE = 512


class CpuConfig(NamedTuple):
    method: Literal["fused", "panels", "expand"]
    isa: Isa

    def __str__(self) -> str:
        if self.method == "expand":
            return f"{self.isa} tiles into torch's matmul"
        return f"{self.isa} {self.method}"


def candidates(isas: Sequence[Isa], dtype: torch.dtype, rows: int) -> Iterator[CpuConfig]:
    """Yields the configs to try, fastest first. `isas` are in that order, and `rows` is M per matrix."""
    for isa in isas:
        if isa is AVX512_BF16 and AMX in isas:
            continue  # On those cores, `vdpbf16ps` does less in a cycle than fp32's FMA.
        if not isa.takes_bf16:
            if rows >= EXPANDING_ROWS:
                yield CpuConfig("expand", isa)
            yield CpuConfig("fused", isa)
        elif dtype == torch.bfloat16 and rows >= PANEL_ROWS[isa]:
            yield CpuConfig("panels", isa)
        elif dtype == torch.bfloat16 and isa.tiles:
            yield CpuConfig("fused", isa)


def reads(chosen: CpuConfig, format: Format) -> bool:
    """Returns whether the config suits the format.

    SSSE3 cannot convert fp16. Narrowing FP8 to bf16 pays only in a panel, and is exact only without blocks.
    """
    if not format.is_fp8:
        return True
    if chosen.isa.takes_bf16:
        return chosen.method == "panels" and not format.block_size
    return chosen.isa is not SSSE3


def threads_for(m: int, n: int, k: int) -> int:
    """Returns one thread or all. OpenMP ends the threads that a smaller team omits, which is costly."""
    return torch.get_num_threads() if m * n * k >= MIN_PARALLEL_WORK else 1


def blocks_for(m: int, n: int, experts: int, threads: int) -> tuple[int, int]:
    """Returns (block_m, block_n). block_n may depend on the threads, since it changes no sum's order."""
    block_m = min(BLOCK_M, m + -m % 16)
    down = max(-(-m // block_m), min(m, experts))
    # Each block reads its rows of x again, and a wider block amortises that better.
    widest = max(128, 2 * block_m)
    return block_m, min(max(n * down // (BLOCKS_PER_THREAD * threads) & -32, 32), widest)


def expanded_tile() -> tuple[int, int]:
    return TILE_SIDE * torch.get_num_threads(), TILE_SIDE
