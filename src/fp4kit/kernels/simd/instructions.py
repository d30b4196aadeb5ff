"""The instructions that LLVM will not choose by itself. Tests put plain code in their place."""

from __future__ import annotations

from fp4kit.kernels.simd.ir import U8, U32, VOID, Value


def permute(instruction: str, table: Value, indices: Value) -> Value:
    """The table's entry for each lane's index."""
    return table.call(f"llvm.{instruction}", table.raw.type, table, indices)


def plus_pair_products(total: Value, left: Value, right: Value) -> Value:
    """Each fp32 lane gains the products of the two pairs of bf16 that lie in it."""
    return total.call(
        "llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total, left.view(U32), right.view(U32)
    )


class Tiles:
    """AMX's eight registers, each of 16 rows of 64 bytes."""

    CONFIGURATION_BYTES = 64
    _CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])

    def __init__(self, anchor: Value) -> None:
        self._call = anchor.call

    def configure(self, saved: Value) -> None:
        """Other libraries expect a thread's configuration to stay as they left it."""
        self._call("llvm.x86.sttilecfg", VOID, saved.pointer())
        self.restore(saved.embed("tile configuration", self._CONFIGURATION))

    def restore(self, saved: Value) -> None:
        self._call("llvm.x86.ldtilecfg", VOID, saved.pointer())

    def load(self, tile: int, address: Value, stride: Value | int) -> None:
        self._call("llvm.x86.tileloadd64", VOID, U8(tile), address.pointer(), address.like(stride))

    def store(self, tile: int, address: Value, stride: Value | int) -> None:
        self._call("llvm.x86.tilestored64", VOID, U8(tile), address.pointer(), address.like(stride))

    def add_product(self, total: int, left: int, right: int) -> None:
        """`left` holds bf16 [row, pair, 2], and `right` [pair, column, 2]."""
        self._call("llvm.x86.tdpbf16ps", VOID, U8(total), U8(left), U8(right))
