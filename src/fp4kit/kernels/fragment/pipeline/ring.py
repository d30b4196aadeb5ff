"""The ring of shared-memory slots between the producers and the consumers. A slot holds one step.

Each slot has two barriers. `full` ends a phase when x and the weights have landed, and `empty` when
every consuming warp has done with them.
"""

from __future__ import annotations

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.core.formats import Format
from fp4kit.kernels.fragment import ptx
from fp4kit.kernels.fragment.pipeline import hopper
from fp4kit.kernels.fragment.pipeline.tile import BARRIER_BYTES, PipelineTile

_BARRIER_BYTES = gl.constexpr(BARRIER_BYTES)


class Cursor(NamedTuple):
    """It carries addresses, since ptxas would otherwise work them out from scratch on every step."""

    slot: gl.tensor
    full: gl.tensor
    # Flips on each lap.
    parity: gl.tensor
    steps_to_wrap: gl.tensor
    stages: gl.tensor


@gluon.constexpr_function
def _slot_bytes(tile: PipelineTile, format: Format) -> int:
    return tile.slot_bytes(format)


@gluon.jit
def first_slot(TILE: gl.constexpr) -> gl.tensor:
    return ptx.shared_memory() + TILE.first_slot


@gluon.jit
def end(stages: gl.tensor, FORMAT: gl.constexpr, TILE: gl.constexpr) -> gl.tensor:
    return first_slot(TILE) + stages * _slot_bytes(TILE, FORMAT)


@gluon.jit
def _barrier(index: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    return first_slot(TILE) - _BARRIER_BYTES + index * 8


@gluon.jit
def received_barrier(TILE: gl.constexpr) -> gl.tensor:
    """Other blocks' sums can be read."""
    return _barrier(0, TILE)


@gluon.jit
def left_barrier(TILE: gl.constexpr) -> gl.tensor:
    """Every consumer has left its sums in the depot."""
    return _barrier(1, TILE)


@gluon.jit
def empty(cursor: Cursor) -> gl.tensor:
    return cursor.full + 8


@gluon.jit
def parts(cursor: Cursor, TILE: gl.constexpr) -> gl.tuple:
    """The addresses of the slot's x, codes and scales."""
    return cursor.slot, cursor.slot + TILE.x_bytes, cursor.slot + TILE.scales_place


@gluon.jit
def init(stages: gl.tensor, TILE: gl.constexpr) -> None:
    """A thread for each barrier. Consumers arrive at the odd ones, and the slots' pairs start at 2."""
    index = ptx.thread()
    if index < 2 + 2 * stages:
        arrivals = gl.where(index % 2 == 1, TILE.warps, gl.where(index == 0, 1, 2))
        hopper.init_barrier(_barrier(index, TILE), arrivals)
        hopper.publish_barriers()
    ptx.sync_warp()


@gluon.jit
def start(stages: gl.tensor, TILE: gl.constexpr) -> Cursor:
    return Cursor(first_slot(TILE), _barrier(2, TILE), gl.to_tensor(0), stages, stages)


@gluon.jit
def advance(cursor: Cursor, FORMAT: gl.constexpr, TILE: gl.constexpr) -> Cursor:
    wraps = cursor.steps_to_wrap == 1
    move = gl.where(wraps, 1 - cursor.stages, 1)
    return Cursor(
        cursor.slot + move * _slot_bytes(TILE, FORMAT),
        cursor.full + move * 16,
        gl.where(wraps, cursor.parity ^ 1, cursor.parity),
        cursor.steps_to_wrap - move,
        cursor.stages,
    )


@gluon.jit
def claim(cursor: Cursor, size: gl.tensor) -> None:
    """Waits until the slot is free, and tells `full` to expect `size` more bytes."""
    # A new barrier counts as having ended the phase before its first.
    hopper.wait(empty(cursor), cursor.parity ^ 1)
    hopper.arrive_expecting(cursor.full, size)
