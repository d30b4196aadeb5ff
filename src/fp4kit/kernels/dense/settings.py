"""What is fixed when the dense kernel is compiled, and the choice of it for a product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4kit.kernels.card import Card

# The RTX 50 series has TMA too, but shared memory for only two stages of a large tile.
TMA_CAPABILITIES = (90, 100, 103)
# Of a step along K, and of a band of the result: 128 bytes, which is the width of TMA's swizzle.
COLUMNS = 64
BARRIER_BYTES = 1024
MAX_STAGES = 8


class Product(NamedTuple):
    dtype: torch.dtype
    m: int
    n: int
    k: int
    # Whether an operand's columns are contiguous, and not its rows.
    a_is_transposed: bool
    b_is_transposed: bool
    reads_c: bool


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    warps: int

    def __str__(self) -> str:
        return f"TMA {self.block_m}x{self.block_n}x{COLUMNS}"

    def count(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)

    def stages(self, card: Card) -> int:
        """As many as fit beside a band of c and a band of the result."""
        room = card.shared_memory - BARRIER_BYTES - 2 * self.block_m * COLUMNS * 2
        return min(MAX_STAGES, room // ((self.block_m + self.block_n) * COLUMNS * 2))


# Microseconds for a step, on an H200.
TILES = {Tile(128, 256, warps=8): 0.79, Tile(128, 128, warps=4): 0.41, Tile(64, 128, warps=4): 0.25}


def choose(m: int, n: int, card: Card) -> Tile:
    """The tile whose waves take least time."""
    return min(TILES, key=lambda tile: -(-tile.count(m, n) // card.multiprocessors) * TILES[tile])
