"""Grouped GEMMs on dense weights, for the low-rank factors of adapters on experts.

They mirror `reference/experts.py`. torch's own grouped GEMM syncs on most GPUs and in most dtypes, needs a
rank that is a multiple of 8, and leaves the rows past the last offset unwritten.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, epilogue, expert_offsets, gemm_general, layouts
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.problem import DeviceInfo, max_m_tiles
from fp4kit.kernels.variants import launch
from fp4kit.reference.experts import clamp_offsets

BLOCK_M = 64


def _has_mma(gpu: DeviceInfo, dtype: torch.dtype) -> bool:
    return gemm_general.choose_config(BLOCK_M, dtype, gpu).operands != "ieee"


def _block(size: int, has_mma: bool) -> int:
    """Returns a tile's extent along N or K. Without tensor cores, whole rows of a tile are in registers."""
    return min(max(16, triton.next_power_of_2(size)), 128 if has_mma else 16)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, HAS_MMA: tl.constexpr) -> tl.tensor:
    if HAS_MMA:
        return tl.dot(a, b, acc)
    else:
        return tl.dot(codecs.widen(a), codecs.widen(b), acc, input_precision="ieee")


@triton.jit(do_not_specialize=["experts", "m"])
def grouped_mm_kernel(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_strides: tl.tuple,
    out_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    SCAN_WIDTH: tl.constexpr,
    HAS_MMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offsets = ExpertOffsets(offsets_ptr, experts, m)
    tile, first_n = expert_offsets.locate(out_ptr, offsets, n, SCAN_WIDTH, BLOCK_M, BLOCK_N)
    if tile.first_m < tile.end_m:
        ms, ns = (tile.first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_n + tl.arange(0, BLOCK_N)
        w_ptrs = w_ptr + tile.expert.to(tl.int64) * w_strides[0] + ns.to(tl.int64)[None, :] * w_strides[1]
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, k, BLOCK_K):
            ks = first + tl.arange(0, BLOCK_K)
            x = tl.load(
                x_ptr + ms[:, None] * k + ks[None, :], (ms < tile.end_m)[:, None] & (ks < k)[None, :], 0.0
            )
            w = tl.load(
                w_ptrs + ks.to(tl.int64)[:, None] * w_strides[2], (ks < k)[:, None] & (ns < n)[None, :], 0.0
            )
            acc = _dot(x, w, acc, HAS_MMA)
        epilogue.store(out_ptr, acc, ms, ns, tile.end_m, n, None, None, None, None)


def grouped_mm(gpu: DeviceInfo, x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """x and the offsets are contiguous, and w has any strides."""
    m, (experts, n, k), has_mma = len(x), w.shape, _has_mma(gpu, x.dtype)
    out, block_n = x.new_empty((m, n)), _block(n, has_mma)
    launch(
        grouped_mm_kernel,
        (max_m_tiles(m, experts, BLOCK_M) * triton.cdiv(n, block_n),),
        x_ptr=x,
        w_ptr=w,
        w_strides=w.stride(),
        out_ptr=out,
        offsets_ptr=offsets,
        experts=experts,
        m=m,
        n=n,
        k=k,
        SCAN_WIDTH=expert_offsets.scan_width(experts),
        HAS_MMA=has_mma,
        BLOCK_M=BLOCK_M,
        BLOCK_N=block_n,
        BLOCK_K=min(_block(k, has_mma), 64 if block_n > 32 else 128),
        num_stages=3 if gpu.shared_memory > 64 << 10 else 2,
    )
    return out


@triton.jit
def grouped_outer_kernel(
    dy_ptr: tl.tensor,
    x_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    HAS_MMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One CTA sums all of an expert's rows, so there are no atomics and the result is deterministic."""
    expert, first_n, first_k = layouts.locate_tile(n, k, BLOCK_N, BLOCK_K)
    ns, ks = first_n + tl.arange(0, BLOCK_N), first_k + tl.arange(0, BLOCK_K)
    first_m, end_m = tl.load(ends_ptr + expert - 1, expert > 0, 0), tl.load(ends_ptr + expert)
    acc = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for step in range(tl.cdiv(end_m - first_m, BLOCK_M)):
        ms = (first_m + step * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        dy = tl.load(dy_ptr + ms * n + ns[None, :], (ms < end_m) & (ns < n)[None, :], 0.0)
        x = tl.load(x_ptr + ms * k + ks[None, :], (ms < end_m) & (ks < k)[None, :], 0.0)
        acc = _dot(dy.T, x, acc, HAS_MMA)
    epilogue.store(dw_ptr + expert * n * k, acc, ns.to(tl.int64), ks, n, k, None, None, None, None)


def grouped_outer(gpu: DeviceInfo, dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """dy and x are contiguous."""
    experts, (m, n), k, has_mma = len(offsets), dy.shape, x.shape[1], _has_mma(gpu, x.dtype)
    dw, block_n, block_k = x.new_empty((experts, n, k)), _block(n, has_mma), _block(k, has_mma)
    launch(
        grouped_outer_kernel,
        (experts * triton.cdiv(n, block_n) * triton.cdiv(k, block_k),),
        dy_ptr=dy,
        x_ptr=x,
        dw_ptr=dw,
        ends_ptr=clamp_offsets(offsets, m),
        n=n,
        k=k,
        HAS_MMA=has_mma,
        BLOCK_M=32,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return dw
