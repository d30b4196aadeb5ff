"""What is fixed when a pipeline kernel is compiled, and how that lays out its shared memory.

Triton's scratch comes first, then the barriers, then the slots.
"""

from __future__ import annotations

from dataclasses import dataclass

from fp4kit.core.formats import Format
from fp4kit.kernels import problem
from fp4kit.kernels.fragment.geometry import Geometry

# Sums are held, handed over and stored in bands of this many rows of x.
BAND = 16
# Blocks run through this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = 4
PRODUCER_WARPS = 4
PRODUCER_REGISTERS = 32
BARRIER_BYTES = 512
MAX_STAGES = 16
# TMA's swizzle repeats every eight rows of 128 bytes.
ALIGNMENT = 1024


@dataclass(frozen=True)
class PipelineTile(Geometry):
    block_m: int
    block_n: int
    # The chunks of 64 columns in one step.
    chunks: int
    # How many blocks a multiprocessor's registers hold.
    resident: int
    # The weight's: "fragment" or "aiter".
    layout: str = "fragment"
    # Whether the weight has corrections.
    corrects: bool = False

    # x's operand is read from shared memory, so it cannot be rounded on its way.
    rounds_x = False

    def __str__(self) -> str:
        kind = "correcting " * self.corrects + "aiter " * (self.layout == "aiter")
        return f"{kind}wgmma {self.block_m}x{self.block_n}x{64 * self.chunks}"

    @property
    def act_format(self) -> problem.ActFormat:
        return problem.AITER_VALUES if self.layout == "aiter" else problem.VALUES

    @property
    def step_chunks(self) -> int:
        return self.chunks

    @property
    def warps(self) -> int:
        """Those that multiply."""
        return self.strips

    @property
    def warp_grid(self) -> tuple[int, int]:
        return 1, self.warps

    @property
    def bands(self) -> int:
        return self.block_m // BAND

    @property
    def batch(self) -> int:
        """The operands that go to the tensor cores together. Three batches have registers at once."""
        return min(self.chunks, 2)

    @property
    def band_bytes(self) -> int:
        return BAND * self.block_n * 4

    @property
    def sum_bytes(self) -> int:
        return self.bands * self.band_bytes

    @property
    def registers(self) -> int:
        """Each thread's at launch, before the producers give most of theirs up."""
        return min(248, 65536 // (self.resident * 32 * (self.warps + PRODUCER_WARPS)) // 8 * 8)

    @property
    def first_slot(self) -> int:
        """Triton's scratch holds the producers' arguments, and a band of 16-bit output."""
        return ALIGNMENT + self.band_bytes // 2

    def steps(self, k: int) -> int:
        return -(-k // (64 * self.chunks))

    def scale_bytes(self, format: Format) -> int:
        """aiter's scales come four chunks at a time, however few a step has."""
        return self.block_n * 64 * (4 if self.layout == "aiter" else self.chunks) // format.block_size

    def slot_bytes(self, format: Format) -> int:
        return -(-(self.scales_place + self.scale_bytes(format)) // ALIGNMENT) * ALIGNMENT

    def stages(self, format: Format, shared_memory: int) -> int:
        return min(MAX_STAGES, (shared_memory - self.first_slot) // self.slot_bytes(format))

    def has_inbox(self, cluster: int, shared_memory: int) -> bool:
        """Whether what a block of a cluster receives fits in the place of its slots."""
        return self.first_slot + cluster * -(-self.bands // cluster) * self.band_bytes <= shared_memory
