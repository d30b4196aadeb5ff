"""The gated activation, as a function for GEMM epilogues and as a kernel of its own with a gradient."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import codecs, pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.experts import Gating

BLOCK = 1024


@triton.jit
def _clamped(gates: tl.tensor, ups: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    if LIMIT < 2.0**127:
        gates = tl.minimum(gates, LIMIT, tl.PropagateNan.ALL)
        ups = tl.maximum(tl.minimum(ups, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    return gates, ups


@triton.jit
def _logits(gates: tl.tensor, CUBIC: tl.constexpr) -> tl.tensor:
    return gates if CUBIC == 0 else gates + CUBIC * gates * gates * gates


@triton.jit
def gated(
    gates: tl.tensor,
    ups: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    CUBIC: tl.constexpr,
) -> tl.tensor:
    """Computes `Gating`'s formula in fp32."""
    gates, ups = _clamped(gates, ups, LIMIT)
    return gates * (ups + SHIFT) / (1 + tl.exp(-ALPHA * _logits(gates, CUBIC)))


@triton.jit
def _load_both(
    row_ptr: tl.tensor, first: tl.tensor, width: tl.tensor, IS_INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """Loads a block of one row's gates and ups, as fp32."""
    if IS_INTERLEAVED:
        either = 2 * first + tl.arange(0, 2 * BLOCK)
        gates, ups = tl.split(tl.load(row_ptr + either, either < 2 * width).reshape(BLOCK, 2))
    else:
        columns = first + tl.arange(0, BLOCK)
        gates = tl.load(row_ptr + columns, columns < width)
        ups = tl.load(row_ptr + width + columns, columns < width)
    return codecs.widen(gates), codecs.widen(ups)


@triton.jit
def gate_kernel(
    both_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    IS_INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    pdl.pdl_wait(PDL)
    gates, ups = _load_both(both_ptr + row * 2 * width, first, width, IS_INTERLEAVED, BLOCK)
    out = gated(gates, ups, ALPHA, LIMIT, SHIFT, CUBIC)
    tl.store(out_ptr + row * width + columns, codecs.narrow(out, out_ptr.dtype.element_ty), columns < width)


@triton.jit
def gate_gradient_kernel(
    dy_ptr: tl.tensor,
    both_ptr: tl.tensor,
    dboth_ptr: tl.tensor,
    width: tl.tensor,
    IS_INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns, dboth_ptr = first + tl.arange(0, BLOCK), dboth_ptr + row * 2 * width
    pdl.pdl_wait(PDL)
    dy = codecs.widen(tl.load(dy_ptr + row * width + columns, columns < width))
    raw_gates, raw_ups = _load_both(both_ptr + row * 2 * width, first, width, IS_INTERLEAVED, BLOCK)
    gates, ups = _clamped(raw_gates, raw_ups, LIMIT)
    sigmoid = 1 / (1 + tl.exp(-ALPHA * _logits(gates, CUBIC)))
    slope = sigmoid + gates * sigmoid * (1 - sigmoid) * ALPHA * (1 + 3 * CUBIC * gates * gates)
    dgates = codecs.narrow(
        tl.where(gates == raw_gates, dy * slope * (ups + SHIFT), 0.0), dboth_ptr.dtype.element_ty
    )
    dups = codecs.narrow(tl.where(ups == raw_ups, dy * gates * sigmoid, 0.0), dboth_ptr.dtype.element_ty)
    if IS_INTERLEAVED:
        either = 2 * first + tl.arange(0, 2 * BLOCK)
        tl.store(dboth_ptr + either, tl.join(dgates, dups).reshape(2 * BLOCK), either < 2 * width)
    else:
        tl.store(dboth_ptr + columns, dgates, columns < width)
        tl.store(dboth_ptr + width + columns, dups, columns < width)


def _launch(
    kernel: triton.JITFunction, gpu: DeviceInfo, both: Tensor, gating: Gating, **args: Tensor
) -> None:
    rows, width = len(both), both.shape[1] // 2
    launch(
        kernel,
        (rows, triton.cdiv(width, BLOCK)),
        both_ptr=both,
        **args,
        width=width,
        IS_INTERLEAVED=gating.is_interleaved,
        ALPHA=gating.alpha,
        LIMIT=gating.limit,
        SHIFT=gating.shift,
        CUBIC=gating.cubic,
        BLOCK=BLOCK,
        **pdl_options(gpu),
    )


def gate(gpu: DeviceInfo, both: Tensor, gating: Gating) -> Tensor:
    """Mirrors `reference.experts.gate`, for a contiguous tensor."""
    _launch(gate_kernel, gpu, both, gating, out_ptr=(out := both.new_empty((len(both), both.shape[1] // 2))))
    return out


def gate_gradient(gpu: DeviceInfo, dy: Tensor, both: Tensor, gating: Gating) -> Tensor:
    """Mirrors `reference.experts.gate_gradient`, for contiguous tensors."""
    _launch(
        gate_gradient_kernel, gpu, both, gating, dy_ptr=dy, dboth_ptr=(dboth := both.new_empty(both.shape))
    )
    return dboth
