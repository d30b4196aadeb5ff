"""`Packed`, the raw parts of a quantised tensor as kernels take them, and the range of its scales."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.core.layouts import FRAGMENT, Layout

PARTS = ("codes", "scales", "global_scale", "row_exponents", "corrections")
# Every layout stores each band of this many rows contiguously.
BAND_ROWS = 256


class ExactDtype(enum.IntEnum):
    """The narrowest dtype to which the fast kernels dequantise all of a tensor's weights exactly."""

    # The scales have not been scanned.
    UNKNOWN = -1
    FP32 = 0
    BF16 = 1
    FP16 = 2
    FP8 = 3


@dataclass(slots=True, eq=False)
class Packed:
    """Codes, scales and metadata of a quantised tensor [..., N, K], in one layout."""

    format: Format
    layout: Layout
    shape: tuple[int, ...]
    codes: Tensor
    scales: Tensor
    # fp32: one element, one for each matrix, or one for each row. Only NVFP4 has it.
    global_scale: Tensor | None
    # uint8: each row's largest scale byte among its non-zero blocks. MXFP4 has it in any fast layout,
    # and NVFP4 in the fragment layout.
    row_exponents: Tensor | None = None
    exact_dtype: ExactDtype = ExactDtype.UNKNOWN
    # The codes hold the values after a block Hadamard rotation of this size.
    rotation: int | None = None
    # uint8: an E4M3 byte for each element, if the format has them.
    corrections: Tensor | None = None
    # For whoever keeps something that depends on the values: any object, which `copy_into` resets to None.
    stamp: object = dataclasses.field(default=None, init=False, repr=False)

    @classmethod
    def empty(
        cls,
        format: Format,
        layout: Layout,
        shape: tuple[int, ...],
        global_scale: Tensor | None,
        device: torch.device,
        rotation: int | None = None,
    ) -> Packed:
        allocate = torch.zeros if layout.needs_zeroing else torch.empty
        codes, scales = (
            allocate(storage_shape, dtype=layout.storage_dtype, device=device)
            for storage_shape in layout.storage_shapes(shape, format)
        )
        packed = cls(format, layout, shape, codes, scales, global_scale, rotation=rotation)
        if format.has_corrections:
            packed.corrections = codes.new_empty(layout.corrections.padded(shape), dtype=torch.uint8)
        return packed

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def outer_scale(self) -> Tensor | None:
        """The factor that is constant along K, and so goes in a GEMM's epilogue."""
        return self.global_scale if self.format.block_size else self.scales

    def with_parts(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """Returns a copy with `change` applied to each tensor, largest first."""
        result = dataclasses.replace(self)
        for name, part in sorted(self.tensors.items(), key=lambda item: -item[1].nbytes):
            setattr(result, name, change(part))
        return result

    def band(self, matrix: int, first: int, stop: int) -> Packed:
        """Returns a view of one matrix's rows, from a multiple of `BAND_ROWS` to another or to the end."""
        matrices, _, k = as_matrices(self.shape)
        shape = stop - first, k

        def stored(shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
            return *self.layout.storage_shapes(shape, self.format), self.layout.corrections.padded(shape)

        def cut(part: Any, above: tuple[int, ...], own: tuple[int, ...]) -> Any:
            return (
                None
                if part is None
                else part.view(matrices, -1)[matrix, math.prod(above) :][: math.prod(own)].view(own)
            )

        codes, scales, corrections = map(
            cut, (self.codes, self.scales, self.corrections), stored((first, k)), stored(shape)
        )
        global_scale = row_scales(self.global_scale, self.shape)
        global_scale = None if global_scale is None else global_scale[matrix, first:stop, None].contiguous()
        return Packed(
            self.format,
            self.layout,
            shape,
            codes,
            scales,
            global_scale,
            None,
            self.exact_dtype,
            self.rotation,
            corrections,
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}


def as_matrices(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns a shape as (matrices, N, K). A vector is one row."""
    *batch, n, k = (1, *shape)
    return math.prod(batch), n, k


def global_scale_strides(stack: Packed) -> tuple[int, int]:
    """Returns the outer scale's strides between matrices and between rows, for a stack [matrices, N, K]."""
    if (scale := stack.outer_scale) is None:
        return 0, 0
    *_, matrices, rows, _ = (1, 1, 1, *scale.shape)
    return rows * (matrices > 1), int(rows > 1)


def row_scales(global_scale: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    """Broadcasts a global scale to [matrices, N]."""
    if global_scale is None:
        return None
    return global_scale.expand(*shape[:-1], 1).reshape(as_matrices(shape)[:2])


# --- Which weights the fast kernels decode exactly


# How far apart the scale exponents of one MXFP4 row may be; `kernels/fragment/dequant.py` has the arithmetic.
# In fp16 the row's largest scale becomes 2, and the smallest subnormal is 2^-24.
FP16_EXPONENT_SPREAD = 24
# In E4M3 the largest scale becomes 2^6, so that 6 times it fits, and the smallest subnormal is 2^-9.
FP8_MAX_EXPONENT = 6
FP8_EXPONENT_SPREAD = 14
# In E4M3 an NVFP4 row's scales are raised by this many bits at a time, for as long as the largest fits.
FP8_SHIFT_BITS = 6
# In bf16 a row is shifted only if it has a scale above 2. The limit then keeps its smallest weights, times x,
# from underflowing in fp32.
BF16_UNSHIFTED_BYTE = 128
BF16_EXPONENT_SPREAD = 64


def scan_scales(
    format: Format, layout: Layout, lowest: Tensor, highest: Tensor
) -> tuple[Tensor | None, Tensor]:
    """Returns the row exponents and the tensor's `ExactDtype`, from each row's range of scale bytes."""
    if format.scale_type == "e4m3":
        # Only the FP8 tensor cores need NVFP4's row exponents.
        row_exponents = highest if layout is FRAGMENT and not format.has_corrections else None
        # The bytes above are NaN or negative.
        return row_exponents, (highest.max() <= formats.E4M3_MAX_BYTE) * int(ExactDtype.FP16)
    spread = highest.short() - lowest
    in_bf16 = (highest <= BF16_UNSHIFTED_BYTE) | (spread <= BF16_EXPONENT_SPREAD)
    in_bf16 &= highest <= formats.E8M0_MAX_FINITE_BYTE
    in_fp16 = in_bf16 & (spread <= FP16_EXPONENT_SPREAD)
    in_fp8 = in_bf16 & (spread <= FP8_EXPONENT_SPREAD)
    return highest, torch.stack((in_bf16, in_fp16, in_fp8)).all(1).sum()


def exact_dtype_for(dtype: torch.dtype) -> ExactDtype:
    """Returns the `ExactDtype` that a weight needs for a fast GEMM with x of this 16-bit dtype."""
    return ExactDtype.FP16 if dtype == torch.float16 else ExactDtype.BF16


def inexact_reason(format: Format, exact_dtype: ExactDtype, dtype: torch.dtype) -> str | None:
    """Returns why a fast kernel cannot multiply this weight by x of this dtype, or None if it can."""
    if dtype == torch.float32:
        return "x is float32, and the fast kernels take bfloat16 or float16"
    if exact_dtype == ExactDtype.UNKNOWN:
        return "the weight was packed in a CUDA graph, where its scales could not be checked"
    if exact_dtype == ExactDtype.FP32 and format.scale_type == "e4m3":
        return "the weight has a block scale that is NaN or negative"
    if exact_dtype == ExactDtype.FP32:
        return (
            "the weight has a block scale that is NaN or above 2^125, "
            f"or a row whose scales are more than 2^{BF16_EXPONENT_SPREAD} apart"
        )
    if exact_dtype == ExactDtype.BF16 and dtype == torch.float16:
        return (
            f"a row of the weight has scales more than 2^{FP16_EXPONENT_SPREAD} apart, "
            "which float16 cannot hold (bfloat16 can)"
        )
    return None
