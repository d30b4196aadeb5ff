"""The pipeline kernel over experts.

An expert's rows seldom fill whole tiles. So the main loop is compiled at several widths, and each tile takes
the narrowest that holds its rows.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.expert_offsets import ExpertOffsets
from fp4kit.kernels.fragment import epilogue, ptx
from fp4kit.kernels.fragment.grouped import roster as rosters
from fp4kit.kernels.fragment.grouped import stack as stacks
from fp4kit.kernels.fragment.grouped.roster import Roster
from fp4kit.kernels.fragment.grouped.settings import ElasticTile
from fp4kit.kernels.fragment.grouped.stack import Stack
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.operands import Activations
from fp4kit.kernels.fragment.pipeline import hopper, loop, producers, ring, wgmma
from fp4kit.kernels.fragment.pipeline.ring import Cursor
from fp4kit.kernels.fragment.pipeline.schedule import Divisor
from fp4kit.kernels.fragment.pipeline.tile import BAND, PRODUCER_REGISTERS, PRODUCER_WARPS

_BAND, _PRODUCER_WARPS = gl.constexpr(BAND), gl.constexpr(PRODUCER_WARPS)
_PRODUCER_REGISTERS = gl.constexpr(PRODUCER_REGISTERS)
_NAME = gl.constexpr("grouped_pipeline_kernel")


@gluon.constexpr_function
def _width(tile: ElasticTile, index: int) -> int:
    return tile.widths[index]


@gluon.jit
def _multiply(
    rows: gl.tensor,
    cursor: Cursor,
    steps: gl.tensor,
    tops: gl.tensor,
    INDEX: gl.constexpr,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> gl.tuple:
    """Runs the narrowest loop, from this one on, that holds the rows. The sums beyond it are zero."""
    WIDTH: gl.constexpr = _width(TILE, INDEX)
    if WIDTH < TILE.block_m and rows > WIDTH:
        sums, cursor = _multiply(rows, cursor, steps, tops, INDEX + 1, FORMAT, DTYPE, TILE)
    else:
        span = gl.to_tensor(0), steps
        sums, cursor = loop.multiply(cursor, span, None, tops, WIDTH // _BAND, FORMAT, DTYPE, TILE)
        sums += wgmma.zeros(TILE.bands - WIDTH // _BAND, TILE)
    return sums, cursor


@gluon.jit
def _consume(
    stack: Stack,
    roster: Roster,
    x_scales_ptr: gl.tensor,
    out_ptr: gl.tensor,
    steps: gl.tensor,
    stages: gl.tensor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    cursor = ring.start(stages, TILE)
    for tile in range(gl.program_id(0), roster.tiles, gl.num_programs(0)):
        stint = rosters.stint(roster, tile, TILE)
        tops = stacks.load_tops(stack, stint.expert, stint.first_n, FORMAT, DTYPE, TILE)
        rows = stint.first_n + indices(TILE.block_n, 0, wgmma.band_layout(TILE))
        row_terms = stacks.load_row_terms(stack, stint.expert, rows, FORMAT)

        height = ptx.uniform(stint.end_m - stint.first_m)
        sums, cursor = _multiply(height, cursor, steps, tops, 0, FORMAT, DTYPE, TILE)

        x = Activations(stint.end_m, x_scales_ptr)
        for band in gl.static_range(len(sums)):
            first_m = stint.first_m + band * _BAND
            if first_m < stint.end_m:
                y = epilogue.finish(sums[band], row_terms, x, first_m, FORMAT, DTYPE)
                y = epilogue.in_vectors(y.to(out_ptr.dtype.element_ty))
                epilogue.store(out_ptr, y, first_m, stint.first_n, stint.end_m, stack.rows)


@gluon.jit
def _stream_weights(
    stack: Stack, roster: Roster, steps: gl.tensor, cursor: Cursor, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> None:
    """To TMA the stack is one tall matrix. Strips past an expert's end are the next's, and go unstored."""
    maps = producers.weight_maps(_NAME, TILE)
    for tile in range(gl.program_id(0), roster.tiles, gl.num_programs(0)):
        stint = rosters.stint(roster, tile, TILE)
        producers.prefetch_tops(stack.row_exponents, stint.expert * stack.rows + stint.first_n, FORMAT, TILE)
        strip = stint.expert * gl.cdiv(stack.rows, 16) + stint.first_n // 16
        for step in range(steps):
            cursor = producers.fetch_weights(maps, strip, step, cursor, FORMAT, TILE)


@gluon.jit
def _stream_x(
    roster: Roster, steps: gl.tensor, cursor: Cursor, FORMAT: gl.constexpr, TILE: gl.constexpr
) -> None:
    """A copy's size is fixed on the host, so each takes one grain."""
    x_map = hopper.tensor_map(_NAME, 0)
    hopper.prefetch_map(x_map)
    for tile in range(gl.program_id(0), roster.tiles, gl.num_programs(0)):
        stint = rosters.stint(roster, tile, TILE)
        for step in range(steps):
            x, _, _ = ring.parts(cursor, TILE)
            ring.claim(cursor, stint.grains * (TILE.grain * TILE.chunks * 128))
            for row in range(0, stint.grains * TILE.grain, TILE.grain):
                for chunk in gl.static_range(gl.constexpr(TILE.chunks)):
                    place, column = x + (chunk * TILE.block_m + row) * 128, (step * TILE.chunks + chunk) * 64
                    hopper.copy_box(place, x_map, stint.first_m + row, column, cursor.full)
            cursor = ring.advance(cursor, FORMAT, TILE)


@gluon.jit
def _produce(
    stack: Stack,
    roster: Roster,
    steps: gl.tensor,
    stages: gl.tensor,
    FORMAT: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    warp, cursor = hopper.warp_in_group(), ring.start(stages, TILE)
    if hopper.is_elected():
        if warp == 0:
            _stream_weights(stack, roster, steps, cursor, FORMAT, TILE)
        elif warp == 1:
            _stream_x(roster, steps, cursor, FORMAT, TILE)
    ptx.sync_warp()


@gluon.jit
def grouped_pipeline_kernel(
    # The producers find these by their places in the list.
    x_map: gl.tensor,
    codes_map: gl.tensor,
    scales_map: gl.tensor,
    x_scales_ptr: gl.tensor,
    row_exponents_ptr: gl.tensor,
    global_scale_ptr: gl.tensor,
    expert_stride: gl.tensor,
    row_stride: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    grouping: ExpertOffsets,
    n: gl.tensor,
    steps: gl.tensor,
    stages: gl.tensor,
    tiles_n: Divisor,
    FORMAT: gl.constexpr,
    DTYPE: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    stack = Stack(row_exponents_ptr, global_scale_ptr, expert_stride, row_stride, bias_ptr, n)
    ring.init(stages, TILE)
    # Until the offsets are written, nobody knows which weights to fetch.
    ptx.wait_for_previous_launch()
    ptx.start_next_launch()
    roster, tail = rosters.write(ring.end(stages, FORMAT, TILE), grouping, tiles_n, TILE)
    stacks.clear_tail(out_ptr, tail, grouping.rows, n)
    gl.warp_specialize(
        [
            (_consume, (stack, roster, x_scales_ptr, out_ptr, steps, stages, FORMAT, DTYPE, TILE)),
            (_produce, (stack, roster, steps, stages, FORMAT, TILE)),
        ],
        [_PRODUCER_WARPS],
        [_PRODUCER_REGISTERS],
    )
