"""Rounds activations to an FP4 grid.

A code times its block scale is exact in bf16, so the result feeds the ordinary bf16 kernels, which
apply NVFP4's global scales in their epilogue.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.kernels import codecs
from fp4kit.kernels.scale_rules import quantize_tile
from fp4kit.reference.scale_rules import PEAK_OVER_GLOBAL_SCALE

TILE_ELEMENTS = 4096
PEAK_OVER_ROW_SCALE = tl.constexpr(PEAK_OVER_GLOBAL_SCALE[formats.NVFP4.activation_rule])
FP32_MIN_NORMAL = tl.constexpr(formats.FP32_MIN_NORMAL)


@triton.jit
def _load_columns(
    row_ptrs: tl.tensor, live: tl.tensor, columns: tl.tensor, stride: tl.tensor, k: tl.tensor
) -> tl.tensor:
    pointers = row_ptrs[:, None] + columns.to(tl.int64)[None, :] * stride
    return codecs.widen(tl.load(pointers, live[:, None] & (columns < k)[None, :], other=0.0))


@triton.jit
def _dynamic_scales(
    row_ptrs: tl.tensor, live: tl.tensor, stride: tl.tensor, k: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    peak_bits = tl.zeros(live.shape, tl.int32)
    tile = 0
    while tile < tl.cdiv(k, COLUMNS):
        x = _load_columns(row_ptrs, live, tile * COLUMNS + tl.arange(0, COLUMNS), stride, k)
        bits = codecs.magnitude_bits(x)
        peak_bits = tl.maximum(peak_bits, tl.max(tl.where(bits < codecs.FP32_INFINITY_BITS, bits, 0), 1))
        tile += 1
    scales = tl.maximum(tl.div_rn(codecs.from_bits(peak_bits), PEAK_OVER_ROW_SCALE), FP32_MIN_NORMAL)
    return tl.where(peak_bits == 0, 1.0, scales)


@triton.jit(do_not_specialize=["m"])
def round_activations_kernel(
    x_ptr: tl.tensor,
    strides: tl.tuple,
    input_scale_ptr: tl.tensor,
    values_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < m
    row_ptrs = x_ptr + rows * strides[0]

    row_scales = tl.full([ROWS], 1.0, tl.float32)
    if FORMAT.has_global_scale:
        if input_scale_ptr is None:
            row_scales = _dynamic_scales(row_ptrs, live, strides[1], k, COLUMNS)
        else:
            row_scales *= tl.load(input_scale_ptr)
        tl.store(row_scales_ptr + rows, row_scales, live)

    tile = 0
    while tile < tl.cdiv(k, COLUMNS):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        x = _load_columns(row_ptrs, live, columns, strides[1], k)
        codes, scales = quantize_tile(x, row_scales, FORMAT, tl.constexpr(FORMAT.activation_rule))
        values = codecs.narrow(codecs.apply_scales(codes, codecs.decode_scale(scales, FORMAT)), tl.bfloat16)
        inside = live[:, None] & (columns < k)[None, :]
        tl.store(values_ptr + rows[:, None] * k + columns[None, :], values, inside)
        tile += 1


def round_activations(x: Tensor, format: Format, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    m, k = x.shape
    values = x.new_empty((m, k), dtype=torch.bfloat16)
    row_scales = x.new_empty(m, dtype=torch.float32) if format.has_global_scale else None
    columns = 512 if k <= 1024 else TILE_ELEMENTS
    rows = TILE_ELEMENTS // columns
    round_activations_kernel[(triton.cdiv(m, rows),)](
        x,
        x.stride(),
        input_scale,
        values,
        row_scales,
        m,
        k,
        format,
        rows,
        columns,
        num_warps=8,
        **codecs.OPTIONS,
    )
    return values, row_scales
