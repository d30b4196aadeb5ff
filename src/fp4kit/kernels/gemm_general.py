"""The portable Triton GEMM, dense and grouped: any layout, scale byte, dtype and GPU, with no inline asm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels import codecs, epilogue, expert_offsets, layouts
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.problem import DeviceInfo, max_m_tiles
from fp4kit.kernels.variants import launch


@dataclass(frozen=True)
class GeneralConfig:
    block_m: int
    block_n: int
    block_k: int
    # The `tl.dot` precision: "bf16", "tf32" or "ieee". The one chosen holds both operands exactly.
    operands: str

    def __str__(self) -> str:
        return f"general {self.block_m}x{self.block_n}x{self.block_k} {self.operands}"


def choose_config(m: int, dtype: torch.dtype, gpu: DeviceInfo) -> GeneralConfig:
    has_bf16_mma = gpu.capability >= 80 or gpu.architecture.startswith("gfx")
    if dtype == torch.bfloat16 and has_bf16_mma:
        operands = "bf16"
    elif dtype == torch.float16 and gpu.capability >= 80:
        # tf32 has fp16's precision, and the range that the weights may need.
        operands = "tf32"
    else:
        operands = "ieee"
    # Small M needs many CTAs to saturate memory bandwidth. Large M needs big tiles, for reuse.
    if operands == "ieee":
        # Without tensor cores, each thread holds whole rows of both operands in registers.
        return GeneralConfig(16, 16, 64, operands)
    return GeneralConfig(16, 16, 128, operands) if m <= 16 else GeneralConfig(64, 64, 64, operands)


# --- Dense


@triton.jit
def _main_loop(
    x_ptr: tl.tensor,
    x_strides: tl.tuple,
    ms: tl.tensor,
    end_m: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    corrections_ptr: tl.tensor,
    corner: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """Returns a tile's accumulator [m, n]. `corner` is the weight's matrix and first row."""
    # Triton does not pipeline a while loop, so each wgmma finishes before its registers are reused.
    acc = tl.zeros([ms.shape[0], BLOCK_N], tl.float32)
    step = 0
    while step < tl.cdiv(k, BLOCK_K):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + ms[:, None] * x_strides[0] + ks.to(tl.int64)[None, :] * x_strides[1]
        x = tl.load(x_ptrs, (ms < end_m)[:, None] & (ks < k)[None, :], other=0.0)
        at = (corner[0], corner[1], step * BLOCK_K)
        w = layouts.load_values(
            codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, BLOCK_N, BLOCK_K, corrections_ptr
        )
        if OPERANDS == "bf16":
            acc = tl.dot(x, w.to(tl.bfloat16).T, acc)
        else:
            acc = tl.dot(codecs.widen(x), w.T, acc, input_precision=OPERANDS)
        step += 1
    return acc


@triton.jit(do_not_specialize=["m", "n", "global_scale_stride"])
def general_gemm_kernel(
    x_ptr: tl.tensor,
    x_strides: tl.tuple,
    x_scales_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    corrections_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    global_scale_stride: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    matrix, first_n, first_m = layouts.locate_tile(n, m, BLOCK_N, BLOCK_M)
    ms = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64)
    ns = first_n + tl.arange(0, BLOCK_N)
    acc = _main_loop(
        x_ptr,
        x_strides,
        ms,
        m,
        codes_ptr,
        scales_ptr,
        corrections_ptr,
        (matrix, first_n),
        n,
        k,
        FORMAT,
        LAYOUT,
        BLOCK_N,
        BLOCK_K,
        OPERANDS,
    )
    epilogue.store(out_ptr, acc, ms, ns, m, n, x_scales_ptr, global_scale_ptr, global_scale_stride, bias_ptr)


def _common_args(config: GeneralConfig, w: Packed, m: int) -> dict[str, Any]:
    return dict(
        codes_ptr=w.codes,
        scales_ptr=w.scales,
        global_scale_ptr=w.global_scale,
        m=m,
        n=w.shape[-2],
        k=w.shape[-1],
        FORMAT=w.format,
        LAYOUT=w.layout.name,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        OPERANDS=config.operands,
        **codecs.OPTIONS,
    )


def linear(
    config: GeneralConfig, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
) -> None:
    m, n = out.shape
    launch(
        general_gemm_kernel,
        (triton.cdiv(m, config.block_m) * triton.cdiv(n, config.block_n),),
        x_ptr=x,
        x_strides=x.stride(),
        x_scales_ptr=x_scales,
        corrections_ptr=w.corrections,
        global_scale_stride=int(w.global_scale is not None and w.global_scale.numel() > 1),
        bias_ptr=bias,
        out_ptr=out,
        **_common_args(config, w, m),
    )


# --- Grouped


@triton.jit(do_not_specialize=["expert_stride", "row_stride", "experts", "m"])
def grouped_gemm_kernel(
    x_ptr: tl.tensor,
    x_strides: tl.tuple,
    x_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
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
    offsets = ExpertOffsets(offsets_ptr, experts, m)
    tile, first_n = expert_offsets.locate(out_ptr, offsets, n, SCAN_WIDTH, BLOCK_M, BLOCK_N)
    if tile.first_m < tile.end_m:
        ms, ns = (tile.first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_n + tl.arange(0, BLOCK_N)
        acc = _main_loop(
            x_ptr,
            x_strides,
            ms,
            tile.end_m,
            codes_ptr,
            scales_ptr,
            None,
            (tile.expert.to(tl.int64), first_n),
            n,
            k,
            FORMAT,
            LAYOUT,
            BLOCK_N,
            BLOCK_K,
            OPERANDS,
        )
        if global_scale_ptr is not None:
            global_scale_ptr += tile.expert * expert_stride
        if bias_ptr is not None:
            bias_ptr += tile.expert * n
        epilogue.store(
            out_ptr, acc, ms, ns, tile.end_m, n, x_scales_ptr, global_scale_ptr, row_stride, bias_ptr
        )


def grouped_linear(
    config: GeneralConfig,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor,
) -> None:
    (m, n), experts = out.shape, w.shape[0]
    expert_stride, row_stride = global_scale_strides(w)
    launch(
        grouped_gemm_kernel,
        (max_m_tiles(m, experts, config.block_m) * triton.cdiv(n, config.block_n),),
        x_ptr=x,
        x_strides=x.stride(),
        x_scales_ptr=x_scales,
        bias_ptr=bias,
        out_ptr=out,
        offsets_ptr=offsets,
        experts=experts,
        expert_stride=expert_stride,
        row_stride=row_stride,
        SCAN_WIDTH=expert_offsets.scan_width(experts),
        **_common_args(config, w, m),
    )
