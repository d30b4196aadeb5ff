"""The residual sum and the RMS norm in the decode tiles' epilogues, which spares the norm its launch.

    o_proj or down_proj      total = residual + y; writes total, total * norm weight, and sums of total^2
    the GEMM that follows    multiplies total * norm weight, and divides each output row by the RMS

A row's squares are summed strip by strip, and the strips in a fixed order, so results are deterministic.
`reference.decode` has both halves in torch.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import epilogue
from fp4kit.kernels.fragment.indexing import indices
from fp4kit.reference import decode

WIDTH = gl.constexpr(decode.SQUARES_WIDTH)
# The sums that a warp loads at once. They cover a row of 4096.
SUMS = gl.constexpr(256)


class ResidualArgs(NamedTuple):
    stream: gl.tensor  # [M, N]
    multiplier: gl.tensor
    norm_weight: gl.tensor  # [N]
    # The outputs, beside the new stream.
    weighted: gl.tensor  # [M, N]
    squares: gl.tensor  # [M, N / 16] fp32


@gluon.jit
def load_residual(
    args: ResidualArgs, first_m: gl.tensor, ns: gl.tensor, m: gl.tensor, n: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    """Loads a tile [n, m] of the stream, and the norm's weight."""
    ms = first_m + indices(TILE.block_m, 1, gl.constexpr(ns.type.layout))
    stream = gl.load(args.stream + (ms.to(gl.int64) * n + ns), (ns < n) & (ms < m), other=0.0)
    return stream, gl.load(args.norm_weight + ns, ns < n, other=0.0)


@gluon.jit
def start_norm(
    y: gl.tensor,
    loaded: gl.tuple,
    args: ResidualArgs,
    first_m: gl.tensor,
    first_n: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
) -> gl.tensor:
    """Returns the stream with y [n, m] added, and stores what the next GEMM needs."""
    stream, norm_weight = loaded
    total = (stream.to(gl.float32) + y * args.multiplier).to(stream.dtype).to(gl.float32)
    weighted = total * norm_weight.to(gl.float32)
    epilogue.store(args.weighted, weighted.to(stream.dtype), first_m, first_n, m, n)
    squares = gl.sum((total * total).reshape(y.shape[0] // WIDTH, WIDTH, y.shape[1]), 1)
    epilogue.store(args.squares, squares, first_m, first_n // WIDTH, m, n // WIDTH)
    return total


@gluon.jit
def load_inverse_rms(
    squares_ptr: gl.tensor,
    epsilon: gl.tensor,
    first_m: gl.tensor,
    m: gl.tensor,
    k: gl.tensor,
    TILE: gl.constexpr,
) -> gl.tensor:
    """Returns 1 / RMS for a tile's rows of x. A warp takes a row, and waits for it while x is in flight."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [TILE.warps, 1], [1, 0])
    # K is a multiple of 64, and this way the compiler knows that a row is whole vectors.
    ms, sums = first_m + indices(TILE.block_m, 0, LAYOUT), k // (4 * WIDTH) * 4
    total = gl.full([TILE.block_m], 0, gl.float32, gl.SliceLayout(1, LAYOUT))
    for first in range(0, sums, SUMS):
        at = first + indices(SUMS, 1, LAYOUT)
        total += gl.sum(gl.load(squares_ptr + (ms * sums + at), (ms < m) & (at < sums), other=0.0), 1)
    return gl.rsqrt(total / k + epsilon)


@gluon.jit
def finish_norm(acc: gl.tensor, inverse_rms: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(inverse_rms, gl.SliceLayout(0, acc.type.layout))[None, :]
