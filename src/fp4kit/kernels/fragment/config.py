"""Tiles and configs of the fragment GEMMs. It needs no Triton.

A tile is what a kernel is compiled for. A config adds what is chosen at launch: the grid, and how K is split.
One step of the main loop covers one or more chunks of 64 columns, and fills one stage of shared memory.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fp4kit.core.formats import Format
from fp4kit.kernels.problem import (
    AITER_VALUES,
    NO_FUSION,
    SHUFFLED_FP8,
    VALUES,
    ActFormat,
    DeviceInfo,
    Fusion,
    GemmProblem,
    ceil_div,
)

REGISTERS_PER_SM = 65536
# The lookup tables of `dequant_fp8.py`.
TABLE_BYTES = 4096


class BaseTile(ABC):
    """What the tiles of both kernels share. A stage holds x, codes, any corrections, then scales."""

    # Rows of x, and rows of the weight.
    block_m: int
    block_n: int
    # The weight's layout: "fragment" or "aiter" for FP4, and "portable", which is row-major, for FP8.
    layout: str
    has_corrections: bool
    # Whether x is E4M3, and the weight is dequantised to that for the FP8 tensor cores.
    is_fp8: bool
    fusion: Fusion

    @property
    @abstractmethod
    def chunks_per_step(self) -> int: ...

    @property
    def is_decode(self) -> bool:
        """Whether the warps lie along K, as in the `mma.sync` tiles for small M."""
        return False

    @property
    def is_w8a16(self) -> bool:
        return self.layout == "portable"

    @property
    def strips(self) -> int:
        return self.block_n // 16

    @property
    def strips_per_box(self) -> int:
        """The strips of a tile that are adjacent in the weight."""
        return self.strips // (1 + self.fusion.pairs_halves)

    @property
    def fragments_per_chunk(self) -> int:
        """The MMAs along a chunk. Each takes 32 bytes from a row of x."""
        return 2 if self.is_fp8 else 4

    @property
    def x_bytes(self) -> int:
        return self.chunks_per_step * self.block_m * self.fragments_per_chunk * 32

    @property
    def code_bytes(self) -> int:
        return self.chunks_per_step * self.block_n * (64 if self.is_w8a16 else 32)

    @property
    def corrections_offset(self) -> int:
        return self.x_bytes + self.code_bytes

    @property
    def scales_offset(self) -> int:
        return self.corrections_offset + 2 * self.code_bytes * self.has_corrections

    @property
    def _kind(self) -> str:
        weight = {"fragment": "", "aiter": "aiter ", "portable": "W8A16 "}[self.layout]
        return "residual " * self.has_corrections + weight + "FP8 " * self.is_fp8

    def num_tiles(self, m: int, n: int) -> int:
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n)


# --- The mma.sync kernel

MAX_SPLIT_K = 8


@dataclass(frozen=True)
class MmaTile(BaseTile):
    block_m: int
    block_n: int
    warps: int
    # How many of a CTA's warps lie along K. Each takes one chunk of every step.
    warps_k: int
    stages: int
    # The occupancy that the register limit is set for.
    ctas_per_sm: int
    layout: str = "fragment"
    # Whether x is bf16, and the kernel quantises it to MXFP4 in registers.
    quantizes_x: bool = False
    has_corrections: bool = False
    is_fp8: bool = False
    fusion: Fusion = NO_FUSION

    def __str__(self) -> str:
        kind = "fused-quant " * self.quantizes_x + self._kind
        warps = f"{self.warps} warps" + " along K" * (self.warps_k > 1)
        return f"{kind}mma {self.block_m}x{self.block_n}, {warps}, {self.stages} stages"

    @property
    def act_format(self) -> ActFormat:
        return SHUFFLED_FP8 if self.is_fp8 else VALUES

    @property
    def registers(self) -> int:
        return min(255, REGISTERS_PER_SM // (self.ctas_per_sm * 32 * self.warps) // 8 * 8)

    @property
    def chunks_per_step(self) -> int:
        return self.warps_k

    @property
    def is_decode(self) -> bool:
        return self.warps_k > 1

    @property
    def warp_grid(self) -> tuple[int, int]:
        """Warps along K, and along N."""
        return self.warps_k, self.warps // self.warps_k

    @property
    def allows_split_k(self) -> bool:
        return self.warps_k == 1 and not self.has_corrections

    def scale_vectors(self, format: Format) -> int:
        """Returns the 16-byte vectors of scales for one chunk of a strip. aiter interleaves four such."""
        return 8 if self.layout == "aiter" else 64 // format.block_size

    def stage_bytes(self, format: Format) -> int:
        """Returns a stage's size, rounded up to the 128-byte rows that x's swizzle needs."""
        scale_bytes = self.warps_k * self.strips * self.scale_vectors(format) * 16
        return ceil_div(self.scales_offset + scale_bytes, 128) * 128

    def shared_memory(self, format: Format) -> int:
        # The epilogue reuses the stages, for the warps' fp32 partials or for the 16-bit output.
        epilogue = self.block_m * self.block_n * (2 if self.warps_k == 1 else 4 * self.warps_k)
        return max(self.stages * self.stage_bytes(format) + TABLE_BYTES * self.is_fp8, epilogue)


@dataclass(frozen=True)
class MmaConfig:
    tile: MmaTile
    split_k: int = 1
    # A cap on occupancy, which counts the next launch's CTAs too. None allows all that fit.
    max_ctas_per_sm: int | None = None

    def __str__(self) -> str:
        split = f", split-K {self.split_k}" if self.split_k > 1 else ""
        cap = f", CTAs per SM <= {self.max_ctas_per_sm}" if self.max_ctas_per_sm else ""
        return f"{self.tile}{split}{cap}"


# --- The wgmma kernel

# The accumulator is held, reduced and stored in bands of this many rows of x.
BAND = 16
# CTAs cover this many tiles of x before the next tile of the weight, so both stay in L2.
GROUP_M = 4
PRODUCER_WARPS = 4
# One CTA of four warps of the kernel that quantises x.
ACT_QUANT_REGISTERS = 8192
BARRIER_BYTES = 512
# That leaves half of the barriers' bytes to the grouped kernel, for a work tile beside each stage.
MAX_STAGES = 15
# A wider FP8 tile has no registers for a second accumulator in fp32. See `promotion.py`.
MAX_ROWS_OF_FP32_TOTALS = 192
TALL_BOX_ROWS = 64
# TMA's swizzle repeats every eight rows of 128 bytes.
STAGE_ALIGNMENT = 1024
# One warpgroup's copy of x's row scales, for the widest tile.
X_SCALE_BYTES = 1024


@dataclass(frozen=True)
class WgmmaTile(BaseTile):
    """`gemm_wgmma.py` has the map of shared memory that these sizes describe."""

    block_m: int
    block_n: int
    # The chunks in one step, so the tile's K is 64 times this.
    chunks: int
    # The occupancy that the register limit is set for.
    ctas_per_sm: int
    layout: str = "fragment"
    has_corrections: bool = False
    is_fp8: bool = False
    # The bands of output that wait in shared memory for TMA to store them. With none, the consumers store.
    staged_bands: int = 0
    fusion: Fusion = NO_FUSION

    # wgmma reads x straight from shared memory, so it cannot be quantised on the way.
    quantizes_x = False

    def __str__(self) -> str:
        return f"{self._kind}wgmma {self.block_m}x{self.block_n}x{64 * self.chunks}"

    @property
    def act_format(self) -> ActFormat:
        return SHUFFLED_FP8 if self.is_fp8 else AITER_VALUES if self.layout == "aiter" else VALUES

    @property
    def chunks_per_step(self) -> int:
        return self.chunks

    @property
    def warps(self) -> int:
        """The consumer warps: one for each strip."""
        return self.strips

    @property
    def warp_grid(self) -> tuple[int, int]:
        """Consumer warps along K, and along N."""
        return 1, self.warps

    @property
    def bands(self) -> int:
        return self.block_m // BAND

    @property
    def x_boxes(self) -> int:
        """The TMA boxes along K in one step. Each is 128 bytes wide, and feeds four wgmmas."""
        return self.chunks * self.fragments_per_chunk // 4

    @property
    def wgmmas_per_group(self) -> int:
        """The wgmmas in one commit group. Registers hold three groups' A fragments, or two in FP8."""
        return min(self.chunks, 2)

    @property
    def band_bytes(self) -> int:
        return BAND * self.block_n * 4

    @property
    def acc_bytes(self) -> int:
        return self.bands * self.band_bytes

    @property
    def registers(self) -> int:
        """Registers per thread at launch, before `setmaxnreg` moves the producers' to the consumers."""
        available = REGISTERS_PER_SM // self.ctas_per_sm
        if self.leaves_room_for_act_quant and self.ctas_per_sm == 1:
            available -= ACT_QUANT_REGISTERS
        return min(248, available // (32 * (self.warps + PRODUCER_WARPS)) // 8 * 8)

    @property
    def leaves_room_for_act_quant(self) -> bool:
        """Whether the kernel that quantises x fits on an SM beside this one, so that PDL can overlap them."""
        return self.is_fp8 and self.block_m <= 128

    @property
    def producer_registers(self) -> int:
        """Per thread. With 24, the consumers get the 240 that the widest FP8 tiles need."""
        return 24 if self.is_fp8 and self.block_m >= MAX_ROWS_OF_FP32_TOTALS else 32

    @property
    def barriers_offset(self) -> int:
        """Where Triton's scratch ends. It holds the producers' arguments and one 16-bit band."""
        return STAGE_ALIGNMENT - BARRIER_BYTES + self.band_bytes // 2

    @property
    def staging_offset(self) -> int:
        return self.barriers_offset + BARRIER_BYTES

    @property
    def tables_offset(self) -> int:
        return self.staging_offset + self.staged_bands * self.band_bytes // 2

    @property
    def x_scales_offset(self) -> int:
        return self.tables_offset + TABLE_BYTES * self.is_fp8

    @property
    def stages_offset(self) -> int:
        return self.x_scales_offset + X_SCALE_BYTES * (self.warps // 4) * self.is_fp8

    def steps(self, k: int) -> int:
        return ceil_div(k, 64 * self.chunks)

    def scale_bytes(self, format: Format) -> int:
        """Returns the scales' size in a stage. aiter's come four chunks at a time, whatever a step has."""
        if self.is_w8a16:
            return 0
        return self.block_n * 64 * (4 if self.layout == "aiter" else self.chunks) // format.block_size

    def stage_bytes(self, format: Format) -> int:
        return ceil_div(self.scales_offset + self.scale_bytes(format), STAGE_ALIGNMENT) * STAGE_ALIGNMENT

    def stages(self, format: Format, shared_memory: int) -> int:
        return min(MAX_STAGES, (shared_memory - self.stages_offset) // self.stage_bytes(format))

    def fits_cluster_partials(self, cluster_size: int, shared_memory: int) -> bool:
        """Whether the partials that a CTA receives from its cluster fit where its stages were."""
        received = cluster_size * ceil_div(self.bands, cluster_size) * self.band_bytes
        return self.stages_offset + received <= shared_memory


@dataclass(frozen=True)
class WgmmaConfig:
    tile: WgmmaTile
    num_ctas: int
    # What each CTA requests, and fills with stages.
    shared_memory: int
    # The tiles whose K is split between CTAs. With clusters that is every tile, one to a cluster.
    split_tiles: int = 0
    cluster_size: int = 1

    @property
    def is_stream_k(self) -> bool:
        return self.split_tiles > 0 and self.cluster_size == 1

    def __str__(self) -> str:
        text = f"{self.tile}, {self.num_ctas} CTAs of {self.shared_memory >> 10} KB"
        if self.cluster_size > 1:
            return f"{text}, split-K in clusters of {self.cluster_size}"
        return f"{text}, stream-K over {self.split_tiles} tiles" if self.split_tiles else text


@dataclass(frozen=True)
class GroupedWgmmaTile(WgmmaTile):
    """A tile whose main loop is also compiled for smaller M, since experts seldom fill whole tiles."""

    narrower: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self._kind}wgmma {'/'.join(map(str, self.widths))}x{self.block_n}x{64 * self.chunks}"

    @property
    def widths(self) -> tuple[int, ...]:
        return *self.narrower, self.block_m

    @property
    def box_rows(self) -> int:
        """The rows of x in one TMA copy. An expert's rows are divided among its tiles in such units."""
        return math.gcd(*self.widths)

    @property
    def has_tall_boxes(self) -> bool:
        """Whether x also comes in boxes of `TALL_BOX_ROWS`, as one thread issues small ones too slowly."""
        return self.block_m > TALL_BOX_ROWS

    @property
    def wgmmas_per_group(self) -> int:
        """ptxas gives each width its own registers for two groups, and serialises wgmmas if they run out."""
        return 1 if self.narrower else super().wgmmas_per_group

    def stages_for(self, problem: GemmProblem, gpu: DeviceInfo) -> int:
        """Returns the stages that fit beside the scheduler's table of experts."""
        table_bytes = 8 * (problem.num_matrices + 1)
        return self.stages(problem.format, gpu.shared_memory_per_cta(self.ctas_per_sm) - table_bytes)


Tile = MmaTile | WgmmaTile
GroupedTile = MmaTile | GroupedWgmmaTile
Config = MmaConfig | WgmmaConfig
