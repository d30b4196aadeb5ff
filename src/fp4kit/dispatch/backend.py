"""`Backend`, the interface to one set of kernels on one device, and `Plan`, its answer for one GEMM."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import checks
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.layouts import PORTABLE, Layout
from fp4kit.core.packed import ExactDtype, Packed, as_matrices, row_scales, scan_scales
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.problem import DeviceInfo, Fusion, GemmProblem, ceil_div

# Values of M share a plan if they round up to the same leading bits. A range is then at most a sixteenth of
# M wide, which bounds what the shared config can lose, and up to 512 rows it never spans the edge of a tile.
RANGE_BITS = 5


@dataclass(frozen=True)
class Explanation:
    """Which backend and kernel a GEMM would run on, and why."""

    backend: str
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


class Plan(NamedTuple):
    """The kernels for a `GemmProblem`, at its M or any smaller. GPU kernels compile when it first runs."""

    explanation: Explanation
    # A `GemmFn`. For a grouped GEMM it also takes the offsets.
    run: Callable[..., None]
    # For a grouped GEMM, this writes x's gradient. It takes dy, the weight, dx and the offsets.
    run_backward: Any = None
    # Whether this is a slow path, about which the user is warned.
    is_fallback: bool = False
    # Whether the config is from the tuning file.
    is_tuned: bool = False
    # Whether `run` takes contiguous x and output of any rank above 1, which saves two views.
    takes_any_rank: bool = False
    # What these kernels need of the weight's scales.
    exact_dtype: ExactDtype = ExactDtype.UNKNOWN
    # Whether x is FP8 and an FP4 weight is rounded to match, as in `reference.round_weight_to_fp8`.
    rounds_weight: bool = False
    # Returns `run` with a `Fusion` in its epilogue, or None if these kernels cannot take that one.
    fuse: Callable[[Fusion], Callable[..., None] | None] | None = None

    def described(self, **changes: str) -> Plan:
        """Returns the plan with some fields of its explanation changed."""
        return self._replace(explanation=replace(self.explanation, **changes))


class SelfTestCase(NamedTuple):
    """How to compare one kernel with its reference."""

    # Takes the kernel's arguments.
    reference: Callable[..., Any]
    # Takes a `RandomTensors` and a call's arguments, and returns the arguments to test with.
    make_inputs: Callable[..., Sequence[Any]]
    # The positions of the arguments that the kernel writes.
    outputs: tuple[int, ...] = ()
    # The positions of the arguments of which the reference gets only the first rows.
    sampled: tuple[int, ...] = ()
    # If the results are choices that near ties can tip: from the arguments, the fraction that may differ.
    ties: Callable[..., float] = lambda *arguments: 0.0
    # The relative error that the kernel's arithmetic adds to the rounding of its results.
    own_error: float = 0.0


def quantizing_first(gemm: Callable[..., None], problem: GemmProblem, kernels: Any) -> Callable[..., None]:
    """Returns a dense or grouped GEMM after any conversion of x, by `act_quant` or `torch_tiles`."""
    act_quant = problem.act_quant
    if problem.x_is_packed:
        return lambda x, _, *rest: gemm(*kernels.unpack_activations(x), *rest)
    if act_quant.changes_x:
        return lambda x, scale, *rest: gemm(*kernels.quantize_activations(x, act_quant, scale), *rest)
    return gemm


def x_prefix(problem: GemmProblem) -> str:
    """Returns the start of a plan's description, if x is converted before the GEMM."""
    if problem.x_is_packed:
        return "unpack x, then "
    return f"{problem.act_quant}, then " if problem.act_quant.changes_x else ""


def _has_data(packed: Packed) -> bool:
    return math.prod(packed.shape) > 0 and packed.device.type != "meta"


@dataclass(frozen=True, eq=False)
class Backend(ABC):
    """One set of kernels on one device. `select.get_backend` returns a device's fastest."""

    name: ClassVar[str]

    device: torch.device
    # Why the device has this backend.
    reason: str
    # None where Triton is not used.
    gpu: DeviceInfo | None
    # Whether the test suite has been run on this architecture with this Triton. If not, kernels self-test.
    is_tested: bool = False
    # Whether the user has ruled out the kernels that are written for particular hardware.
    is_forced: bool = False
    # How weights are stored on the device. A fallback reads the same layout in place.
    layout: Layout = PORTABLE

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Makes the device current, since Triton launches there wherever its arguments are."""
        is_other = self.device.type == "cuda" and self.device.index != torch._C._cuda_getDevice()
        return torch.cuda.device(self.device) if is_other else contextlib.nullcontext()

    # GEMMs

    @property
    def fallback(self) -> Backend | None:
        """The backend that takes the problems which this one does not support, or has failed on."""
        return None

    def unsupported_reason(self, problem: GemmProblem) -> str | None:
        """Returns why this backend cannot run the problem, or None if it can."""
        return None

    def range_end(self, m: int) -> int:
        """Returns the largest M that shares a plan with `m`. The plan is made for that M."""
        step = 1 << max(0, m.bit_length() - RANGE_BITS)
        return ceil_div(m, step) * step

    @abstractmethod
    def plan(self, problem: GemmProblem) -> Plan:
        """Returns the kernels for a dense or grouped problem that this backend supports."""

    def plan_fp8(self, problem: GemmProblem) -> Plan | None:
        """Returns a plan for "fp8" or "auto" activations on the FP8 tensor cores, if they are faster."""
        return None

    def test_cases(self, problem: GemmProblem, rounds_weight: bool) -> dict[str, SelfTestCase]:
        """Returns the self-tests of the problem's plan, by the field of `Plan` that each tests."""
        return {}

    def _explain(self, kernel: str) -> Explanation:
        return Explanation(self.name, kernel, self.reason)

    # Converters

    @property
    def _converters(self) -> Any:
        """The kernels behind the methods below, under the names that `torch_tiles` gives them."""
        return torch_tiles

    def matrix_amax(self, x: Tensor, rotation: int | None) -> Tensor:
        """Returns the largest finite magnitude in each matrix of x [matrices, N, K], after the rotation."""
        with self.current():
            return self._converters.matrix_amax(x, rotation)

    def quantize(
        self,
        x: Tensor,
        format: Format,
        rule: str,
        global_scale: Tensor | None,
        rotation: int | None,
        layout: Layout,
    ) -> Packed:
        """Quantises x into a layout, without a sync. Before use as a weight, the result needs `scan`."""
        shape = tuple(x.shape)
        matrices = x.reshape(as_matrices(shape))
        packed = Packed.empty(format, layout, shape, global_scale, x.device, rotation)
        with self.current():
            if format.has_global_scale and global_scale is None:
                if _has_data(packed):
                    amax = self._converters.matrix_amax(matrices, rotation)
                else:
                    amax = x.new_zeros(len(matrices), dtype=torch.float32)
                per_matrix = (*shape[:-2], 1, 1) if len(shape) > 2 else ()
                packed.global_scale = reference.global_scale_for(amax, rule).view(per_matrix)
            if _has_data(packed):
                self._converters.quantize(matrices, packed, rule)
        return packed

    def scan(self, packed: Packed) -> Packed:
        """Checks the global scale, and fills in `row_exponents` and `exact_dtype`, with one sync."""
        if not _has_data(packed):
            return packed
        on_device: dict[str, Tensor] = {}
        if packed.global_scale is not None:
            on_device["min"], on_device["max"] = packed.global_scale.aminmax()
        if packed.layout is not PORTABLE:
            with self.current():
                ranges = self._converters.scale_ranges(packed)
                packed.row_exponents, on_device["exact_dtype"] = scan_scales(
                    packed.format, packed.layout, *ranges
                )
        # A CUDA graph cannot sync. What is quantised inside one is x, whose `exact_dtype` is not needed.
        if not on_device or (packed.codes.is_cuda and torch.cuda.is_current_stream_capturing()):
            return packed

        on_host = torch.stack([value.float() for value in on_device.values()]).tolist()
        values = dict(zip(on_device, on_host, strict=True))
        packed.exact_dtype = ExactDtype(int(values.pop("exact_dtype", ExactDtype.UNKNOWN)))
        checks.positive_global_scales(values.values())
        return packed

    def repack(self, packed: Packed, layout: Layout) -> Packed:
        """Returns the same codes and scales in a layout. If that is a new one, `scan`'s findings are lost."""
        if packed.layout is layout:
            return packed
        out = Packed.empty(
            packed.format, layout, packed.shape, packed.global_scale, packed.device, packed.rotation
        )
        if _has_data(packed):
            with self.current():
                self._converters.repack(packed, out)
            torch_tiles.repack_corrections(packed, out)
        return out

    def repack_into(self, out: Packed, packed: Packed) -> None:
        """Does `repack`'s work in memory that holds anything."""
        for part in (out.codes, out.scales) if out.layout.needs_zeroing else ():
            part.zero_()
        with self.current():
            self._converters.repack(packed, out)

    def dequantize(self, packed: Packed, dtype: torch.dtype, columns: slice) -> Tensor:
        """Returns the values of a band of columns, which must start at a multiple of 128."""
        matrices, n, k = as_matrices(packed.shape)
        first, stop, _ = columns.indices(k)
        out = torch.empty((*packed.shape[:-1], stop - first), dtype=dtype, device=packed.device)
        if _has_data(packed):
            converters = torch_tiles if packed.format.is_fp8 else self._converters
            with self.current():
                converters.dequantize(packed, out.view(matrices, n, stop - first), first)
        return out

    def expand(self, w: Packed, dtype: torch.dtype) -> Tensor:
        """Returns the values of a whole matrix, for its backward pass."""
        if w.format.is_fp8 and self.gpu:
            # One kernel, where `dequantize` makes several passes in torch.
            return self.gather_rows(w, torch.arange(w.shape[0], device=self.device), dtype)
        return self.dequantize(w, dtype, slice(None))

    def gather_rows(self, w: Packed, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the values of the rows of w [N, K] at `indices`, as an embedding does."""
        out = indices.new_empty((*indices.shape, w.shape[1]), dtype=dtype)
        if out.numel():
            with self.current():
                self._converters.gather_rows(w, indices.flatten().contiguous(), out.view(-1, w.shape[1]))
        return out

    def quantize_activations(
        self, x: Tensor, act_quant: ActQuant, input_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Rotates and quantises x [M, K], on the current device. Returns the values and any row scales."""
        return self._converters.quantize_activations(x, act_quant, input_scale)

    def fake_quantize(
        self, x: Tensor, format: Format, rule: str, global_scale: Tensor | None, rotation: int | None
    ) -> tuple[Tensor, Tensor]:
        """Returns x quantised and dequantised, and uint8 [..., K/8] with a bit set for each clipped value."""
        shape = tuple(x.shape)
        out, clipped = x.new_empty(shape), x.new_empty((*shape[:-1], shape[-1] // 8), dtype=torch.uint8)
        if x.numel():
            matrices, n, k = as_matrices(shape)
            scales = row_scales(global_scale, shape)
            outputs = (out.view(matrices, n, k), clipped.view(matrices, n, k // 8))
            with self.current():
                self._converters.fake_quantize(
                    x.reshape(matrices, n, k), format, rule, scales, rotation, *outputs
                )
        return out, clipped

    def drop_clipped(self, dy: Tensor, clipped: Tensor, rotation: int | None) -> Tensor:
        """Returns `fake_quantize`'s gradient: dy, zeroed along the clipped values."""
        out, k = dy.new_empty(dy.shape), dy.shape[-1]
        if dy.numel():
            with self.current():
                self._converters.drop_clipped(
                    dy.reshape(1, -1, k), clipped.reshape(1, -1, k // 8), rotation, out.view(1, -1, k)
                )
        return out
