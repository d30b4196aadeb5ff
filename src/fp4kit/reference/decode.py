"""The operations between a Llama-style decoder's GEMMs, in prefill and in decoding."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.reference import experts

# --- The residual stream


class Norm(NamedTuple):
    """An RMS norm: `x / rms(x) * (offset + weight)`. Gemma's offset is 1."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0


class Update(NamedTuple):
    """What attention or an MLP adds to the residual stream: `multiplier * norm(rows)`."""

    rows: Tensor
    multiplier: float = 1.0
    norm: Norm | None = None
    # If the rows are experts' outputs, `experts.combine` first sums them with these. Both are [tokens, k].
    places: Tensor | None = None
    weights: Tensor | None = None


def _rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x.float()
    return F.rms_norm(x.float(), norm.weight.shape, norm.weight.float() + norm.offset, norm.epsilon)


def add_rms_norm(residual: Tensor, update: Update | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Returns the residual stream with the update added, and the RMS norm of that."""
    if update is not None:
        rows = update.rows
        if update.places is not None and update.weights is not None:
            rows = experts.combine(rows, update.places, update.weights, torch.float32)
        residual = (residual + _rms_norm(rows, update.norm) * update.multiplier).to(residual.dtype)
    return residual, _rms_norm(residual, norm).to(residual.dtype)


# --- An RMS norm that is split between two GEMMs
# The norm's divisor is one number for each row, so it commutes with the GEMM that follows. The GEMM before
# the norm applies the weight and sums squares, and the one after it divides.

# The columns under one sum of squares. Every tile of a GEMM's output is a whole number of these.
SQUARES_WIDTH = 16


class Residual(NamedTuple):
    """What a GEMM needs to add its output to the residual stream, and to start the norm that follows."""

    stream: Tensor
    multiplier: float
    norm_weight: Tensor


class Rms(NamedTuple):
    """What a GEMM needs to finish the norm of its input."""

    # fp32 [rows, width / SQUARES_WIDTH].
    squares: Tensor
    epsilon: float


def start_norm(y: Tensor, residual: Residual) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the stream with y added, that times the norm's weight, and its sums of squares."""
    total = (residual.stream + y.float() * residual.multiplier).to(residual.stream.dtype)
    squares = total.float().unflatten(1, (-1, SQUARES_WIDTH)).square().sum(2)
    return total, (total.float() * residual.norm_weight.float()).to(total.dtype), squares


def finish_norm(y: Tensor, rms: Rms) -> Tensor:
    """Divides each row of a GEMM's fp32 sums by the RMS of the stream that it came from."""
    return y * (rms.squares.mean(1, keepdim=True) / SQUARES_WIDTH + rms.epsilon).rsqrt()


# --- Dense layers, and the MoE router

# So many rows of a weight are held in fp32 at a time, as a whole head could take gigabytes.
BAND_ROWS = 4096


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(x, weight, bias)`, rounded once."""
    y = torch.cat([x.float() @ band.float().T for band in weight.split(BAND_ROWS)], 1)
    return (y if bias is None else y + bias).to(x.dtype)


def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Returns the top-k experts and their fp32 softmax weights. Ties go to the lower index."""
    chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = logits.float().softmax(-1).gather(-1, chosen)
    return chosen, weights / weights.sum(-1, keepdim=True) if renormalize else weights


# --- Attention

# Prefill attends this many queries at a time, which bounds its mask.
QUERY_BAND = 256


class Heads(NamedTuple):
    """One attention layer's parameters."""

    scale: float
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    # Attention sinks: a logit for each query head, which takes part in the softmax and has no value.
    sinks: Tensor | None = None
    # The sliding window: how many tokens a query sees, itself included.
    window: int | None = None


class LayerCache(NamedTuple):
    """One attention layer's KV cache, and what is known of each of its slots. All are contiguous."""

    # [sequences, key heads, capacity, head size].
    keys: Tensor
    values: Tensor
    # bool [sequences, capacity]: False for padding.
    visible: Tensor
    # fp32 [sequences, capacity, rotary size]: the cosines of RoPE's angles, then their sines.
    angles: Tensor


def _rope(heads: Tensor, norm: Norm | None, angles: Tensor) -> Tensor:
    """Applies any QK norm, and then rotates the first `rotary size` dimensions of each head."""
    (cos, sin), half = angles.chunk(2, -1), angles.shape[-1] // 2
    low, high, rest = _rms_norm(heads, norm).tensor_split((half, 2 * half), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(heads.dtype)


def _append(qkv: Tensor, heads: Heads, cache: LayerCache, slots: Tensor) -> Tensor:
    """Writes keys and values to the slots, and returns the queries [sequences, heads, tokens, size]."""
    sequences, key_heads, _, size = cache.keys.shape
    by_head = qkv.view(sequences, len(slots), -1, size).transpose(1, 2)
    (q, k, v), angles = by_head.tensor_split((-2 * key_heads, -key_heads), 1), cache.angles[:, None, slots]
    cache.keys.index_copy_(2, slots, _rope(k, heads.key_norm, angles))
    cache.values.index_copy_(2, slots, v)
    return _rope(q, heads.query_norm, angles)


def _attend(q: Tensor, heads: Heads, cache: LayerCache, slots: Tensor, first: int, end: int) -> Tensor:
    """Attends the queries of these slots to a range of the cache. A query that sees nothing gets zeros."""
    ages = slots[:, None] - torch.arange(first, end, device=q.device)
    is_seen = cache.visible[:, None, None, first:end] & (ages >= 0) & (ages < (heads.window or end))
    # An unfilled slot may hold NaNs.
    is_filled = ages[-1, :, None] >= 0
    keys, values = (each[:, :, first:end].float().where(is_filled, 0) for each in (cache.keys, cache.values))
    mask = torch.where(is_seen, 0.0, -torch.inf).float()
    if heads.sinks is not None:
        # A sink is one more key and value of zeros, with its logit in the mask.
        keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
        mask = F.pad(mask, (0, 1)).repeat(1, q.shape[1], 1, 1)
        mask[..., -1] = heads.sinks[:, None]
    out = F.scaled_dot_product_attention(q.float(), keys, values, mask, scale=heads.scale, enable_gqa=True)
    return out.to(q.dtype).transpose(1, 2).flatten(2)


def decode_attention(qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor:
    """Appends one token for each sequence to the KV cache, and attends over the cache. It never syncs.

    Args:
        qkv: [sequences, (query heads + 2 * key heads) * head size], before the QK norm and RoPE.
        length: int32 [1], the slots that are filled. It is on the device, so that a graph can advance it.
    """
    slots = length.long()
    return _attend(_append(qkv, heads, cache, slots), heads, cache, slots, 0, cache.keys.shape[2])[:, 0]


def prefill_attention(qkv: Tensor, heads: Heads, cache: LayerCache, length: int, is_padded: bool) -> Tensor:
    """Does the same for several tokens of each sequence, whose rows of qkv are adjacent.

    Without `is_padded`, a kernel need not read `cache.visible`.
    """
    slots = torch.arange(length, length + len(qkv) // len(cache.keys), device=qkv.device)
    q, bands = _append(qkv, heads, cache, slots), []
    for first in range(0, len(slots), QUERY_BAND):
        band = slice(first, min(first + QUERY_BAND, len(slots)))
        oldest = max(length + first + 1 - heads.window, 0) if heads.window else 0
        bands.append(_attend(q[:, :, band], heads, cache, slots[band], oldest, length + band.stop))
    return torch.cat(bands, 1).flatten(0, 1)
