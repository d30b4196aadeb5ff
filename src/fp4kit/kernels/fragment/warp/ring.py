"""Streams a block's operands through a ring of shared-memory slots, with cp.async.

A slot holds one step: for each slice of K, one chunk (64 columns) of x and of each strip. Warps are
laid over slices first and then over strips, and each copies the weights that it will decode. So a warp
that has a slice to itself never waits for another. Gluon's own copies would put a block-wide barrier
in every step, and then all would load at once and all decode at once.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.formats import Format
from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.warp.tile import WarpTile


class Source(NamedTuple):
    """The 16-byte vectors of a lap's first step."""

    address: gl.tensor
    # Where each goes in the first slot.
    place: gl.tensor
    # False for a lane that has nothing to copy.
    is_live: gl.tensor
    # How many steps, from this one on, have the vector within K.
    steps_left: gl.tensor
    # The bytes from one step to the next.
    stride: gl.tensor


@gluon.constexpr_function
def _vector_layout(tile: WarpTile, vectors: int) -> gl.BlockedLayout:
    """[slices, rows, vectors], where a warp copies for its own slice and, of weights, its own strips."""
    return gl.BlockedLayout([1, 1, 1], [1, 32 // vectors, vectors], [*tile.warp_grid, 1], [2, 1, 0])


@gluon.constexpr_function
def slot_offset(stage: int, format: Format, tile: WarpTile) -> int:
    return stage * tile.slot_bytes(format)


@gluon.constexpr_function
def _scale_vectors(format: Format, tile: WarpTile) -> int:
    return tile.scale_vectors(format)


@gluon.jit
def _weight_source(
    base: gl.tensor,
    block: gl.tuple,
    n: gl.tensor,
    k: gl.tensor,
    FIRST_PLACE: gl.constexpr,
    VECTORS: gl.constexpr,
    IS_SHUFFLED: gl.constexpr,
    TILE: gl.constexpr,
) -> Source:
    """For a tensor with VECTORS vectors in each chunk of a strip. aiter's scales are shuffled."""
    # [slices, warps over strips, a warp's vectors], so that its few scales take a single copy.
    WARPS: gl.constexpr = TILE.warps // TILE.slices
    LAYOUT: gl.constexpr = _vector_layout(TILE, 32)
    COUNT: gl.constexpr = TILE.strips // WARPS * VECTORS
    slices, own = indices(TILE.slices, 0, LAYOUT), indices(max(COUNT, 32), 2, LAYOUT)
    strips, vectors = own // VECTORS * WARPS + indices(WARPS, 1, LAYOUT), own % VECTORS
    # Strips past the end repeat the last one. Their results are never stored.
    stored = gl.minimum(block.first_n // 16 + strips, (n - 1) // 16)
    if IS_SHUFFLED:
        # Two strips share 256 bytes for four chunks, and a step is a whole number of those.
        gl.static_assert(TILE.slices % 4 == 0)
        chunks = ((stored // 2).to(gl.int64) * gl.cdiv(k, 256) + slices // 4) * 2 + slices % 2
    else:
        chunks = stored.to(gl.int64) * gl.cdiv(k, 64) + (block.first_chunk + slices)
    place = FIRST_PLACE + ((slices * TILE.strips + strips) * VECTORS + vectors) * 16
    address = base.to(gl.int64) + (chunks * VECTORS + vectors) * 16
    steps = gl.cdiv(block.chunk_count - slices, TILE.slices)
    stride = gl.to_tensor(TILE.slices * VECTORS * (8 if IS_SHUFFLED else 16))
    return Source(address, ptx.shared_memory() + place, own < COUNT, steps, stride)


@gluon.jit
def weight_sources(
    codes: gl.tensor,
    scales: gl.tensor,
    corrections: gl.tensor,
    block: gl.tuple,
    n: gl.tensor,
    k: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    SCALE_VECTORS: gl.constexpr = _scale_vectors(FORMAT, TILE)
    IS_SHUFFLED: gl.constexpr = TILE.layout == "aiter"
    first = _weight_source(codes, block, n, k, gl.constexpr(TILE.x_bytes), 32, False, TILE)
    last = _weight_source(
        scales, block, n, k, gl.constexpr(TILE.scales_place), SCALE_VECTORS, IS_SHUFFLED, TILE
    )
    if TILE.corrects:
        PLACE: gl.constexpr = TILE.corrections_place
        return first, _weight_source(corrections, block, n, k, PLACE, 64, False, TILE), last
    else:
        return first, last


@gluon.jit
def x_place(slices: gl.tensor, rows: gl.tensor, vectors: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """Swizzled, so that eight rows of one vector lie in different banks."""
    return (slices * TILE.block_m + rows) * 128 + (vectors ^ rows % 8) * 16


@gluon.jit
def x_source(base: gl.tensor, stride: gl.tensor, m: gl.tensor, block: gl.tuple, TILE: gl.constexpr) -> Source:
    LAYOUT: gl.constexpr = _vector_layout(TILE, 8)
    slices, vectors = indices(TILE.slices, 0, LAYOUT), indices(8, 2, LAYOUT)
    rows, columns = indices(TILE.block_m, 1, LAYOUT), slices * 64 + vectors * 8
    elements = (block.first_m + rows).to(gl.int64) * stride + (block.first_chunk * 64 + columns)
    place = ptx.shared_memory() + x_place(slices, rows, vectors, TILE)
    # Rows past the end keep whatever the slot held. Their sums are never stored.
    is_live, steps = block.first_m + rows < m, gl.cdiv(block.column_count - columns, TILE.slices * 64)
    return Source(base.to(gl.int64) + elements * 2, place, is_live, steps, gl.to_tensor(TILE.slices * 128))


@gluon.jit
def next_lap(source: Source, TILE: gl.constexpr) -> Source:
    address, steps_left = source.address + source.stride * TILE.stages, source.steps_left - TILE.stages
    return Source(address, source.place, source.is_live, steps_left, source.stride)


@gluon.jit
def fetch_weights(sources: gl.tuple, STAGE: gl.constexpr, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Past the end of K, a slot keeps what it held: any bytes decode to finite weights, and x is zero."""
    for part in gl.static_range(gl.constexpr(len(sources))):
        source = sources[part]
        gl.inline_asm_elementwise(
            "@$3 cp.async.cg.shared.global.L2::128B [$1], [$2], 16;",
            "=r,r,l,b",
            [
                source.place + slot_offset(STAGE, FORMAT, TILE),
                source.address + source.stride * STAGE,
                source.is_live & (source.steps_left > STAGE),
            ],
            gl.int32,
            False,
            1,
        )


@gluon.jit
def fetch_x(source: Source, STAGE: gl.constexpr, FORMAT: gl.constexpr, TILE: gl.constexpr) -> None:
    """Fills with zeros past the end of K, and ends the step's group of copies."""
    gl.inline_asm_elementwise(
        "@$3 cp.async.cg.shared.global [$1], [$2], 16, $4;",
        "=r,r,l,b,b",
        [
            source.place + slot_offset(STAGE, FORMAT, TILE),
            source.address + source.stride * STAGE,
            source.is_live,
            source.steps_left <= STAGE,
        ],
        gl.int32,
        False,
        1,
    )
    ptx.evaluate("cp.async.commit_group")


@gluon.jit
def wait(PENDING: gl.constexpr) -> None:
    """Until no more than this many of the thread's groups of copies are on their way."""
    ptx.evaluate(gl.constexpr(f"cp.async.wait_group {PENDING}"))
