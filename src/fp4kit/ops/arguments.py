"""Checks on the arguments of `linear` and `grouped_linear`."""

from __future__ import annotations

import numbers

import torch
from torch import Tensor

from fp4kit.core import checks, formats
from fp4kit.core.activations import AUTO
from fp4kit.ops.library import materialize
from fp4kit.tensor import FP4Tensor, PackedTensor, QuantizedTensor


def check_weight(w: QuantizedTensor, name: str = "w") -> None:
    if not isinstance(w, QuantizedTensor):
        raise TypeError(f"{name} must be an FP4Tensor from fp4kit.quantize, got {type(w).__name__}")


def check_operands(x: Tensor, w: PackedTensor, activations: str | None) -> tuple[int, ...]:
    """Checks x and w for `linear`, and returns w's shape."""
    if isinstance(x, PackedTensor):
        _check_quantised(x, w, activations)
    else:
        checks.dense_tensor(x, "x")
    if len(w._shape) != 2:
        raise ValueError(f"w must be a matrix [N, K], got shape {list(w._shape)}")
    return _check_compatible(x, w, activations)


def check_grouped_operands(x: Tensor, w: QuantizedTensor, activations: str | None) -> tuple[int, ...]:
    """Checks x and w for `grouped_linear`, and returns w's shape."""
    checks.dense_tensor(x, "x")
    if isinstance(x, PackedTensor):
        raise TypeError(f"x must not be quantised, got {x._format}; pass `activations` instead")
    checks.stack_shape(w._shape, "w")
    if x.dim() != 2:
        raise ValueError(f"x must be a matrix [M, K] with its rows sorted by expert, got {list(x.shape)}")
    return _check_compatible(x, w, activations)


def _check_compatible(x: Tensor, w: PackedTensor, activations: str | None) -> tuple[int, ...]:
    checks.float_dtype(x.dtype, "x's dtype")
    w_shape, x_shape = w._shape, x.shape
    k = w_shape[-1]
    if not x_shape or x_shape[-1] != k:
        raise ValueError(f"x must have shape [..., {k}] to match w {list(w_shape)}, got {list(x_shape)}")
    if x.numel() > checks.MAX_EXTENT * k:
        raise ValueError(f"x must have at most 2^30 rows, got shape {list(x_shape)}")
    if x.device != w._codes.device:
        raise ValueError(f"x is on {x.device}, but w is on {w._codes.device}")
    if activations is not None:
        checks.activations(activations, k)
    return w_shape


def _check_quantised(x: PackedTensor, w: PackedTensor, activations: str | None) -> None:
    if not (isinstance(x, FP4Tensor) and isinstance(w, FP4Tensor)):
        raise TypeError(
            f"x is {x._format}, which cannot be multiplied by a weight in {w._format}; .dequantize() it first"
        )
    if activations not in (None, AUTO, x.format):
        raise ValueError(f"x is already {x.format}, got activations={activations!r}")
    if x.rotation != w.rotation:
        raise ValueError(f"x must be quantised with w's rotation={w.rotation}, got rotation={x.rotation}")


def check_bias(bias: Tensor, shape: tuple[int, ...], other: Tensor, name: str = "bias") -> None:
    checks.dense_tensor(bias, name)
    if isinstance(bias, PackedTensor):
        raise TypeError(f"{name} must not be quantised, got {bias._format}; call .dequantize() first")
    checks.float_dtype(bias.dtype, f"{name}'s dtype")
    if bias.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(bias.shape)}")
    if bias.device != other.device:
        raise ValueError(f"the other operands are on {other.device}, but {name} is on {bias.device}")


def as_input_scale(scale: float | Tensor, activations: str | None, x: Tensor, experts: int = 1) -> Tensor:
    """Checks `scale`, and returns it in fp32 on x's device: a scalar, or one value for each expert."""
    if isinstance(x, FP4Tensor):
        raise ValueError(f"x is already {x.format}, with scales of its own, got input_scale={scale!r}")
    if activations != "nvfp4":
        raise ValueError(f"input_scale needs activations='nvfp4', got activations={activations!r}")
    if isinstance(scale, Tensor):
        if scale.numel() not in (1, experts):
            each = f", or one for each of {experts} experts" * (experts != 1)
            raise ValueError(f"input_scale must have one element{each}, got shape {list(scale.shape)}")
        if not scale.is_cpu and scale.device != x.device:
            raise ValueError(f"x is on {x.device}, but input_scale is on {scale.device}")
        # Reading a GPU tensor would cost a sync, and reading any tensor would break a compiled graph.
        if scale.is_cpu and not torch.compiler.is_compiling():
            values = scale.flatten().tolist()
            if len(values) == 1:
                return as_input_scale(values[0], activations, x)
            for value in values:
                _check_normal(value)
        return (
            materialize(scale.detach()).reshape(() if scale.numel() == 1 else -1).to(x.device, torch.float32)
        )
    if not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"input_scale must be a number or a tensor, got {type(scale).__name__}")
    _check_normal(scale)
    return torch.full((), scale, dtype=torch.float32, device=x.device)


def _check_normal(scale: float) -> None:
    if not formats.FP32_MIN_NORMAL <= scale <= formats.FP32_MAX:
        raise ValueError(f"input_scale must be a positive, normal fp32 number, got {scale}")


def check_grouped_layer(
    x: Tensor,
    w: QuantizedTensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: float | Tensor | None,
) -> Tensor | None:
    """Checks `grouped_linear`'s arguments other than the offsets, and returns the input scale as a tensor."""
    check_weight(w)
    experts, n, _ = check_grouped_operands(x, w, activations)
    if bias is not None:
        check_bias(bias, (experts, n), x)
    return None if input_scale is None else as_input_scale(input_scale, activations, x, experts)
