"""What training needs of an MoE layer beside its packed GEMMs: gradients, and a GEMM on dense stacks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit.dispatch import get_backend
from fp4kit.dispatch.moe import MOE_IN_TORCH, MoeKernels, moe_kernels
from fp4kit.ops import library
from fp4kit.reference.experts import Gating, Routing

# --- Routing, gating and combining, in eager mode


def _kernels_for_backward(dy: Tensor) -> MoeKernels:
    """Returns torch's operations if the backward pass is itself differentiated or transformed."""
    return (
        MOE_IN_TORCH
        if torch.is_grad_enabled() or library.is_traced(dy)
        else moe_kernels(get_backend(dy.device))
    )


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
        routing = moe_kernels(get_backend(x.device)).route(x, chosen, experts)
        ctx.save_for_backward(routing.places)
        return tuple(routing)

    @staticmethod
    def backward(ctx: Any, drows: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (places,) = ctx.saved_tensors
        ones = drows.new_ones(places.shape)
        return _kernels_for_backward(drows).combine(drows.contiguous(), places, ones, drows.dtype), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, gating: Gating) -> Tensor:
        ctx.save_for_backward(both)
        ctx.gating = gating
        return moe_kernels(get_backend(both.device)).gate(both, gating)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (both,) = ctx.saved_tensors
        return _kernels_for_backward(dy).gate_gradient(dy.contiguous(), both, ctx.gating), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return moe_kernels(get_backend(rows.device)).combine(rows, places, weights, dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        drows, dweights = _kernels_for_backward(dy).combine_gradient(dy.contiguous(), *ctx.saved_tensors)
        return drows, None, dweights, None


# A device's kernels under autograd. In torch, these steps would take longer than the GEMMs between them.
MOE_WITH_GRADIENTS = MOE_IN_TORCH._replace(
    route=lambda *arguments: Routing(*_Route.apply(*arguments)), gate=_Gate.apply, combine=_Combine.apply
)


# --- Dense grouped GEMMs. Each is the other's gradient


def _grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    if not (x.numel() and w.numel()):
        return x.new_zeros((len(x), w.shape[1]))
    with (backend := get_backend(x.device)).current():
        return moe_kernels(backend).grouped_mm(x.contiguous(), w, offsets)


def _grouped_outer(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    if not (dy.numel() and x.numel()):
        return x.new_zeros((len(offsets), dy.shape[1], x.shape[1]))
    with (backend := get_backend(x.device)).current():
        return moe_kernels(backend).grouped_outer(dy.contiguous(), x.contiguous(), offsets)


grouped_mm = library.define(
    "grouped_mm(Tensor x, Tensor w, Tensor offsets) -> Tensor",
    _grouped_mm,
    lambda x, w, offsets: x.new_empty((x.shape[0], w.shape[1])),
)
grouped_outer = library.define(
    "grouped_outer(Tensor dy, Tensor x, Tensor offsets) -> Tensor",
    _grouped_outer,
    lambda dy, x, offsets: x.new_empty((offsets.shape[0], dy.shape[1], x.shape[1])),
)


def _grouped_mm_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w, offsets), (wants_x, wants_w, _) = ctx.saved_tensors, ctx.needs_input_grad
    dx = grouped_mm(dy, w.mT, offsets) if wants_x else None
    return dx, grouped_outer(dy, x, offsets) if wants_w else None, None


def _grouped_outer_backward(ctx: Any, ddw: Tensor) -> tuple[Tensor | None, ...]:
    dy, x, offsets = ctx.saved_tensors
    return grouped_mm(x, ddw, offsets), grouped_mm(dy, ddw.mT, offsets), None


def _register_bilinear(operator: Any, backward: Any) -> None:
    def tangent(result: Tensor, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
        (a, b, offsets), (da, db, _) = primals, tangents
        pairs = (
            (left, right) for left, right in ((da, b), (a, db)) if left is not None and right is not None
        )
        return sum((operator(*pair, offsets) for pair in pairs), torch.zeros_like(result))

    library.register_autograd(
        operator, backward, lambda ctx, inputs, output: ctx.save_for_backward(*inputs), tangent
    )


_register_bilinear(grouped_mm, _grouped_mm_backward)
_register_bilinear(grouped_outer, _grouped_outer_backward)
