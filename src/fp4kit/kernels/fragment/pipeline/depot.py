"""Hands a tile's sums from the blocks that begin it to the block that ends it, through global memory.

A block leaves sums at most once, and collects at most once, adding them in the blocks' order. Raising
a flag and watching for one each take a round trip to L2, so spare warps do both, and the consumers go on.

A watcher spins, and CUDA promises no order in which blocks start. So the launch is cooperative, which keeps
them all resident (CUDA driver API, `cuLaunchCooperativeKernel`), and each leaves its sums before it waits.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.pipeline import hopper, quads, ring, schedule
from fp4kit.kernels.fragment.pipeline.schedule import Schedule, Share


class Depot(NamedTuple):
    """Room for each block's sums, and then for each block's flag.

    It comes from the allocator as it is. A raised flag is a random 64-bit token, and whoever sees one
    lowers it, so between launches no memory holds the token and nothing needs clearing.
    """

    address: gl.tensor
    token: gl.tensor


@gluon.jit
def _shelf(depot: Depot, block: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return depot.address + block * TILE.sum_bytes


@gluon.jit
def _flag(depot: Depot, block: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return _shelf(depot, gl.num_programs(0), TILE) + block * 8


@gluon.jit
def leave(sums: gl.tuple, depot: Depot, TILE: gl.constexpr) -> None:
    places = _shelf(depot, gl.program_id(0), TILE) + quads.places(TILE)
    for band in gl.static_range(len(sums)):
        quads.store_global(places + band * TILE.band_bytes, sums[band])
    ptx.sync_warp()
    hopper.arrive_for_warp(ring.left_barrier(TILE))


@gluon.jit
def announce(depot: Depot, plan: Schedule, share: Share, TILE: gl.constexpr) -> None:
    """For one spare thread."""
    if schedule.leaves_sums(plan, share):
        hopper.wait(ring.left_barrier(TILE), 0)
        ptx.execute("st.release.gpu.global.b64 [$1], $2", (_flag(depot, gl.program_id(0), TILE), depot.token))


@gluon.jit
def watch(depot: Depot, plan: Schedule, share: Share, TILE: gl.constexpr) -> None:
    """For another."""
    first_helper = schedule.first_helper(plan, share)
    if first_helper < gl.program_id(0):
        ptx.wait_for_previous_launch()
        for block in range(first_helper, gl.program_id(0)):
            ptx.execute(
                ".reg .b64 seen; .reg .pred up; again: ld.acquire.gpu.global.b64 seen, [$1];"
                "setp.eq.b64 up, seen, $2; @!up bra again; st.relaxed.gpu.global.b64 [$1], 0",
                (_flag(depot, block, TILE), depot.token),
            )
        hopper.arrive_expecting(ring.received_barrier(TILE), 0)


@gluon.jit
def collect(sums: gl.tuple, depot: Depot, plan: Schedule, share: Share, TILE: gl.constexpr) -> gl.tuple:
    first_helper = schedule.first_helper(plan, share)
    hopper.wait(ring.received_barrier(TILE), 0)
    for block in range(first_helper, gl.program_id(0)):
        places = _shelf(depot, block, TILE) + quads.places(TILE)
        total: gl.tuple = ()
        for band in gl.static_range(len(sums)):
            total += (sums[band] + quads.load_global(places + band * TILE.band_bytes),)
        sums = total
    return sums
