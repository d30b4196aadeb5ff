"""`linear`, `grouped_linear` and `explain`: they check their arguments and pass them on to `dispatch`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core import checks
from fp4kit.dispatch import Explanation
from fp4kit.ops import arguments, autograd, library
from fp4kit.ops.library import compute_dtype, is_lazy, needs_dispatcher
from fp4kit.tensor import FP4Tensor, PackedTensor, QuantizedTensor, operands


def linear(
    x: Tensor,
    w: QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `x @ w.T + bias` with the weight kept packed. It accumulates in fp32 and rounds once.

    Args:
        x: [..., K] in bf16, fp16 or fp32, with any strides. Or an FP4Tensor with w's rotation.
        w: [N, K], on x's device.
        bias: [N], in any of x's possible dtypes.
        activations: None leaves x as it is (W4A16). "fp8" (W4A8), "mxfp4" or "nvfp4" (W4A4) quantises x.
            "auto" is "fp8" where that is faster, and None elsewhere. On the FP8 tensor cores, W4A8 also
            rounds the weight to E4M3 and accumulates more coarsely.
        input_scale: a static global scale for "nvfp4" activations, in place of one for each row.
        out_dtype: the result's dtype. By default it is x's, or autocast's where that is on.

    Gradients flow to x and bias, straight through the quantisation of x.
    """
    arguments.check_weight(w)
    return packed_linear(x, w, bias, activations, input_scale, out_dtype)


def packed_linear(
    x: Tensor,
    w: PackedTensor,
    bias: Tensor | None,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `linear` for any kind of packed weight, including the residual format."""
    n, k = arguments.check_operands(x, w, activations)
    if bias is not None:
        arguments.check_bias(bias, (n,), x)
    if input_scale is not None:
        input_scale = arguments.as_input_scale(input_scale, activations, x)
    dtype = compute_dtype(x)
    if out_dtype is None:
        out_dtype = dtype
    else:
        checks.float_dtype(out_dtype, "out_dtype")
    if isinstance(x, FP4Tensor):
        return _linear_of_packed(x, w, bias, out_dtype)

    if dtype is not x.dtype:
        x = x.to(dtype)
    if not needs_dispatcher(x, bias):
        return dispatch.linear(x, w._packed, bias, activations, input_scale, out_dtype)
    if not library.is_traced(x, bias):
        return autograd.Linear.apply(x, bias, w._packed, (activations, input_scale, out_dtype))
    is_matrix = x.dim() == 2
    rows = x if is_matrix else x.reshape(math.prod(x.shape[:-1]), k)
    y = library.linear(*operands(w), rows, bias, activations, input_scale, out_dtype)
    return y if is_matrix else y.view(*x.shape[:-1], n)


def _linear_of_packed(x: FP4Tensor, w: PackedTensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if needs_dispatcher(x._codes, bias):
        y = library.linear_of_packed(*operands(w), *operands(x), bias, out_dtype)
    else:
        y = dispatch.linear(x._packed, w._packed, bias, None, None, out_dtype)
    return y.view(*x._shape[:-1], w._shape[0])


def explain(
    x: Tensor, w: QuantizedTensor, *, activations: str | None = None, out_dtype: torch.dtype | None = None
) -> Explanation:
    """Says what `linear` would run, or `grouped_linear` if w is [E, N, K], without running it.

    The result has `.backend`, `.kernel` and `.reason`.
    """
    arguments.check_weight(w)
    if w.dim() == 3 and out_dtype is None:
        arguments.check_grouped_operands(x, w, activations)
        rows = torch.empty(x.shape, dtype=compute_dtype(x), device="meta")
        return dispatch.plan_for(rows, w._packed, activations, rows.dtype).explanation
    _, k = arguments.check_operands(x, w, activations)
    dtype = compute_dtype(x)
    checks.float_dtype(out_dtype := dtype if out_dtype is None else out_dtype, "out_dtype")
    if isinstance(x, FP4Tensor):
        return dispatch.plan_for(x._packed, w._packed, None, out_dtype).explanation
    rows = torch.empty(math.prod(x.shape[:-1]), k, dtype=dtype, device="meta")
    return dispatch.plan_for(rows, w._packed, activations, out_dtype).explanation


def grouped_linear(
    x: Tensor,
    w: QuantizedTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
) -> Tensor:
    """Computes a grouped GEMM for a mixture of experts: each expert's rows of x times that expert's weight.

    Args:
        x: [M, K], with its rows sorted by expert.
        w: [E, N, K], on x's device.
        offsets: int32 [E] on x's device, the end of each expert's rows. The host never reads them, so a
            CUDA graph stays valid when they change. Rows past the last offset give zeros. An offset
            below an earlier one, or past the end of x, is clamped.
        bias: [E, N].
        activations: as for `linear`.
        input_scale: as for `linear`, or a tensor [E] with one for each expert.

    Gradients flow to x and bias.
    """
    input_scale = arguments.check_grouped_layer(x, w, bias, activations, input_scale)
    experts = w._shape[0]
    checks.dense_tensor(offsets, "offsets")
    if offsets.dtype != torch.int32:
        raise TypeError(f"offsets must be torch.int32, got {offsets.dtype}")
    if offsets.shape != (experts,):
        raise ValueError(
            f"offsets must have shape [{experts}], one for each expert, got {list(offsets.shape)}"
        )
    if offsets.device != x.device:
        raise ValueError(f"x is on {x.device}, but offsets are on {offsets.device}")

    if (dtype := compute_dtype(x)) is not x.dtype:
        x = x.to(dtype)
    if needs_dispatcher(x, bias) or is_lazy(offsets):
        return library.grouped_linear(*operands(w), x, offsets, bias, activations, input_scale, dtype)
    return dispatch.grouped_linear(x, w._packed, offsets, bias, activations, input_scale)
