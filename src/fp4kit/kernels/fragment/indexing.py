"""Builds index tensors in a given Gluon layout, and maps a tile's rows to the weight's."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.expert_offsets import SCAN_WIDTH


@gluon.constexpr_function
def _axis_layout(layout: gl.BlockedLayout, axis: int) -> gl.SliceLayout:
    for other in reversed(range(layout.rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def indices(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns 0 to SIZE - 1 along one axis of LAYOUT, ready to broadcast along the others."""
    values = gl.arange(0, SIZE, _axis_layout(LAYOUT, AXIS))
    for other in gl.static_range(gl.constexpr(LAYOUT.rank)):
        if other != AXIS:
            values = gl.expand_dims(values, other)
    return values


@gluon.jit
def indices_along(tensor: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return indices(tensor.shape[AXIS], AXIS, gl.constexpr(tensor.type.layout))


@gluon.jit
def scan_lanes() -> gl.tensor:
    """Returns the `arange` for scanning offsets. Every warp holds all of it, so none waits for another."""
    return gl.arange(0, SCAN_WIDTH, gl.BlockedLayout([SCAN_WIDTH // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def weight_row(first_n: gl.tensor, row: gl.tensor, n: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Returns the weight's row for a row of a tile. A gated tile pairs gate rows with up's, N / 2 below."""
    if TILE.fusion.pairs_halves:
        HALF: gl.constexpr = TILE.block_n // 2
        return (first_n >> 1) + row % HALF + row // HALF * (n >> 1)
    else:
        return first_n + row
