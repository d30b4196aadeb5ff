"""The residual sum with the RMS norm that follows it, the gated activation, and a router's choice."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import overlap
from fp4kit.kernels.card import Card
from fp4kit.kernels.overlap import launch_options

GATE_BLOCK = 1024
LEAST_KEY = tl.constexpr(-(2**31))


@triton.jit
def add_and_normalise_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    # The only read that misses the L2, and no launch ahead writes it.
    weight = tl.load(weight_ptr + columns, inside)
    overlap.follow_previous_launch(OVERLAP)

    row = tl.load(residual_ptr + at, inside, other=0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + at, inside, other=0.0)
        row = (row.to(tl.float32) + update.to(tl.float32)).to(row.dtype)
        tl.store(residual_ptr + at, row, inside)
    row = row.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out_ptr + at, row * weight.to(tl.float32), inside)


def add_and_normalise(
    card: Card, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> Tensor:
    """Adds `update` to `residual` in place, and returns the sum's RMS norm. Both are contiguous rows."""
    (rows, width), out = residual.shape, torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    add_and_normalise_kernel[(rows,)](
        residual, update, weight, out, width, epsilon, block, num_warps=8, **launch_options(card)
    )
    return out


@triton.jit
def gate_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    strides: tl.tuple,
    out_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    overlap.follow_previous_launch(OVERLAP)
    gates = tl.load(gate_ptr + row * strides[0] + columns, inside).to(tl.float32)
    ups = tl.load(up_ptr + row * strides[1] + columns, inside).to(tl.float32)
    tl.store(out_ptr + row * width + columns, gates * tl.sigmoid(gates) * ups, inside)


def gate(card: Card, gates: Tensor, ups: Tensor) -> Tensor:
    """`silu(gates) * ups`. Rows may lie any distance apart."""
    (rows, width), out = gates.shape, gates.new_empty(gates.shape)
    gate_kernel[(rows, triton.cdiv(width, GATE_BLOCK))](
        gates, ups, (gates.stride(0), ups.stride(0)), out, width, GATE_BLOCK, **launch_options(card)
    )
    return out


@triton.jit
def choose_kernel(
    logits_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALISES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    overlap.follow_previous_launch(OVERLAP)
    logits = tl.load(logits_ptr + row * experts + each, each < experts, other=-float("inf")).to(tl.float32)
    # As integers they keep their order, a NaN has a place in it, and a warp finds the largest in one step.
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    keys, ranks = bits ^ (bits >> 31 & 0x7FFFFFFF), tl.where(each < experts, TOP_K, -1)
    for rank in tl.static_range(TOP_K):
        best = tl.max(tl.where(ranks == TOP_K, keys, LEAST_KEY))
        ranks = tl.where(
            each == tl.min(tl.where((ranks == TOP_K) & (keys == best), each, BLOCK)), rank, ranks
        )
    is_chosen, odds = (ranks >= 0) & (ranks < TOP_K), tl.exp(logits - tl.max(logits))
    total = tl.sum(tl.where(is_chosen, odds, 0.0) if RENORMALISES else odds)
    tl.store(chosen_ptr + row * TOP_K + ranks, each, is_chosen)
    tl.store(shares_ptr + row * TOP_K + ranks, odds / total, is_chosen)


def choose(card: Card, logits: Tensor, top_k: int, renormalises: bool) -> tuple[Tensor, Tensor]:
    """As the reference's, from contiguous rows."""
    rows, experts = logits.shape
    chosen, shares = (logits.new_empty((rows, top_k), dtype=dtype) for dtype in (torch.int64, torch.float32))
    block = triton.next_power_of_2(experts)
    choose_kernel[(rows,)](
        logits,
        chosen,
        shares,
        experts,
        top_k,
        renormalises,
        block,
        num_warps=max(1, block // 512),
        **launch_options(card),
    )
    return chosen, shares
