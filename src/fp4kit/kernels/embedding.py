"""Looks up rows of a packed weight, in any format and layout, as an embedding does."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit import reference
from fp4kit.core.packed import Packed, global_scale_strides
from fp4kit.kernels import codecs, gemm_w8a16, layouts
from fp4kit.kernels.variants import launch

# The layouts interleave this many rows.
STRIP = tl.constexpr(16)
COLUMNS = 256


@triton.jit(do_not_specialize=["n", "outer_stride"])
def gather_rows_kernel(
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    outer_ptr: tl.tensor,
    outer_stride: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    LIMIT: tl.constexpr,
    FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(k, COLUMNS)
    token, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * COLUMNS
    index, ks = tl.load(indices_ptr + token).to(tl.int64), first + tl.arange(0, COLUMNS)
    row = tl.minimum(tl.maximum(index, 0), n - 1)
    if FORMAT.is_fp8:
        values = gemm_w8a16.decode(tl.load(codes_ptr + row * k + ks, ks < k, other=0), False).to(tl.float32)
        if FORMAT.block_size:
            values *= gemm_w8a16.load_scales(scales_ptr, row, ks, k, FORMAT.block_size)
        else:
            values *= tl.load(outer_ptr + row)
    else:
        at = (token * 0, (row - row % STRIP).to(tl.int32), first)
        codes, scales = layouts.load_tile(codes_ptr, scales_ptr, at, n, k, FORMAT, LAYOUT, STRIP, COLUMNS)
        factors = codecs.decode_scale(scales, FORMAT)
        if outer_ptr is not None:
            factors *= tl.load(outer_ptr + row * outer_stride)
        strip = codecs.apply_scales(layouts.decode_elements(codes, None, at, n, k, LAYOUT), factors)
        values = tl.sum(tl.where((tl.arange(0, STRIP) == row % STRIP)[:, None], strip, 0.0), 0)
    values = tl.clamp(values, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    values = tl.where(index == row, values, float("nan"))
    tl.store(out_ptr + token * k + ks, codecs.narrow(values, out_ptr.dtype.element_ty), ks < k)


def gather_rows(w: Packed, indices: Tensor, out: Tensor) -> None:
    """Dequantises the rows of w [N, K] at `indices` [M] into `out` [M, K]. A bad index gives NaNs."""
    (n, k), rows = w.shape, torch.empty_like(out, dtype=torch.float32) if w.rotation else out
    launch(
        gather_rows_kernel,
        (len(indices) * triton.cdiv(k, COLUMNS),),
        indices_ptr=indices,
        codes_ptr=w.codes,
        scales_ptr=w.scales,
        outer_ptr=w.outer_scale,
        outer_stride=global_scale_strides(w)[1],
        out_ptr=rows,
        n=n,
        k=k,
        LIMIT=torch.finfo(rows.dtype).max,
        FORMAT=w.format,
        LAYOUT=w.layout.name,
        COLUMNS=COLUMNS,
        **codecs.OPTIONS,
    )
    if w.rotation:
        out.copy_(reference.rotate(rows, w.rotation))
