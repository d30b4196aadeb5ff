"""Launches the grouped kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels.binary import TENSOR_MAP, Argument, Binary, Value, pointer
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.fragment.grouped.pipeline import grouped_pipeline_kernel
from fp4kit.kernels.fragment.grouped.settings import ElasticTile, GroupedProblem, GroupedTile
from fp4kit.kernels.fragment.grouped.warp import grouped_warp_kernel
from fp4kit.kernels.fragment.launcher import Variant, address_of, aligned
from fp4kit.kernels.fragment.pipeline.launcher import DTYPES, divisor, matrix_of_strips
from fp4kit.kernels.fragment.pipeline.schedule import Divisor
from fp4kit.kernels.fragment.pipeline.tile import BARRIER_BYTES
from fp4kit.kernels.fragment.settings import ceil_div
from fp4kit.kernels.fragment.warp.tile import WarpTile
from fp4kit.kernels.problem import DeviceInfo, max_m_tiles
from fp4kit.kernels.tensor_maps import Matrix, describe_matrix

SHORT = Value("i32")


class GroupedLauncher(ABC):
    """Nothing here depends on the offsets' values, so a graph holds while they change."""

    # The last of the kernel's arguments.
    _sizes: tuple[int, ...]

    def __init__(self, problem: GroupedProblem, gpu: DeviceInfo) -> None:
        self._problem, self._gpu = problem, gpu
        self._launches: dict[Variant, Launch] = {}

    @abstractmethod
    def binary(self, variant: Variant) -> Binary: ...

    @abstractmethod
    def _load(self, binary: Binary, device_index: int) -> Launch: ...

    @abstractmethod
    def _operands(self, x: Tensor, w: Packed) -> tuple[int | bytes, ...]:
        """The first of the kernel's arguments."""

    def _shared_values(self, variant: Variant) -> tuple[Argument, ...]:
        """Those between, which both kernels have."""
        (out_dtype, bias_dtype, has_x_scales), has_global_scale = (
            variant,
            self._problem.format.has_global_scale,
        )
        values = {
            "x_scales": pointer(torch.float32 if has_x_scales else None),
            "row_exponents": pointer(None if has_global_scale else torch.uint8),
            "global_scale": pointer(torch.float32 if has_global_scale else None),
            "expert_stride": SHORT,
            "row_stride": SHORT,
            "bias": pointer(bias_dtype),
            "out": pointer(out_dtype, aligned=True),
            "grouping": ExpertOffsets(pointer(torch.int32), SHORT, SHORT),
            "n": Value("i32", multiple_of_16=self._problem.n % 16 == 0),
        }
        return tuple(values.values())

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor, offsets: Tensor
    ) -> None:
        x, device_index, problem = aligned(x), x.get_device(), self._problem
        variant = out.dtype, None if bias is None else bias.dtype, x_scales is not None
        if (launch := self._launches.get(variant)) is None:
            launch = self._launches[variant] = self._load(self.binary(variant), device_index)
        launch(
            torch._C._cuda_getCurrentRawStream(device_index),
            *self._operands(x, w),
            *(address_of(x_scales), address_of(w.row_exponents), address_of(w.global_scale)),
            *global_scale_strides(w),
            *(address_of(bias), out.data_ptr(), offsets.data_ptr(), problem.experts, problem.m, problem.n),
            *self._sizes,
        )


class GroupedWarpLauncher(GroupedLauncher):
    def __init__(self, tile: WarpTile, problem: GroupedProblem, gpu: DeviceInfo) -> None:
        super().__init__(problem, gpu)
        self._tile, self._sizes = tile, (problem.k,)

    def binary(self, variant: Variant) -> Binary:
        tile, gpu, words = self._tile, self._gpu, pointer(torch.int32, aligned=True)
        operands = pointer(self._problem.dtype, aligned=True), Value("i64", multiple_of_16=True), words, words
        values = (*operands, *self._shared_values(variant), Value("i32", multiple_of_16=True))
        constants, overlap = (self._problem.format, tile, gpu.is_hopper), gpu.is_hopper
        return Binary(
            grouped_warp_kernel, values, constants, gpu.capability, tile.warps, overlap, tile.registers
        )

    def _load(self, binary: Binary, device_index: int) -> Launch:
        tile, gpu, (format, _, m, n, _, experts) = self._tile, self._gpu, self._problem
        blocks = max_m_tiles(m, experts, tile.block_m) * ceil_div(n, tile.block_n)
        # An overlapped launch would pile onto the first multiprocessors to come free.
        share = ceil_div(blocks, gpu.num_sms)
        claim = gpu.shared_memory_to_cap_ctas(share) if gpu.is_hopper and share < tile.resident else 0
        return Launch(binary, device_index, (blocks, 1), max(claim, tile.shared_memory(format)))

    def _operands(self, x: Tensor, w: Packed) -> tuple[int | bytes, ...]:
        return x.data_ptr(), x.stride(0), w.codes.data_ptr(), w.scales.data_ptr()


class GroupedPipelineLauncher(GroupedLauncher):
    def __init__(self, tile: ElasticTile, problem: GroupedProblem, gpu: DeviceInfo) -> None:
        super().__init__(problem, gpu)
        format, _, m, n, k, experts = problem
        self._tile, strips = tile, experts * ceil_div(n, 16)
        self._sizes = tile.steps(k), tile.stages_beside(problem, gpu), *divisor(ceil_div(n, tile.block_n))
        self._x = Matrix(2, (m, k), (tile.grain, 64), is_swizzled=True)
        self._codes, self._scales = (
            matrix_of_strips(size, strips, k, tile) for size in (512, 1024 // format.block_size)
        )

    def binary(self, variant: Variant) -> Binary:
        tile = self._tile
        return Binary(
            grouped_pipeline_kernel,
            (*[TENSOR_MAP] * 3, *self._shared_values(variant), SHORT, SHORT, Divisor(SHORT, Value("i64"))),
            (self._problem.format, DTYPES[self._problem.dtype], tile),
            self._gpu.capability,
            tile.warps,
            overlap=True,
            registers=tile.registers,
            shared_memory_limit=tile.first_slot - BARRIER_BYTES,
        )

    def _load(self, binary: Binary, device_index: int) -> Launch:
        tile, gpu, (_, _, m, n, _, experts) = self._tile, self._gpu, self._problem
        tiles = max_m_tiles(m, experts, tile.block_m) * ceil_div(n, tile.block_n)
        blocks = min(tiles, tile.resident * gpu.num_sms)
        return Launch(binary, device_index, (blocks, 1), gpu.shared_memory_per_cta(tile.resident))

    def _operands(self, x: Tensor, w: Packed) -> tuple[int | bytes, ...]:
        return (
            describe_matrix(x.data_ptr(), self._x, x.stride(0)),
            describe_matrix(w.codes.data_ptr(), self._codes),
            describe_matrix(w.scales.data_ptr(), self._scales),
        )


def launcher_for(tile: GroupedTile, problem: GroupedProblem, gpu: DeviceInfo) -> GroupedLauncher:
    if isinstance(tile, WarpTile):
        return GroupedWarpLauncher(tile, problem, gpu)
    return GroupedPipelineLauncher(tile, problem, gpu)
