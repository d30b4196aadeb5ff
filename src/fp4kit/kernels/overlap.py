"""Hopper's dependent launch and clusters, for the Triton kernels that run between its products."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from fp4kit.kernels import codecs
from fp4kit.kernels.card import Card

# Lane i sends to block i, and later reads what block i sent. The first barrier shows that all have started.
_CLUSTER_MAX = tl.constexpr("""{
    .shared .b32 inbox[8];
    .reg .b32 thread, lane, size, rank, place, mine;
    .reg .pred sends, reads;
    mov.u32 thread, %tid.x; mov.u32 lane, %laneid;
    mov.u32 size, %cluster_nctarank; mov.u32 rank, %cluster_ctarank;
    setp.lt.u32 sends, thread, size; setp.lt.u32 reads, lane, size;
    mov.u32 place, inbox; mad.lo.u32 mine, rank, 4, place; mad.lo.u32 place, lane, 4, place;
    barrier.cluster.wait.aligned;
    @sends mapa.shared::cluster.u32 mine, mine, thread;
    @sends st.shared::cluster.b32 [mine], $1;
    barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
    mov.b32 mine, 0;
    @reads ld.shared.b32 mine, [place];
    redux.sync.max.u32 $0, mine, -1;
}""")


def launch_options(card: Card) -> dict[str, Any]:
    """For a kernel that calls `follow_previous_launch`."""
    return {"OVERLAP": card.is_hopper, **codecs.OPTIONS} | ({"launch_pdl": True} if card.is_hopper else {})


@triton.jit
def follow_previous_launch(OVERLAP: tl.constexpr) -> None:
    """Lets the next launch start at once, which hides its latency, and waits for the one ahead."""
    if OVERLAP:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def join_cluster() -> None:
    """Goes once before `cluster_max`."""
    tl.inline_asm_elementwise("barrier.cluster.arrive.relaxed.aligned; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def cluster_max(bits: tl.tensor) -> tl.tensor:
    """The largest of one non-negative integer from each block."""
    return tl.inline_asm_elementwise(_CLUSTER_MAX, "=r,r", [bits], tl.int32, False, 1)
