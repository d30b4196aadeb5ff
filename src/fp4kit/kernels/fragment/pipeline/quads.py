"""Moves a band of sums through memory as the threads hold it, four sums at a time.

Each thread then only meets its own counterparts in other blocks, and nothing is regrouped.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4kit.kernels.fragment.indexing import indices
from fp4kit.kernels.fragment.pipeline import wgmma


@gluon.jit
def places(TILE: gl.constexpr) -> gl.tensor:
    """For each sum of a band, the offset of its thread's four. A warp's make 512 adjacent bytes."""
    LAYOUT: gl.constexpr = wgmma.band_layout(TILE)
    n, m = indices(TILE.block_n, 0, LAYOUT), indices(16, 1, LAYOUT)
    return ((n // 16 * 2 + m // 8) * 32 + n % 8 * 4 + m % 8 // 2) * 16


@gluon.jit
def load_shared(addresses: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,r,r,r,r", [addresses], gl.float32, False, 4)


@gluon.jit
def load_global(addresses: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "ld.global.cg.v4.f32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,l,l,l,l", [addresses], gl.float32, False, 4)


@gluon.jit
def store_global(addresses: gl.tensor, sums: gl.tensor) -> None:
    TEXT: gl.constexpr = "st.global.cg.v4.f32 [$8], {$4, $5, $6, $7};"
    gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,f,f,f,f,l,l,l,l", [sums, addresses], gl.int32, False, 4)


@gluon.jit
def send(addresses: gl.tensor, sums: gl.tensor, barrier: gl.tensor) -> None:
    """To a block of the cluster. The bytes count at its barrier as they land, so no fence follows."""
    gl.inline_asm_elementwise(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$8], {$4, $5, $6, $7}, [$12];",
        "=r,=r,=r,=r,f,f,f,f,r,r,r,r,r,r,r,r",
        [sums, addresses, barrier],
        gl.int32,
        False,
        4,
    )
