"""The base of the fragment launchers, dense and grouped, and the launch that quantises x before a GEMM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels.act_quant import act_quant_kernel
from fp4kit.kernels.fragment.config import Tile
from fp4kit.kernels.problem import FEW_ROWS, ActFormat, ActQuantConfig, DeviceInfo, GemmProblem
from fp4kit.kernels.runtime import (
    I32,
    I32_X16,
    I64_X16,
    KernelSpec,
    Launch,
    address_of,
    allocate,
    free,
    pointer,
)

# What a call's tensors add to the tile in selecting a binary: the output's dtype, the bias's, and whether
# x has row scales.
Variant = tuple[torch.dtype, torch.dtype | None, bool]
# Codes, scales or corrections in the fragment layout.
WORDS = pointer(torch.int32, aligned=True)


def aligned(x: Tensor) -> Tensor:
    """Returns x, or a copy if its rows are not 16-byte aligned, as `cp.async` and TMA need."""
    row_stride, column_stride = x.stride()
    if column_stride != 1 or row_stride % 16 or row_stride < x.shape[1] or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


class Launcher(ABC):
    """Launches a problem at its M or any smaller one. What does not depend on the tensors is computed once.

    A call takes a `GemmFn`'s arguments, the offsets of a grouped GEMM, and by name any arguments of the
    tile's `Fusion`. Contiguous x and its output may have any rank. Nothing here depends on the offsets'
    values, so a CUDA graph stays valid as they change.
    """

    def __init__(self, tile: Tile, problem: GemmProblem, gpu: DeviceInfo, workspace_bytes: int = 0) -> None:
        self.tile, self._problem, self._gpu, self._workspace_bytes = tile, problem, gpu, workspace_bytes
        self._launches: dict[Variant, list[Launch]] = {}
        self._args_by_m: dict[int, dict[str, Any]] = {}

    @abstractmethod
    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        """Returns the kernels that a call launches. None of them depends on M or K."""

    @abstractmethod
    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        """Loads those kernels, and fixes the arguments that do not depend on M."""

    @abstractmethod
    def _args_for(self, m: int) -> dict[str, Any]:
        """Returns the arguments that depend on M, with the GEMM's grid as "ctas"."""

    @abstractmethod
    def _launch(self, launches: list[Launch], stream: int, args: dict[str, Any], w: Packed) -> None:
        """Adds this kernel's own arguments to the common ones, and launches."""

    def _common_params(self, variant: Variant) -> dict[str, Any]:
        """Returns the types of the arguments that every fragment GEMM takes."""
        out_dtype, bias_dtype, has_x_scales = variant
        return {
            "x_scales_ptr": pointer(torch.float32 if has_x_scales else None),
            "row_exponents_ptr": pointer(torch.uint8 if self.tile.layout == "fragment" else None),
            "global_scale_ptr": pointer(torch.float32),
            "global_scale_stride": I32,
            "bias_ptr": pointer(bias_dtype),
            "out_ptr": pointer(out_dtype, aligned=True),
            "m": I32,
            "n": I32_X16 if self._problem.n % 16 == 0 else I32,
            "FORMAT": self._problem.format,
            "TILE": self.tile,
        }

    def __call__(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
        fused: dict[str, Any] | None = None,
    ) -> None:
        device_index, address, stride = x.get_device(), x.data_ptr(), self._problem.k
        m = x.numel() // stride
        if address % 16 or not x.is_contiguous():
            x = aligned(x.view(-1, stride))
            address, stride = x.data_ptr(), x.stride(0)
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        self.run(device_index, stream, m, address, stride, address_of(x_scales), w, bias, out, offsets, fused)

    def run(
        self,
        device_index: int,
        stream: int,
        m: int,
        x: int,
        x_stride: int,
        x_scales: int,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
        fused: dict[str, Any] | None = None,
    ) -> None:
        """Launches with x and its row scales given by address."""
        variant = out.dtype, None if bias is None else bias.dtype, x_scales != 0
        if (launches := self._launches.get(variant)) is None:
            launches = self._launches[variant] = self._load(variant, device_index)
        if (sizes := self._args_by_m.get(m)) is None:
            sizes = self._args_by_m[m] = self._args_for(m)

        # This runs for every layer of an eager model, so `address_of` is written out.
        row_exponents, corrections = w.row_exponents, w.corrections
        global_scale = w.scales if w.format.is_fp8 else w.global_scale
        scale_stride = 0 if global_scale is None or global_scale.numel() == 1 else global_scale.shape[-1]
        workspace = self._workspace_bytes and allocate(self._workspace_bytes, stream)
        try:
            args = {
                "x_ptr": x,
                "x_stride": x_stride,
                "x_scales_ptr": x_scales,
                "codes_ptr": w.codes.data_ptr(),
                "scales_ptr": w.scales.data_ptr(),
                "corrections_ptr": 0 if corrections is None else corrections.data_ptr(),
                "row_exponents_ptr": 0 if row_exponents is None else row_exponents.data_ptr(),
                "global_scale_ptr": 0 if global_scale is None else global_scale.data_ptr(),
                "global_scale_stride": scale_stride,
                "bias_ptr": 0 if bias is None else bias.data_ptr(),
                "out_ptr": out.data_ptr(),
                "offsets_ptr": 0 if offsets is None else offsets.data_ptr(),
                "workspace_ptr": workspace,
                **sizes,
            }
            self._launch(launches, stream, args | fused if fused else args, w)
        finally:
            if workspace:
                free(workspace)


# --- Quantising x first

# With PDL, a small grid piles onto the first SMs to come free, so it caps each SM at this many warps.
# A lower cap would take so much shared memory that the GEMM could not start beside it.
MAX_WARPS_PER_SM = 32


def _shared_memory_to_spread(m: int, ctas: int, warps: int, gpu: DeviceInfo) -> int:
    is_small = (
        m <= FEW_ROWS and warps < MAX_WARPS_PER_SM and 2 * ctas * warps <= MAX_WARPS_PER_SM * gpu.num_sms
    )
    return gpu.shared_memory_to_cap_ctas(MAX_WARPS_PER_SM // warps) if gpu.has_pdl and is_small else 0


class ActQuantLauncher:
    """Launches `act_quant_kernel` through the driver and with PDL, as the GEMM after it is."""

    def __init__(self, problem: GemmProblem, act_format: ActFormat, gpu: DeviceInfo) -> None:
        act_quant, m, k = problem.act_quant, problem.m, problem.k
        self._config = config = ActQuantConfig.choose(m, k, act_quant, act_format, gpu.has_clusters)
        params = {
            "x_ptr": pointer(problem.dtype, aligned=True),
            "row_stride": I64_X16,
            "column_stride": None,
            "input_scale_ptr": pointer(torch.float32 if act_quant.has_input_scale else None),
            "input_scale_stride": None,
            "out_ptr": pointer(act_format.dtype(act_quant, problem.dtype), aligned=True),
            "row_scales_ptr": pointer(torch.float32 if act_format.has_row_scales(act_quant) else None),
            "block_scales_ptr": None,
            "overflow_rows_ptr": pointer(torch.uint8 if act_format.can_overflow(act_quant) else None),
            "m": I32,
            "k": I32_X16,
            "splits": I32,
            "QUANT": act_quant.format,
            "ROTATION": act_quant.rotation,
            "OUT_FORMAT": act_format,
            "CONFIG": config,
            "PDL": gpu.has_pdl,
        }
        self.spec = KernelSpec(act_quant_kernel, params, gpu.capability, config.warps, gpu.has_pdl)
        ctas, splits = config.num_ctas(m, k), config.splits(k)
        self._options: dict[str, Any] = {
            "fixed": {"k": k, "splits": splits},
            "shared_memory": _shared_memory_to_spread(m, ctas, config.warps, gpu),
            "cluster_size": splits if config.in_cluster else 1,
        }
        self._launch: Launch | None = None

    def __call__(
        self,
        stream: int,
        x: Tensor,
        input_scale: Tensor | None,
        out: int,
        row_scales: int,
        overflow_rows: int,
    ) -> None:
        """Takes an aligned x, and the outputs by address."""
        if self._launch is None:
            self._launch = Launch(self.spec, x.get_device(), **self._options)
        m, k = x.shape
        args = {
            "m": m,
            "x_ptr": x.data_ptr(),
            "row_stride": x.stride(0),
            "input_scale_ptr": address_of(input_scale),
            "out_ptr": out,
            "row_scales_ptr": row_scales,
            "overflow_rows_ptr": overflow_rows,
        }
        self._launch(stream, self._config.num_ctas(m, k), args)


class ActQuantThenGemm:
    """Rotates and quantises x into a workspace, then launches the dense or grouped GEMM on it."""

    def __init__(self, gemm: Launcher, problem: GemmProblem, gpu: DeviceInfo) -> None:
        act_format, act_quant = gemm.tile.act_format, problem.act_quant
        self._act_quant, self._gemm = ActQuantLauncher(problem, act_format, gpu), gemm
        # The workspace holds the values, then any row scales.
        self._stride = act_format.row_length(problem.k)
        self._row_bytes = self._stride * act_format.dtype(act_quant, problem.dtype).itemsize
        self._scale_bytes = 4 * act_quant.has_row_scales

    def kernel_specs(self, variant: Variant) -> list[KernelSpec]:
        return [self._act_quant.spec, *self._gemm.kernel_specs(variant)]

    def __call__(
        self,
        x: Tensor,
        input_scale: Tensor | None,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        x, m, device_index = aligned(x), x.shape[0], x.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        values = allocate(m * (self._row_bytes + self._scale_bytes), stream)
        row_scales = self._scale_bytes and values + m * self._row_bytes
        try:
            self._act_quant(stream, x, input_scale, values, row_scales, 0)
            self._gemm.run(device_index, stream, m, values, self._stride, row_scales, w, bias, out, offsets)
        finally:
            free(values)
