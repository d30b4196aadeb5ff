"""Launches the fragment kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from fp4kit.formats import Format
from fp4kit.kernels.binary import Binary, Value, pointer
from fp4kit.kernels.card import Card
from fp4kit.kernels.driver import Launch, describe_matrix
from fp4kit.kernels.fragment.epilogue import sum_parts_kernel
from fp4kit.kernels.fragment.kernel import fragment_kernel
from fp4kit.kernels.fragment.settings import Settings
from fp4kit.kernels.fragment.tile import SUM_BLOCK
from fp4kit.kernels.fragment.warpgroup_loop import X_LAYOUT
from fp4kit.packed import Packed

# The output's dtype, the bias's if there is one, and whether x has row scales.
Variant = tuple[torch.dtype, torch.dtype | None, bool]


class Launcher:
    """One problem's launch, with everything that does not depend on the tensors worked out once."""

    def __init__(
        self, settings: Settings, format: Format, m: int, n: int, k: int, dtype: torch.dtype, card: Card
    ) -> None:
        self._tile, self._format, self._dtype, self._card = settings.tile, format, dtype, card
        chunks = -(-k // 64)
        chunks_per_split = -(-chunks // settings.splits)
        self._splits = -(-chunks // chunks_per_split)
        self._sizes = m, n, k, chunks_per_split
        self._shared_memory = settings.shared_memory
        self._launches: dict[Variant, list[Launch]] = {}

    def _x_value(self) -> Value | None:
        if not self._tile.uses_wgmma:
            return pointer(self._dtype, aligned=True)
        x = torch.empty(1, 64, dtype=self._dtype, device="meta")
        return Value(mangle_type(TensorDescriptor.from_tensor(x, [self._tile.block_m, 64], X_LAYOUT.value)))

    def binaries(self, variant: Variant) -> list[Binary]:
        """The product, and after it the sum of its parts if K is split. None depends on M or K."""
        out_dtype, bias_dtype, has_x_scales = variant
        out, parts = pointer(out_dtype, aligned=True), pointer(torch.float32, aligned=True)
        multiple_of_n = Value("i32", multiple_of_16=self._sizes[1] % 16 == 0)
        values = {
            "x": self._x_value(),
            "x_stride": Value("i64", multiple_of_16=True),
            "x_scales": pointer(torch.float32 if has_x_scales else None),
            "codes": pointer(torch.int32, aligned=True),
            "scales": pointer(torch.int32, aligned=True),
            "row_exponents": pointer(torch.uint8),
            "global_scale": pointer(torch.float32),
            "global_scale_stride": Value("i32"),
            "bias": pointer(bias_dtype),
            "out": out,
            "parts": parts,
            "part_stride": multiple_of_n,
            "m": Value("i32"),
            "n": multiple_of_n,
            "k": Value("i32", multiple_of_16=True),
            "chunks_per_split": Value("i32"),
        }
        tile, capability, overlap = self._tile, self._card.capability, self._card.is_hopper
        product_values, constants = tuple(values.values()), (self._format, tile, overlap)
        binaries = [
            Binary(
                fragment_kernel, product_values, constants, capability, tile.warps, overlap, tile.registers
            )
        ]
        if self._splits > 1:
            sum_values = parts, Value("i32"), out, multiple_of_n
            binaries.append(Binary(sum_parts_kernel, sum_values, (overlap,), capability, 4, overlap))
        return binaries

    def _load(self, variant: Variant, device_index: int) -> list[Launch]:
        m, n, _, _ = self._sizes
        product, *sums = self.binaries(variant)
        return [
            Launch(product, device_index, (self._tile.blocks(m, n), self._splits), self._shared_memory),
            *(Launch(binary, device_index, (-(-m * n // SUM_BLOCK), 1)) for binary in sums),
        ]

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        device_index = x.get_device()
        variant = out.dtype, None if bias is None else bias.dtype, x_scales is not None
        if (launches := self._launches.get(variant)) is None:
            launches = self._launches[variant] = self._load(variant, device_index)

        m, n, k, chunks_per_split = self._sizes
        x_address, (row_stride, column_stride) = x.data_ptr(), x.stride()
        if column_stride != 1 or row_stride % 16 or row_stride < k or x_address % 16:
            # Asynchronous copies move 16 aligned bytes.
            x = x.clone(memory_format=torch.contiguous_format)
            x_address, row_stride = x.data_ptr(), k

        x_parameters = (
            describe_matrix(x_address, m, k, row_stride, self._tile.block_m)
            if self._tile.uses_wgmma
            else (x_address,)
        )
        global_scale, row_exponents, out_address = w.global_scale, w.row_exponents, out.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        # From torch's allocator like any tensor, at a fraction of a tensor's host time.
        part_size = m * n if self._splits > 1 else 0
        parts = part_size and torch._C._cuda_cudaCachingAllocator_raw_alloc(
            self._splits * part_size * 4, stream
        )
        try:
            launches[0](
                stream,
                *x_parameters,
                row_stride,
                0 if x_scales is None else x_scales.data_ptr(),
                w.codes.data_ptr(),
                w.scales.data_ptr(),
                0 if row_exponents is None else row_exponents.data_ptr(),
                0 if global_scale is None else global_scale.data_ptr(),
                global_scale is not None and global_scale.numel() > 1,
                0 if bias is None else bias.data_ptr(),
                out_address,
                parts,
                part_size,
                m,
                n,
                k,
                chunks_per_split,
            )
            if parts:
                launches[1](stream, parts, self._splits, out_address, part_size)
        finally:
            if parts:
                torch._C._cuda_cudaCachingAllocator_raw_delete(parts)
