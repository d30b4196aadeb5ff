"""Works out again, on the bf16 units, the rows of MXFP4 x whose scales span more than E5M2 holds.

Only the device knows whether there are any. So this follows every such product, and mostly exits at once.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.core.formats import MXFP4
from fp4kit.kernels import act_quant, layouts, pdl
from fp4kit.kernels.act_quant import load_rotated

FORMAT = tl.constexpr(MXFP4)
# Each block has BLOCK_N rows of the weight, and looks through all the flags, SCAN at a time.
BLOCK_M = tl.constexpr(16)
BLOCK_N = tl.constexpr(64)
BLOCK_K = tl.constexpr(128)
SCAN = tl.constexpr(4096)


@triton.jit
def _next_misfit(overflow_rows_ptr: tl.tensor, start: tl.tensor, m: tl.tensor) -> tl.tensor:
    """The first flagged row from `start`, a multiple of 16, on. If there is none, m."""
    found = m
    while start < found:
        rows = tl.multiple_of(start, 16) + tl.arange(0, SCAN)
        # The flags are padded to whole vectors.
        is_misfit = tl.load(overflow_rows_ptr + rows, rows < tl.cdiv(m, 16) * 16, other=0) != 0
        found, start = tl.minimum(found, tl.min(tl.where(is_misfit, rows, m))), start + SCAN
    return found


@triton.jit
def repair_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    overflow_rows_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROTATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_n = tl.program_id(0) * BLOCK_N
    ns = first_n + tl.arange(0, BLOCK_N)
    pdl.pdl_wait(PDL)
    misfit = _next_misfit(overflow_rows_ptr, tl.full([], 0, tl.int32), m)
    while misfit < m:
        first_m = misfit // BLOCK_M * BLOCK_M
        rows = (first_m + tl.arange(0, BLOCK_M)).to(tl.int64)
        live = tl.load(overflow_rows_ptr + rows, rows < m, other=0) != 0
        total, step = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), 0
        while step < tl.cdiv(k, BLOCK_K):
            x = load_rotated(x_ptr + rows * x_stride, None, live, step * BLOCK_K, k, BLOCK_K, ROTATION)
            x = act_quant.quantize_to_values(x, tl.full([BLOCK_M], 1.0, tl.float32), "mxfp4")
            at = (tl.full([], 0, tl.int64), first_n, step * BLOCK_K)
            w = layouts.load_values(codes_ptr, scales_ptr, at, n, k, FORMAT, "fragment", BLOCK_N, BLOCK_K)
            total, step = tl.dot(x.to(tl.bfloat16), w.to(tl.bfloat16).T, total), step + 1
        if bias_ptr is not None:
            total += tl.load(bias_ptr + ns, ns < n, other=0.0).to(tl.float32)[None, :]
        layouts.store_rows(out_ptr, total.to(out_ptr.dtype.element_ty), rows, live, first_n, n)
        misfit = _next_misfit(overflow_rows_ptr, first_m + BLOCK_M, m)
