"""The general kernel and its launcher."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, epilogue, tiles
from fp4kit.kernels.general.settings import Settings
from fp4kit.kernels.variants import launch
from fp4kit.packed import Packed


@triton.jit
def multiply(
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
    """A tile's sums [m, n]. `corner` is the weight's matrix and first row."""
    # Triton does not pipeline a while loop, so each wgmma ends before its registers are reused.
    total = tl.zeros([ms.shape[0], BLOCK_N], tl.float32)
    step = 0
    while step < tl.cdiv(k, BLOCK_K):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)
        x_ptrs = x_ptr + ms[:, None] * x_strides[0] + ks.to(tl.int64)[None, :] * x_strides[1]
        x = tl.load(x_ptrs, (ms < end_m)[:, None] & (ks < k)[None, :], other=0.0)
        at = (corner[0], corner[1], step * BLOCK_K)
        w = tiles.load_values(
            codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, BLOCK_N, BLOCK_K, corrections_ptr
        )
        if OPERANDS == "bf16":
            total = tl.dot(x, w.to(tl.bfloat16).T, total)
        else:
            total = tl.dot(codecs.widen(x), w.T, total, input_precision=OPERANDS)
        step += 1
    return total


@triton.jit(do_not_specialize=["m", "n", "global_scale_stride"])
def general_kernel(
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
    matrix, first_n, first_m = tiles.locate(n, m, BLOCK_N, BLOCK_M)
    ms = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64)
    ns = first_n + tl.arange(0, BLOCK_N)
    total = multiply(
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
    epilogue.store(
        out_ptr, total, ms, ns, m, n, x_scales_ptr, global_scale_ptr, global_scale_stride, bias_ptr
    )


def linear(
    settings: Settings, x: Tensor, x_scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor
) -> None:
    m, n = out.shape
    per_row = w.global_scale is not None and w.global_scale.numel() > 1
    launch(general_kernel, (triton.cdiv(m, settings.block_m) * triton.cdiv(n, settings.block_n),))(
        x,
        x.stride(),
        x_scales,
        w.codes,
        w.scales,
        w.corrections,
        w.global_scale,
        int(per_row),
        bias,
        out,
        m,
        n,
        w.shape[1],
        w.format,
        w.layout.name,
        settings.block_m,
        settings.block_n,
        settings.block_k,
        settings.operands,
        **codecs.OPTIONS,
    )
