"""Attention for one new token per sequence, with the KV cache split over the SMs."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.decode import rope
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.decode import Heads, LayerCache

# Loads are not pipelined, so it takes several CTAs per SM to saturate memory bandwidth.
CTAS_PER_SM = 4
MAX_SPLITS = 32
KEY_TILE_BYTES = 8192
# Finite, so that a split with no visible token gets a weight of zero and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _load_tile(
    cache: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    ds: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tuple:
    """Loads the keys and values from slot `first` on, and which of them are visible."""
    keys_ptr, values_ptr, visible_ptr = cache
    slots = first + tl.arange(0, BLOCK_KEYS)
    at, mask = slots[:, None] * SIZE + ds, (slots < end)[:, None] & (ds < SIZE)
    keys, values = tl.load(keys_ptr + at, mask, other=0.0), tl.load(values_ptr + at, mask, other=0.0)
    return keys, values, tl.load(visible_ptr + slots, slots < end, other=False)


@triton.jit(do_not_specialize=["capacity", "window"])
def flash_decoding_kernel(
    qkv_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    visible_ptr: tl.tensor,
    length_ptr: tl.tensor,
    scale: tl.tensor,
    sinks_ptr: tl.tensor,
    window: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends the queries that share one key head to one split of the KV cache.

    The last split also appends the new token, and starts its softmax with that token from registers, so no
    CTA reads what another writes.
    """
    index, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, head = index // KEY_HEADS, index % KEY_HEADS
    members, ds = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    is_member, mask = members < GROUP, ds < SIZE
    qkv_ptr += sequence * (GROUP + 2) * KEY_HEADS * SIZE
    keys_ptr += index * capacity * SIZE
    values_ptr += index * capacity * SIZE
    cache = keys_ptr, values_ptr, visible_ptr + sequence * capacity

    # The kernel before this one writes only q, k and v. So the first tile comes from DRAM while it finishes.
    length = tl.load(length_ptr)
    oldest = tl.maximum(length + 1 - window, 0)
    share = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    first, end = oldest + split * share, tl.minimum(oldest + (split + 1) * share, length)
    keys, values, visible = _load_tile(cache, first, end, ds, SIZE, BLOCK_KEYS)
    rotation = rope.load_rotation(angles_ptr + (sequence * capacity + length) * ROTARY, ds, ROTARY)
    pdl.pdl_wait(PDL)

    q = rope.qk_norm_rope(
        qkv_ptr + (head * GROUP + members) * SIZE, is_member, ds, rotation, query_norm, SIZE
    )
    row_max = tl.full([BLOCK_GROUP, 1], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_GROUP, 1], tl.float32)
    acc = tl.zeros([BLOCK_GROUP, BLOCK_SIZE], tl.float32)
    if split == splits - 1:
        k_ptr = qkv_ptr + (GROUP * KEY_HEADS + head) * SIZE
        v = tl.load(k_ptr + KEY_HEADS * SIZE + ds, mask, other=0.0)
        k = rope.qk_norm_rope(k_ptr, True, ds, rotation, key_norm, SIZE)
        tl.store(keys_ptr + length * SIZE + ds, k, mask)
        tl.store(values_ptr + length * SIZE + ds, v, mask)
        row_max = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1, keep_dims=True) * scale
        total += 1.0
        acc += v.to(tl.float32)
        if sinks_ptr is not None:
            sinks = tl.load(sinks_ptr + head * GROUP + members, is_member, other=0.0).to(tl.float32)
            own, row_max = row_max, tl.maximum(row_max, sinks)
            total = tl.exp(own - row_max) + tl.exp(sinks - row_max)
            acc *= tl.exp(own - row_max)

    while first < end:
        scores = tl.where(visible[None, :], tl.dot(q, keys.T, input_precision="ieee") * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay, input_precision="ieee")
        row_max, first = new_max, first + BLOCK_KEYS
        keys, values, visible = _load_tile(cache, first, end, ds, SIZE, BLOCK_KEYS)

    # The largest score's own weight is 1, so only an empty split sums to less.
    total = tl.maximum(total, 1.0)
    parts = (index * GROUP + members) * splits + split
    tl.store(partials_ptr + parts * SIZE + ds, acc / total, is_member & mask)
    tl.store(lse_ptr + parts, row_max + tl.log(total), is_member)


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Combines the splits' partial outputs, weighted by their log-sum-exp."""
    head, each, ds = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_SIZE)
    parts, is_split = (head * splits + each)[:, None], (each < splits)[:, None]
    pdl.pdl_wait(PDL)
    partials = tl.load(partials_ptr + parts * SIZE + ds[None, :], is_split & (ds < SIZE)[None, :], other=0.0)
    lse = tl.load(lse_ptr + parts, is_split, other=-float("inf"))
    weights = tl.exp(lse - tl.max(lse))
    tl.store(out_ptr + head * SIZE + ds, tl.sum(weights * partials, 0) / tl.sum(weights), ds < SIZE)


def decode_attention(gpu: DeviceInfo, qkv: Tensor, heads: Heads, cache: LayerCache, length: Tensor) -> Tensor:
    """The launch just before must not write the cache or `length`, which are read before the PDL wait."""
    (sequences, key_heads, capacity, size), layer = cache.keys.shape, rope.layer_arguments(gpu, qkv, cache)
    group, block_size, window = layer["GROUP"], layer["BLOCK_SIZE"], min(heads.window or capacity, capacity)
    block_keys = max(rope.MIN_DOT_SIZE, min(64, KEY_TILE_BYTES // (block_size * qkv.itemsize)))
    wanted = CTAS_PER_SM * gpu.num_sms // (sequences * key_heads)
    splits = max(1, min(wanted, triton.cdiv(window, block_keys), MAX_SPLITS))

    partials = qkv.new_empty((sequences * key_heads * group, splits, size), dtype=torch.float32)
    lse, out = partials.new_empty(partials.shape[:2]), qkv.new_empty((sequences, key_heads * group * size))
    launch(
        flash_decoding_kernel,
        (sequences * key_heads, splits),
        visible_ptr=cache.visible,
        length_ptr=length,
        scale=float(heads.scale),
        sinks_ptr=heads.sinks,
        window=window,
        partials_ptr=partials,
        lse_ptr=lse,
        BLOCK_GROUP=max(rope.MIN_DOT_SIZE, triton.next_power_of_2(group)),
        BLOCK_KEYS=block_keys,
        **rope.rope_arguments(qkv, heads, cache),
        **layer,
    )
    launch(
        merge_splits_kernel,
        (len(partials),),
        partials_ptr=partials,
        lse_ptr=lse,
        out_ptr=out,
        splits=splits,
        SIZE=size,
        BLOCK_SIZE=block_size,
        BLOCK_SPLITS=MAX_SPLITS,
        **pdl_options(gpu),
    )
    return out
