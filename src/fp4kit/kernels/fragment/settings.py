"""Launch settings for the fragment kernel: a pure function of the problem and the card."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.formats import Format
from fp4kit.kernels.card import Card

MAX_SPLITS = 8
SUM_BLOCK = 512


@dataclass(frozen=True)
class Tile:
    """What is fixed when a kernel is compiled."""

    block_m: int
    block_n: int
    warps: int
    # How many ways a block's warps split K.
    slices: int
    stages: int
    uses_wgmma: bool = False
    overlap: int = 1
    nofence: int = 0

    @property
    def strips(self) -> int:
        return self.block_n // 16

    @property
    def warp_grid(self) -> tuple[int, int]:
        return self.slices, self.warps // self.slices

    @property
    def may_split(self) -> bool:
        return self.slices == 1

    @property
    def steps_ahead(self) -> int:
        """wgmma reads x from its slot while the next step runs, so that slot cannot be refilling."""
        return self.stages - self.uses_wgmma

    def shared_memory(self, format: Format) -> int:
        weights = self.block_n * (32 + 64 // format.block_size)
        ring = self.stages * (self.slices * (weights + self.block_m * 128) + 8 * self.uses_wgmma)
        # The epilogue reuses the ring's memory, for the slices' fp32 sums or for the 16-bit output.
        return max(ring, self.block_m * self.block_n * (2 if self.slices == 1 else 4 * self.slices))


@dataclass(frozen=True)
class Settings:
    tile: Tile
    splits: int = 1


def tiles_for(card):
    return [
        Tile(1, 32, 8, 8, 3),
        Tile(16, 32, 4, 4, 4),
        Tile(64, 128, 4, 1, 4, card.is_hopper, 1, 2 * card.is_hopper),
    ]


def choose(m: int, n: int, k: int, format: Format, card: Card) -> Settings:
    if m <= 16:
        return Settings(Tile(1 if m == 1 else 8 if m <= 8 else 16, 32, 8, 8, 3))
    return Settings(Tile(64, 128, 4, 1, 4, True, 1, 2), 3 if k > 400 and m < 128 else 1)
