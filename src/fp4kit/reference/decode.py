"""The operations between a Llama-style decoder's GEMMs, for one new token per sequence."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class DecodeState(NamedTuple):
    """The inputs that all layers share in one decode step."""

    # int32 [1]: the number of tokens in the KV cache. It is on the device, so that a CUDA graph can advance
    # it.
    length: Tensor
    # bool [sequences, capacity]: False for padding.
    visible: Tensor
    # fp32 [sequences, head size]: the new tokens' rotary angles.
    cos: Tensor
    sin: Tensor


class AttentionLayer(NamedTuple):
    """One attention layer's KV cache and parameters."""

    # The KV cache, [sequences, key heads, capacity, head size].
    keys: Tensor
    values: Tensor
    scale: float
    # The weights of the QK norm, if the layer has one.
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    # Attention sinks: a logit for each query head, which takes part in the softmax and has no value.
    sinks: Tensor | None = None
    # The sliding window: how many tokens a query sees, itself included.
    window: int | None = None


def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x.float() if weight is None else F.rms_norm(x.float(), weight.shape, weight.float(), epsilon)


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns `residual + update`, and the RMS norm of that sum."""
    total = residual if update is None else residual + update
    return total, _rms_norm(total, weight, epsilon).to(total.dtype)


def silu_and_mul(gates: Tensor, ups: Tensor) -> Tensor:
    return (F.silu(gates.float()) * ups.float()).to(gates.dtype)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns an MoE router's logits."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Returns the top-k experts and their fp32 softmax weights. Ties go to the lower index."""
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = logits.float().softmax(-1).gather(-1, chosen)
    return chosen, weights / weights.sum(-1, keepdim=True) if renormalize else weights


def decode_attention(q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, state: DecodeState) -> Tensor:
    """Appends the new key and value to the KV cache, and attends over the cache. Never syncs.

    q, k and v are [sequences, heads * head size], before the QK norm and the rotary embedding.
    """
    length, (*_, capacity, size) = state.length.long(), layer.keys.shape

    def qk_norm_rope(rows: Tensor, norm: Tensor | None) -> Tensor:
        x = _rms_norm(rows.unflatten(-1, (-1, size)), norm, layer.epsilon)
        low, high = x.chunk(2, -1)
        return (x * state.cos[:, None] + torch.cat((-high, low), -1) * state.sin[:, None]).to(rows.dtype)

    layer.keys.index_copy_(2, length, qk_norm_rope(k, layer.key_norm)[:, :, None])
    layer.values.index_copy_(2, length, v.unflatten(-1, (-1, 1, size)))
    ages = length - torch.arange(capacity, device=q.device)
    seen = state.visible & (ages >= 0) & (ages < (layer.window or capacity))
    keys, values = (cached.float().where(seen[:, None, :, None], 0) for cached in (layer.keys, layer.values))
    queries = qk_norm_rope(q, layer.query_norm).float().unflatten(1, (keys.shape[1], -1))
    scores = (queries @ keys.mT * layer.scale).masked_fill(~seen[:, None, None], -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True)
    if layer.sinks is not None:
        log_sums = log_sums.logaddexp(layer.sinks.float().view(log_sums.shape[1:]))
    return ((scores - log_sums).exp() @ values).flatten(1).to(q.dtype)
