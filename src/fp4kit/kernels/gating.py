"""The gated activation, as a function for GEMM epilogues and as a kernel of its own."""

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
def gated(
    gates: tl.tensor,
    ups: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    SHIFT: tl.constexpr,
    CUBIC: tl.constexpr,
) -> tl.tensor:
    """Computes `Gating`'s formula in fp32."""
    if LIMIT < 2.0**127:
        gates = tl.minimum(gates, LIMIT, tl.PropagateNan.ALL)
        ups = tl.maximum(tl.minimum(ups, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    logits = gates if CUBIC == 0 else gates + CUBIC * gates * gates * gates
    return gates * (ups + SHIFT) / (1 + tl.exp(-ALPHA * logits))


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
    columns, both_ptr = first + tl.arange(0, BLOCK), both_ptr + row * 2 * width
    pdl.pdl_wait(PDL)
    if IS_INTERLEAVED:
        either = 2 * first + tl.arange(0, 2 * BLOCK)
        gates, ups = tl.split(tl.load(both_ptr + either, either < 2 * width).reshape(BLOCK, 2))
    else:
        gates = tl.load(both_ptr + columns, columns < width)
        ups = tl.load(both_ptr + width + columns, columns < width)
    out = gated(codecs.widen(gates), codecs.widen(ups), ALPHA, LIMIT, SHIFT, CUBIC)
    tl.store(out_ptr + row * width + columns, codecs.narrow(out, out_ptr.dtype.element_ty), columns < width)


def gate(gpu: DeviceInfo, both: Tensor, gating: Gating) -> Tensor:
    """Mirrors `reference.experts.gate`, for a contiguous tensor."""
    rows, width = len(both), both.shape[1] // 2
    out = both.new_empty((rows, width))
    launch(
        gate_kernel,
        (rows, triton.cdiv(width, BLOCK)),
        both_ptr=both,
        out_ptr=out,
        width=width,
        IS_INTERLEAVED=gating.is_interleaved,
        ALPHA=gating.alpha,
        LIMIT=gating.limit,
        SHIFT=gating.shift,
        CUBIC=gating.cubic,
        BLOCK=BLOCK,
        **pdl_options(gpu),
    )
    return out
