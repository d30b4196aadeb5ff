"""Rotates and rounds activations, in one launch ahead of the product.

A block's scale is folded into its values, which bf16 still holds exactly. A row's scale is left for the
product's epilogue. Every output of a row depends on all of it, so one NaN scale makes them all NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit import formats
from fp4kit.kernels import codecs, overlap
from fp4kit.kernels.convert import operand
from fp4kit.kernels.forms import VALUES, Form
from fp4kit.kernels.rotation import rotate
from fp4kit.kernels.scale_rules import global_scale_for
from fp4kit.kernels.spans import Spans
from fp4kit.kernels.variants import launch
from fp4kit.treatment import Treatment

# Rows of block scales are padded to this many, so that they can be read as vectors.
SCALE_VECTOR = tl.constexpr(8)
# All that a block of 16 warps may have. Left to itself, Blackwell's ptxas spills to fit more blocks.
BLACKWELL_OPTIONS = {"maxnreg": 128}


class Outputs(NamedTuple):
    """Only the first is always there."""

    elements: tl.tensor
    row_scales: tl.tensor
    block_scales: tl.tensor
    # A byte for each row: whether it spans more than the form holds.
    misfits: tl.tensor


@triton.constexpr_function
def _rule_of(rounding: str) -> str:
    return "fp8" if rounding == "fp8" else formats.NVFP4.activation_rule


@triton.jit
def load_rotated(
    row_ptrs: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    COLUMNS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    """fp32 [rows, COLUMNS], with zeros past the edges. A stride of None is 1."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    offsets = columns if stride is None else columns.to(tl.int64) * stride
    return rotate(
        codecs.widen(tl.load(row_ptrs[:, None] + offsets, live[:, None] & (columns < k), 0.0)), ROTATION
    )


@triton.jit
def _peak_bits(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    """By way of the blocks' peaks, which the rounding then reuses."""
    BLOCK: tl.constexpr = 32 if ROUNDING == "mxfp4" else 16
    bits = codecs.magnitude_bits(x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK))
    return tl.max(tl.max(bits, 2), 1)


@triton.jit
def _row_scales(peak_bits: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    peaks = codecs.from_bits(peak_bits)
    if ROUNDING == "mxfp4":
        scales = operand.e5m2_row_scales(peaks)
    else:
        scales = global_scale_for(peaks, _rule_of(ROUNDING))
    return codecs.from_bits(
        tl.where(peak_bits < codecs.FP32_INFINITY_BITS, codecs.bits_of(scales), codecs.FP32_NAN_BITS)
    )


@triton.jit
def _emit(
    x: tl.tensor,
    row_scales: tl.tensor,
    out: Outputs,
    place: tl.tuple,
    k: tl.tensor,
    ROUNDING: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Rounds a tile and stores it. Returns its rows' misfits."""
    DTYPE: tl.constexpr = out.elements.dtype.element_ty
    rows, live, first = place
    misfits = tl.zeros(rows.shape, tl.int32)
    if FORM.kind == "codes":
        BLOCK: tl.constexpr = operand.format_of(ROUNDING).block_size
        codes, scales = operand.encoded(x, row_scales, ROUNDING, tl.constexpr(FORM.converts))
        operand.store_rows(out.elements, codes, rows, live, first // 2, k // 16 * 8)
        width = tl.cdiv(k // BLOCK, SCALE_VECTOR) * SCALE_VECTOR
        operand.store_rows(out.block_scales, scales, rows, live, first // BLOCK, width)
    else:
        if ROUNDING is None:
            values = codecs.narrow(x, DTYPE)
        elif FORM.kind == "values":
            values = operand.as_bf16(operand.rounded(x, row_scales, ROUNDING))
        elif ROUNDING == "fp8":
            values = operand.over_row_scales(x, row_scales).to(DTYPE)
        else:
            x, misfits = operand.rounded_for_e5m2(x, row_scales)
            values = x.to(DTYPE)
        operand.store_rows(
            out.elements, operand.shuffled(values) if FORM.is_shuffled else values, rows, live, first, k
        )
    return misfits


@triton.jit(do_not_specialize=["m", "splits"])
def prepare_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    input_scale_ptr: tl.tensor,
    input_scale_stride: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    misfits_ptr: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    splits: tl.tensor,
    ROUNDING: tl.constexpr,
    ROTATION: tl.constexpr,
    FORM: tl.constexpr,
    SPANS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A block holds one tile while it finds its rows' peaks. Only a row too long for that is read twice."""
    ROWS: tl.constexpr = SPANS.rows
    COLUMNS: tl.constexpr = SPANS.columns
    out = Outputs(out_ptr, row_scales_ptr, block_scales_ptr, misfits_ptr)
    rows = (tl.program_id(0) // splits * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    live, row_ptrs, first = rows < m, x_ptr + rows * row_stride, tl.program_id(0) % splits * COLUMNS
    if SPANS.in_cluster:
        overlap.join_cluster()
    overlap.follow_previous_launch(OVERLAP)

    peak_bits, tile = tl.zeros([ROWS], tl.int32), 1
    if SPANS.loops:
        while tile < tl.cdiv(k, COLUMNS):
            later = load_rotated(row_ptrs, column_stride, live, tile * COLUMNS, k, COLUMNS, ROTATION)
            peak_bits, tile = tl.maximum(peak_bits, _peak_bits(later, ROUNDING)), tile + 1
    x = load_rotated(row_ptrs, column_stride, live, first, k, COLUMNS, ROTATION)

    row_scales = tl.full([ROWS], 1.0, tl.float32)
    if input_scale_stride is not None:
        row_scales = tl.load(input_scale_ptr + rows * input_scale_stride, live, other=1.0)
    elif input_scale_ptr is not None:
        row_scales *= tl.load(input_scale_ptr)
    elif row_scales_ptr is not None:
        peak_bits = tl.maximum(peak_bits, _peak_bits(x, ROUNDING))
        row_scales = _row_scales(overlap.cluster_max(peak_bits) if SPANS.in_cluster else peak_bits, ROUNDING)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + rows, row_scales, live & (first == 0))

    misfits = _emit(x, row_scales, out, (rows, live, first), k, ROUNDING, FORM)
    if SPANS.loops:
        tile = 1
        while tile < tl.cdiv(k, COLUMNS):
            x = load_rotated(row_ptrs, column_stride, live, tile * COLUMNS, k, COLUMNS, ROTATION)
            misfits |= _emit(x, row_scales, out, (rows, live, tile * COLUMNS), k, ROUNDING, FORM)
            tile += 1
    if misfits_ptr is not None:
        tl.store(misfits_ptr + rows, misfits.to(tl.uint8), live)


def _launch(
    x: Tensor,
    treatment: Treatment,
    input_scale: Tensor | None,
    form: Form,
    out: Tensor,
    scales: Tensor | None,
) -> Tensor | None:
    m, k = x.shape
    row_scales = x.new_empty(m, dtype=torch.float32) if treatment.has_row_scales else None
    spans = Spans.choose(m, k, treatment, form, is_hopper=False)
    scale_stride = input_scale.stride(0) if input_scale is not None and input_scale.dim() else None
    launch(prepare_kernel, (spans.blocks(m, k),))(
        *(x, *x.stride(), input_scale, scale_stride),
        *Outputs(out, row_scales, scales, None),
        *(m, k, spans.splits(k)),
        *(treatment.rounding, treatment.rotation, form, spans),
        OVERLAP=False,
        num_warps=spans.warps,
        **(BLACKWELL_OPTIONS if form.converts == "blackwell" else {}),
        **codecs.OPTIONS,
    )
    return row_scales


def prepare(x: Tensor, treatment: Treatment, input_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Treated rows [M, K], and any scale for each. An input scale is one number, or one for each row."""
    values = x.new_empty(x.shape, dtype=treatment.result_dtype(x.dtype))
    return values, _launch(x, treatment, input_scale, VALUES, values, None)


def encode(
    x: Tensor, treatment: Treatment, input_scale: Tensor | None, converts: str | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same as row-major codes and padded block scales, for a treatment that rounds to FP4."""
    (m, k), format = x.shape, formats.format_named(treatment.rounding)
    blocks = triton.cdiv(k // format.block_size, SCALE_VECTOR.value) * SCALE_VECTOR.value
    codes, scales = (x.new_empty((m, width), dtype=torch.uint8) for width in (k // 2, blocks))
    return codes, scales, _launch(x, treatment, input_scale, Form("codes", converts=converts), codes, scales)
