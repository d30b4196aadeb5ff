"""The QK norm and RoPE, and the kernel that applies them to a prompt and appends it to the KV cache."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.decode.norm import load_gain, norm_argument
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.decode import Heads, LayerCache

# The smallest dimension that `tl.dot` takes.
MIN_DOT_SIZE = 16
BLOCK_HEADS = tl.constexpr(8)


def layer_arguments(gpu: DeviceInfo, qkv: Tensor, cache: LayerCache) -> dict[str, Any]:
    """Returns the arguments that every attention kernel takes."""
    _, key_heads, capacity, size = cache.keys.shape
    return dict(
        keys_ptr=cache.keys,
        values_ptr=cache.values,
        capacity=capacity,
        KEY_HEADS=key_heads,
        GROUP=qkv.shape[1] // (key_heads * size) - 2,
        SIZE=size,
        BLOCK_SIZE=max(MIN_DOT_SIZE, triton.next_power_of_2(size)),
        **pdl_options(gpu),
    )


def rope_arguments(qkv: Tensor, heads: Heads, cache: LayerCache) -> dict[str, Any]:
    return dict(
        qkv_ptr=qkv,
        angles_ptr=cache.angles,
        query_norm=norm_argument(heads.query_norm),
        key_norm=norm_argument(heads.key_norm),
        ROTARY=cache.angles.shape[2],
    )


@triton.jit
def load_rotation(angles_ptr: tl.tensor, ds: tl.tensor, ROTARY: tl.constexpr) -> tl.tuple:
    """Returns, for each dimension, its cosine, its signed sine, and the dimension that it is paired with."""
    HALF: tl.constexpr = ROTARY // 2
    cos = tl.load(angles_ptr + ds % HALF, ds < ROTARY, other=1.0)
    sin = tl.load(angles_ptr + HALF + ds % HALF, ds < ROTARY, other=0.0)
    return cos, tl.where(ds < HALF, -sin, sin), (ds + HALF) % ROTARY


@triton.jit
def qk_norm_rope(
    head_ptrs: tl.tensor,
    is_head: tl.tensor,
    ds: tl.tensor,
    rotation: tl.tuple,
    norm: tl.tuple,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Loads heads [rows, size], and applies any RMS norm and then RoPE."""
    cos, sin, partners = rotation
    mask = ds < SIZE
    own = tl.load(head_ptrs + ds, is_head & mask, other=0.0).to(tl.float32)
    partner = tl.load(head_ptrs + partners, is_head & mask, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + norm[1])
        own *= factor * load_gain(norm, ds, mask)
        partner *= factor * load_gain(norm, partners, mask)
    return (own * cos + partner * sin).to(head_ptrs.dtype.element_ty)


@triton.jit(do_not_specialize=["length", "tokens", "capacity"])
def rope_append_kernel(
    qkv_ptr: tl.tensor,
    angles_ptr: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One CTA takes all the heads of one token."""
    QUERY_HEADS: tl.constexpr = GROUP * KEY_HEADS
    row, ds = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SIZE)[None, :]
    sequence, slot = row // tokens, length + row % tokens
    qkv_ptr += row * (QUERY_HEADS + 2 * KEY_HEADS) * SIZE
    pdl.pdl_wait(PDL)

    rotation = load_rotation(angles_ptr + (sequence * capacity + slot) * ROTARY, ds, ROTARY)
    for first in tl.static_range(0, QUERY_HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        q = qk_norm_rope(qkv_ptr + heads * SIZE, heads < QUERY_HEADS, ds, rotation, query_norm, SIZE)
        tl.store(q_ptr + (row * QUERY_HEADS + heads) * SIZE + ds, q, (heads < QUERY_HEADS) & (ds < SIZE))
    for first in tl.static_range(0, KEY_HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS)[:, None]
        k_ptrs, mask = qkv_ptr + (QUERY_HEADS + heads) * SIZE, (heads < KEY_HEADS) & (ds < SIZE)
        k = qk_norm_rope(k_ptrs, heads < KEY_HEADS, ds, rotation, key_norm, SIZE)
        v = tl.load(k_ptrs + KEY_HEADS * SIZE + ds, mask)
        at = ((sequence * KEY_HEADS + heads) * capacity + slot) * SIZE + ds
        tl.store(keys_ptr + at, k, mask)
        tl.store(values_ptr + at, v, mask)


def rope_append(gpu: DeviceInfo, qkv: Tensor, heads: Heads, cache: LayerCache, length: int) -> Tensor:
    """Writes keys and values after the first `length` slots, and returns the queries."""
    sequences, key_heads, _, size = cache.keys.shape
    q = qkv.new_empty((len(qkv), qkv.shape[1] - 2 * key_heads * size))
    launch(
        rope_append_kernel,
        (len(qkv),),
        q_ptr=q,
        length=length,
        tokens=len(qkv) // sequences,
        **rope_arguments(qkv, heads, cache),
        **layer_arguments(gpu, qkv, cache),
    )
    return q
