"""The instruction sets, and what the kernels need to know of each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

# The columns that a decoder takes at once: two halves, each of 8 bytes under one scale.
STEP = 32
HALF = STEP // 2


class Tile(NamedTuple):
    """The sums that stay in registers: rows of x by rows of the weight."""

    m: int
    n: int


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    # LLVM's names for what it needs.
    features: tuple[str, ...]
    # The fp32 sums in one register.
    lanes: int
    # A step's columns, in the order that they leave the decoder. x is put in that order too.
    order: tuple[int, ...]
    # The fused kernel's, down to one row of x by halves.
    tiles: tuple[Tile, ...]
    # Whether it multiplies pairs of bf16, and not fp32. Such a unit takes subnormal operands for zeros.
    takes_bf16: bool = False

    @property
    def operand_bytes(self) -> int:
        return 2 if self.takes_bf16 else 4

    def __repr__(self) -> str:
        return self.name


def _transposed(rows: int, columns: int) -> tuple[int, ...]:
    """A step as a stack of such matrices, each read down its columns."""
    return tuple(
        first + row * columns + column
        for first in range(0, STEP, rows * columns)
        for column in range(columns)
        for row in range(rows)
    )


NEON = Unit("neon", ("neon",), 4, _transposed(4, 4), (Tile(4, 2), Tile(2, 2), Tile(1, 4)))
SSSE3 = Unit("ssse3", ("ssse3",), 4, NEON.order, NEON.tiles)
AVX2 = Unit("avx2", ("avx2", "fma"), 8, _transposed(8, 4), NEON.tiles)
AVX512 = Unit(
    "avx512", ("avx512f", "avx512bw"), 16, _transposed(2, 8), (Tile(8, 2), Tile(4, 4), Tile(2, 4), Tile(1, 4))
)
AVX512_BF16 = Unit("avx512-bf16", (*AVX512.features, "avx512bf16"), 16, AVX2.order, AVX512.tiles, True)
# Intel's matrix unit.
AMX = Unit("amx", (*AVX512.features, "amx-tile", "amx-bf16"), 16, AVX2.order, (), True)

# The fastest first.
UNITS = (AMX, AVX512_BF16, AVX512, AVX2, SSSE3, NEON)
