"""The GEMM for FP8 weights, dense or grouped, in portable Triton. E4M3 widens to x's dtype exactly."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels import codecs, epilogue, expert_offsets, gemm_general, pdl
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, max_m_tiles
from fp4kit.kernels.variants import launch

# The least depth of a `tl.dot`. A step never spans two scales, so blocks must be a multiple of it.
MIN_BLOCK_K = 16
UNSPECIALISED = ["experts", "m"]


@dataclass(frozen=True)
class W8A16Config:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    # Whether the tensor cores take x's dtype. If not, both operands are widened to fp32.
    has_mma: bool = True

    def __str__(self) -> str:
        return f"general W8A16 {self.block_m}x{self.block_n}x{self.block_k}"


def choose_config(problem: GemmProblem, gpu: DeviceInfo) -> W8A16Config:
    rows, block = triton.cdiv(problem.m, problem.num_matrices), problem.format.block_size
    stages = 3 if gpu.shared_memory > 64 << 10 else 2
    if gemm_general.choose_config(rows, problem.operand_dtype, gpu).operands == "ieee":
        return W8A16Config(16, 16, math.gcd(64, block), 4, 1, has_mma=False)
    if rows <= 16:
        return W8A16Config(16, 32, math.gcd(256, block), 4, stages)
    if triton.cdiv(problem.m, 128) * triton.cdiv(problem.n, 128) < gpu.num_sms or rows <= 64:
        return W8A16Config(64, 64, math.gcd(128, block), 4, stages)
    # Block scales need a second accumulator.
    return W8A16Config(128, 64 if block else 128, math.gcd(64, block), 4 if gpu.has_wgmma else 8, stages)


@triton.jit
def decode(codes: tl.tensor, HAS_CVT: tl.constexpr) -> tl.tensor:
    """Converts E4M3 bytes, none of which is NaN, to fp16."""
    if HAS_CVT:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # An fp16 with the sign in bit 15 and the rest from bit 13 down is the E4M3 value over 256.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        return bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def load_scales(
    scales_ptr: tl.tensor, rows: tl.tensor, ks: tl.tensor, k: tl.tensor, SCALE_BLOCK: tl.constexpr
) -> tl.tensor:
    return tl.load(scales_ptr + rows * tl.cdiv(k, SCALE_BLOCK) + tl.minimum(ks, k - 1) // SCALE_BLOCK)


@triton.jit(do_not_specialize=UNSPECIALISED)
def w8a16_gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    HAS_CVT: tl.constexpr,
    HAS_MMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl.pdl_wait(PDL)
    # CTAs that run together share a tile of the weight, which then comes from memory once.
    down = tl.num_programs(0) // tl.cdiv(n, BLOCK_N)
    index, ns = tl.program_id(0) % down, tl.program_id(0) // down * BLOCK_N + tl.arange(0, BLOCK_N)
    if offsets_ptr is None:
        top, first_m, end_m = 0, index * BLOCK_M, m
    else:
        offsets = ExpertOffsets(offsets_ptr, experts, m)
        tile, tail = expert_offsets.find_tile(offsets, index, tl.arange(0, SCAN_WIDTH), BLOCK_M)
        expert_offsets.clear_tail(out_ptr, tail, m, n, tl.arange(0, 1024))
        top, first_m, end_m = tile.expert * n, tile.first_m, tile.end_m

    if first_m < end_m:
        ms = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64)
        # Rows past the end repeat the last row, and are not stored.
        rows, ks = (top + tl.minimum(ns, n - 1)).to(tl.int64), tl.arange(0, BLOCK_K)[None, :]
        x_ptrs, codes_ptrs = x_ptr + ms[:, None] * k + ks, codes_ptr + rows[:, None] * k + ks
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first in range(0, k, BLOCK_K):
            x = tl.load(x_ptrs + first, (ms < end_m)[:, None] & (first + ks < k), other=0.0)
            x = x if HAS_MMA else codecs.widen(x)
            # As the left operand, the weight would be in registers, where a pipelined wgmma races.
            w = decode(tl.load(codes_ptrs + first, first + ks < k, other=0), HAS_CVT).to(x.dtype).T
            if SCALE_BLOCK:
                scales = load_scales(scales_ptr, rows, first, k, SCALE_BLOCK)
                acc += tl.dot(x, w, input_precision="ieee") * scales[None, :]
            else:
                acc = tl.dot(x, w, acc, input_precision="ieee")
        if not SCALE_BLOCK:
            acc *= tl.load(scales_ptr + rows)[None, :]
        if bias_ptr is not None:
            bias_ptr += top
        epilogue.store(out_ptr, acc, ms, ns, end_m, n, x_scales_ptr, None, None, bias_ptr)


def common_args(
    gpu: DeviceInfo,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None,
) -> dict[str, Any]:
    """Returns the arguments that the `mma.sync` kernel takes too."""
    experts, n, k = (1, *w.shape)[-3:]
    return dict(
        x_ptr=x.contiguous(),
        x_scales_ptr=x_scales,
        codes_ptr=w.codes,
        scales_ptr=w.scales,
        bias_ptr=bias,
        out_ptr=out,
        offsets_ptr=offsets,
        experts=experts,
        m=len(out),
        n=n,
        k=k,
        SCALE_BLOCK=w.format.block_size,
        **pdl.pdl_options(gpu),
    )


def linear(
    gpu: DeviceInfo,
    config: W8A16Config,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> None:
    m, n = out.shape
    down = max_m_tiles(m, 1 if offsets is None else len(offsets), config.block_m)
    launch(
        w8a16_gemm_kernel,
        (down * triton.cdiv(n, config.block_n),),
        **common_args(gpu, x, x_scales, w, bias, out, offsets),
        SCAN_WIDTH=expert_offsets.scan_width(1 if offsets is None else len(offsets)),
        HAS_CVT=gpu.capability >= 89,
        HAS_MMA=config.has_mma,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.warps,
        num_stages=config.stages,
    )
