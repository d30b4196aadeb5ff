"""Rotates and quantises activations, in one launch before the GEMM.

Block scales are folded into the values, which bf16 still holds exactly. Row scales are left for the GEMM's
epilogue. Every output of a row depends on the whole row, so one NaN scale makes all of them NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.core.packed import Packed, as_matrices, row_scales
from fp4kit.kernels import codecs, layouts, pdl
from fp4kit.kernels.codecs import E8M0_MAX_FINITE_BYTE, block_scales, global_scale_for, power_of_two, rotate
from fp4kit.kernels.problem import VALUES, ActFormat, ActQuantConfig
from fp4kit.kernels.quantize import COLUMNS, ROWS, global_scale_args, grid_over, load_row_scales, packed_args
from fp4kit.kernels.variants import launch

# --- Quantising one tile


# In E5M2 a row's largest scale becomes 2^13, so that 6 times it fits. Half of the smallest scale allowed is
# E5M2's smallest subnormal.
E5M2_MAX_EXPONENT = tl.constexpr(13)
E5M2_MIN_SCALE = tl.constexpr(2.0**-15)


@triton.constexpr_function
def _format_of(quant: str) -> Format:
    return formats.FORMATS[quant]


@triton.jit
def _e5m2_row_scales(amaxes: tl.tensor) -> tl.tensor:
    """Returns the row scales for MXFP4 held as E5M2. They are normal, so their reciprocals are finite."""
    return codecs.from_bits(tl.maximum(power_of_two(amaxes, "even") - E5M2_MAX_EXPONENT, 1) << 23)


@triton.jit
def _reciprocal_of_binade(value: tl.tensor) -> tl.tensor:
    """Returns 1 over the power of two at or below a positive value, clamped to a normal number."""
    return codecs.from_bits(tl.maximum((254 << 23) - (codecs.bits_of(value) & 0x7F800000), 1 << 23))


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor, CLAMPS: tl.constexpr = True) -> tl.tensor:
    """Computes `div_rn` for quotients up to 448, in half the instructions when many share the divisor.

    One Newton step from a correctly rounded reciprocal rounds correctly (Markstein) if nothing underflows, so
    the divisor is first scaled to near 1. Without CLAMPS, no quotient may be larger.
    """
    power = _reciprocal_of_binade(divisor)
    x, divisor = tl.clamp(x * power, -2048.0, 2048.0) if CLAMPS else x * power, divisor * power
    reciprocal = tl.div_rn(1.0, divisor)
    quotient = x * reciprocal
    return tl.fma(tl.fma(quotient, -divisor, x), reciprocal, quotient)


@triton.jit
def _divide_by_row_scales(x: tl.tensor, row_scales: tl.tensor, CLAMPS: tl.constexpr = True) -> tl.tensor:
    """Divides x by its row scales. Keeping the amax's block shape avoids a trip through shared memory."""
    blocks = x.reshape(x.shape[0], x.shape[1] // 16, 16)
    return _divide(blocks, row_scales[:, None, None], CLAMPS).reshape(x.shape)


@triton.jit
def _scale_blocks(x: tl.tensor, row_scales: tl.tensor, QUANT: tl.constexpr) -> tl.tuple:
    """Returns x divided by its scales [rows, blocks, block], and each block's scale byte.

    In a block with a NaN scale, the quotients are undefined.
    """
    FORMAT: tl.constexpr = _format_of(QUANT)
    blocks = x.reshape(x.shape[0], x.shape[1] // FORMAT.block_size, FORMAT.block_size)
    scales, _ = block_scales(blocks, row_scales[:, None, None], FORMAT, tl.constexpr(FORMAT.activation_rule))
    if FORMAT.scale_type == "e8m0":
        ratios = blocks * codecs.from_bits((254 - scales) << 23)
    else:
        ratios = _divide(blocks, codecs.decode_scale(scales, FORMAT) * row_scales[:, None, None])
    return ratios, scales


@triton.jit
def quantize_to_codes(
    x: tl.tensor, row_scales: tl.tensor, QUANT: tl.constexpr, FP4_CVT: tl.constexpr
) -> tl.tuple:
    """Quantises fp32 [rows, columns] to packed FP4 codes and scale bytes."""
    ratios, scales = _scale_blocks(x, row_scales, QUANT)
    codes = codecs.encode_e2m1x2(ratios.reshape(x.shape), FP4_CVT)
    return codes, scales.reshape(scales.shape[0], scales.shape[1]).to(tl.uint8)


@triton.jit
def quantize_to_values(x: tl.tensor, row_scales: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Quantises and dequantises fp32 [rows, columns], row scales aside. bf16 holds the result exactly."""
    if QUANT == "fp8":
        return codecs.nearest_e4m3(_divide_by_row_scales(x, row_scales))
    else:
        ratios, scales = _scale_blocks(x, row_scales, QUANT)
        factors = codecs.decode_scale(scales, _format_of(QUANT))
        return (codecs.nearest_e2m1(ratios) * factors).reshape(x.shape)


@triton.jit
def _quantize_to_e5m2(x: tl.tensor, row_scales: tl.tensor) -> tl.tuple:
    """Returns MXFP4 values divided by their row scales, and a flag for each row that E5M2 cannot hold."""
    FORMAT: tl.constexpr = _format_of("mxfp4")
    blocks, reciprocals = x.reshape(x.shape[0], x.shape[1] // 32, 32), _reciprocal_of_binade(row_scales)
    scales, amaxes = block_scales(blocks, 1.0, FORMAT, "even")
    factors = codecs.decode_scale(scales, FORMAT) * reciprocals[:, None, None]
    values = codecs.nearest_unbounded(blocks * reciprocals[:, None, None], 1, factors)
    # Only under the largest scale byte can a value round up past 6, so that row is also left to the fix-up.
    overflow_rows = ((factors < E5M2_MIN_SCALE) & (amaxes > 0)) | (scales == E8M0_MAX_FINITE_BYTE)
    return values.reshape(x.shape), tl.max(
        overflow_rows.reshape(blocks.shape[0], blocks.shape[1]).to(tl.int32), 1
    )


@triton.jit
def _shuffle_for_aiter(values: tl.tensor) -> tl.tensor:
    """Reorders columns for aiter's layout, where lane c has 8c to 8c + 7, each paired with the fourth on."""
    digits = values.reshape(values.shape[0], values.shape[1] // 32, 4, 2, 4)
    return digits.permute(0, 1, 4, 2, 3).reshape(values.shape)


@triton.jit
def _shuffle_for_fp8(values: tl.tensor) -> tl.tensor:
    """Reorders each chunk of 64 columns as `fragment/dequant_fp8.py` does the weight's."""
    digits = values.reshape(values.shape[0], values.shape[1] // 64, 4, 2, 4, 2)
    return digits.permute(0, 1, 4, 2, 5, 3).reshape(values.shape)


@triton.jit
def _truncate_to_bf16(values: tl.tensor) -> tl.tensor:
    """Converts values that bf16 holds exactly."""
    return (codecs.bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


# --- The kernel and its launchers


# Rows of block scales are padded to a multiple of this, so that loads of them vectorise.
SCALE_VECTOR = tl.constexpr(8)
# The most that a CTA of 16 warps can have. Without this, Blackwell's ptxas spills to raise occupancy.
BLACKWELL_OPTIONS = {"maxnreg": 128}


# Lane i sends to CTA i, and later reads what CTA i sent. The first barrier shows that all CTAs have started.
_CLUSTER_MAX = tl.constexpr("""{
    .shared .b32 inbox[8];
    .reg .b32 thread, lane, size, rank, place, mine;
    .reg .pred sends, reads;
    mov.u32 thread, %tid.x; mov.u32 lane, %laneid;
    mov.u32 size, %cluster_nctarank; mov.u32 rank, %cluster_ctarank;
    setp.lt.u32 sends, thread, size; setp.lt.u32 reads, lane, size;
    mov.u32 place, inbox; mad.lo.u32 mine, rank, 4, place; mad.lo.u32 place, lane, 4, place;
    barrier.cluster.wait.aligned;
    @sends mapa.shared::cluster.u32 mine, mine, thread;
    @sends st.shared::cluster.b32 [mine], $1;
    barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
    mov.b32 mine, 0;
    @reads ld.shared.b32 mine, [place];
    redux.sync.max.u32 $0, mine, -1;
}""")


@triton.jit
def _cluster_arrive() -> None:
    """Arrives at the cluster barrier. It must run once before `_cluster_max`."""
    tl.inline_asm_elementwise("barrier.cluster.arrive.relaxed.aligned; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def _cluster_max(bits: tl.tensor) -> tl.tensor:
    """Returns the maximum of one non-negative integer from each CTA of the cluster."""
    return tl.inline_asm_elementwise(_CLUSTER_MAX, "=r,r", [bits], tl.int32, False, 1)


class Outputs(NamedTuple):
    """The kernel's output pointers. All but `elements` may be None."""

    elements: tl.tensor
    row_scales: tl.tensor
    block_scales: tl.tensor
    # One byte per row: whether its range of scales is too wide for the output format.
    overflow_rows: tl.tensor


@triton.constexpr_function
def _rule_of(quant: str) -> str:
    return "fp8" if quant == "fp8" else formats.NVFP4.activation_rule


@triton.jit
def load_rotated(
    row_ptrs: tl.tensor,
    stride: tl.tensor,
    row_mask: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    COLUMNS: tl.constexpr,
    ROTATION: tl.constexpr,
) -> tl.tensor:
    """Loads and rotates a tile as fp32 [rows, COLUMNS], with zeros past the edges. A None stride is 1."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    offsets = columns if stride is None else columns.to(tl.int64) * stride
    return rotate(
        codecs.widen(tl.load(row_ptrs[:, None] + offsets, row_mask[:, None] & (columns < k), 0.0)), ROTATION
    )


@triton.jit
def _amax_bits(x: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    """Returns each row's amax as bits. It reduces by blocks first, so quantisation reuses their amax."""
    BLOCK: tl.constexpr = 32 if QUANT == "mxfp4" else 16
    bits = codecs.magnitude_bits(x.reshape(x.shape[0], x.shape[1] // BLOCK, BLOCK))
    return tl.max(tl.max(bits, 2), 1)


@triton.jit
def _row_scales(amax_bits: tl.tensor, QUANT: tl.constexpr) -> tl.tensor:
    amaxes = codecs.from_bits(amax_bits)
    scales = _e5m2_row_scales(amaxes) if QUANT == "mxfp4" else global_scale_for(amaxes, _rule_of(QUANT))
    return codecs.from_bits(
        tl.where(amax_bits < codecs.FP32_INFINITY_BITS, codecs.bits_of(scales), codecs.FP32_NAN_BITS)
    )


@triton.jit
def _quantize_and_store(
    x: tl.tensor,
    row_scales: tl.tensor,
    out: Outputs,
    place: tl.tuple,
    k: tl.tensor,
    QUANT: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
) -> tl.tensor:
    """Quantises a tile and stores it. Returns its rows' overflow flags."""
    DTYPE: tl.constexpr = out.elements.dtype.element_ty
    rows, row_mask, first = place
    overflow_rows = tl.zeros(rows.shape, tl.int32)
    if OUT_FORMAT.kind == "codes":
        BLOCK: tl.constexpr = _format_of(QUANT).block_size
        codes, scales = quantize_to_codes(x, row_scales, QUANT, tl.constexpr(OUT_FORMAT.fp4_cvt))
        layouts.store_rows(out.elements, codes, rows, row_mask, first // 2, k // 16 * 8)
        width = tl.cdiv(k // BLOCK, SCALE_VECTOR) * SCALE_VECTOR
        layouts.store_rows(out.block_scales, scales, rows, row_mask, first // BLOCK, width)
    else:
        if QUANT is None:
            values = codecs.narrow(x, DTYPE)
        elif OUT_FORMAT.kind == "values":
            values = _truncate_to_bf16(quantize_to_values(x, row_scales, QUANT))
        elif QUANT == "fp8":
            # The FP8 tensor cores never get a static scale.
            values = _divide_by_row_scales(x, row_scales, CLAMPS=False).to(DTYPE)
        else:
            x, overflow_rows = _quantize_to_e5m2(x, row_scales)
            values = x.to(DTYPE)
        if OUT_FORMAT.is_shuffled and OUT_FORMAT.kind == "fp8":
            values, k = _shuffle_for_fp8(values), tl.cdiv(k, 64) * 64
        elif OUT_FORMAT.is_shuffled:
            values = _shuffle_for_aiter(values)
        layouts.store_rows(out.elements, values, rows, row_mask, first, k)
    return overflow_rows


@triton.jit(do_not_specialize=["m", "splits"])
def act_quant_kernel(
    x_ptr: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    input_scale_ptr: tl.tensor,
    input_scale_stride: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    block_scales_ptr: tl.tensor,
    overflow_rows_ptr: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    splits: tl.tensor,
    QUANT: tl.constexpr,
    ROTATION: tl.constexpr,
    OUT_FORMAT: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Keeps a tile in registers while it finds the rows' amax. Only longer rows are read twice."""
    ROWS: tl.constexpr = CONFIG.rows
    COLUMNS: tl.constexpr = CONFIG.columns
    out = Outputs(out_ptr, row_scales_ptr, block_scales_ptr, overflow_rows_ptr)
    rows = (tl.program_id(0) // splits * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    row_mask, row_ptrs, first = rows < m, x_ptr + rows * row_stride, tl.program_id(0) % splits * COLUMNS
    if CONFIG.in_cluster:
        _cluster_arrive()
    pdl.pdl_wait(PDL)

    amax_bits, tile = tl.zeros([ROWS], tl.int32), 1
    if CONFIG.loops:
        while tile < tl.cdiv(k, COLUMNS):
            later = load_rotated(row_ptrs, column_stride, row_mask, tile * COLUMNS, k, COLUMNS, ROTATION)
            amax_bits, tile = tl.maximum(amax_bits, _amax_bits(later, QUANT)), tile + 1
    x = load_rotated(row_ptrs, column_stride, row_mask, first, k, COLUMNS, ROTATION)

    row_scales = tl.full([ROWS], 1.0, tl.float32)
    if input_scale_stride is not None:
        row_scales = tl.load(input_scale_ptr + rows * input_scale_stride, row_mask, other=1.0)
    elif input_scale_ptr is not None:
        row_scales *= tl.load(input_scale_ptr)
    elif row_scales_ptr is not None:
        amax_bits = tl.maximum(amax_bits, _amax_bits(x, QUANT))
        row_scales = _row_scales(_cluster_max(amax_bits) if CONFIG.in_cluster else amax_bits, QUANT)
    if row_scales_ptr is not None:
        tl.store(row_scales_ptr + rows, row_scales, row_mask & (first == 0))

    overflow_rows = _quantize_and_store(x, row_scales, out, (rows, row_mask, first), k, QUANT, OUT_FORMAT)
    if CONFIG.loops:
        tile = 1
        while tile < tl.cdiv(k, COLUMNS):
            x = load_rotated(row_ptrs, column_stride, row_mask, tile * COLUMNS, k, COLUMNS, ROTATION)
            overflow_rows |= _quantize_and_store(
                x, row_scales, out, (rows, row_mask, tile * COLUMNS), k, QUANT, OUT_FORMAT
            )
            tile += 1
    if overflow_rows_ptr is not None:
        tl.store(overflow_rows_ptr + rows, overflow_rows.to(tl.uint8), row_mask)


def _launch(
    x: Tensor,
    act_quant: ActQuant,
    input_scale: Tensor | None,
    act_format: ActFormat,
    out: Tensor,
    block_scales: Tensor | None,
) -> Tensor | None:
    m, k = x.shape
    row_scales = x.new_empty(m, dtype=torch.float32) if act_quant.has_row_scales else None
    config = ActQuantConfig.choose(m, k, act_quant, act_format, has_clusters=False)
    launch(
        act_quant_kernel,
        (config.num_ctas(m, k),),
        x_ptr=x,
        row_stride=x.stride(0),
        column_stride=x.stride(1),
        input_scale_ptr=input_scale,
        input_scale_stride=input_scale.stride(0) if input_scale is not None and input_scale.dim() else None,
        out_ptr=out,
        row_scales_ptr=row_scales,
        block_scales_ptr=block_scales,
        overflow_rows_ptr=None,
        m=m,
        k=k,
        splits=config.splits(k),
        QUANT=act_quant.format,
        ROTATION=act_quant.rotation,
        OUT_FORMAT=act_format,
        CONFIG=config,
        PDL=False,
        num_warps=config.warps,
        **(BLACKWELL_OPTIONS if act_format.fp4_cvt == "blackwell" else {}),
        **codecs.OPTIONS,
    )
    return row_scales


def quantize_activations(
    x: Tensor, act_quant: ActQuant, input_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Rotates and quantises x [M, K]. Returns the values that the GEMM takes, and any row scales [M].

    `input_scale` is one number, or one per row.
    """
    values = x.new_empty(x.shape, dtype=act_quant.result_dtype(x.dtype))
    return values, _launch(x, act_quant, input_scale, VALUES, values, None)


def encode_activations(
    x: Tensor, act_quant: ActQuant, input_scale: Tensor | None, fp4_cvt: str | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Rotates and quantises x to FP4. Returns row-major codes, padded block scales and any row scales."""
    (m, k), format = x.shape, formats.format_named(act_quant.format)
    blocks = triton.cdiv(k // format.block_size, SCALE_VECTOR.value) * SCALE_VECTOR.value
    codes, scales = (x.new_empty((m, width), dtype=torch.uint8) for width in (k // 2, blocks))
    return (
        codes,
        scales,
        _launch(x, act_quant, input_scale, ActFormat("codes", fp4_cvt=fp4_cvt), codes, scales),
    )


# --- x that is already quantised


@triton.jit(do_not_specialize=["n", "matrix_stride", "row_stride"])
def unpack_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    matrix_stride: tl.tensor,
    row_stride: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    at = layouts.locate_tile(n, k, ROWS, COLUMNS)
    matrix, first_row, first_column = at
    row_mask, rows = first_row + tl.arange(0, ROWS) < n, matrix * n + first_row + tl.arange(0, ROWS)
    values = layouts.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, ROWS, COLUMNS)
    layouts.store_rows(out_ptr, _truncate_to_bf16(values), rows, row_mask, first_column, k)
    if FORMAT.has_global_scale:
        row_scales = load_row_scales(global_scale_ptr, matrix_stride, row_stride, at, n, ROWS)
        tl.store(row_scales_ptr + rows, row_scales, row_mask & (first_column == 0))


def unpack_activations(x: Packed) -> tuple[Tensor, Tensor | None]:
    """Returns what `quantize_activations` would, for x that is already quantised."""
    matrices, n, k = as_matrices(x.shape)
    values = x.codes.new_empty((matrices * n, k), dtype=torch.bfloat16)
    x_scales = x.codes.new_empty(matrices * n, dtype=torch.float32) if x.format.has_global_scale else None
    launch(
        unpack_kernel,
        grid_over(matrices, n, k),
        **packed_args(x),
        **global_scale_args(row_scales(x.global_scale, x.shape)),
        out_ptr=values,
        row_scales_ptr=x_scales,
    )
    return values, x_scales
