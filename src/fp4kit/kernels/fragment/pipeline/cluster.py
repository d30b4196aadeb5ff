"""Adds up the sums of a cluster whose blocks split one tile's K, and so all end at once.

Each block gathers some of the bands in its shared memory, and adds them in the blocks' order.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.pipeline import hopper, quads, ring


@gluon.jit
def scatter(sums: gl.tuple, TILE: gl.constexpr) -> None:
    """Sends band b to block b % size, and waits for this block's own bands."""
    size, rank, received = hopper.cluster_size(), hopper.cluster_rank(), ring.received_barrier(TILE)
    # Once all are here, no ring is in use and the slots can serve as inboxes.
    hopper.arrive_at_cluster()
    if ptx.thread() == 0:
        hopper.arrive_expecting(received, gl.cdiv(TILE.bands - rank, size) * size * TILE.band_bytes)
    ptx.sync_warp()
    hopper.wait_for_cluster()

    owner, inbox = gl.to_tensor(0), ring.first_slot(TILE) + rank * TILE.band_bytes
    for band in gl.static_range(len(sums)):
        places = hopper.in_block(inbox, owner) + quads.places(TILE)
        quads.send(places, sums[band], hopper.in_block(received, owner))
        wraps = owner + 1 == size
        owner, inbox = gl.where(wraps, 0, owner + 1), gl.where(wraps, inbox + size * TILE.band_bytes, inbox)
    hopper.wait(received, 0)


@gluon.jit
def gather(band: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The whole sums of one of this block's bands."""
    places = ring.first_slot(TILE) + (band - hopper.cluster_rank()) * TILE.band_bytes + quads.places(TILE)
    total = quads.load_shared(places)
    for sender in range(1, hopper.cluster_size()):
        total += quads.load_shared(places + sender * TILE.band_bytes)
    return total
