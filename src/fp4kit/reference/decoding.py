"""What a Llama-style decoder does between its products, for one new token of each sequence."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Context(NamedTuple):
    """What every layer of a step shares."""

    # int32 [1]: the slots that are filled. It is on the device, so that a graph can count on.
    length: Tensor
    # bool [sequences, capacity]: False for padding.
    visible: Tensor
    # fp32 [sequences, head size]: the new tokens' rotary angles.
    cos: Tensor
    sin: Tensor


class Heads(NamedTuple):
    """One layer's attention."""

    # Its cache, [sequences, key heads, capacity, head size].
    keys: Tensor
    values: Tensor
    scale: float
    # The weights of an RMS norm on each query and key, if it has one.
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    # A score for each query head, which takes its share of the softmax and has no value.
    sinks: Tensor | None = None
    # How many slots a query sees, its own included.
    window: int | None = None


def _normalised(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x.float() if weight is None else F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


def add_and_normalise(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = residual if update is None else residual + update
    return total, _normalised(total, weight, epsilon).to(total.dtype)


def gate(gates: Tensor, ups: Tensor) -> Tensor:
    return (F.silu(gates.float()) * ups.float()).to(gates.dtype)


def score(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A router's logits."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def choose(logits: Tensor, top_k: int, renormalises: bool) -> tuple[Tensor, Tensor]:
    """A router's likeliest experts, the first of equals, and their fp32 shares of it or of each other."""
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    shares = logits.float().softmax(-1).gather(-1, chosen)
    return chosen, shares / shares.sum(-1, keepdim=True) if renormalises else shares


def attend(q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context) -> Tensor:
    """Takes rows of heads side by side, and writes the new key and value to the cache. It never syncs."""
    length, (*_, capacity, size) = context.length.long(), heads.keys.shape

    def positioned(rows: Tensor, norm: Tensor | None) -> Tensor:
        x = _normalised(rows.unflatten(-1, (-1, size)), norm, heads.epsilon)
        low, high = x.chunk(2, -1)
        return (x * context.cos[:, None] + torch.cat((-high, low), -1) * context.sin[:, None]).to(rows.dtype)

    heads.keys.index_copy_(2, length, positioned(k, heads.key_norm)[:, :, None])
    heads.values.index_copy_(2, length, v.unflatten(-1, (-1, 1, size)))
    ages = length - torch.arange(capacity, device=q.device)
    seen = context.visible & (ages >= 0) & (ages < (heads.window or capacity))
    keys, values = (cached.float().where(seen[:, None, :, None], 0) for cached in (heads.keys, heads.values))
    queries = positioned(q, heads.query_norm).float().unflatten(1, (keys.shape[1], -1))
    scores = (queries @ keys.mT * heads.scale).masked_fill(~seen[:, None, None], -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True)
    if heads.sinks is not None:
        log_sums = log_sums.logaddexp(heads.sinks.float().view(log_sums.shape[1:]))
    return ((scores - log_sums).exp() @ values).flatten(1).to(q.dtype)
