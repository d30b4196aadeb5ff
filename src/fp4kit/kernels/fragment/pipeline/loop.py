"""The consumers' main loop. One batch of weights is decoded while the tensor cores read the last."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import aiter, unpack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.pipeline import hopper, ring, wgmma
from fp4kit.kernels.fragment.pipeline.ring import Cursor


@gluon.jit
def _read_step(
    cursor: Cursor,
    step: gl.tensor,
    chunk_count: gl.tensor,
    tops: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    _, codes, scales = ring.parts(cursor, TILE)
    strips = indices(TILE.strips, 1, unpack.word_layout(TILE))
    chunks: gl.tuple = ()
    for index in gl.static_range(gl.constexpr(TILE.chunks)):
        places, chunk = strips * TILE.chunks + index, step * TILE.chunks + index
        if TILE.layout == "aiter":
            among = scales + (strips // 2 * 2 + chunk % 2) * 128
            chunks += (aiter.read_chunks(codes + places * 512, among, strips, chunk, chunk < chunk_count),)
        elif TILE.corrects:
            corrections = cursor.slot + TILE.corrections_place
            chunks += (unpack.read_corrected_chunks(codes, corrections, scales, places, FORMAT, DTYPE),)
        else:
            chunks += (unpack.read_chunks(codes, scales, places, tops, FORMAT, DTYPE),)
    return chunks


@gluon.jit
def _decode(chunks: gl.tuple, INDEX: gl.constexpr, DTYPE: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    """One of a step's operands [n, 16]."""
    words, factors = chunks[INDEX // 4]
    weights = unpack.tile_operand(words[INDEX % 4], factors[INDEX % 4], DTYPE, TILE)
    weights = weights.reshape(TILE.block_n, 16)
    return gl.convert_layout(weights, wgmma.band_layout(TILE), assert_trivial=True)


@gluon.jit
def multiply(
    cursor: Cursor,
    steps: gl.tuple,
    chunk_count: gl.tensor,
    tops: gl.tensor,
    BANDS: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """The sums over a span of steps, and the cursor after it."""
    CHUNKS: gl.constexpr = TILE.chunks
    BATCH: gl.constexpr = TILE.batch
    sums, previous = wgmma.zeros(BANDS, TILE), gl.to_tensor(0)
    # Given a branch round the loop or inside it, ptxas would wait for every wgmma as it is issued.
    gl.assume(steps[0] < steps[1])
    for step in range(steps[0], steps[1]):
        hopper.wait(cursor.full, cursor.parity)
        chunks = _read_step(cursor, step, chunk_count, tops, FORMAT, DTYPE, TILE)

        for first in gl.static_range(0, 4 * CHUNKS, BATCH):
            operands: gl.tuple = ()
            for index in gl.static_range(first, first + BATCH):
                operands += (_decode(chunks, index, DTYPE, TILE),)
            offset = first // 4 * TILE.block_m * 128 + first % 4 * 32
            sums = wgmma.multiply(sums, operands, wgmma.describe(cursor.slot) + offset // 16)
            if first == BATCH:
                # Only this step's two batches are running, so the previous step's slot is free.
                hopper.arrive_for_warp_if_any(previous)
        previous, cursor = ring.empty(cursor), ring.advance(cursor, FORMAT, TILE)

    sums = wgmma.wait(sums)
    hopper.arrive_for_warp(previous)
    return sums, cursor
