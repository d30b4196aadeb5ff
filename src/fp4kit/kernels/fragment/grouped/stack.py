"""What both grouped kernels know of the experts, and how they pick one out."""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels import expert_offsets
from fp4kit.kernels.fragment import epilogue, unpack
from fp4kit.kernels.fragment.operands import Weight

WINDOW = expert_offsets.SCAN_WIDTH


class Stack(NamedTuple):
    """Row exponents and biases have a row for each expert. Global scales have strides, which may be zero."""

    row_exponents: gl.tensor
    global_scale: gl.tensor
    expert_stride: gl.tensor
    row_stride: gl.tensor
    bias: gl.tensor
    # Of one expert.
    rows: gl.tensor


@gluon.jit
def load_tops(
    stack: Stack,
    expert: gl.tensor,
    first_n: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    row_exponents = stack.row_exponents
    if row_exponents is not None:
        row_exponents += expert * stack.rows
    return unpack.load_tops(Weight(row_exponents, None, None, stack.rows), first_n, FORMAT, DTYPE, TILE)


@gluon.jit
def load_row_terms(stack: Stack, expert: gl.tensor, rows: gl.tensor, FORMAT: gl.constexpr) -> gl.tuple:
    row_exponents, global_scale, bias = stack.row_exponents, stack.global_scale, stack.bias
    if FORMAT.has_global_scale:
        global_scale += expert * stack.expert_stride
    else:
        row_exponents += expert * stack.rows
    if bias is not None:
        bias += expert * stack.rows
    weight = Weight(row_exponents, global_scale, stack.row_stride, stack.rows)
    return epilogue.load_row_terms(weight, bias, rows, True, FORMAT)


@gluon.jit
def expert_lanes() -> gl.tensor:
    """Every warp holds the whole window, so none waits for another."""
    return gl.arange(0, WINDOW, gl.BlockedLayout([WINDOW // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def clear_tail(out_ptr: gl.tensor, first_row: gl.tensor, m: gl.tensor, n: gl.tensor) -> None:
    lanes = gl.arange(0, 256 * gl.num_warps(), gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    expert_offsets.clear_tail(out_ptr, first_row, m, n, lanes)
