"""Converts to and from the layouts of aiter and of cuBLAS, or quantises straight into them.

Each takes bytes as uint8 or as torch's float4 and float8 dtypes, and returns the dtype that it was given.
Leading dimensions are a stack of matrices.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.core.layouts import AITER_CODES, AITER_SCALES, BLOCKED_SCALES, TILED_LAYOUTS, Tiling
from fp4kit.ops.quantize import check_arguments

__all__ = [
    "Quantized",
    "block_scales",
    "quantize",
    "shuffle_scales",
    "shuffle_weight",
    "unblock_scales",
    "unshuffle_scales",
    "unshuffle_weight",
]
_SCALE_DTYPES = torch.float8_e8m0fnu, torch.float8_e4m3fn


def _matrices(tensor: Tensor, name: str, *float_dtypes: torch.dtype) -> Tensor:
    bytes_ = checks.as_bytes(tensor, name, *float_dtypes)
    if bytes_.dim() < 2:
        raise ValueError(f"{name} must have at least two dimensions, got shape {list(tensor.shape)}")
    return bytes_


def _codes(codes: Tensor) -> Tensor:
    bytes_ = _matrices(codes, "codes", torch.float4_e2m1fn_x2)
    checks.whole_aiter_tiles(bytes_.shape[-2], 2 * bytes_.shape[-1])
    return bytes_


def _untile(tiling: Tiling, scales: Tensor, rows: int, columns: int) -> Tensor:
    bytes_ = checks.as_bytes(scales, "scales", *_SCALE_DTYPES)
    if not all(isinstance(size, int) and size >= 0 for size in (rows, columns)):
        raise ValueError(f"rows and columns must be whole numbers, got {rows!r} and {columns!r}")
    # Libraries shape the same bytes in different ways, so only their number is checked.
    shape = (*bytes_.shape[:-2], rows, columns)
    if bytes_.numel() != math.prod(padded := tiling.padded(shape)):
        raise ValueError(
            f"{rows} rows of {columns} scales are padded to {list(padded)}, got shape {list(scales.shape)}"
        )
    return tiling.untile(bytes_, shape).view(scales.dtype)


def shuffle_weight(codes: Tensor) -> Tensor:
    """Converts row-major codes [N, K/2] to aiter's 16x16 tiles. 16 must divide N, and 64 must divide K."""
    return AITER_CODES.tile(_codes(codes)).view(codes.dtype)


def unshuffle_weight(codes: Tensor) -> Tensor:
    """Undoes `shuffle_weight`."""
    return AITER_CODES.untile(_codes(codes), codes.shape).view(codes.dtype)


def shuffle_scales(scales: Tensor) -> Tensor:
    """Converts row-major scales to aiter's order, zero-padded to multiples of 256 rows and 8 columns."""
    return AITER_SCALES.tile(_matrices(scales, "scales", *_SCALE_DTYPES)).view(scales.dtype)


def unshuffle_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undoes `shuffle_scales`, and drops the padding whatever it holds."""
    return _untile(AITER_SCALES, scales, rows, columns)


def block_scales(scales: Tensor) -> Tensor:
    """Converts row-major scales to cuBLAS's 128x4 tiles, padded with zeros to whole tiles."""
    return BLOCKED_SCALES.tile(_matrices(scales, "scales", *_SCALE_DTYPES)).view(scales.dtype)


def unblock_scales(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Undoes `block_scales`, from any shape of those bytes."""
    return _untile(BLOCKED_SCALES, scales, rows, columns)


class Quantized(NamedTuple):
    """A quantised tensor's parts, in torch's float4 and float8 dtypes. MXFP4 has no global scale."""

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None


def quantize(
    x: Tensor,
    format: str = "nvfp4",
    *,
    layout: str,
    scale_rule: str = "search",
    global_scale: float | Tensor | None = None,
    rotation: int | None = None,
) -> Quantized:
    """Quantises like `fp4kit.quantize`, but straight into the layout of another library's kernels.

    Args:
        layout: "aiter" shuffles codes and scales, "aiter-activations" only the scales, "blocked" has
            row-major codes and 128x4 scales, and in "portable" both are row-major.
    """
    if not isinstance(layout, str) or layout not in TILED_LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, TILED_LAYOUTS))}, got {layout!r}")
    x, spec, rule, multiplier, rotation = check_arguments(x, format, scale_rule, global_scale, rotation)
    if x.dim() < 2:
        raise ValueError(f"x must have at least two dimensions, got shape {list(x.shape)}")
    if layout == "aiter":
        checks.whole_aiter_tiles(*x.shape[-2:])
    if multiplier is not None:
        checks.positive_global_scale_tensor(multiplier)
    packed = dispatch.get_backend(x.device).quantize(
        x, spec, rule, multiplier, rotation, TILED_LAYOUTS[layout]
    )
    return Quantized(
        packed.codes.view(torch.float4_e2m1fn_x2), packed.scales.view(spec.scale_dtype), packed.global_scale
    )
