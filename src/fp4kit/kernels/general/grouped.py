"""The general kernel over experts, and the gradient to its x."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, epilogue, groups, tiles
from fp4kit.kernels.convert.grid import load_row_scales
from fp4kit.kernels.general.linear import multiply
from fp4kit.kernels.general.settings import Settings
from fp4kit.kernels.groups import Groups, Place
from fp4kit.kernels.request import most_tiles
from fp4kit.kernels.variants import launch
from fp4kit.packed import Packed, global_scale_strides

_UNSPECIALISED = ["expert_stride", "row_stride", "experts", "m"]


@triton.jit
def _locate(
    out_ptr: tl.tensor,
    grouping: Groups,
    width: tl.tensor,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[Place, tl.tensor]:
    """This block's rows of the output and its first column, once it has cleared its share of the tail."""
    across = tl.cdiv(width, COLUMNS)
    place, tail = groups.find(grouping, tl.program_id(0) // across, tl.arange(0, WINDOW), ROWS)
    groups.clear_tail(out_ptr, tail, grouping.rows, width, tl.arange(0, 1024))
    return place, tl.program_id(0) % across * COLUMNS


@triton.jit(do_not_specialize=_UNSPECIALISED)
def grouped_kernel(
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
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    place, first_n = _locate(out_ptr, Groups(offsets_ptr, experts, m), n, WINDOW, BLOCK_M, BLOCK_N)
    if place.first_m < place.end_m:
        ms, ns = (place.first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_n + tl.arange(0, BLOCK_N)
        total = multiply(
            x_ptr,
            x_strides,
            ms,
            place.end_m,
            codes_ptr,
            scales_ptr,
            None,
            (place.expert.to(tl.int64), first_n),
            n,
            k,
            FORMAT,
            LAYOUT,
            BLOCK_N,
            BLOCK_K,
            OPERANDS,
        )
        if global_scale_ptr is not None:
            global_scale_ptr += place.expert * expert_stride
        if bias_ptr is not None:
            bias_ptr += place.expert * n
        epilogue.store(
            out_ptr, total, ms, ns, place.end_m, n, x_scales_ptr, global_scale_ptr, row_stride, bias_ptr
        )


@triton.jit(do_not_specialize=_UNSPECIALISED)
def grouped_gradient_kernel(
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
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
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """The sum runs over the weight's rows, so their global scales cannot wait for the epilogue."""
    place, first_k = _locate(dx_ptr, Groups(offsets_ptr, experts, m), k, WINDOW, BLOCK_M, BLOCK_K)
    if place.first_m < place.end_m:
        ms, ks = (place.first_m + tl.arange(0, BLOCK_M)).to(tl.int64), first_k + tl.arange(0, BLOCK_K)
        # Transposed. Triton 3.6 scrambles a right operand that comes straight from unpacked bytes.
        total, first_n = tl.zeros([BLOCK_K, BLOCK_M], tl.float32), 0
        while first_n < n:
            ns, at = first_n + tl.arange(0, BLOCK_N), (place.expert.to(tl.int64), first_n, first_k)
            dy = tl.load(
                dy_ptr + ms[:, None] * n + ns[None, :],
                (ms < place.end_m)[:, None] & (ns < n)[None, :],
                other=0.0,
            )
            w = tiles.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, BLOCK_N, BLOCK_K)
            w *= load_row_scales(global_scale_ptr, expert_stride, row_stride, at, n, BLOCK_N)[:, None]
            if OPERANDS == "ieee":
                total = tl.dot(w.T, codecs.widen(dy).T, total, input_precision=OPERANDS)
            else:
                total = tl.dot(w.to(dy.dtype).T, dy.T, total)
            first_n += BLOCK_N
        epilogue.store(dx_ptr, total.T, ms, ks, place.end_m, k, None, None, None, None)


def _launch(
    kernel: triton.JITFunction,
    settings: Settings,
    w: Packed,
    offsets: Tensor,
    out: Tensor,
    block: int,
    *first: object,
) -> None:
    (experts, n, k), (m, width) = w.shape, out.shape
    window = min(groups.WINDOW.value, max(16, triton.next_power_of_2(experts)))
    launch(kernel, (most_tiles(m, experts, settings.block_m) * triton.cdiv(width, block),))(
        *(*first, out),
        *(w.codes, w.scales, w.global_scale, *global_scale_strides(w)),
        *(offsets, experts, m, n, k),
        *(w.format, w.layout.name, window),
        *(settings.block_m, settings.block_n, settings.block_k, settings.operands),
        **codecs.OPTIONS,
    )


def grouped_linear(
    settings: Settings,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor,
) -> None:
    _launch(grouped_kernel, settings, w, offsets, out, settings.block_n, x, x.stride(), x_scales, bias)


def grouped_gradient(settings: Settings, dy: Tensor, w: Packed, dx: Tensor, offsets: Tensor) -> None:
    """Of x as the product took it, so before any rotation is undone. dy is contiguous."""
    _launch(grouped_gradient_kernel, settings, w, offsets, dx, settings.block_k, dy)
