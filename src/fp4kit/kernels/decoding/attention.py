"""Attention for one new token, from the projections' outputs, reading only the filled part of the cache.

A block takes the queries that share a key head, and one split of the cached keys. A second kernel joins the
splits. The new token is in none: it starts the last split's softmax, so no block reads what another writes.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import overlap
from fp4kit.kernels.card import Card
from fp4kit.kernels.overlap import launch_options
from fp4kit.kernels.variants import launch
from fp4kit.reference.decoding import Context, Heads

# The least that `tl.dot` takes along any side.
LEAST_TILE = 16
# Loads are not pipelined, so it takes several blocks on a multiprocessor to keep the memory busy.
BLOCKS_PER_MULTIPROCESSOR = 4
MAX_SPLITS = 32
KEY_TILE_BYTES = 16384
# Finite, so that a split with nothing visible weighs zero and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _positioned(
    head_ptrs: tl.tensor,
    is_head: tl.tensor,
    rotary: tl.tuple,
    norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Heads [rows, size], normalised and then turned: element d pairs with d + size / 2."""
    cos_ptr, sin_ptr = rotary
    ds = tl.arange(0, BLOCK_SIZE)[None, :]
    partners, inside = (ds + SIZE // 2) % SIZE, ds < SIZE
    own = tl.load(head_ptrs + ds, is_head & inside, other=0.0).to(tl.float32)
    partner = tl.load(head_ptrs + partners, is_head & inside, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= factor * tl.load(norm_ptr + ds, inside, other=0.0).to(tl.float32)
        partner *= factor * tl.load(norm_ptr + partners).to(tl.float32)
    cos, sin = tl.load(cos_ptr + ds, inside, other=0.0), tl.load(sin_ptr + ds, inside, other=0.0)
    turned = own * cos + tl.where(ds < SIZE // 2, -partner, partner) * sin
    return turned.to(head_ptrs.dtype.element_ty)


@triton.jit(do_not_specialize=["capacity"])
def attend_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    strides: tl.tuple,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scale: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    sinks_ptr: tl.tensor,
    window: tl.tensor,
    length_ptr: tl.tensor,
    visible_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    means_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, head = index // KEY_HEADS, index % KEY_HEADS
    members, ds = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    is_member, inside = members < GROUP, ds < SIZE
    keys_ptr += index * capacity * SIZE
    values_ptr += index * capacity * SIZE
    rotary = cos_ptr + sequence * SIZE, sin_ptr + sequence * SIZE
    overlap.follow_previous_launch(OVERLAP)

    length = tl.load(length_ptr)
    q_ptrs = q_ptr + sequence * strides[0] + (head * GROUP + members) * SIZE
    q = _positioned(q_ptrs, is_member, rotary, query_norm_ptr, epsilon, SIZE, BLOCK_SIZE)
    top = tl.full([BLOCK_GROUP, 1], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_GROUP, 1], tl.float32)
    mixed = tl.zeros([BLOCK_GROUP, BLOCK_SIZE], tl.float32)
    if split == splits - 1:
        k = _positioned(
            k_ptr + sequence * strides[1] + head * SIZE, True, rotary, key_norm_ptr, epsilon, SIZE, BLOCK_SIZE
        )
        v = tl.load(v_ptr + sequence * strides[2] + head * SIZE + ds, inside, other=0.0)
        tl.store(keys_ptr + length * SIZE + ds, k, inside)
        tl.store(values_ptr + length * SIZE + ds, v, inside)
        top = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1, keep_dims=True) * scale
        total += 1.0
        mixed += v.to(tl.float32)
        if sinks_ptr is not None:
            sinks = tl.load(sinks_ptr + head * GROUP + members, is_member, other=0.0).to(tl.float32)
            own, top = top, tl.maximum(top, sinks)
            total = tl.exp(own - top) + tl.exp(sinks - top)
            mixed *= tl.exp(own - top)

    oldest = 0 if window is None else tl.maximum(length + 1 - window, 0)
    share = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    first = oldest + split * share
    while first < tl.minimum(oldest + (split + 1) * share, length):
        slots = first + tl.arange(0, BLOCK_KEYS)
        at, is_filled = slots[:, None] * SIZE + ds, (slots < length)[:, None] & inside
        keys = tl.load(keys_ptr + at, is_filled, other=0.0)
        values = tl.load(values_ptr + at, is_filled, other=0.0)
        visible = tl.load(visible_ptr + sequence * capacity + slots, slots < length, other=False)
        scores = tl.where(visible[None, :], tl.dot(q, keys.T, input_precision="ieee") * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay, input_precision="ieee")
        top = new_top
        first += BLOCK_KEYS

    # The top score's own weight is 1, so only an empty split has less.
    total = tl.maximum(total, 1.0)
    parts = (index * GROUP + members) * splits + split
    tl.store(means_ptr + parts * SIZE + ds, mixed / total, is_member & inside)
    tl.store(log_sums_ptr + parts, top + tl.log(total), is_member)


@triton.jit(do_not_specialize=["splits"])
def join_splits_kernel(
    means_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, each, ds = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_SIZE)
    parts, is_split = (head * splits + each)[:, None], (each < splits)[:, None]
    overlap.follow_previous_launch(OVERLAP)
    log_sums = tl.load(log_sums_ptr + parts, is_split, other=-float("inf"))
    means = tl.load(means_ptr + parts * SIZE + ds[None, :], is_split & (ds < SIZE)[None, :], other=0.0)
    weights = tl.exp(log_sums - tl.max(log_sums))
    tl.store(out_ptr + head * SIZE + ds, tl.sum(weights * means, 0) / tl.sum(weights), ds < SIZE)


def attend(card: Card, q: Tensor, k: Tensor, v: Tensor, heads: Heads, context: Context) -> Tensor:
    """As the reference's. The rows of q, k and v may lie any distance apart, and all else is contiguous."""
    sequences, key_heads, capacity, size = heads.keys.shape
    query_heads = q.shape[1] // size
    group = query_heads // key_heads
    block_group, block_size = (max(LEAST_TILE, triton.next_power_of_2(side)) for side in (group, size))
    block_keys = min(64, KEY_TILE_BYTES // (block_size * q.itemsize))
    wanted = BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // (sequences * key_heads)
    splits = max(1, min(wanted, triton.cdiv(min(capacity, heads.window or capacity), block_keys), MAX_SPLITS))

    means = q.new_empty((sequences * query_heads, splits, size), dtype=torch.float32)
    log_sums, out = means.new_empty(means.shape[:2]), q.new_empty(q.shape)
    launch(attend_kernel, (sequences * key_heads, splits))(
        *(q, k, v, (q.stride(0), k.stride(0), v.stride(0))),
        *heads,
        *context,
        *(means, log_sums, capacity),
        *(key_heads, group, size, block_group, block_size, block_keys),
        **launch_options(card),
    )
    launch(join_splits_kernel, (len(means),))(
        means, log_sums, out, splits, size, block_size, MAX_SPLITS, **launch_options(card)
    )
    return out
