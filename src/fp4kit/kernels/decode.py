"""The fused kernels between a decoder's GEMMs, for one new token per sequence.

They mirror `reference/decode.py`. With PDL each lets the next GEMM start at once and prefetch its weights.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.decode import AttentionLayer, DecodeState

# --- Attention


# The smallest dimension that `tl.dot` takes.
MIN_DOT_SIZE = 16
# Loads are not pipelined, so it takes several CTAs per SM to saturate memory bandwidth.
CTAS_PER_SM = 4
MAX_SPLITS = 32
KEY_TILE_BYTES = 16384
# Finite, so that a split with no visible token gets a weight of zero and not NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _qk_norm_rope(
    head_ptrs: tl.tensor,
    is_head: tl.tensor,
    rotary: tl.tuple,
    norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Loads heads [rows, size], and applies any RMS norm and then RoPE, which pairs d with d + size / 2."""
    cos_ptr, sin_ptr = rotary
    ds = tl.arange(0, BLOCK_SIZE)[None, :]
    partners, mask = (ds + SIZE // 2) % SIZE, ds < SIZE
    own = tl.load(head_ptrs + ds, is_head & mask, other=0.0).to(tl.float32)
    partner = tl.load(head_ptrs + partners, is_head & mask, other=0.0).to(tl.float32)
    if norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= factor * tl.load(norm_ptr + ds, mask, other=0.0).to(tl.float32)
        partner *= factor * tl.load(norm_ptr + partners).to(tl.float32)
    cos, sin = tl.load(cos_ptr + ds, mask, other=0.0), tl.load(sin_ptr + ds, mask, other=0.0)
    rotated = own * cos + tl.where(ds < SIZE // 2, -partner, partner) * sin
    return rotated.to(head_ptrs.dtype.element_ty)


@triton.jit(do_not_specialize=["capacity"])
def attention_kernel(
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
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    capacity: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Flash-decoding: attends the queries that share one key head to one split of the KV cache.

    The last split also appends the new token, and starts its softmax with that token from registers, so no
    CTA reads what another writes.
    """
    index, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    sequence, head = index // KEY_HEADS, index % KEY_HEADS
    members, ds = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    is_member, mask = members < GROUP, ds < SIZE
    keys_ptr += index * capacity * SIZE
    values_ptr += index * capacity * SIZE
    rotary = cos_ptr + sequence * SIZE, sin_ptr + sequence * SIZE
    pdl.pdl_wait(PDL)

    length = tl.load(length_ptr)
    q_ptrs = q_ptr + sequence * strides[0] + (head * GROUP + members) * SIZE
    q = _qk_norm_rope(q_ptrs, is_member, rotary, query_norm_ptr, epsilon, SIZE, BLOCK_SIZE)
    row_max = tl.full([BLOCK_GROUP, 1], NO_SCORE, tl.float32)
    total = tl.zeros([BLOCK_GROUP, 1], tl.float32)
    acc = tl.zeros([BLOCK_GROUP, BLOCK_SIZE], tl.float32)
    if split == splits - 1:
        k = _qk_norm_rope(
            k_ptr + sequence * strides[1] + head * SIZE, True, rotary, key_norm_ptr, epsilon, SIZE, BLOCK_SIZE
        )
        v = tl.load(v_ptr + sequence * strides[2] + head * SIZE + ds, mask, other=0.0)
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

    oldest = 0 if window is None else tl.maximum(length + 1 - window, 0)
    share = tl.cdiv(length - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    first = oldest + split * share
    while first < tl.minimum(oldest + (split + 1) * share, length):
        positions = first + tl.arange(0, BLOCK_KEYS)
        at, is_filled = positions[:, None] * SIZE + ds, (positions < length)[:, None] & mask
        keys = tl.load(keys_ptr + at, is_filled, other=0.0)
        values = tl.load(values_ptr + at, is_filled, other=0.0)
        visible = tl.load(visible_ptr + sequence * capacity + positions, positions < length, other=False)
        scores = tl.where(visible[None, :], tl.dot(q, keys.T, input_precision="ieee") * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_max), tl.exp(row_max - new_max)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay, input_precision="ieee")
        row_max = new_max
        first += BLOCK_KEYS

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
    lse = tl.load(lse_ptr + parts, is_split, other=-float("inf"))
    partials = tl.load(partials_ptr + parts * SIZE + ds[None, :], is_split & (ds < SIZE)[None, :], other=0.0)
    weights = tl.exp(lse - tl.max(lse))
    tl.store(out_ptr + head * SIZE + ds, tl.sum(weights * partials, 0) / tl.sum(weights), ds < SIZE)


def decode_attention(
    gpu: DeviceInfo, q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, state: DecodeState
) -> Tensor:
    """Appends to the KV cache and attends over its filled part. Only q, k and v may have row strides."""
    sequences, key_heads, capacity, size = layer.keys.shape
    query_heads = q.shape[1] // size
    group = query_heads // key_heads
    block_group, block_size = (max(MIN_DOT_SIZE, triton.next_power_of_2(side)) for side in (group, size))
    block_keys = min(64, KEY_TILE_BYTES // (block_size * q.itemsize))
    wanted = CTAS_PER_SM * gpu.num_sms // (sequences * key_heads)
    splits = max(1, min(wanted, triton.cdiv(min(capacity, layer.window or capacity), block_keys), MAX_SPLITS))

    partials = q.new_empty((sequences * query_heads, splits, size), dtype=torch.float32)
    lse, out = partials.new_empty(partials.shape[:2]), q.new_empty(q.shape)
    shared = dict(partials_ptr=partials, lse_ptr=lse, SIZE=size, BLOCK_SIZE=block_size, **pdl_options(gpu))
    launch(
        attention_kernel,
        (sequences * key_heads, splits),
        q_ptr=q,
        k_ptr=k,
        v_ptr=v,
        strides=(q.stride(0), k.stride(0), v.stride(0)),
        keys_ptr=layer.keys,
        values_ptr=layer.values,
        scale=layer.scale,
        query_norm_ptr=layer.query_norm,
        key_norm_ptr=layer.key_norm,
        epsilon=layer.epsilon,
        sinks_ptr=layer.sinks,
        window=layer.window,
        length_ptr=state.length,
        visible_ptr=state.visible,
        cos_ptr=state.cos,
        sin_ptr=state.sin,
        capacity=capacity,
        KEY_HEADS=key_heads,
        GROUP=group,
        BLOCK_GROUP=block_group,
        BLOCK_KEYS=block_keys,
        **shared,
    )
    launch(
        merge_splits_kernel, (len(partials),), out_ptr=out, splits=splits, BLOCK_SPLITS=MAX_SPLITS, **shared
    )
    return out


# --- Norm and activation


SILU_BLOCK = 1024


@triton.jit
def fused_add_rms_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, mask = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    # Load before the PDL wait: this is the only read that misses L2, and no earlier kernel writes it.
    weight = tl.load(weight_ptr + columns, mask)
    pdl.pdl_wait(PDL)

    row = tl.load(residual_ptr + at, mask, other=0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + at, mask, other=0.0)
        row = (row.to(tl.float32) + update.to(tl.float32)).to(row.dtype)
        tl.store(sum_ptr + at, row, mask)
    row = row.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out_ptr + at, row * weight.to(tl.float32), mask)


def fused_add_rms_norm(
    gpu: DeviceInfo, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns `residual + update`, and the RMS norm of that sum. Both inputs are contiguous."""
    (rows, width), out = residual.shape, torch.empty_like(residual)
    total = residual if update is None else torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    launch(
        fused_add_rms_norm_kernel,
        (rows,),
        residual_ptr=residual,
        update_ptr=update,
        weight_ptr=weight,
        sum_ptr=total,
        out_ptr=out,
        width=width,
        epsilon=epsilon,
        BLOCK=block,
        num_warps=8,
        **pdl_options(gpu),
    )
    return total, out


@triton.jit
def silu_and_mul_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    strides: tl.tuple,
    out_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    pdl.pdl_wait(PDL)
    gates = tl.load(gate_ptr + row * strides[0] + columns, mask).to(tl.float32)
    ups = tl.load(up_ptr + row * strides[1] + columns, mask).to(tl.float32)
    tl.store(out_ptr + row * width + columns, gates * tl.sigmoid(gates) * ups, mask)


def silu_and_mul(gpu: DeviceInfo, gates: Tensor, ups: Tensor) -> Tensor:
    """Returns `silu(gates) * ups`. The inputs may have any row stride."""
    (rows, width), out = gates.shape, gates.new_empty(gates.shape)
    launch(
        silu_and_mul_kernel,
        (rows, triton.cdiv(width, SILU_BLOCK)),
        gate_ptr=gates,
        up_ptr=ups,
        strides=(gates.stride(0), ups.stride(0)),
        out_ptr=out,
        width=width,
        BLOCK=SILU_BLOCK,
        **pdl_options(gpu),
    )
    return out


# --- MoE router


# cuBLAS takes two launches for so small a GEMM, and uses PDL for neither. With more logits, it is faster.
FEW_LOGITS = 2048
MIN_KEY = tl.constexpr(-(2**31))


@triton.jit
def router_logits_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, row, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    # Load before the PDL wait: these miss L2, and no earlier kernel writes them.
    weight = tl.load(weight_ptr + expert * width + columns, columns < width, other=0.0)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + expert).to(tl.float32)
    pdl.pdl_wait(PDL)
    x = tl.load(x_ptr + row * width + columns, columns < width, other=0.0)
    tl.store(
        logits_ptr + row * tl.num_programs(0) + expert,
        tl.sum(x.to(tl.float32) * weight.to(tl.float32)) + bias,
    )


def router_logits(gpu: DeviceInfo, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(x, weight, bias)`, for contiguous x."""
    (rows, width), experts = x.shape, len(weight)
    if rows * experts > FEW_LOGITS or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    logits, block = x.new_empty((rows, experts)), triton.next_power_of_2(width)
    launch(
        router_logits_kernel,
        (experts, rows),
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        logits_ptr=logits,
        width=width,
        BLOCK=block,
        **pdl_options(gpu),
    )
    return logits


@triton.jit
def topk_softmax_kernel(
    logits_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl.pdl_wait(PDL)
    logits = tl.load(logits_ptr + row * experts + each, each < experts, other=-float("inf")).to(tl.float32)
    # As integers the logits keep their order, NaN has a place in it, and a warp finds the maximum in one
    # `redux`.
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    keys, ranks = bits ^ (bits >> 31 & 0x7FFFFFFF), tl.where(each < experts, TOP_K, -1)
    for rank in tl.static_range(TOP_K):
        best = tl.max(tl.where(ranks == TOP_K, keys, MIN_KEY))
        ranks = tl.where(
            each == tl.min(tl.where((ranks == TOP_K) & (keys == best), each, BLOCK)), rank, ranks
        )
    is_chosen, exps = (ranks >= 0) & (ranks < TOP_K), tl.exp(logits - tl.max(logits))
    total = tl.sum(tl.where(is_chosen, exps, 0.0) if RENORMALIZE else exps)
    tl.store(chosen_ptr + row * TOP_K + ranks, each, is_chosen)
    tl.store(weights_ptr + row * TOP_K + ranks, exps / total, is_chosen)


def topk_softmax(gpu: DeviceInfo, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Returns the top-k experts and their fp32 softmax weights, for contiguous logits."""
    rows, experts = logits.shape
    chosen, weights = (logits.new_empty((rows, top_k), dtype=dtype) for dtype in (torch.int64, torch.float32))
    block = triton.next_power_of_2(experts)
    launch(
        topk_softmax_kernel,
        (rows,),
        logits_ptr=logits,
        chosen_ptr=chosen,
        weights_ptr=weights,
        experts=experts,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        BLOCK=block,
        num_warps=max(1, block // 512),
        **pdl_options(gpu),
    )
    return chosen, weights
