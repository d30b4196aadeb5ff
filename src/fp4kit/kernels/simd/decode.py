"""Codes to weights, by a shuffle whose 16-entry table the block's scale byte selects.

Each table holds its scale times every code, which bf16 holds exactly. So nothing is multiplied, the formats
differ only in their tables, and every scale byte means what the reference says, NaN included.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.kernels.simd import instructions, ir, units
from fp4kit.kernels.simd.ir import F32, I64, U8, U16, U32, Value, vector
from fp4kit.kernels.simd.units import HALF, STEP, Unit


class Half(NamedTuple):
    """16 codes, as one 64-bit lane, and their scale byte."""

    codes: Value
    scale: Value
    format: Format

    def table(self, form: Callable[[Tensor], Tensor], type: Any, offset: int = 0) -> Value:
        """This scale's row of `form(weights)`, where those are [256 scale bytes, 16 codes]."""
        scales, codes = (torch.arange(size, dtype=torch.uint8, device="cpu") for size in (256, 16))
        rows = form(self.format.decode_scales(scales)[:, None] * formats.decode_e2m1(codes))
        start = self.scale.embed(f"{self.format}.{form.__name__}", rows.view(torch.uint8).numpy().tobytes())
        return (start + self.scale * rows[0].nbytes).load(type, offset)


class Row:
    """One row of the weight, numbered through all experts."""

    def __init__(self, format: Format, job: Any, index: Value) -> None:
        self._format, self._k, self._last_half = format, job.k, job.k // HALF - 1
        self.codes = job.codes + index * (job.k // 2)
        self.scales = job.scales + index * (job.k // format.block_size)

    def prefetch(self, rows_below: Value | int, step: Value) -> None:
        for start, columns_each in (self.codes, 2), (self.scales, self._format.block_size):
            start.prefetch(self._k // columns_each * rows_below + step * (STEP // columns_each))

    def halves(self, step: Value) -> list[Half]:
        first, second = step * 2, step * 2 + 1
        if self._format.block_size == STEP:
            blocks = step, step
        else:
            # A row may end halfway through a step. Its last half is then read twice, and meets zeros in x.
            blocks = first, second = first, second.at_most(self._last_half)
        return [
            Half(
                self.codes.load(vector(I64, 1), half * 8), self.scales.load(U8, block).widened(), self._format
            )
            for half, block in zip((first, second), blocks, strict=True)
        ]


def _floats(weights: Tensor) -> Tensor:
    return weights


def _words(weights: Tensor) -> Tensor:
    return weights.bfloat16()


def _byte_planes(weights: Tensor) -> Tensor:
    """The low bytes of a scale's 16 weights in bf16, and then the high ones."""
    return _words(weights).view(torch.uint8).unflatten(-1, (-1, 2)).mT.flatten(1)


def _by_byte_shuffles(halves: list[Half], instruction: str) -> Iterator[Value]:
    """A byte shuffle looks within its own 128 bits, so each half takes that many, with its own tables."""
    twice = ir.joined([half.codes.repeat(2) for half in halves])
    codes = (twice >> [0, 4] * len(halves)).view(U8) & 0xF
    low, high = (
        instructions.permute(
            instruction,
            ir.joined([half.table(_byte_planes, vector(U8, 16), plane) for half in halves]),
            codes,
        )
        for plane in (0, 16)
    )
    size = len(codes)
    pairs = [
        low.shuffle(
            [
                start + byte + plane
                for start in range(first, size, 16)
                for byte in range(8)
                for plane in (0, size)
            ],
            high,
        ).view(U32)
        for first in (0, 8)
    ]
    # A bf16 is the top half of an fp32.
    yield from ((pair << 16).view(F32) for pair in pairs)
    yield from ((pair & 0xFFFF0000).view(F32) for pair in pairs)


def _by_halves(halves: list[Half], instruction: str) -> Iterator[Value]:
    """The portable form, for any CPU that can shuffle 16 bytes."""
    for half in halves:
        yield from _by_byte_shuffles([half], instruction)


def _by_floats(halves: list[Half], instruction: str) -> Iterator[Value]:
    """One register holds a whole table in fp32, and `vpermps` ignores all but an index's low four bits."""
    for half in halves:
        codes = half.codes.repeat(8).view(U32) >> [lane // 2 * 4 for lane in range(16)]
        yield instructions.permute(instruction, half.table(_floats, vector(F32, 16)), codes)


def _by_words(halves: list[Half], instruction: str) -> Iterator[Value]:
    """In bf16. One register holds both tables, and an index's fifth bit says which, if they differ at all."""
    codes = ir.joined([half.codes for half in halves]).repeat(4).view(U16)
    codes >>= [lane // 8 * 4 for lane in range(STEP)]
    if halves[0].format.block_size < STEP:
        codes = codes & 0xF | [lane // 4 % 2 * 16 for lane in range(STEP)]
    tables = ir.joined([half.table(_words, vector(U16, 16)) for half in halves])
    yield instructions.permute(instruction, tables, codes)


_DECODERS = {
    units.NEON: (_by_halves, "aarch64.neon.tbl1.v16i8"),
    units.SSSE3: (_by_halves, "x86.ssse3.pshuf.b.128"),
    units.AVX2: (_by_byte_shuffles, "x86.avx2.pshuf.b"),
    units.AVX512: (_by_floats, "x86.avx512.permvar.sf.512"),
    units.AVX512_BF16: (_by_words, "x86.avx512.permvar.hi.512"),
    units.AMX: (_by_words, "x86.avx512.permvar.hi.512"),
}


def weights(unit: Unit, row: Row, step: Value) -> Iterator[Value]:
    """A step's weights, a vector at a time, in the unit's order."""
    decoder, instruction = _DECODERS[unit]
    return decoder(row.halves(step), instruction)
