"""Launch settings for the fragment kernel: a pure function of the problem and the card."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.formats import Format
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.tile import Tile


@dataclass(frozen=True)
class Settings:
    tile: Tile
    splits: int = 1
    shared_memory: int = 0

    def __str__(self) -> str:
        return f"{self.tile}, K in {self.splits} parts" if self.splits > 1 else str(self.tile)


def tiles_for(card):
    return [Tile(1, 32, 8, 8, 4), Tile(16, 32, 4, 4, 4), Tile(64, 128, 4, 1, 6, card.is_hopper)]


def choose(m: int, n: int, k: int, format: Format, card: Card) -> Settings:
    if m <= 16:
        return Settings(tiles_for(card)[m > 1])
    return Settings(tiles_for(card)[2], 3 if k > 400 and m <= 128 else 1)
