"""`linear`'s gradient in eager mode, alone and with a LoRA adapter.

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


def _save(ctx: Any, w: Packed, x: Tensor, *others: Tensor) -> None:
    # Every write to a weight bumps the version of its codes. Saving a tensor is slow under checkpointing.
    ctx.save_for_backward(w.codes, *others)
    rest = w.scales, w.global_scale, w.row_exponents, w.exact_dtype, w.rotation, w.corrections
    ctx.weight, ctx.dtype = (w.format, w.layout, w.shape, *rest), x.dtype


def _gradients(ctx: Any, dy: Tensor, codes: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Returns the gradients of x and the bias, which are the first two inputs. dy and dx are matrices."""
    wants_x, wants_bias, *_ = ctx.needs_input_grad
    dbias = dy.sum(0, dtype=torch.float32) if wants_bias else None
    if not wants_x:
        return None, dbias
    format, layout, shape, *rest = ctx.weight
    w = Packed(format, layout, shape, codes, *rest)
    if torch.is_grad_enabled() or library.is_traced(dy):
        return library.input_gradient(*operands(PackedTensor(w, ctx.dtype)), dy, ctx.dtype), dbias
    return dispatch.input_gradient(dy, w, ctx.dtype), dbias


def _as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, w: Packed, options: tuple[Any, ...]) -> Tensor:
        _save(ctx, w, x)
        ctx.shape = x.shape
        return dispatch.linear(x, w, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dbias = _gradients(ctx, _as_rows(dy), *ctx.saved_tensors)
        return None if dx is None else dx.view(ctx.shape), dbias, None, None


class LoraLinear(torch.autograd.Function):
    """Computes `linear(x, w, bias) + scaling * dropped @ down.T @ up.T`, all in x's dtype.

    `dropped` is x after dropout, or None if there is none.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        options: tuple[Packed, str | None, float],
    ) -> Tensor:
        w, activations, ctx.scaling = options
        _save(ctx, w, x, read := x if dropped is None else dropped, down, up)
        y = dispatch.linear(x, w, bias, activations, None, x.dtype)
        # These are too small to be worth a checkpoint's recomputing.
        ctx.thin, ctx.has_dropout = _thin_parts(read, down, up), dropped is not None
        _as_rows(y).addmm_(ctx.thin[2], ctx.thin[1].T, alpha=ctx.scaling)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (codes, read, *factors), scaling, dy = ctx.saved_tensors, ctx.scaling, _as_rows(dy)
        down, up, hidden = _thin_parts(read, *factors) if torch.is_grad_enabled() else ctx.thin
        (dx, dbias), dhidden, ddropped = _gradients(ctx, dy, codes), dy.mm(up).to(dy.dtype), None
        if not ctx.has_dropout and dx is not None:
            dx.addmm_(dhidden, down, alpha=scaling)
        elif ctx.needs_input_grad[2]:
            ddropped = (scaling * dhidden).mm(down).view(read.shape)
        # With beta = 0, the first operand only gives the shape.
        ddown = down.addmm(dhidden.T, _as_rows(read), beta=0, alpha=scaling)
        dup = up.addmm(dy.T, hidden, beta=0, alpha=scaling)
        return None if dx is None else dx.view(read.shape), dbias, ddropped, ddown, dup, None


def _thin_parts(x: Tensor, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the factors in x's dtype, and the activations between them."""
    down = down.to(x.dtype)
    return down, up.to(x.dtype), _as_rows(x).mm(down.T)
