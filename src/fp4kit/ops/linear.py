"""`linear` and `explain`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.dispatch import Explanation, gemm
from fp4kit.ops import arguments, library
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
    arguments.check_weight(w)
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
    n, k = arguments.check_operands(x, w, activations)
    if bias is not None:
        arguments.check_bias(bias, (n,), x)
    if input_scale is not None:
        input_scale = arguments.checked_input_scale(input_scale, activations, x)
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
    """What `linear` would run, or `grouped_linear` if w is a stack: `.backend`, `.kernel` and `.reason`."""
    arguments.check_weight(w)
    if w.dim() == 3 and out_dtype is None:
        arguments.check_stack(x, w, activations)
        rows = torch.empty(x.shape, dtype=compute_dtype(x), device="meta")
        return gemm.explain_grouped(rows, w._packed, activations)
    _, k = arguments.check_operands(x, w, activations)
    dtype = compute_dtype(x)
    checks.float_dtype(out_dtype := dtype if out_dtype is None else out_dtype, "out_dtype")
    if isinstance(x, FP4Tensor):
        return dispatch.explain(x._packed, w._packed, None, out_dtype)
    rows = torch.empty(math.prod(x.shape[:-1]), k, dtype=dtype, device="meta")
    return dispatch.explain(rows, w._packed, activations, out_dtype)
