"""Reads a chunk of x from the ring as the MMA's B operands."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import alu, ptx
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.warp import ring
from fp4kit.kernels.fragment.warp.tile import WarpTile


@gluon.constexpr_function
def _register_layout(tile: WarpTile) -> gl.BlockedLayout:
    """[slices, 1, groups of rows, 8 rows, 4 c]. The warps of a slice all hold the same."""
    return gl.BlockedLayout([1, 1, 1, 1, 1], [1, 1, 1, 8, 4], [*tile.warp_grid, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.jit
def read_block(slot: gl.tensor, HALF: gl.constexpr, TILE: gl.constexpr) -> gl.tuple:
    """One half of a chunk, as four pairs in each lane."""
    LAYOUT: gl.constexpr = _register_layout(TILE)
    slices, first_rows = indices(TILE.slices, 0, LAYOUT), indices(TILE.block_m // 8, 2, LAYOUT) * 8
    row, c = indices(8, 3, LAYOUT), indices(4, 4, LAYOUT)
    if TILE.layout == "aiter":
        # Like the weights, a lane takes eight adjacent columns, and pairs each with the fourth after it.
        first, second, third, last = ptx.load_four_words(
            slot + ring.x_place(slices, first_rows + row, HALF * 4 + c, TILE)
        )
        return (
            alu.pick_bytes(first, third, 0x5410),
            alu.pick_bytes(first, third, 0x7632),
            alu.pick_bytes(second, last, 0x5410),
            alu.pick_bytes(second, last, 0x7632),
        )
    else:
        # ldmatrix takes a row's address from each lane: eight rows of one vector, then of the next three.
        lane = row * 4 + c
        return ptx.load_matrices(
            slot + ring.x_place(slices, first_rows + lane % 8, HALF * 4 + lane // 8, TILE)
        )


@gluon.jit
def operand(first: gl.tensor, second: gl.tensor, DTYPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """A lane's two pairs as the tensor that they are: [slices, 16, m]."""
    both = gl.join(alu.elements_of(first, DTYPE), alu.elements_of(second, DTYPE))
    # slice, 1, group, row, c, element, half  ->  slice | column | row
    return both.permute(0, 1, 6, 4, 5, 2, 3).reshape(TILE.slices, 16, TILE.block_m)
