"""The grouped GEMM's gradient, `dx = dy @ w` for each expert, in portable Triton for FP4 and FP8 weights.

The weight is dequantised a tile at a time, on chip, so the backward pass of experts needs no workspace.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels import codecs, epilogue, expert_offsets, gemm_general, layouts
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.gemm_general import GeneralConfig
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, max_m_tiles
from fp4kit.kernels.quantize import load_row_scales
from fp4kit.kernels.variants import launch


def choose_config(problem: GemmProblem, gpu: DeviceInfo) -> GeneralConfig:
    """Returns a tile of `block_m` by `block_k` outputs, which steps along N."""
    config = gemm_general.choose_config(rows := problem.m // problem.num_matrices, problem.dtype, gpu)
    # A taller tile shares the dequantising among more rows. Only wgmma has the registers.
    block_m = 128 if rows >= 128 and gpu.has_wgmma and config.operands != "ieee" else config.block_m
    # A tile never spans two of an FP8 row's scales.
    block = problem.format.block_size if problem.format.is_fp8 else 0
    return GeneralConfig(block_m, config.block_n, math.gcd(config.block_k, block), config.operands)


@triton.jit
def _load_fp8(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    at: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    SCALE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads and dequantises a tile to fp32, without any scale that spans a whole row."""
    matrix, first_row, first_column = at
    ns, ks = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
    rows = matrix * n + ns
    values = codecs.decode_e4m3(tl.load(codes_ptr + rows * k + ks, (ns < n) & (ks < k), 0).to(tl.int32))
    if SCALE_BLOCK:
        values *= tl.load(
            scales_ptr + rows * tl.cdiv(k, SCALE_BLOCK) + first_column // SCALE_BLOCK, ns < n, 0
        )
    return values


@triton.jit(do_not_specialize=["expert_stride", "row_stride", "experts", "m"])
def grouped_gradient_kernel(
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    outer_scale_ptr: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    offsets_ptr: tl.tensor,
    experts: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    SCAN_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """The sums run over the weight's rows, so the rows' scales apply before the dot."""
    offsets = ExpertOffsets(offsets_ptr, experts, m)
    tile, first_k = expert_offsets.locate(dx_ptr, offsets, k, SCAN_WIDTH, BLOCK_M, BLOCK_K)
    if tile.first_m < tile.end_m:
        ms, ks = (tile.first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_k + tl.arange(0, BLOCK_K)
        # The accumulator is transposed, because Triton 3.6 scrambles a right operand unpacked from bytes.
        acc, first_n = tl.zeros([BLOCK_K, BLOCK_M], tl.float32), 0
        while first_n < n:
            ns, at = first_n + tl.arange(0, BLOCK_N), (tile.expert.to(tl.int64), first_n, first_k)
            dy = tl.load(
                dy_ptr + ms[:, None] * n + ns[None, :],
                (ms < tile.end_m)[:, None] & (ns < n)[None, :],
                other=0.0,
            )
            if FORMAT.is_fp8:
                w = _load_fp8(codes_ptr, scales_ptr, at, n, k, FORMAT.block_size, BLOCK_N, BLOCK_K)
            else:
                w = layouts.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, BLOCK_N, BLOCK_K)
            w *= load_row_scales(outer_scale_ptr, expert_stride, row_stride, at, n, BLOCK_N)[:, None]
            if OPERANDS == "ieee":
                acc = tl.dot(w.T, codecs.widen(dy).T, acc, input_precision=OPERANDS)
            else:
                acc = tl.dot(w.to(dy.dtype).T, dy.T, acc)
            first_n += BLOCK_N
        epilogue.store(dx_ptr, acc.T, ms, ks, tile.end_m, k, None, None, None, None)


def grouped_gradient(config: GeneralConfig, dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor) -> None:
    """Writes the gradient with respect to the rotated x. dy must be contiguous."""
    m, (experts, n, k) = len(dx), w.shape
    expert_stride, row_stride = global_scale_strides(w)
    launch(
        grouped_gradient_kernel,
        (max_m_tiles(m, experts, config.block_m) * triton.cdiv(k, config.block_k),),
        dy_ptr=dy,
        dx_ptr=dx,
        codes_ptr=w.codes,
        scales_ptr=w.scales,
        outer_scale_ptr=w.outer_scale,
        expert_stride=expert_stride,
        row_stride=row_stride,
        offsets_ptr=offsets,
        experts=experts,
        m=m,
        n=n,
        k=k,
        FORMAT=w.format,
        LAYOUT=w.layout.name,
        SCAN_WIDTH=expert_offsets.scan_width(experts),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        OPERANDS=config.operands,
        **codecs.OPTIONS,
    )
