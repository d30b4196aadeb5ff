"""What a mixture of experts does round its two products. Nothing here waits for the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Gating(NamedTuple):
    """`gate · sigmoid(alpha · gate) · (up + shift)`, with the gate capped and up clipped at `limit`."""

    # Whether gates and ups alternate, in place of all the gates coming first.
    is_interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


GATINGS = {"silu": Gating(), "gpt-oss": Gating(True, 1.702, 7.0, 1.0)}


class Routing(NamedTuple):
    """A pair is a token and one of its chosen experts."""

    # [pairs, width]: the pairs' tokens, by expert and then in order. Those with no such expert come last.
    rows: Tensor
    # int32 [experts]: where each one's rows end.
    offsets: Tensor
    # [tokens, top k]: each pair's row, or -1 if there is no such expert.
    places: Tensor


def bounded(offsets: Tensor, rows: int) -> Tensor:
    """What any offsets mean: each is held between the one before it and the end of x."""
    return offsets.clamp(0, rows).cummax(0).values


def experts_of(offsets: Tensor, rows: int) -> Tensor:
    """Each row's. Past the last offset, it is the number of experts."""
    indices = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(bounded(offsets, rows), indices, right=True)


def sums_by_expert(rows: Tensor, offsets: Tensor) -> Tensor:
    """[experts, width] in fp32. Adding by index would take floating-point atomics."""
    edges = F.pad(bounded(offsets, rows.shape[0]), (1, 0))
    # torch's own check of the offsets would wait for the device.
    return torch.segment_reduce(rows.float(), "sum", offsets=edges, unsafe=True)


def route(x: Tensor, chosen: Tensor, experts: int) -> Routing:
    exists = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.long().where(exists, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True, out_int32=True)
    # A permutation of copies. Picking a row twice would have its gradients added in no fixed order.
    rows = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[order]
    return Routing(rows, offsets, order.argsort().view(chosen.shape).where(exists, -1))


def halves(both: Tensor, is_interleaved: bool, dim: int = -1) -> tuple[Tensor, ...]:
    """The gates and the ups."""
    dim %= both.dim()
    return both.unflatten(dim, (-1, 2) if is_interleaved else (2, -1)).unbind(dim + is_interleaved)


def gate(both: Tensor, gating: Gating) -> Tensor:
    is_interleaved, alpha, limit, shift = gating
    gates, ups = halves(both.float(), is_interleaved)
    gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    return (gates * torch.sigmoid(alpha * gates) * (ups + shift)).to(both.dtype)


def combine(rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum, in fp32. The last row is zero if any place is -1."""
    return (rows[places].float() * weights.float().where(places >= 0, 0)[..., None]).sum(1).to(dtype)
