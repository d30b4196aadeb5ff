"""What the launchers of both kernels share."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.settings import Problem
from fp4kit.kernels.problem import DeviceInfo

# The output's dtype, the bias's if there is one, and whether x has row scales.
Variant = tuple[torch.dtype, torch.dtype | None, bool]


def allocate(size: int, stream: int) -> int:
    """From torch's allocator like any tensor, at a fraction of a tensor's host time."""
    return int(torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream))


def free(address: int) -> None:
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(x: Tensor) -> Tensor:
    """Asynchronous copies move 16 aligned bytes."""
    row_stride, column_stride = x.stride()
    if column_stride != 1 or row_stride % 16 or row_stride < x.shape[1] or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


class Launcher(ABC):
    """One problem's launch, with everything that does not depend on the tensors worked out once."""

    takes_any_rank = True

    def __init__(self, problem: Problem, gpu: DeviceInfo, layout: str, scratch_bytes: int) -> None:
        self._problem, self._gpu, self._scratch_bytes = problem, gpu, scratch_bytes
        self._has_row_exponents = layout == "fragment"
        self._launches: dict[Variant, list[Launch]] = {}

    @abstractmethod
    def binaries(self, variant: Variant) -> list[Binary]:
        """The kernels that a call launches. None depends on M or K."""

    @abstractmethod
    def _load(self, variant: Variant, device_index: int) -> list[Launch]: ...

    @abstractmethod
    def _launch(
        self,
        launches: list[Launch],
        stream: int,
        x: int,
        x_stride: int,
        w: Packed,
        epilogue: tuple[int, ...],
        scratch: int,
    ) -> None:
        """Takes addresses, and for `epilogue` the arguments that `_epilogue_values` describes."""

    def _epilogue_values(self, variant: Variant) -> dict[str, Value | None]:
        out_dtype, bias_dtype, has_x_scales = variant
        return {
            "x_scales": pointer(torch.float32 if has_x_scales else None),
            "row_exponents": pointer(torch.uint8 if self._has_row_exponents else None),
            "global_scale": pointer(torch.float32),
            "global_scale_stride": Value("i32"),
            "bias": pointer(bias_dtype),
            "out": pointer(out_dtype, aligned=True),
        }

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        device_index, address, stride = x.get_device(), x.data_ptr(), self._problem.k
        if address % 16 or not x.is_contiguous():
            x = aligned(x.view(-1, stride))
            address, stride = x.data_ptr(), x.stride(0)
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        self.run(device_index, stream, address, stride, address_of(x_scales), w, bias, out)

    def run(
        self,
        device_index: int,
        stream: int,
        x: int,
        x_stride: int,
        x_scales: int,
        w: Packed,
        bias: Tensor | None,
        out: Tensor,
    ) -> None:
        """Takes x and its row scales by address."""
        variant = out.dtype, None if bias is None else bias.dtype, x_scales != 0
        if (launches := self._launches.get(variant)) is None:
            launches = self._launches[variant] = self._load(variant, device_index)

        global_scale, row_exponents = w.global_scale, w.row_exponents
        epilogue = (
            x_scales,
            address_of(row_exponents),
            address_of(global_scale),
            global_scale is not None and global_scale.numel() > 1,
            address_of(bias),
            out.data_ptr(),
        )
        scratch = self._scratch_bytes and allocate(self._scratch_bytes, stream)
        try:
            self._launch(launches, stream, x, x_stride, w, epilogue, scratch)
        finally:
            if scratch:
                free(scratch)
