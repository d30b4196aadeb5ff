"""Scales a block's sums [n, m] in fp32, adds the bias and stores them."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import unpack
from fp4kit.kernels.fragment.indexing import indices_along
from fp4kit.kernels.fragment.operands import Activations, Weight


@gluon.jit
def load_row_terms(
    weight: Weight, bias_ptr: gl.tensor, rows: gl.tensor, adds_bias: gl.tensor, FORMAT: gl.constexpr
) -> gl.tuple:
    """Each weight row's scale and bias, as stored. Asked for before the main loop, they cost no wait."""
    rows = gl.minimum(rows, weight.rows - 1)
    if FORMAT.has_global_scale:
        scale = gl.load(weight.global_scale + rows * weight.global_scale_stride)
    elif weight.row_exponents is None:
        scale = rows * 0 + unpack.BF16_UNSHIFTED_BYTE
    else:
        scale = gl.load(weight.row_exponents + rows)
    if bias_ptr is None:
        return (scale,)
    else:
        return scale, gl.load(bias_ptr + rows, adds_bias, other=0.0)


@gluon.jit
def finish(
    sums: gl.tensor,
    row_terms: gl.tuple,
    x: Activations,
    first_m: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Applies what `unpack.py` left out of the operands, then x's row scales and the bias."""
    if FORMAT.has_global_scale:
        y = sums * 2.0**8 * row_terms[0]
    else:
        # 2^(top - 128), which is subnormal for the two lowest bytes.
        top = unpack.top_exponent(row_terms[0], DTYPE)
        y = sums * gl.where(top > 1, (top - 1) << 23, (top + 1) << 21).to(gl.float32, bitcast=True)
    if x.row_scales is not None:
        y *= gl.load(x.row_scales + gl.minimum(first_m + indices_along(sums, 1), x.rows - 1))
    if len(row_terms) > 1:
        y += row_terms[1].to(gl.float32)
    return y


@gluon.constexpr_function
def _vector_layout(block_n: int, warps: int) -> gl.BlockedLayout:
    """[n, m] in 16-byte vectors along n, which is the output's contiguous axis."""
    lanes_n = min(32, block_n // 8)
    return gl.BlockedLayout([8, 1], [lanes_n, 32 // lanes_n], [1, warps], [0, 1])


@gluon.jit
def in_vectors(y: gl.tensor) -> gl.tensor:
    """Regroups an MMA's result for storing. In fp32, its eight lanes along n already fill a sector."""
    if y.dtype != gl.float32:
        # Through shared memory in one round, where convert_layout would take up to sixteen.
        staged = gl.allocate_shared_memory(y.dtype, y.shape, gl.SwizzledSharedLayout(8, 1, 8, [0, 1]), y)
        y = staged.load(_vector_layout(y.shape[0], gl.num_warps()))
    return y


@gluon.jit
def store(
    base: gl.tensor, y: gl.tensor, first_m: gl.tensor, first_n: gl.tensor, end_m: gl.tensor, n: gl.tensor
) -> None:
    if y.shape[1] > 32:
        # Every sum has an address and a mask of its own. Unless branches keep them apart, the
        # compiler works them all out first, and spills.
        HALF: gl.constexpr = y.shape[1] // 2
        first, second = gl.split(y.reshape(y.shape[0], 2, HALF).permute(0, 2, 1))
        store(base, first, first_m, first_n, end_m, n)
        if first_m + HALF < end_m:
            store(base, second, first_m + HALF, first_n, end_m, n)
    else:
        ns, ms = first_n + indices_along(y, 0), first_m + indices_along(y, 1)
        gl.store(base + (ms.to(gl.int64) * n + ns), y, (ns < n) & (ms < end_m))
