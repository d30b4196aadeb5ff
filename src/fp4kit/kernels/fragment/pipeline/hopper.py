"""Hopper's instructions for barriers, copies and clusters, on plain 32-bit shared addresses.

Gluon's own forms fix the ring's depth and the size of each copy at compile time, put a block-wide
barrier round each arrival, and cannot reach another block's shared memory.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment.ptx import evaluate, execute

_ONE_LANE = gl.constexpr(".reg .pred one; elect.sync _|one, -1; @one ")


@gluon.jit
def warp_in_group() -> gl.tensor:
    """The shuffle tells ptxas that all lanes agree."""
    return evaluate("mov.u32 $0, %tid.x; bfe.u32 $0, $0, 5, 2; shfl.sync.idx.b32 $0, $0, 0, 31, -1")


@gluon.jit
def is_elected() -> gl.tensor:
    """True in one lane of each warp."""
    return evaluate(".reg .pred one; elect.sync _|one, -1; selp.u32 $0, 1, 0, one") != 0


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    execute("mbarrier.init.shared::cta.b64 [$1], $2", (barrier, arrivals))


@gluon.jit
def publish_barriers() -> None:
    """Shows new barriers to TMA and to the cluster."""
    evaluate("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta")


@gluon.jit
def arrive_for_warp(barrier: gl.tensor) -> None:
    execute(_ONE_LANE + "mbarrier.arrive.shared::cta.b64 _, [$1]", (barrier,))


@gluon.jit
def arrive_for_warp_if_any(barrier: gl.tensor) -> None:
    """Address 0 stands for none. It is a predicate and no branch, so it may go between wgmmas."""
    execute(
        ".reg .pred one; elect.sync _|one, -1; setp.ne.and.u32 one, $1, 0, one;"
        "@one mbarrier.arrive.shared::cta.b64 _, [$1]",
        (barrier,),
    )


@gluon.jit
def arrive_expecting(barrier: gl.tensor, size: gl.tensor) -> None:
    execute("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2", (barrier, size))


@gluon.jit
def wait(barrier: gl.tensor, parity: gl.tensor) -> None:
    """`bra.uni` lets ptxas keep the loop around it in uniform registers."""
    execute(
        ".reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;"
        "@!done bra.uni again",
        (barrier, parity),
    )


@gluon.jit
def tensor_map(KERNEL: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """The address of the kernel's parameter with this index. Gluon has no type that would give it."""
    TEXT: gl.constexpr = f"cvta.param.u64 $0, {KERNEL}_param_{INDEX};"
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, True, 1)


@gluon.jit
def prefetch_map(matrix: gl.tensor) -> None:
    execute("prefetch.tensormap [$1]", (matrix,))


@gluon.jit
def copy_box(
    target: gl.tensor, matrix: gl.tensor, row: gl.tensor, column: gl.tensor, barrier: gl.tensor
) -> None:
    """Whatever lies past the matrix's edges arrives as zeros."""
    execute(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [$1], [$2, {$3, $4}], [$5]",
        (target, matrix, column, row, barrier),
    )


@gluon.jit
def cluster_size() -> gl.tensor:
    return evaluate("mov.u32 $0, %cluster_nctarank")


@gluon.jit
def cluster_rank() -> gl.tensor:
    return evaluate("mov.u32 $0, %cluster_ctarank")


@gluon.jit
def in_block(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same shared address in another block of the cluster."""
    return gl.inline_asm_elementwise(
        "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r", [address, rank], gl.int32, True, 1
    )


@gluon.jit
def arrive_at_cluster() -> None:
    """Orders no memory, since a release would wait for the whole memory system."""
    evaluate("barrier.cluster.arrive.relaxed.aligned")


@gluon.jit
def wait_for_cluster() -> None:
    evaluate("barrier.cluster.wait.aligned")
