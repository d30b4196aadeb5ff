"""What the launchers of both kernels share."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.card import Card
from fp4kit.kernels.driver import Launch
from fp4kit.kernels.fragment.settings import Problem
from fp4kit.packed import Packed

# The output's dtype, the bias's if there is one, and whether x has row scales.
Variant = tuple[torch.dtype, torch.dtype | None, bool]


class Launcher(ABC):
    """One problem's launch, with everything that does not depend on the tensors worked out once."""

    def __init__(self, problem: Problem, card: Card, scratch_bytes: int) -> None:
        self._problem, self._card, self._scratch_bytes = problem, card, scratch_bytes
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
            "row_exponents": pointer(torch.uint8),
            "global_scale": pointer(torch.float32),
            "global_scale_stride": Value("i32"),
            "bias": pointer(bias_dtype),
            "out": pointer(out_dtype, aligned=True),
        }

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        device_index = x.get_device()
        variant = out.dtype, None if bias is None else bias.dtype, x_scales is not None
        if (launches := self._launches.get(variant)) is None:
            launches = self._launches[variant] = self._load(variant, device_index)

        k, x_address, (row_stride, column_stride) = self._problem.k, x.data_ptr(), x.stride()
        if column_stride != 1 or row_stride % 16 or row_stride < k or x_address % 16:
            # Asynchronous copies move 16 aligned bytes.
            x = x.clone(memory_format=torch.contiguous_format)
            x_address, row_stride = x.data_ptr(), k

        global_scale, row_exponents = w.global_scale, w.row_exponents
        epilogue = (
            0 if x_scales is None else x_scales.data_ptr(),
            0 if row_exponents is None else row_exponents.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(),
            global_scale is not None and global_scale.numel() > 1,
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
        )
        stream, size = torch._C._cuda_getCurrentRawStream(device_index), self._scratch_bytes
        # From torch's allocator like any tensor, at a fraction of a tensor's host time.
        scratch = size and torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            self._launch(launches, stream, x_address, row_stride, w, epilogue, scratch)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
