"""Causal attention of a prompt over the KV cache.

torch's own takes padding and a sliding window only as a mask of length² entries, and has no sinks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.decode import rope
from fp4kit.kernels.decode.flash_decoding import NO_SCORE
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.decode import Heads, LayerCache

# Scores are kept in base 2, which is the exponential that the hardware has.
LOG2_E = tl.constexpr(math.log2(math.e))


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def choose_tile(row_bytes: int, gpu: DeviceInfo) -> Tile:
    """Returns the largest tile that does not spill, with as many stages as fit in shared memory."""
    if gpu.has_wgmma and row_bytes <= 256:
        # Two of these share an SM, and hide each other's softmax. On an H100, 128 queries are a tenth slower.
        return Tile(64, 64, 4, 3)
    queries = min(128 if gpu.capability else 64, (32 << 10) // row_bytes)
    return Tile(queries, queries // 2, 8, max(1, min(3, gpu.shared_memory // (queries * row_bytes) - 1)))


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    slots: tl.tensor,
    cache: tl.tuple,
    bounds: tl.tuple,
    scale: tl.tensor,
    window: tl.tensor,
    IS_MASKED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Advances the online softmax over a range of keys. Unless it is masked, every query sees them all."""
    acc, row_max, total = state
    keys_ptr, values_ptr, visible_ptr = cache
    ds = tl.arange(0, q.shape[1])[None, :]
    for first in range(bounds[0], bounds[1], BLOCK_KEYS):
        key_slots = first + tl.arange(0, BLOCK_KEYS)
        at, mask = key_slots[:, None] * SIZE + ds, ds < SIZE
        if IS_MASKED:
            mask &= key_slots[:, None] < bounds[1]
        scores = tl.dot(q, tl.load(keys_ptr + at, mask, other=0.0).T, input_precision="ieee")
        if IS_MASKED:
            visible = tl.load(visible_ptr + key_slots, key_slots < bounds[1], other=False)
            # As unsigned numbers, the ages of later tokens are huge.
            ages = (slots[:, None] - key_slots[None, :]).to(tl.uint32)
            scores = tl.where(visible[None, :] & (ages < window), scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(weights, 1)
        values = tl.load(values_ptr + at, mask, other=0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return acc, row_max, total


@triton.jit(do_not_specialize=["window", "is_padded", "length", "tokens", "capacity"])
def flash_attention_kernel(
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    visible_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    sinks_ptr: tl.tensor,
    window: tl.tensor,
    is_padded: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One CTA takes a block of one head's queries. The latest blocks have most work, and so start first."""
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    blocks = tl.cdiv(tokens, BLOCK_QUERIES)
    across = tl.num_programs(0) // blocks
    index = (tl.program_id(0) % across).to(tl.int64)
    top = (blocks - 1 - tl.program_id(0) // across) * BLOCK_QUERIES
    sequence, head = index // HEADS, index % HEADS
    rows, ds = top + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_SIZE)[None, :]
    at = ((sequence * tokens + rows[:, None]) * HEADS + head) * SIZE + ds
    mask = (rows[:, None] < tokens) & (ds < SIZE)
    start = index // GROUP * capacity * SIZE
    cache = keys_ptr + start, values_ptr + start, visible_ptr + sequence * capacity
    pdl.pdl_wait(PDL)

    q = tl.load(q_ptr + at, mask, other=0.0)
    row_max, total = tl.full([BLOCK_QUERIES], NO_SCORE, tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
    if sinks_ptr is not None:
        row_max, total = total + tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E, total + 1.0
    state = tl.zeros([BLOCK_QUERIES, BLOCK_SIZE], tl.float32), row_max, total

    # Without padding, and inside the window, only the blocks on the diagonal need a mask.
    oldest, end = tl.maximum(length + top + 1 - window, 0), length + tl.minimum(top + BLOCK_QUERIES, tokens)
    masked = tl.where((is_padded != 0) | (end > window), oldest, (length + top) // BLOCK_KEYS * BLOCK_KEYS)
    slots, scale = length + rows, scale * LOG2_E
    state = _attend(state, q, slots, cache, (oldest, masked), scale, window, False, SIZE, BLOCK_KEYS)
    acc, _, total = _attend(state, q, slots, cache, (masked, end), scale, window, True, SIZE, BLOCK_KEYS)
    # A padding token may see nothing.
    tl.store(out_ptr + at, acc / tl.where(total == 0, 1.0, total)[:, None], mask)


def prefill_attention(
    gpu: DeviceInfo, qkv: Tensor, heads: Heads, cache: LayerCache, length: int, is_padded: bool
) -> Tensor:
    q, layer = rope.rope_append(gpu, qkv, heads, cache, length), rope.layer_arguments(gpu, qkv, cache)
    (sequences, _, capacity, size), out = cache.keys.shape, torch.empty_like(q)
    tokens, tile = len(q) // sequences, choose_tile(layer["BLOCK_SIZE"] * q.itemsize, gpu)
    launch(
        flash_attention_kernel,
        (sequences * q.shape[1] // size * triton.cdiv(tokens, tile.queries),),
        q_ptr=q,
        visible_ptr=cache.visible,
        out_ptr=out,
        scale=float(heads.scale),
        sinks_ptr=heads.sinks,
        window=min(heads.window or capacity, capacity),
        is_padded=int(is_padded),
        length=length,
        tokens=tokens,
        BLOCK_QUERIES=tile.queries,
        BLOCK_KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **layer,
    )
    return out
