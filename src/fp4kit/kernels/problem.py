"""What the choice of a kernel depends on: the GPU, the GEMM, and the format of x. It needs no Triton."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.activations import NO_ACT_QUANT, ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.layouts import PORTABLE, Layout
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.reference.experts import Gating

# CUDA reserves this much of an SM's shared memory for each CTA, and allocates the rest in units.
RESERVED_BYTES = 1024
ALLOCATION_UNIT = 128


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class DeviceInfo:
    """The properties of a GPU that configs depend on."""

    name: str
    # Such as "sm_90" or "gfx950". "interpreter" stands for Triton's interpreter on the CPU.
    architecture: str
    num_sms: int
    # The most that one CTA can use, in bytes.
    shared_memory: int

    @classmethod
    def of(cls, device: torch.device) -> DeviceInfo:
        props: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            architecture, shared = props.gcnArchName.split(":")[0], props.shared_memory_per_block
        else:
            architecture, shared = f"sm_{props.major}{props.minor}", props.shared_memory_per_block_optin
        return cls(props.name, architecture, props.multi_processor_count, shared)

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, or 0 for any other vendor."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_pdl(self) -> bool:
        """Whether to use programmatic dependent launch. Blackwell has it too, but is untested."""
        return self.capability == 90

    @property
    def has_clusters(self) -> bool:
        """Whether to use thread block clusters. Blackwell has them too, but is untested."""
        return self.capability == 90

    def max_ctas_per_sm(self, shared_memory: int) -> int:
        """Returns how many CTAs fit on an SM if each uses this much shared memory."""
        return (self.shared_memory + RESERVED_BYTES) // (shared_memory + RESERVED_BYTES)

    def shared_memory_per_cta(self, ctas_per_sm: int) -> int:
        """Returns the most shared memory that each of this many CTAs on an SM can use."""
        share = (self.shared_memory + RESERVED_BYTES) // ctas_per_sm - RESERVED_BYTES
        return share - share % ALLOCATION_UNIT

    def shared_memory_to_cap_ctas(self, ctas_per_sm: int) -> int:
        """Returns a small request for shared memory at which at most this many CTAs fit on an SM.

        With PDL, CTAs pile onto the first SMs to come free. Capping the occupancy spreads them out.
        """
        return self.shared_memory_per_cta(ctas_per_sm + 1) + RESERVED_BYTES


class GemmProblem(NamedTuple):
    """A GEMM of x [m, k] and a packed weight [n, k], or a grouped GEMM with a weight [experts, n, k].

    The cost model reads only the format and the sizes, so the other fields have defaults.
    """

    # The weight's format, and x's dtype.
    format: Format
    dtype: torch.dtype
    m: int
    n: int
    k: int
    experts: int | None = None
    layout: Layout = PORTABLE
    exact_dtype: ExactDtype = ExactDtype.UNKNOWN
    out_dtype: torch.dtype = torch.bfloat16
    bias_dtype: torch.dtype | None = None
    act_quant: ActQuant = NO_ACT_QUANT
    # Set if x is already quantised. `act_quant` then gives its format.
    x_exact_dtype: ExactDtype | None = None

    @property
    def x_is_packed(self) -> bool:
        return self.x_exact_dtype is not None

    @property
    def is_w4a8(self) -> bool:
        return self.act_quant.format == "fp8"

    @property
    def operand_dtype(self) -> torch.dtype:
        """x's dtype after any rotation and quantisation."""
        return self.act_quant.result_dtype(self.dtype)

    @property
    def num_matrices(self) -> int:
        return self.experts or 1

    def as_w4a8(self) -> GemmProblem:
        return self._replace(act_quant=self.act_quant._replace(format="fp8"))


# Runs a GEMM, given x [M, K] as a tensor or packed, x's scales, the weight, the bias and the output [M, N].
# If the function quantises x, the scales are a static input scale. Otherwise there is one for each row.
GemmFn = Callable[[Any, Tensor | None, Packed, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class Fusion:
    """The work of a decoder that a GEMM takes over from the launches around it."""

    # The output is the gated activation of the weight's gate and up rows, and so is half as wide.
    gating: Gating | None = None
    # The output is added to the residual stream, as in `reference.decode.start_norm`.
    starts_norm: bool = False
    # Each output row is divided by its input's RMS, as in `reference.decode.finish_norm`.
    finishes_norm: bool = False
    # The weight is loaded with L2's evict-first policy, so that it does not flush what other kernels reuse.
    # The heuristics set it wherever a weight is read once.
    streams_weight: bool = False

    @property
    def is_gated(self) -> bool:
        return self.gating is not None

    @property
    def pairs_halves(self) -> bool:
        """Whether a tile takes half of its rows from the gate's half of the weight, and half from up's."""
        return self.gating is not None and not self.gating.is_interleaved


NO_FUSION = Fusion()


class DenseProblem(NamedTuple):
    """A 16-bit GEMM, `alpha * a @ b + beta * c`."""

    dtype: torch.dtype
    m: int
    n: int
    k: int
    # Whether the operand is column-major.
    a_is_transposed: bool
    b_is_transposed: bool
    reads_c: bool


def max_m_tiles(m: int, experts: int, block_m: int) -> int:
    """Returns the most tiles of x that any offsets can give. An expert's last tile may hold one row."""
    return (m + min(experts, m) * (block_m - 1)) // block_m


# --- Activation quantisation


@dataclass(frozen=True)
class ActFormat:
    """How x is stored for a GEMM, after rotation and quantisation."""

    # "values" of 16 or 32 bits, "fp8" values, or FP4 "codes" with block scales.
    kind: str = "values"
    # Whether the columns are in the order to which the weight dequantises: aiter's layout for "values", and
    # the fragment layout for "fp8", whose rows are then padded with zeros to a multiple of 64.
    is_shuffled: bool = False
    # Whose FP4 `cvt` instructions make the codes. None converts in software.
    fp4_cvt: str | None = None

    def dtype(self, act_quant: ActQuant, x_dtype: torch.dtype) -> torch.dtype:
        if self.kind == "fp8":
            # E5M2 has the one mantissa bit that MXFP4 needs, and twice the range of E4M3.
            return torch.float8_e5m2 if act_quant.format == "mxfp4" else torch.float8_e4m3fn
        return torch.uint8 if self.kind == "codes" else act_quant.result_dtype(x_dtype)

    def row_length(self, k: int) -> int:
        return ceil_div(k, 64) * 64 if self.kind == "fp8" and self.is_shuffled else k

    def has_row_scales(self, act_quant: ActQuant) -> bool:
        return act_quant.has_row_scales or self.kind == "fp8"

    def can_overflow(self, act_quant: ActQuant) -> bool:
        """Whether a row's block scales can span a wider range than this format holds."""
        return self.kind == "fp8" and act_quant.format == "mxfp4"


VALUES = ActFormat()
FP8 = ActFormat("fp8")
SHUFFLED_FP8 = ActFormat("fp8", is_shuffled=True)
AITER_VALUES = ActFormat(is_shuffled=True)

# Up to this many elements the kernel is latency-bound, and each thread takes one vector.
FEW_ELEMENTS = 1 << 21
# With one CTA per row, this few rows leave most SMs idle, so a cluster shares each row.
FEW_ROWS = 64
ONE_WAVE_ROWS = 384
MAX_CLUSTER_SIZE = 8
# A thread holds at most 32 elements. AMD's workgroups have at most 16 warps.
COLUMNS_PER_WARP = 1024
MAX_WARPS, MAX_HOPPER_WARPS = 16, 32
LOOP_COLUMNS = 8192


@dataclass(frozen=True)
class ActQuantConfig:
    """One CTA's tile of x in the activation quantisation kernel."""

    rows: int
    columns: int
    warps: int
    # Whether the CTAs of a row form a cluster, which reduces the row's amax.
    in_cluster: bool = False
    # Whether one CTA loops over the whole row. Otherwise other CTAs take the row's other tiles.
    loops: bool = False

    @classmethod
    def choose(
        cls, m: int, k: int, act_quant: ActQuant, act_format: ActFormat, has_clusters: bool
    ) -> ActQuantConfig:
        width, is_small = max(256, 1 << (k - 1).bit_length()), m * k <= FEW_ELEMENTS
        needs_amax = act_format.has_row_scales(act_quant) and not act_quant.has_input_scale
        if not needs_amax or width <= 2048:
            columns = min(width, 1024 if is_small and not needs_amax else 2048)
            return cls(1, columns, columns // 256) if is_small else cls(2048 // columns, columns, 4)
        max_warps = MAX_HOPPER_WARPS if has_clusters else MAX_WARPS
        if width > max_warps * COLUMNS_PER_WARP:
            return cls(1, LOOP_COLUMNS, MAX_WARPS, loops=True)
        if act_format == SHUFFLED_FP8 and has_clusters and FEW_ROWS < m <= ONE_WAVE_ROWS:
            # Every row is resident at once, so the time is that of issuing one CTA's instructions.
            columns = width if width <= 2 * LOOP_COLUMNS else width // MAX_CLUSTER_SIZE
            return cls(1, columns, columns // COLUMNS_PER_WARP, in_cluster=columns < width)
        if width > LOOP_COLUMNS and not is_small and act_quant.rotation is None:
            # Small CTAs that read twice, from L2, get more bandwidth than large ones at low occupancy.
            return cls(1, LOOP_COLUMNS, LOOP_COLUMNS // COLUMNS_PER_WARP, loops=True)
        if has_clusters and m <= FEW_ROWS and not act_format.can_overflow(act_quant):
            columns = max(1024, width // MAX_CLUSTER_SIZE)
            return cls(1, columns, columns // 256, in_cluster=True)
        return cls(1, width, max(width // COLUMNS_PER_WARP, MAX_WARPS if is_small else 0))

    def splits(self, k: int) -> int:
        """Returns the number of CTAs along a row."""
        return 1 if self.loops else ceil_div(k, self.columns)

    def num_ctas(self, m: int, k: int) -> int:
        return ceil_div(m, self.rows) * self.splits(k)
