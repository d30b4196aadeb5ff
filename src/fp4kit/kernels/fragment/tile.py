"""The shape of a block's work, which is all that is fixed when a fragment kernel is compiled."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.formats import Format

# The most parts that blocks split K into, and how many outputs one block adds up afterwards.
MAX_SPLITS = 8
SUM_BLOCK = 512


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    warps: int
    # How many ways a block's warps split K.
    slices: int
    stages: int
    uses_wgmma: bool = False
    # Each thread's allowance. Without one, ptxas may spill a few registers to fit one more block.
    registers: int | None = None

    def __str__(self) -> str:
        loop = "wgmma" if self.uses_wgmma else "mma" if self.slices == 1 else f"{self.slices}-slice decode"
        return f"{loop} {self.block_m}x{self.block_n}, {self.warps} warps, {self.stages} stages"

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

    def blocks(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)

    def shared_memory(self, format: Format) -> int:
        weights = self.block_n * (32 + 64 // format.block_size)
        ring = self.stages * (self.slices * (weights + self.block_m * 128) + 8 * self.uses_wgmma)
        # The epilogue reuses the ring's memory, for the slices' fp32 sums or for the 16-bit output.
        return max(ring, self.block_m * self.block_n * (2 if self.slices == 1 else 4 * self.slices))
