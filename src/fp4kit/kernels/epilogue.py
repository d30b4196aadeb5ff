"""The epilogue of the portable Triton GEMMs."""

from __future__ import annotations

import triton
import triton.language as tl

from fp4kit.kernels import codecs


@triton.jit
def store(
    out_ptr: tl.tensor,
    acc: tl.tensor,
    ms: tl.tensor,
    ns: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    x_scales_ptr: tl.tensor,
    global_scale_ptr: tl.tensor,
    global_scale_stride: tl.tensor,
    bias_ptr: tl.tensor,
) -> None:
    """Scales the accumulator [m, n] in fp32, adds the bias, rounds once and stores."""
    if global_scale_ptr is not None:
        acc *= tl.load(global_scale_ptr + ns * global_scale_stride, ns < n, other=0.0)[None, :]
    if x_scales_ptr is not None:
        acc *= tl.load(x_scales_ptr + ms, ms < m, other=0.0)[:, None]
    if bias_ptr is not None:
        acc += codecs.widen(tl.load(bias_ptr + ns, ns < n, other=0.0))[None, :]
    y = codecs.narrow(acc, out_ptr.dtype.element_ty)
    tl.store(out_ptr + ms[:, None] * n + ns[None, :], y, (ms < m)[:, None] & (ns < n)[None, :])
