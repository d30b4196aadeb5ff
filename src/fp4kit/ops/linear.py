"""`linear` and `explain`."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor

from fp4kit import checks, dispatch, formats
from fp4kit.dispatch import Explanation
from fp4kit.ops import library
from fp4kit.ops.registry import compute_dtype, torch_must_see
from fp4kit.tensor import FP4Tensor
from fp4kit.wrapper import PackedTensor, operands


def linear(
    x: Tensor,
    w: FP4Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ w.T + bias` with the weight staying packed, summed in fp32 and rounded once.

    Args:
        x: [..., K] in bf16, fp16 or fp32, with any strides. Or an FP4Tensor with w's rotation.
        w: [N, K], on x's device.
        bias: [N], in any of x's possible dtypes.
        activations: "mxfp4", "nvfp4" or "fp8" quantises x too. None leaves it as it is.
        input_scale: a fixed global scale for "nvfp4" activations, in place of one for each row.
        out_dtype: the result's dtype. By default it is x's, or autocast's where that is on.

    Gradients flow to x and bias, straight through the quantisation of x.
    """
    _check_weight(w)
    return product(x, w, bias, activations, input_scale, out_dtype)


def product(
    x: Tensor,
    w: PackedTensor,
    bias: Tensor | None,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear`, for any kind of packed weight."""
    n, k = _check_operands(x, w, activations)
    if bias is not None:
        _check_bias(bias, n, x)
    if input_scale is not None:
        input_scale = _checked_input_scale(input_scale, activations, x)
    dtype = compute_dtype(x)
    if out_dtype is None:
        out_dtype = dtype
    else:
        checks.float_dtype(out_dtype, "out_dtype")
    if isinstance(x, FP4Tensor):
        return _linear_of_packed(x, w, bias, out_dtype)

    if dtype is not x.dtype:
        x = x.to(dtype)
    if not torch_must_see(x, bias):
        return dispatch.linear(x, w._packed, bias, activations, input_scale, out_dtype)
    is_matrix = x.dim() == 2
    rows = x if is_matrix else x.reshape(math.prod(x.shape[:-1]), k)
    y = library.linear(*operands(w), rows, bias, activations, input_scale, out_dtype)
    return y if is_matrix else y.view(*x.shape[:-1], n)


def _linear_of_packed(x: FP4Tensor, w: PackedTensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if torch_must_see(x._codes, bias):
        y = library.linear_of_packed(*operands(w), *operands(x), bias, out_dtype)
    else:
        y = dispatch.linear(x._packed, w._packed, bias, None, None, out_dtype)
    return y.view(*x._shape[:-1], w._shape[0])


def explain(
    x: Tensor, w: FP4Tensor, *, activations: str | None = None, out_dtype: torch.dtype | None = None
) -> Explanation:
    """What `linear` would run for these arguments: its `.backend`, `.kernel` and `.reason`."""
    _check_weight(w)
    _, k = _check_operands(x, w, activations)
    dtype = compute_dtype(x)
    checks.float_dtype(out_dtype := dtype if out_dtype is None else out_dtype, "out_dtype")
    if isinstance(x, FP4Tensor):
        return dispatch.explain(x._packed, w._packed, None, out_dtype)
    rows = torch.empty(math.prod(x.shape[:-1]), k, dtype=dtype, device="meta")
    return dispatch.explain(rows, w._packed, activations, out_dtype)


def _check_weight(w: FP4Tensor) -> None:
    if not isinstance(w, FP4Tensor):
        raise TypeError(f"w must be an FP4Tensor from fp4kit.quantize, got {type(w).__name__}")


def _check_operands(x: Tensor, w: PackedTensor, activations: str | None) -> tuple[int, int]:
    if isinstance(x, PackedTensor):
        _check_quantised(x, w, activations)
    else:
        checks.dense_tensor(x, "x")
    checks.float_dtype(x.dtype, "x's dtype")
    w_shape, x_shape = w._shape, x.shape
    if len(w_shape) != 2:
        raise ValueError(f"w must be a matrix [N, K], got shape {list(w_shape)}")
    n, k = w_shape
    if not x_shape or x_shape[-1] != k:
        raise ValueError(f"x must have shape [..., {k}] to match w {list(w_shape)}, got {list(x_shape)}")
    if x.numel() > checks.MAX_EXTENT * k:
        raise ValueError(f"x must have at most 2^30 rows, got shape {list(x_shape)}")
    if x.device != w._codes.device:
        raise ValueError(f"x is on {x.device}, but w is on {w._codes.device}")
    if activations is not None:
        checks.activations(activations, k)
    return n, k


def _check_quantised(x: PackedTensor, w: PackedTensor, activations: str | None) -> None:
    if not (isinstance(x, FP4Tensor) and isinstance(w, FP4Tensor)):
        raise TypeError(
            f"x is {x._format}, which cannot meet a weight in {w._format}; .dequantize() it first"
        )
    if activations not in (None, x.format):
        raise ValueError(f"x is already {x.format}, got activations={activations!r}")
    if x.rotation != w.rotation:
        raise ValueError(f"x must be quantised with w's rotation={w.rotation}, got rotation={x.rotation}")


def _check_bias(bias: Tensor, n: int, x: Tensor) -> None:
    checks.dense_tensor(bias, "bias")
    if isinstance(bias, PackedTensor):
        raise TypeError(f"bias must not be quantised, got {bias._format}; call .dequantize() first")
    checks.float_dtype(bias.dtype, "bias's dtype")
    if bias.shape != (n,):
        raise ValueError(f"bias must have shape [{n}], got {list(bias.shape)}")
    if bias.device != x.device:
        raise ValueError(f"x is on {x.device}, but bias is on {bias.device}")


def _checked_input_scale(scale: float | Tensor, activations: str | None, x: Tensor) -> Tensor:
    if isinstance(x, FP4Tensor):
        raise ValueError(f"x is already {x.format}, with scales of its own, got input_scale={scale!r}")
    if activations != "nvfp4":
        raise ValueError(f"input_scale needs activations='nvfp4', got activations={activations!r}")
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"input_scale must have one element, got shape {list(scale.shape)}")
        if not scale.is_cpu and scale.device != x.device:
            raise ValueError(f"x is on {x.device}, but input_scale is on {scale.device}")
        # Looking at the value would cost a sync, or break the graph.
        if not scale.is_cpu or torch.compiler.is_compiling():
            return scale.detach().reshape(()).to(x.device, torch.float32)
        scale = scale.item()
    if not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"input_scale must be a number or a tensor, got {type(scale).__name__}")
    if not formats.FP32_MIN_NORMAL <= scale <= formats.FP32_MAX:
        raise ValueError(f"input_scale must be a positive, normal fp32 number, got {scale}")
    return torch.full((), scale, dtype=torch.float32, device=x.device)
