"""The facts about a GPU that launch settings depend on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.activations import NO_ACT_QUANT, ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.layouts import Layout
from fp4kit.core.packed import ExactDtype, Packed

# CUDA keeps this much of a multiprocessor's shared memory for each block, and hands the rest out in units.
RESERVED_BYTES = 1024
ALLOCATION_UNIT = 128


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    # "sm_90" or "gfx950"; "interpreter" stands for Triton's interpreter on the CPU.
    architecture: str
    num_sms: int
    # The most that one block may use, in bytes.
    shared_memory: int

    @classmethod
    def of(cls, device: torch.device) -> DeviceInfo:
        facts: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            architecture, shared = facts.gcnArchName.split(":")[0], facts.shared_memory_per_block
        else:
            architecture, shared = f"sm_{facts.major}{facts.minor}", facts.shared_memory_per_block_optin
        return cls(facts.name, architecture, facts.multi_processor_count, shared)

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, and 0 for anything else."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_pdl(self) -> bool:
        return self.capability == 90

    def max_ctas_per_sm(self, shared_memory: int) -> int:
        """On one multiprocessor, if each claims this many bytes."""
        return (self.shared_memory + RESERVED_BYTES) // (shared_memory + RESERVED_BYTES)

    def shared_memory_per_cta(self, blocks: int) -> int:
        """The most that each of this many blocks on a multiprocessor can claim."""
        share = (self.shared_memory + RESERVED_BYTES) // blocks - RESERVED_BYTES
        return share - share % ALLOCATION_UNIT

    def shared_memory_to_cap_ctas(self, blocks: int) -> int:
        """A claim at which no more than this many blocks fit, and that leaves the rest to other kernels."""
        return self.shared_memory_per_cta(blocks + 1) + RESERVED_BYTES


# Takes x [M, K] as a tensor or packed, any input scale, the weight, the bias and the output [M, N].
# One that takes x as it is has a scale for each row in place of the input scale.
GemmFn = Callable[[Any, Tensor | None, Packed, Tensor | None, Tensor], None]


class Request(NamedTuple):
    # The weight's.
    format: Format
    layout: Layout
    exact_dtype: ExactDtype
    m: int
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    act_quant: ActQuant = NO_ACT_QUANT
    # If x is packed already, its reach. `treatment` then says how it was rounded.
    x_exact_dtype: ExactDtype | None = None

    @property
    def x_is_packed(self) -> bool:
        return self.x_exact_dtype is not None

    @property
    def operand_dtype(self) -> torch.dtype:
        return self.act_quant.result_dtype(self.dtype)


class Route(NamedTuple):
    description: str
    run: GemmFn
    # What it needs of the weight's scales, if that is more than x's dtype does.
    exact_dtype: ExactDtype | None = None


def after_conversion(route: Route, problem: Request, converters: Any) -> Route:
    """Puts whichever converter the request needs ahead of a product that takes x as it is."""
    description, product, _ = route
    act_quant = problem.act_quant
    if problem.x_is_packed:
        return Route(
            f"expand x, then {description}",
            lambda x, _, *rest: product(*converters.unpack_activations(x), *rest),
        )
    if act_quant.changes_x:
        return Route(
            f"{act_quant}, then {description}",
            lambda x, input_scale, *rest: product(
                *converters.quantize_activations(x, act_quant, input_scale), *rest
            ),
        )
    return route


def max_m_tiles(m: int, experts: int, block_m: int) -> int:
    """Of x, however its rows fall to the experts. Each one's last tile may hold a single row."""
    return (m + min(experts, m) * (block_m - 1)) // block_m


@dataclass(frozen=True)
class ActFormat:
    # "values" of 16 or 32 bits, values in "fp8", or FP4 "codes" and their block scales.
    kind: str = "values"
    # Whether a block's columns are in the order that aiter's layout decodes to.
    is_shuffled: bool = False
    # The hardware whose FP4 converts make the codes.
    fp4_cvt: str | None = None

    def dtype(self, act_quant: ActQuant, x_dtype: torch.dtype) -> torch.dtype:
        if self.kind == "fp8":
            # E5M2 has the one mantissa bit that MXFP4 needs, and twice the range of E4M3.
            return torch.float8_e5m2 if act_quant.format == "mxfp4" else torch.float8_e4m3fn
        return torch.uint8 if self.kind == "codes" else act_quant.result_dtype(x_dtype)

    def has_row_scales(self, act_quant: ActQuant) -> bool:
        return act_quant.has_row_scales or self.kind == "fp8"

    def can_overflow(self, act_quant: ActQuant) -> bool:
        """Whether a row can span more than the form holds."""
        return self.kind == "fp8" and act_quant.format == "mxfp4"


VALUES = ActFormat()
FP8 = ActFormat("fp8")
AITER_VALUES = ActFormat(is_shuffled=True)


# Up to this many elements the time is latency, and a thread takes one vector. Past it, it takes more.
FEW_ELEMENTS = 1 << 21
# Fewer rows than this leave most multiprocessors idle, unless clusters share them.
FEW_ROWS = 64
MAX_CLUSTER = 8
# A thread holds at most 32 elements. AMD's blocks have at most 16 warps.
COLUMNS_PER_WARP = 1024
MAX_WARPS, MAX_HOPPER_WARPS = 16, 32
LOOP_COLUMNS = 8192


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


@dataclass(frozen=True)
class ActQuantConfig:
    """A block's tile. Unless it loops over the rest of its rows, other blocks take their other tiles."""

    rows: int
    columns: int
    warps: int
    # Whether those blocks are a cluster, which finds the row's peak together.
    in_cluster: bool = False
    loops: bool = False

    @classmethod
    def choose(
        cls, m: int, k: int, act_quant: ActQuant, act_format: ActFormat, has_clusters: bool
    ) -> ActQuantConfig:
        width, is_small = max(256, _next_power_of_2(k)), m * k <= FEW_ELEMENTS
        needs_peak = act_format.has_row_scales(act_quant) and not act_quant.has_input_scale
        if not needs_peak or width <= 2048:
            columns = min(width, 1024 if is_small and not needs_peak else 2048)
            return cls(1, columns, columns // 256) if is_small else cls(2048 // columns, columns, 4)

        most_warps = MAX_HOPPER_WARPS if has_clusters else MAX_WARPS
        if width > most_warps * COLUMNS_PER_WARP:
            return cls(1, LOOP_COLUMNS, MAX_WARPS, loops=True)
        if width > LOOP_COLUMNS and not is_small and act_quant.rotation is None:
            # Small blocks that read twice, from L2, keep memory busier than large ones that take turns.
            return cls(1, LOOP_COLUMNS, LOOP_COLUMNS // COLUMNS_PER_WARP, loops=True)
        if has_clusters and m <= FEW_ROWS and not act_format.can_overflow(act_quant):
            columns = max(1024, width // MAX_CLUSTER)
            return cls(1, columns, columns // 256, in_cluster=True)
        return cls(1, width, max(width // COLUMNS_PER_WARP, MAX_WARPS if is_small else 0))

    def splits(self, k: int) -> int:
        return 1 if self.loops else -(-k // self.columns)

    def num_ctas(self, m: int, k: int) -> int:
        return -(-m // self.rows) * self.splits(k)


class DenseProblem(NamedTuple):
    dtype: torch.dtype
    m: int
    n: int
    k: int
    # Whether an operand's columns are contiguous, and not its rows.
    a_is_transposed: bool
    b_is_transposed: bool
    reads_c: bool
