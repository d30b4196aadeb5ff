"""Launches the fragment kernels."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from fp4kit.formats import Format
from fp4kit.kernels.binary import Binary, Value, load, pointer
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.epilogue import sum_parts_kernel
from fp4kit.kernels.fragment.kernel import fragment_kernel
from fp4kit.kernels.fragment.settings import SUM_BLOCK, Settings
from fp4kit.kernels.fragment.warpgroup_loop import X_LAYOUT
from fp4kit.packed import Packed

# The output's dtype, the bias's if there is one, and whether x has row scales.
Variant = tuple[torch.dtype, torch.dtype | None, bool]


class _TrustedDescriptor(TensorDescriptor):
    """Skips Triton's checks, which take as long as the launch."""

    def __post_init__(self) -> None:
        pass


class Launcher:
    """One problem's launch, with everything that does not depend on the tensors worked out once."""

    def __init__(
        self, settings: Settings, format: Format, m: int, n: int, k: int, dtype: torch.dtype, card: Card
    ) -> None:
        self._tile, self._format, self._dtype, self._card = settings.tile, format, dtype, card
        self._blocks = -(-m // settings.tile.block_m) * -(-n // settings.tile.block_n)
        chunks = -(-k // 64)
        chunks_per_split = -(-chunks // settings.splits)
        self._splits = -(-chunks // chunks_per_split)
        self._sizes = m, n, k, chunks_per_split
        self._part_size = m * n
        self._loaded: dict[Variant, list[Callable[..., None]]] = {}

    def _x_type(self) -> Value | None:
        if self._tile.nofence != 2:
            return pointer(self._dtype, aligned=True)
        return Value(mangle_type(self._describe(torch.empty(1, 64, dtype=self._dtype, device="meta"))))

    def _describe(self, x: Tensor) -> TensorDescriptor:
        return TensorDescriptor(x, list(x.shape), list(x.stride()), [self._tile.block_m, 64], X_LAYOUT.value)

    def binaries(self, variant: Variant) -> list[Binary]:
        """The product, and after it the sum of its parts if K is split. None depends on M, N or K."""
        out_dtype, bias_dtype, has_x_scales = variant
        whole_vectors, overlap = self._sizes[1] % 16 == 0, self._card.is_hopper and self._tile.overlap
        signature = {
            "x": self._x_type(),
            "x_stride": Value("i64", multiple_of_16=True),
            "x_scales": pointer(torch.float32 if has_x_scales else None),
            "codes": pointer(torch.int32, aligned=True),
            "scales": pointer(torch.int32, aligned=True),
            "row_exponents": pointer(torch.uint8),
            "global_scale": pointer(torch.float32),
            "global_scale_stride": Value("i32"),
            "bias": pointer(bias_dtype),
            "out": pointer(out_dtype, aligned=True),
            "parts": pointer(torch.float32, aligned=True),
            "part_stride": Value("i32", whole_vectors),
            "m": Value("i32"),
            "n": Value("i32", whole_vectors),
            "k": Value("i32", multiple_of_16=True),
            "chunks_per_split": Value("i32"),
        }
        capability = self._card.capability
        product = (*signature.values(), self._format, self._tile, overlap)
        binaries = [Binary(fragment_kernel, product, capability, self._tile.warps, bool(overlap))]
        if self._splits > 1:
            parts, size, out = signature["parts"], signature["part_stride"], signature["out"]
            binaries.append(
                Binary(
                    sum_parts_kernel,
                    (parts, size, Value("i32"), out, size, bool(overlap)),
                    capability,
                    4,
                    bool(overlap),
                )
            )
        return binaries

    def __call__(
        self, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
    ) -> None:
        variant = out.dtype, None if bias is None else bias.dtype, x_scales is not None
        if (launches := self._loaded.get(variant)) is None:
            launches = self._loaded[variant] = [
                load(binary, x.get_device()) for binary in self.binaries(variant)
            ]

        row_stride, column_stride = x.stride()
        if column_stride != 1 or row_stride % 16 or row_stride < self._sizes[2] or x.data_ptr() % 16:
            # Asynchronous copies move 16 aligned bytes.
            x = x.clone(memory_format=torch.contiguous_format)
            row_stride = x.shape[1]

        splits, size = self._splits, self._part_size
        parts = out.new_empty(splits * size, dtype=torch.float32) if splits > 1 else None
        global_scale, row_exponents = w.global_scale, w.row_exponents
        launches[0](
            self._blocks,
            splits,
            _TrustedDescriptor(x, x.shape, (row_stride, 1), None, None) if self._tile.nofence == 2 else x.data_ptr(),
            row_stride,
            None if x_scales is None else x_scales.data_ptr(),
            w.codes.data_ptr(),
            w.scales.data_ptr(),
            0 if row_exponents is None else row_exponents.data_ptr(),
            0 if global_scale is None else global_scale.data_ptr(),
            global_scale is not None and global_scale.numel() > 1,
            None if bias is None else bias.data_ptr(),
            out.data_ptr(),
            0 if parts is None else parts.data_ptr(),
            0 if parts is None else size,
            *self._sizes,
            None,
            None,
            None,
        )
        if parts is not None:
            launches[1](-(-size // SUM_BLOCK), 1, parts.data_ptr(), size, splits, out.data_ptr(), size, None)
