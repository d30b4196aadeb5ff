"""Argument checks that more than one public call makes. Each error names the rule and the value."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable

import torch
from torch import Tensor

from fp4kit.formats import DTYPES, FORMATS, Format
from fp4kit.treatment import ACTIVATIONS, ROTATIONS

# Kernels keep row and column numbers, though not offsets, in 32 bits.
MAX_EXTENT = 1 << 30


def dense_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")


def float_dtype(dtype: object, name: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")


def whole_blocks(k: int, format: Format) -> None:
    if k % format.block_size:
        raise ValueError(
            f"K must be a multiple of {format.name}'s block size {format.block_size}, got K = {k}"
        )


def whole_aiter_tiles(n: int, k: int) -> None:
    if n % 16 or k % 64:
        raise ValueError(
            f"aiter's weight layout needs N to be a multiple of 16 and K of 64, got N = {n}, K = {k}"
        )


def quantisable_shape(shape: tuple[int, ...], format: Format) -> None:
    if not shape:
        raise ValueError("a quantised tensor needs at least one dimension, got a scalar")
    whole_blocks(shape[-1], format)
    if max(shape[-2:]) > MAX_EXTENT:
        raise ValueError(f"N and K must each be at most 2^30, got shape {list(shape)}")


def as_bytes(tensor: Tensor, name: str, *float_dtypes: torch.dtype) -> Tensor:
    dense_tensor(tensor, name)
    if tensor.dtype not in (allowed := (torch.uint8, *float_dtypes)):
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {tensor.dtype}")
    return tensor.detach().view(torch.uint8)


def rotation(size: object, k: int) -> int | None:
    if size is None:
        return None
    if not isinstance(size, numbers.Integral) or size not in ROTATIONS:
        raise ValueError(f"rotation must be 16, 32, 64, 128 or None, got {size!r}")
    if k % int(size):
        raise ValueError(f"K must be a multiple of the rotation {size}, got K = {k}")
    return int(size)


def activations(name: object, k: int, argument: str = "activations") -> None:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise ValueError(f"{argument}, if given, must be 'mxfp4', 'nvfp4' or 'fp8', got {name!r}")
    if name in FORMATS:
        whole_blocks(k, FORMATS[name])


def global_scale(
    value: object, format: Format, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """A private fp32 copy on `device`. Its values are checked when it is packed, in the same sync."""
    if value is None:
        return None
    if not format.has_global_scale:
        raise ValueError(f"{format.name} has no global scale, got global_scale = {value!r}")
    if isinstance(value, numbers.Real):
        value = torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(f"global_scale must be a number or a tensor, got {type(value).__name__}")

    rows = (*shape[:-1], 1)
    if value.numel() == 1:
        value = value if value.dim() <= len(rows) else value.reshape(())
    elif value.dim() > len(rows) or any(
        size not in (1, wanted) for size, wanted in zip(reversed(value.shape), reversed(rows), strict=False)
    ):
        raise ValueError(f"global_scale must broadcast to {list(rows)}, got shape {list(value.shape)}")
    value = value.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return value.to(device, non_blocking=device.type == "cuda")


def positive_global_scales(extremes: Iterable[float]) -> None:
    for value in extremes:
        if not 0 < value < math.inf:
            raise ValueError(f"global_scale must be positive and finite in fp32, got {value}")
