"""The fragment GEMMs' epilogue: scales the transposed accumulator [n, m], adds the bias, gates and stores."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels import gating
from fp4kit.kernels.fragment import dequant, dequant_fp8
from fp4kit.kernels.fragment.config import Tile
from fp4kit.kernels.fragment.dequant import Weight
from fp4kit.kernels.fragment.indexing import indices_along


class Activations(NamedTuple):
    """The number of rows of x, and any scale for each."""

    rows: gl.tensor
    row_scales: gl.tensor


@gluon.jit
def load_scale_and_bias(
    weight: Weight,
    bias_ptr: gl.tensor,
    rows: gl.tensor,
    adds_bias: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """Loads each weight row's scale and bias as stored. Issued before the main loop, it costs no latency."""
    rows = gl.minimum(rows, weight.rows - 1)
    if FORMAT.is_fp8 and FORMAT.block_size:
        scale = gl.to_tensor(1.0)
    elif FORMAT.is_fp8 or FORMAT.has_global_scale:
        scale = gl.load(weight.global_scale + rows * weight.global_scale_stride)
        if DTYPE.is_fp8():
            scale *= dequant_fp8.row_scale(gl.load(weight.row_exponents + rows), FORMAT)
    elif weight.row_exponents is None:
        scale = rows * 0 + dequant.BF16_UNSHIFTED_BYTE
    else:
        scale = gl.load(weight.row_exponents + rows)
    if bias_ptr is None:
        return (scale,)
    else:
        return scale, gl.load(bias_ptr + rows, adds_bias, other=0.0)


@gluon.jit
def add_bias(y: gl.tensor, scale_and_bias: gl.tuple) -> gl.tensor:
    if len(scale_and_bias) > 1:
        y += scale_and_bias[1].to(gl.float32)
    return y


@gluon.jit
def _load_x_scales(x: Activations, first_m: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.load(x.row_scales + gl.minimum(first_m + indices_along(acc, 1), x.rows - 1))


@gluon.jit
def _scale_16bit(acc: gl.tensor, scale: gl.tensor, FORMAT: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    if FORMAT.is_fp8:
        return acc * scale
    elif FORMAT.has_global_scale:
        return acc * 2.0**8 * scale
    else:
        # 2^(row_max_exp - 128), which is subnormal for the two lowest bytes.
        exponent = dequant.max_exponent(scale, DTYPE)
        bits = gl.where(exponent > 1, (exponent - 1) << 23, (exponent + 1) << 21)
        return acc * bits.to(gl.float32, bitcast=True)


@gluon.jit
def scale_fp8(acc: gl.tensor, scale: gl.tensor, x_scales: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """Applies x's scales first, which keeps the product in the range that a 16-bit accumulator has."""
    return acc * x_scales * (scale if FORMAT.has_global_scale else dequant_fp8.row_scale(scale, FORMAT))


@gluon.jit
def scale_and_add_bias(
    acc: gl.tensor,
    scale_and_bias: gl.tuple,
    x: Activations,
    first_m: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Applies the scale that was left out of the fragments, x's row scales and the bias."""
    if DTYPE.is_fp8():
        y = scale_fp8(acc, scale_and_bias[0], _load_x_scales(x, first_m, acc), FORMAT)
    else:
        y = _scale_16bit(acc, scale_and_bias[0], FORMAT, DTYPE)
        if x.row_scales is not None:
            y *= _load_x_scales(x, first_m, acc)
    return add_bias(y, scale_and_bias)


@gluon.constexpr_function
def _vector_layout(block_n: int, warps: int) -> gl.BlockedLayout:
    """Returns [n, m] in 16-byte vectors along n, which is the output's contiguous axis."""
    lanes_n = min(32, block_n // 8)
    return gl.BlockedLayout([8, 1], [lanes_n, 32 // lanes_n], [1, warps], [0, 1])


@gluon.jit
def vectorize(y: gl.tensor) -> gl.tensor:
    """Converts the MMA layout to vectors for storing. In fp32, eight lanes along n already fill a sector."""
    if y.dtype != gl.float32:
        # One round trip through shared memory, where convert_layout would make up to sixteen.
        staged = gl.allocate_shared_memory(y.dtype, y.shape, gl.SwizzledSharedLayout(8, 1, 8, [0, 1]), y)
        y = staged.load(_vector_layout(y.shape[0], gl.num_warps()))
    return y


@gluon.jit
def store(
    base: gl.tensor, y: gl.tensor, first_m: gl.tensor, first_n: gl.tensor, end_m: gl.tensor, n: gl.tensor
) -> None:
    """Stores y [n, m] into the row-major output [m, n]."""
    if y.shape[1] > 32:
        # Every element has its own address and mask. Unless branches separate them, the compiler
        # computes them all first, and spills.
        HALF: gl.constexpr = y.shape[1] // 2
        first, second = gl.split(y.reshape(y.shape[0], 2, HALF).permute(0, 2, 1))
        store(base, first, first_m, first_n, end_m, n)
        if first_m + HALF < end_m:
            store(base, second, first_m + HALF, first_n, end_m, n)
    else:
        ns, ms = first_n + indices_along(y, 0), first_m + indices_along(y, 1)
        gl.store(base + (ms.to(gl.int64) * n + ns), y, (ns < n) & (ms < end_m))


@gluon.constexpr_function
def _pair_layout(outputs: int, rows: int, warps: int) -> gl.BlockedLayout:
    """Returns [n / 2, m, gate and up], with each pair in one thread and every thread busy."""
    vector = max(1, min(8, outputs * rows // (32 * warps)))
    lanes_n = min(32, outputs // vector)
    return gl.BlockedLayout([vector, 1, 2], [lanes_n, 32 // lanes_n, 1], [1, warps, 1], [2, 0, 1])


@gluon.constexpr_function
def _gating(tile: Tile, name: str) -> float:
    return float(getattr(tile.fusion.gating, name))


@gluon.jit
def _gate(y: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Applies the gated activation to y [n, m]. y is already rounded, as the gate kernel's input is."""
    OUTPUTS: gl.constexpr = y.shape[0] // 2
    LAYOUT: gl.constexpr = _pair_layout(OUTPUTS, y.shape[1], gl.num_warps())
    if TILE.fusion.pairs_halves:
        # With this shared layout the transpose is a `stmatrix`. convert_layout moves 16 bits at a time.
        pairs = y.reshape(2, OUTPUTS, y.shape[1]).permute(1, 2, 0)
        pairs = gl.allocate_shared_memory(
            y.dtype, pairs.shape, gl.SwizzledSharedLayout(8, 1, min(8, OUTPUTS // 8), [0, 1, 2]), pairs
        ).load(LAYOUT)
    else:
        pairs = gl.convert_layout(y.reshape(OUTPUTS, 2, y.shape[1]).permute(0, 2, 1), LAYOUT)
    gates, ups = gl.split(pairs.to(gl.float32))
    ALPHA: gl.constexpr = _gating(TILE, "alpha")
    LIMIT: gl.constexpr = _gating(TILE, "limit")
    return gating.gated(gates, ups, ALPHA, LIMIT, _gating(TILE, "shift"), _gating(TILE, "cubic")).to(y.dtype)


@gluon.jit
def store_output(
    base: gl.tensor,
    y: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    end_m: gl.tensor,
    n: gl.tensor,
    TILE: gl.constexpr,
) -> None:
    """Rounds y [n, m], applies any gate, and stores it."""
    rounded = y.to(base.dtype.element_ty)
    if TILE.fusion.is_gated:
        store(base, _gate(rounded, TILE), first_m, first_n >> 1, end_m, n >> 1)
    else:
        # A decode tile's reduction has put the lanes along n already.
        store(base, rounded if TILE.is_decode else vectorize(rounded), first_m, first_n, end_m, n)
