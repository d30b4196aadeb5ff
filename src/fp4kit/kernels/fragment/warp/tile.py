"""The shape of a block's work, which is all that is fixed when a warp kernel is compiled."""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.core.formats import Format
from fp4kit.kernels import problem
from fp4kit.kernels.fragment.geometry import Geometry

# The most parts that blocks split K into, and how many outputs one block adds up afterwards.
MAX_SPLITS = 8
SUM_BLOCK = 512


@dataclass(frozen=True)
class WarpTile(Geometry):
    block_m: int
    block_n: int
    warps: int
    # How many ways a block's warps split K.
    slices: int
    stages: int
    # How many blocks a multiprocessor's registers hold.
    resident: int
    # The weight's: "fragment" or "aiter".
    layout: str = "fragment"
    # Whether x is bf16, and is rounded to MXFP4 in the kernel.
    rounds_x: bool = False
    # Whether the weight has corrections.
    corrects: bool = False

    act_format = problem.VALUES

    def __str__(self) -> str:
        loop = "mma" if self.slices == 1 else f"{self.slices}-slice decode"
        loop = "rounding " * self.rounds_x + "aiter " * (self.layout == "aiter") + loop
        loop = "correcting " * self.corrects + loop
        return f"{loop} {self.block_m}x{self.block_n}, {self.warps} warps, {self.stages} stages"

    @property
    def registers(self) -> int:
        return min(255, 65536 // (self.resident * 32 * self.warps) // 8 * 8)

    @property
    def step_chunks(self) -> int:
        return self.slices

    @property
    def warp_grid(self) -> tuple[int, int]:
        return self.slices, self.warps // self.slices

    @property
    def may_split(self) -> bool:
        return self.slices == 1 and not self.corrects

    def scale_vectors(self, format: Format) -> int:
        """For a chunk of a strip. aiter's scales lie among those of three others."""
        return 8 if self.layout == "aiter" else 64 // format.block_size

    def slot_bytes(self, format: Format) -> int:
        """x's swizzle needs whole rows of 128 bytes."""
        scale_bytes = self.slices * self.strips * self.scale_vectors(format) * 16
        return -(-(self.scales_place + scale_bytes) // 128) * 128

    def shared_memory(self, format: Format) -> int:
        # The epilogue reuses the ring's memory, for the slices' fp32 sums or for the 16-bit output.
        epilogue = self.block_m * self.block_n * (2 if self.slices == 1 else 4 * self.slices)
        return max(self.stages * self.slot_bytes(format), epilogue)
