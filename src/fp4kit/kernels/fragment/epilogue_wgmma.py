"""The epilogue of the dense and grouped wgmma kernels, whose accumulator is a tuple of bands [block_n, 16].

A tile with `staged_bands` writes its output to shared memory and leaves the stores to TMA, so the next main
loop starts at once. Each warpgroup has its own buffer and never waits for the other:

    staging     [warpgroups, staged_bands, 16 rows, 64 columns], 128-byte swizzle

TMA takes whole bands of a 16-bit output whose rows are aligned. The consumers store all else themselves.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import config, epilogue, ptx
from fp4kit.kernels.fragment.epilogue import Activations

BAND = gl.constexpr(config.BAND)
X_SCALE_BYTES = gl.constexpr(config.X_SCALE_BYTES)
STAGED_BAND_BYTES = gl.constexpr(config.BAND * 128)


class Output(NamedTuple):
    """The output [M, N], and the address of its tensor map, which is None if TMA cannot store it."""

    base: gl.tensor
    columns: gl.tensor
    tensor_map: gl.tensor


class OutputTile(NamedTuple):
    first_m: gl.tensor
    end_m: gl.tensor
    first_n: gl.tensor


# --- FP8 x's row scales
# A thread needs four for each band. From global memory, every band would wait for L2.


@gluon.jit
def _x_scales(TILE: gl.constexpr) -> gl.tensor:
    return ptx.smem_base() + TILE.x_scales_offset + ptx.warpgroup() * X_SCALE_BYTES


@gluon.jit
def start_loading_x_scales(x: Activations, tile: OutputTile, TILE: gl.constexpr) -> None:
    """Starts copying a tile's row scales to shared memory. It goes before the main loop."""
    if TILE.is_fp8:
        # A slower warp may still be reading the last tile's.
        ptx.bar_sync_warpgroup()
        for first in gl.static_range(0, gl.constexpr(TILE.block_m), 128):
            row = first + ptx.tid() % 128
            source = (x.row_scales + tile.first_m + row).to(gl.int64)
            ptx.cp_async_4(_x_scales(TILE) + row * 4, source, tile.first_m + row < tile.end_m)
        ptx.cp_async_commit_group()


@gluon.jit
def wait_for_x_scales(TILE: gl.constexpr) -> None:
    if TILE.is_fp8:
        ptx.cp_async_wait_group(0)
        ptx.bar_sync_warpgroup()


# --- Storing


@gluon.jit
def _finish_band(
    acc: gl.tensor,
    band: gl.tensor,
    scale_and_bias: gl.tuple,
    x: Activations,
    tile: OutputTile,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tensor:
    """Returns one band's outputs in fp32."""
    if TILE.is_fp8:
        rows = gl.arange(0, BAND, gl.SliceLayout(0, acc.type.layout))
        # LLVM would otherwise compute every band's addresses before the main loop, and spill them.
        in_first_band = ptx.opaque(_x_scales(TILE) + rows * 4)
        x_scales = ptx.ld_shared_f32x2(in_first_band + band * BAND * 4)[None, :]
        return epilogue.add_bias(epilogue.scale_fp8(acc, scale_and_bias[0], x_scales, FORMAT), scale_and_bias)
    else:
        return epilogue.scale_and_add_bias(acc, scale_and_bias, x, tile.first_m + band * BAND, FORMAT, DTYPE)


@gluon.jit
def store_band(
    acc: gl.tensor,
    band: gl.tensor,
    scale_and_bias: gl.tuple,
    x: Activations,
    out: Output,
    tile: OutputTile,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Runs the epilogue on one band and stores it without TMA, unless the band is past the tile's end."""
    first_m = tile.first_m + band * BAND
    if first_m < tile.end_m:
        y = _finish_band(acc, band, scale_and_bias, x, tile, FORMAT, DTYPE, TILE)
        epilogue.store_output(out.base, y, first_m, tile.first_n, tile.end_m, out.columns, TILE)


@gluon.jit
def _store_staged(
    acc: gl.tuple,
    FIRST: gl.constexpr,
    scale_and_bias: gl.tuple,
    x: Activations,
    out: Output,
    tile: OutputTile,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Stages as many bands as the buffer holds, from FIRST on, and has TMA store them."""
    COUNT: gl.constexpr = min(TILE.staged_bands, len(acc) - FIRST)
    warpgroup, thread = ptx.warpgroup(), ptx.tid() % 128
    first_m, first_n = tile.first_m + FIRST * BAND, tile.first_n + warpgroup * 64
    rows = gl.minimum(tile.end_m - first_m, COUNT * BAND)
    buffer = ptx.smem_base() + TILE.staging_offset + warpgroup * (TILE.staged_bands * STAGED_BAND_BYTES)
    # A warp's four matrices are two vectors of rows 0 to 7, and the same of rows 8 to 15.
    row, vector = thread % 32 // 16 * 8 + thread % 8, thread // 32 * 2 + thread // 8 % 2
    own = buffer + row * 128 + (vector ^ row % 8) * 16

    ptx.tma_store_wait_read()
    ptx.bar_sync_warpgroup()
    # Bands past the tile's end are skipped in fours, since a branch for each would expose its loads.
    for four in gl.static_range(0, COUNT, 4):
        if four == 0 or four * BAND < rows:
            for index in gl.static_range(four, min(four + 4, COUNT)):
                y = _finish_band(
                    acc[FIRST + index], FIRST + index, scale_and_bias, x, tile, FORMAT, DTYPE, TILE
                )
                ptx.stmatrix_x4_trans(own + index * STAGED_BAND_BYTES, y.to(out.base.dtype.element_ty))
    ptx.fence_proxy_async()
    ptx.bar_sync_warpgroup()

    whole_bands = rows // BAND
    # A branch that might diverge, even here, would take the main loop's state out of the uniform registers.
    for first in gl.static_range(0, COUNT, 4):
        band = first + ptx.warp_in_warpgroup()
        source = buffer + band * STAGED_BAND_BYTES
        ptx.tma_store_2d(out.tensor_map, first_m + band * BAND, first_n, source, band < whole_bands)
    # The rows after a last, partial band belong to another tile. That band is one vector for each thread.
    row, vector = whole_bands * BAND + thread // 8, thread % 8
    target = out.base + ((first_m + row).to(gl.int64) * out.columns + first_n + vector * 8)
    mask = (row < rows) & (first_n + vector * 8 < out.columns)
    ptx.copy_shared_to_global_16(target.to(gl.int64), buffer + row * 128 + (vector ^ row % 8) * 16, mask)


@gluon.jit
def store_tile(
    acc: gl.tuple,
    scale_and_bias: gl.tuple,
    x: Activations,
    out: Output,
    tile: OutputTile,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Runs the epilogue on all the bands. TMA may still be storing them until `finish_stores`."""
    if out.tensor_map is None:
        for band in gl.static_range(len(acc)):
            store_band(acc[band], band, scale_and_bias, x, out, tile, FORMAT, DTYPE, TILE)
    else:
        for first in gl.static_range(0, len(acc), gl.constexpr(TILE.staged_bands)):
            if first == 0 or tile.first_m + first * BAND < tile.end_m:
                _store_staged(acc, first, scale_and_bias, x, out, tile, FORMAT, DTYPE, TILE)


@gluon.jit
def finish_stores(out: Output) -> None:
    """Keeps the CTA, and so its shared memory, alive until TMA has read the last tile."""
    if out.tensor_map is not None:
        ptx.tma_store_wait_read()
