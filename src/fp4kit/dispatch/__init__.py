"""Chooses the backend, layout and kernel for each call, and says why.

Each module imports only from those before it: `backend`, `cuda_graphs`, `self_test`, `test_cases`, `tuning`,
`cpu`, `general`, `fragment`, `scaled`, `select`, `packing`, `gemm`, `fused_gemm`, `dense`, `concat`,
`fused_ops`, `moe`, `capture`.
"""

from fp4kit.dispatch.backend import Backend, Explanation
from fp4kit.dispatch.gemm import grouped_input_gradient, grouped_linear, input_gradient, linear, plan_for
from fp4kit.dispatch.packing import (
    amax,
    copy,
    copy_by,
    copy_into,
    dequantize,
    drop_clipped,
    fake_quantize,
    from_portable,
    gather_rows,
    quantize,
    repack_into,
    to_portable,
)
from fp4kit.dispatch.select import get_backend

__all__ = [
    "Backend",
    "Explanation",
    "amax",
    "copy",
    "copy_by",
    "copy_into",
    "dequantize",
    "drop_clipped",
    "fake_quantize",
    "from_portable",
    "gather_rows",
    "get_backend",
    "grouped_input_gradient",
    "grouped_linear",
    "input_gradient",
    "linear",
    "plan_for",
    "quantize",
    "repack_into",
    "to_portable",
]
