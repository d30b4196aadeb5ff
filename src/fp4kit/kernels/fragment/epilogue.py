"""Scales a block's sums in fp32, adds the bias and stores them; and adds up the parts of a split K."""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx, unpack
from fp4kit.kernels.fragment.indexing import indices, indices_along
from fp4kit.kernels.fragment.tile import MAX_SPLITS, SUM_BLOCK, Tile

PARTS = gl.constexpr(MAX_SPLITS)
OUTPUTS = gl.constexpr(SUM_BLOCK)


@gluon.constexpr_function
def _store_layout(tile: Tile) -> gl.BlockedLayout:
    """[n, m] in 16-byte vectors along n, which is the output's contiguous axis."""
    lanes_n = min(32, tile.block_n // 8)
    return gl.BlockedLayout([8, 1], [lanes_n, 32 // lanes_n], [1, tile.warps], [0, 1])


@gluon.jit
def load_row_terms(
    weight: gl.tuple,
    bias_ptr: gl.tensor,
    block: gl.tuple,
    n: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """Each weight row's scale and bias, as stored. Asked for before the main loop, they cost no wait."""
    rows = gl.minimum(block.first_n + indices(TILE.block_n, 0, LAYOUT), n - 1)
    if FORMAT.has_global_scale:
        scale = gl.load(weight.global_scale + rows * weight.global_scale_stride)
    else:
        scale = gl.load(weight.row_exponents + rows)
    if bias_ptr is None:
        return (scale,)
    else:
        return scale, gl.load(bias_ptr + rows, block.split == 0, other=0.0)


@gluon.jit
def finish(
    sums: gl.tensor,
    row_terms: gl.tuple,
    x: gl.tuple,
    block: gl.tuple,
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
        rows = block.first_m + indices_along(sums, 1)
        y *= gl.load(x.row_scales + gl.minimum(rows, x.rows - 1))
    if len(row_terms) > 1:
        y += row_terms[1].to(gl.float32)
    return y


@gluon.jit
def _store_as_laid_out(
    base: gl.tensor, y: gl.tensor, first_m: gl.tensor, first_n: gl.tensor, m: gl.tensor, n: gl.tensor
) -> None:
    if y.shape[1] > 32:
        # Every sum has an address and a mask of its own. Unless branches keep them apart, the
        # compiler works them all out first, and spills.
        HALF: gl.constexpr = y.shape[1] // 2
        first, second = gl.split(y.reshape(y.shape[0], 2, HALF).permute(0, 2, 1))
        _store_as_laid_out(base, first, first_m, first_n, m, n)
        if first_m + HALF < m:
            _store_as_laid_out(base, second, first_m + HALF, first_n, m, n)
    else:
        ns, ms = first_n + indices_along(y, 0), first_m + indices_along(y, 1)
        gl.store(base + (ms.to(gl.int64) * n + ns), y, (ns < n) & (ms < m))


@gluon.jit
def store(out: gl.tuple, y: gl.tensor, block: gl.tuple, m: gl.tensor, TILE: gl.constexpr) -> None:
    if TILE.may_split and gl.num_programs(1) > 1:
        # Eight lanes of fp32 along n already fill a 32-byte sector.
        part = out.parts + block.split * out.part_stride
        _store_as_laid_out(part, y, block.first_m, block.first_n, m, out.columns)
    else:
        rounded = y.to(out.base.dtype.element_ty)
        if TILE.slices == 1 and rounded.dtype != gl.float32:
            # Through shared memory in one round, where convert_layout would take up to sixteen.
            staged = gl.allocate_shared_memory(
                rounded.dtype, rounded.shape, gl.SwizzledSharedLayout(8, 1, 8, [0, 1]), rounded
            )
            rounded = staged.load(_store_layout(TILE))
        _store_as_laid_out(out.base, rounded, block.first_m, block.first_n, m, out.columns)


@gluon.jit
def sum_parts_kernel(
    parts_ptr: gl.tensor, splits: gl.tensor, out_ptr: gl.tensor, size: gl.tensor, OVERLAP: gl.constexpr
) -> None:
    """Adds the parts in order, so the bits repeat. A launch of its own needs no counters or atomics."""
    if OVERLAP:
        ptx.start_next_launch()
        ptx.wait_for_previous_launch()
    offsets = gl.program_id(0) * OUTPUTS + gl.arange(
        0, OUTPUTS, gl.BlockedLayout([4], [32], [gl.num_warps()], [0])
    )
    total = gl.load(parts_ptr + offsets, offsets < size, other=0.0)
    for split in gl.static_range(1, PARTS):
        total += gl.load(parts_ptr + split * size + offsets, (offsets < size) & (split < splits), other=0.0)
    gl.store(out_ptr + offsets, total.to(out_ptr.dtype.element_ty), offsets < size)
