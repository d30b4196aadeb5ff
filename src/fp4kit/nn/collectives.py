"""The collectives of tensor parallelism, with their gradients.

Outside a sharded region, every rank holds the same activations.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _all_reduce(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class CopyToRanks(torch.autograd.Function):
    """Passes a replicated tensor into a sharded region. The backward pass all-reduces its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _all_reduce(gradient, ctx.group), None


class AllReduce(torch.autograd.Function):
    """Sums the ranks' partial results. The backward pass is the identity."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        return _all_reduce(part, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


class AllGather(torch.autograd.Function):
    """Concatenates the ranks' shards along the last dimension. The backward pass takes this rank's slice."""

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
    """Sums the gradients of a module that several ranks replicate but apply to different inputs.

    There are `copies` distinct modules in the group, and this rank holds number `copy`. Only ranks that hold
    the same one are summed.
    """

    def summed(gradient: Tensor) -> Tensor:
        slots = gradient.new_zeros((copies, *gradient.shape))
        slots[copy] = gradient
        return _all_reduce(slots, group)[copy]

    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter:
            # A frozen parameter cannot take a hook, but it may be unfrozen later.
            is_trained = parameter.requires_grad
            parameter.requires_grad_().register_hook(summed)
            parameter.requires_grad_(is_trained)


def all_reduce_max(values: Tensor, group: Any) -> Tensor:
    """Replaces `values` by their maximum over the ranks, in place."""
    dist.all_reduce(values, dist.ReduceOp.MAX, group)
    return values
