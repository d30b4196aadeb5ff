"""`linear`'s gradient in eager mode, and a LoRA adapter's.

A training step launches many small kernels, so the host often limits it. These functions cost the host a
fraction of what a custom operator with a gradient does, or a chain of torch's own.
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


class AddLowRank(torch.autograd.Function):
    """Adds `scaling * x @ down.T @ up.T` to a contiguous y, in place and in y's dtype, which is also x's."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scaling: float) -> Tensor:
        ctx.mark_dirty(y)
        ctx.save_for_backward(x, down, up)
        # These are too small to be worth a checkpoint's recomputing.
        ctx.scaling, ctx.thin = scaling, (thin := _thin_parts(x, down, up, scaling))
        _as_rows(y).addmm_(thin[2], thin[1].T)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, up), (_, wants_x, wants_down, wants_up, _) = ctx.saved_tensors, ctx.needs_input_grad
        down, up, hidden = _thin_parts(x, down, up, ctx.scaling) if torch.is_grad_enabled() else ctx.thin
        dhidden = _scaled_mm(rows := _as_rows(dy), up, ctx.scaling)
        dx = (dhidden @ down).view(x.shape) if wants_x else None
        return (
            dy,
            dx,
            dhidden.T @ _as_rows(x) if wants_down else None,
            rows.T @ hidden if wants_up else None,
            None,
        )


def _thin_parts(x: Tensor, down: Tensor, up: Tensor, scaling: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the factors in x's dtype, and the scaled activations between them."""
    down = down.to(x.dtype)
    return down, up.to(x.dtype), _scaled_mm(_as_rows(x), down.T, scaling)


def _scaled_mm(a: Tensor, b: Tensor, scaling: float) -> Tensor:
    return a.new_empty((len(a), b.shape[1])).addmm_(a, b, beta=0, alpha=scaling)


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]
