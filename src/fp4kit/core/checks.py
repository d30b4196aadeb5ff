"""Argument checks shared by the public calls. Each error names the rule and the value received."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.activations import ACTIVATIONS, AUTO, ROTATIONS
from fp4kit.core.formats import DTYPES, FORMATS, FP32_MAX, Format

# Kernels keep row and column indices in 32 bits. Their offsets have 64.
MAX_EXTENT = 1 << 30
# The grouped GEMM keeps eight bytes of shared memory for each expert.
MAX_EXPERTS = 4096
FP32_MIN_SUBNORMAL = 2.0**-149


def dense_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one")


def module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def float_dtype(dtype: object, name: str) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be torch.bfloat16, torch.float16 or torch.float32, got {dtype!r}")


def float_tensor(value: Tensor, name: str) -> None:
    """Requires an unquantised floating-point tensor. Unlike `float_dtype`, this allows fp64."""
    dense_tensor(value, name)
    if hasattr(value, "_packed"):
        raise TypeError(f"{name} must not be quantised, got {type(value).__name__}; call .dequantize() first")
    if value.dtype not in DTYPES and value.dtype != torch.float64:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64, got {value.dtype}")


def why_not_finite(weight: Tensor) -> str | None:
    """Returns a message if the weight holds NaN or infinity. This syncs on a GPU, and allocates little."""
    if weight.numel() and not weight.is_meta:
        for value in torch.stack(weight.detach().aminmax()).tolist():
            if not math.isfinite(value):
                return f"holds {'NaN' if math.isnan(value) else value}, and cannot be quantised"
    return None


def scale_rule(rule: object, format: Format) -> None:
    if rule not in format.scale_rules:
        rules = ", ".join(map(repr, format.scale_rules))
        raise ValueError(f"scale_rule for {format.name} must be one of {rules}, got {rule!r}")


def _number(value: Any, name: str) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def fp32_number(value: object, name: str) -> float:
    if not -FP32_MAX <= (number := _number(value, name)) <= FP32_MAX:
        raise ValueError(f"{name} must be finite in fp32, got {value}")
    return number


def fraction(value: object, name: str) -> float:
    if not 0 <= (number := _number(value, name)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value}")
    return number


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == wanted for size, wanted in sizes)


def whole_blocks(k: int, format: Format) -> None:
    if not format.is_fp8 and k % format.block_size:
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


def stack_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) != 3:
        raise ValueError(f"{name} must be a stack of experts [E, N, K], got shape {list(shape)}")
    if shape[0] > MAX_EXPERTS or shape[0] * shape[1] > MAX_EXTENT:
        raise ValueError(
            f"{name} must have at most {MAX_EXPERTS} experts and 2^30 rows in all, got shape {list(shape)}"
        )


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
    if not isinstance(name, str) or name not in (AUTO, *ACTIVATIONS):
        raise ValueError(f"{argument}, if given, must be 'auto', 'mxfp4', 'nvfp4' or 'fp8', got {name!r}")
    if name in FORMATS:
        whole_blocks(k, FORMATS[name])


def global_scale(
    value: object, format: Format, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    """Checks a global scale's type and shape, and returns an fp32 copy on `device`.

    The values of a tensor are checked later, in the sync that packing makes anyway.
    """
    if value is None:
        return None
    if not format.has_global_scale:
        raise ValueError(f"{format.name} has no global scale, got global_scale = {value!r}")
    if isinstance(value, (float, int, numbers.Real)):
        positive_global_scales([float(value)])
        return torch.full((), float(value), dtype=torch.float32, device=device)
    if not isinstance(value, Tensor):
        raise TypeError(f"global_scale must be a number or a tensor, got {type(value).__name__}")

    rows = (*shape[:-1], 1)
    if value.numel() == 1:
        value = value if value.dim() <= len(rows) else value.reshape(())
    elif not broadcasts(value.shape, rows):
        raise ValueError(f"global_scale must broadcast to {list(rows)}, got shape {list(value.shape)}")
    value = value.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return value.to(device, non_blocking=device.type == "cuda")


def finite_fp8(codes: Tensor, name: str) -> None:
    """Requires E4M3 bytes with no NaN, which the fast decoders would read as 480. This syncs on a GPU."""
    if (
        codes.numel()
        and not codes.is_meta
        and bool((codes.max() == 0xFF) | (codes.view(torch.int8).max() == 0x7F))
    ):
        raise ValueError(
            f"{name} must be finite, got {int((codes & 0x7F == 0x7F).count_nonzero())} that are NaN"
        )


def portable_parts(
    codes: Tensor, scales: Tensor, format: Format, multiplier: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks portable parts, and returns byte codes, byte scales and the global scale (1 by default)."""
    codes = as_bytes(codes, "codes", torch.float4_e2m1fn_x2)
    scales = as_bytes(scales, "scales", format.scale_dtype)
    shape = (*codes.shape[:-1], codes.shape[-1] * 2) if codes.dim() else ()
    quantisable_shape(shape, format)
    wanted = [*shape[:-1], shape[-1] // format.block_size]
    if list(scales.shape) != wanted:
        raise ValueError(
            f"{format} codes of shape {list(codes.shape)} need scales of shape {wanted}, "
            f"got {list(scales.shape)}"
        )
    if scales.device != codes.device:
        raise ValueError(f"codes are on {codes.device}, but scales are on {scales.device}")
    if multiplier is None and format.has_global_scale:
        multiplier = 1.0
    return codes, scales, global_scale(multiplier, format, shape, codes.device)


def pickle_version(version: object, current: int, kind: str) -> None:
    if version != current:
        raise ValueError(f"this fp4kit reads version {current} of {kind}'s pickle, got {version!r}")


def positive_global_scales(extremes: Iterable[float]) -> None:
    for value in extremes:
        if not FP32_MIN_SUBNORMAL <= value <= FP32_MAX:
            raise ValueError(f"global_scale must be positive and finite in fp32, got {value}")


def positive_global_scale_tensor(scales: Tensor) -> None:
    """Requires every element to be positive and finite. This syncs on a GPU."""
    if scales.numel() and not scales.is_meta:
        positive_global_scales(torch.stack(scales.detach().float().aminmax()).tolist())
