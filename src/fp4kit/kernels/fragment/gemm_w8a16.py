"""The `mma.sync` GEMM for FP8 weights and small M, dense or grouped. It reads the weight row-major.

Hopper uses it only for the smallest GEMMs, and `gemm_wgmma` for the rest.

A CTA takes a few strips of the weight, and its warps divide K among them. Weights go straight from global
memory to registers, with no shared memory before the final sum over the warps.

A dot product may take K in any order, if both operands agree. So lane 4 * r + c loads 16 adjacent codes of a
chunk, from column 16 * c of rows r and r + 8, and the same 16 columns of x's row r. Each of their four words
is then that lane's part of one MMA, whose output is transposed: [16 rows of the weight, 8 rows of x].
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.layouts import CHUNK_COLUMNS, STRIP_ROWS
from fp4kit.core.packed import Packed
from fp4kit.kernels import expert_offsets, gemm_w8a16
from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.dequant import widen_e4m3
from fp4kit.kernels.fragment.indexing import indices, scan_lanes
from fp4kit.kernels.fragment.launch import aligned
from fp4kit.kernels.problem import DeviceInfo, GemmProblem, max_m_tiles
from fp4kit.kernels.variants import launch

CHUNK, STRIP = gl.constexpr(CHUNK_COLUMNS), gl.constexpr(STRIP_ROWS)
# The rows of x in one MMA, and the columns in one lane's load.
GROUP, VECTOR = gl.constexpr(8), gl.constexpr(16)


@dataclass(frozen=True)
class W8A16Tile:
    groups: int
    strips: int
    # The chunks that a warp has in flight.
    chunks: int
    warps: int

    def __str__(self) -> str:
        return f"W8A16 mma {self.groups * GROUP.value}x{self.strips * STRIP_ROWS}, {self.warps} warps along K"


# For M up to 8, 16 and beyond: the tiles for up to two strips for each SM, for up to four, and for more. Few
# CTAs need many warps, both to keep enough loads in flight and so that PDL cannot pile them onto a few SMs.
# These were the fastest on an H200, for N from 2048 to 28672.
TILES = {
    8: (W8A16Tile(1, 1, 2, 16), W8A16Tile(1, 2, 1, 16), W8A16Tile(1, 2, 1, 8)),
    16: (W8A16Tile(2, 2, 1, 16), W8A16Tile(2, 1, 2, 8), W8A16Tile(2, 1, 2, 8)),
    64: (W8A16Tile(4, 2, 1, 8),) * 3,
}


def choose_tile(problem: GemmProblem, gpu: DeviceInfo) -> W8A16Tile | None:
    """Returns the tile for the problem, or None if it is for the portable kernel."""
    if (
        problem.operand_dtype.itemsize != 2
        or problem.k % VECTOR.value
        or problem.format.block_size % CHUNK_COLUMNS
    ):
        return None
    strips = triton.cdiv(problem.n, STRIP_ROWS) * min(problem.m, problem.num_matrices)
    size = (strips > 2 * gpu.num_sms) + (strips > 4 * gpu.num_sms)
    rows = triton.cdiv(problem.m, problem.num_matrices)
    return next((tiles[size] for most, tiles in TILES.items() if rows <= most), None)


@gluon.jit
def _load_chunk(
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    rows: gl.tuple,
    column: gl.tensor,
    k: gl.tensor,
    SCALE_BLOCK: gl.constexpr,
) -> gl.tuple:
    """Loads a lane's part of one chunk from each of its rows: four words, and then any block scale."""
    loaded: gl.tuple = ()
    for row in gl.static_range(len(rows)):
        own = ptx.ld_global_v4_or_zeros(codes_ptr.to(gl.int64) + rows[row] * k + column, column < k, True)
        if SCALE_BLOCK:
            own += (gemm_w8a16.load_scales(scales_ptr, rows[row], column & -CHUNK, k, SCALE_BLOCK),)
        loaded += (own,)
    return loaded


@gluon.jit
def _load_x(rows: gl.tuple, is_row: gl.tuple, column: gl.tensor, k: gl.tensor) -> gl.tuple:
    """Loads a lane's eight pairs of one chunk, for each group."""
    loaded: gl.tuple = ()
    for group in gl.static_range(len(rows)):
        at, mask = rows[group] + 2 * column, is_row[group] & (column < k)
        loaded += (
            ptx.ld_global_v4_or_zeros(at, mask, False) + ptx.ld_global_v4_or_zeros(at + 16, mask, False),
        )
    return loaded


@gluon.jit
def _multiply(upper: gl.tuple, lower: gl.tuple, x: gl.tuple, acc: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """Adds one chunk of one strip to the sums of each group."""
    for word in gl.static_range(4):
        a0, a2 = widen_e4m3(upper[word], 0, DTYPE), widen_e4m3(upper[word], 1, DTYPE)
        a1, a3 = widen_e4m3(lower[word], 0, DTYPE), widen_e4m3(lower[word], 1, DTYPE)
        summed: gl.tuple = ()
        for group in gl.static_range(len(x)):
            b = x[group][2 * word], x[group][2 * word + 1]
            summed += (ptx.mma_m16n8k16((a0, a1, a2, a3), b, acc[group], DTYPE),)
        acc = summed
    return acc


@gluon.jit
def _add_scaled(acc: gl.tuple, sums: gl.tuple, upper: gl.tensor, lower: gl.tensor) -> gl.tuple:
    totals: gl.tuple = ()
    for group in gl.static_range(len(acc)):
        own: gl.tuple = ()
        for each in gl.static_range(4):
            own += (acc[group][each] + sums[group][each] * (upper if each < 2 else lower),)
        totals += (own,)
    return totals


@gluon.jit(do_not_specialize=[*gemm_w8a16.UNSPECIALISED, "n", "k"])
def w8a16_mma_kernel(
    x_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    codes_ptr: gl.tensor,
    scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    offsets_ptr: gl.tensor,
    experts: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
    SCALE_BLOCK: gl.constexpr,
    GROUPS: gl.constexpr,
    STRIPS: gl.constexpr,
    CHUNKS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    THREADS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    warp, lane = gl.broadcast(indices(WARPS, 0, THREADS), indices(32, 1, THREADS))
    down = gl.num_programs(0) // gl.cdiv(n, STRIPS * STRIP)
    index, first_n = gl.program_id(0) % down, gl.program_id(0) // down * (STRIPS * STRIP)
    if PDL:
        ptx.griddepcontrol_launch_dependents()
    if offsets_ptr is None:
        top, first_m, end_m = 0, index * (GROUPS * GROUP), m
    else:
        if PDL:
            ptx.griddepcontrol_wait()
        offsets = ExpertOffsets(offsets_ptr, experts, m)
        tile, tail = expert_offsets.find_tile(offsets, index, scan_lanes(), GROUPS * GROUP)
        expert_offsets.clear_tail(out_ptr, tail, m, n, scan_lanes())
        top, first_m, end_m = tile.expert * n, tile.first_m, tile.end_m
        if first_m >= end_m:
            return

    # Rows past the end repeat the last row, and are not stored.
    rows: gl.tuple = ()
    for half in gl.static_range(2 * STRIPS):
        rows += ((top + gl.minimum(first_n + half * 8 + lane // 4, n - 1)).to(gl.int64),)
    x_starts: gl.tuple = ()
    is_row: gl.tuple = ()
    for group in gl.static_range(GROUPS):
        row = first_m + group * GROUP + lane // 4
        x_starts += (x_ptr.to(gl.int64) + row.to(gl.int64) * k * 2,)
        is_row += (row < end_m,)

    STEP: gl.constexpr = WARPS * CHUNKS * CHUNK
    column = warp * (CHUNKS * CHUNK) + lane % 4 * VECTOR
    codes: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        codes += (_load_chunk(codes_ptr, scales_ptr, rows, column + chunk * CHUNK, k, SCALE_BLOCK),)
    # A dense weight's first loads come before the wait, as no earlier kernel writes it.
    if PDL and offsets_ptr is None:
        ptx.griddepcontrol_wait()

    zeros = ((gl.zeros([WARPS, 32], gl.float32, THREADS),) * 4,) * GROUPS
    acc = (zeros,) * STRIPS
    for first in range(0, k, STEP):
        x: gl.tuple = ()
        refilled: gl.tuple = ()
        for chunk in gl.static_range(CHUNKS):
            x += (_load_x(x_starts, is_row, first + column + chunk * CHUNK, k),)
        for chunk in gl.static_range(CHUNKS):
            at = first + column + chunk * CHUNK
            summed: gl.tuple = ()
            for strip in gl.static_range(STRIPS):
                upper, lower = codes[chunk][2 * strip], codes[chunk][2 * strip + 1]
                if SCALE_BLOCK:
                    sums = _multiply(upper, lower, x[chunk], zeros, DTYPE)
                    summed += (_add_scaled(acc[strip], sums, upper[4], lower[4]),)
                else:
                    summed += (_multiply(upper, lower, x[chunk], acc[strip], DTYPE),)
            acc = summed
            refilled += (_load_chunk(codes_ptr, scales_ptr, rows, at + STEP, k, SCALE_BLOCK),)
        codes = refilled

    _store(
        out_ptr,
        acc,
        top,
        first_m,
        end_m,
        first_n,
        n,
        None if SCALE_BLOCK else scales_ptr,
        x_scales_ptr,
        bias_ptr,
    )


@gluon.jit
def _stacked(values: gl.tuple) -> gl.tensor:
    """Stacks tensors along new axes of size 2, in registers."""
    if len(values) == 1:
        return values[0]
    else:
        return gl.join(_stacked(values[0::2]), _stacked(values[1::2]))


@gluon.jit
def _store(
    out_ptr: gl.tensor,
    acc: gl.tuple,
    top: gl.tensor,
    first_m: gl.tensor,
    end_m: gl.tensor,
    first_n: gl.tensor,
    n: gl.tensor,
    scales_ptr: gl.tensor,
    x_scales_ptr: gl.tensor,
    bias_ptr: gl.tensor,
) -> None:
    """Adds up the warps' sums through shared memory, with one output in each thread at a time."""
    WARPS: gl.constexpr = gl.num_warps()
    GROUPS: gl.constexpr = len(acc[0])
    COUNT: gl.constexpr = len(acc) * GROUPS * 4
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    sums: gl.tuple = ()
    for tile in gl.static_range(COUNT // 4):
        sums += acc[tile // GROUPS][tile % GROUPS]
    by_warp = _stacked(sums).reshape([WARPS, 32, COUNT]).permute(0, 2, 1).reshape([WARPS, COUNT * 32])
    parts = gl.allocate_shared_memory(gl.float32, [WARPS, COUNT * 32], PLAIN, by_warp)
    OUTPUTS: gl.constexpr = gl.BlockedLayout([WARPS, 1], [1, 32], [1, WARPS], [1, 0])
    y = gl.sum(parts.load(OUTPUTS), 0)

    place = gl.arange(0, COUNT * 32, gl.SliceLayout(0, OUTPUTS))
    lane, each = place % 32, place // 32
    ns = first_n + each // (4 * GROUPS) * STRIP + each // 2 % 2 * 8 + lane // 4
    ms = first_m + each // 4 % GROUPS * GROUP + lane % 4 * 2 + each % 2
    mask = (ns < n) & (ms < end_m)
    if scales_ptr is not None:
        y *= gl.load(scales_ptr + top + ns, mask)
    if x_scales_ptr is not None:
        y *= gl.load(x_scales_ptr + ms, mask)
    if bias_ptr is not None:
        y += gl.load(bias_ptr + top + ns, mask).to(gl.float32)
    gl.store(out_ptr + ms.to(gl.int64) * n + ns, y.to(out_ptr.dtype.element_ty), mask)


def linear(
    gpu: DeviceInfo,
    tile: W8A16Tile,
    x: Tensor,
    x_scales: Tensor | None,
    w: Packed,
    bias: Tensor | None,
    out: Tensor,
    offsets: Tensor | None = None,
) -> None:
    m, n = out.shape
    down = max_m_tiles(m, 1 if offsets is None else len(offsets), tile.groups * GROUP.value)
    launch(
        w8a16_mma_kernel,
        (down * triton.cdiv(n, tile.strips * STRIP_ROWS),),
        **gemm_w8a16.common_args(gpu, aligned(x), x_scales, w, bias, out, offsets),
        GROUPS=tile.groups,
        STRIPS=tile.strips,
        CHUNKS=tile.chunks,
        num_warps=tile.warps,
    )
