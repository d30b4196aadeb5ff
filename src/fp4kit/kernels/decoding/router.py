"""A router: its logits, and its choice of experts."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import overlap
from fp4kit.kernels.card import Card
from fp4kit.kernels.overlap import launch_options
from fp4kit.kernels.variants import launch

# cuBLAS takes two launches for so small a product, and overlaps neither. With more logits, it wins.
FEW_LOGITS = 2048
LEAST_KEY = tl.constexpr(-(2**31))


@triton.jit
def score_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    expert, row, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    # These miss the L2, and no launch ahead writes them.
    weight = tl.load(weight_ptr + expert * width + columns, columns < width, other=0.0)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + expert).to(tl.float32)
    overlap.follow_previous_launch(OVERLAP)
    x = tl.load(x_ptr + row * width + columns, columns < width, other=0.0)
    tl.store(
        logits_ptr + row * tl.num_programs(0) + expert,
        tl.sum(x.to(tl.float32) * weight.to(tl.float32)) + bias,
    )


def score(card: Card, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, of contiguous rows."""
    (rows, width), experts = x.shape, len(weight)
    if rows * experts > FEW_LOGITS or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    logits, block = x.new_empty((rows, experts)), triton.next_power_of_2(width)
    launch(score_kernel, (experts, rows))(x, weight, bias, logits, width, block, **launch_options(card))
    return logits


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
    launch(choose_kernel, (rows,))(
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
