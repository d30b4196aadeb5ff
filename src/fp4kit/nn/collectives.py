"""The collectives of tensor parallelism, with their gradients. Outside a split, every rank holds the same."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class Shared(torch.autograd.Function):
    """What enters a split. Each rank has only its own part's share of the gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _reduced(gradient, ctx.group), None


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        return _reduced(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


class Gathered(torch.autograd.Function):
    """Along the last dimension."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        width, part = part.shape[-1], part.contiguous()
        ctx.own = dist.get_rank(group) * width, width
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, part, group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient.narrow(-1, *ctx.own), None


def sum_gradients(module: torch.nn.Module, group: Any, copy: int = 0, copies: int = 1) -> None:
    """For parameters that several ranks hold and each uses in its own way. Ranks with one `copy` add up."""

    def summed(gradient: Tensor) -> Tensor:
        slots = gradient.new_zeros((copies, *gradient.shape))
        slots[copy] = gradient
        return _reduced(slots, group)[copy]

    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter:
            # A frozen one may be trained later, and takes no hook meanwhile.
            is_trained = parameter.requires_grad
            parameter.requires_grad_().register_hook(summed)
            parameter.requires_grad_(is_trained)


def largest(values: Tensor, group: Any) -> Tensor:
    """In place."""
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values
