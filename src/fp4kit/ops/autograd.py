"""`linear`'s gradient in eager mode.

A training step launches many small kernels, so the host often limits it. A custom operator with a gradient
costs it several times what this function does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.core.packed import Packed
from fp4kit.ops import library
from fp4kit.tensor import PackedTensor, operands


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, w: Packed, options: tuple[Any, ...]) -> Tensor:
        # Every write to a weight bumps the version of its codes. Saving a tensor is slow under checkpointing.
        ctx.save_for_backward(w.codes)
        ctx.described, ctx.dtypes = (
            (w.format, w.layout, w.shape),
            (x.dtype, None if bias is None else bias.dtype),
        )
        ctx.rest = w.scales, w.global_scale, w.row_exponents, w.exact_dtype, w.rotation, w.corrections
        return dispatch.linear(x, w, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        w, (x_dtype, bias_dtype) = Packed(*ctx.described, *ctx.saved_tensors, *ctx.rest), ctx.dtypes
        (wants_x, wants_bias, *_), dx = ctx.needs_input_grad, None
        if wants_x and (torch.is_grad_enabled() or library.is_traced(dy)):
            dx = library.input_gradient(*operands(PackedTensor(w, x_dtype)), _as_rows(dy), x_dtype)
            dx = dx.view(*dy.shape[:-1], w.shape[1])
        elif wants_x:
            dx = dispatch.input_gradient(dy, w, x_dtype)
        return dx, _as_rows(dy).sum(0, dtype=torch.float32).to(bias_dtype) if wants_bias else None, None, None


def _as_rows(dy: Tensor) -> Tensor:
    return dy.reshape(dy.shape[:-1].numel(), dy.shape[-1])
