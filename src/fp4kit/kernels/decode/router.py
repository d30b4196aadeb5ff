"""An MoE router's choice of experts, from its logits."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch

MIN_KEY = tl.constexpr(-(2**31))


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
