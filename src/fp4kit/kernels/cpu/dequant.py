"""Dequantises FP4 with a shuffle, whose 16-entry lookup table is selected by the block's scale byte.

Each table holds one scale times every code, which bf16 represents exactly. So nothing is multiplied, the
formats differ only in their tables, and every scale byte means what the reference says, NaN included.

FP8 has too many codes for a shuffle, and goes through the CPU's conversion from fp16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.kernels.cpu import config, floats, ir
from fp4kit.kernels.cpu.config import CACHE_LINE, HALF, STEP, Isa
from fp4kit.kernels.cpu.ir import F32, I64, U8, U16, U32, Value, vector

# FP8 weights are dequantised in units of this.
FP8_UNIT = 256.0


class Half(NamedTuple):
    """Half of a step: 16 codes in one 64-bit lane, and their scale byte."""

    codes: Value
    scale: Value
    format: Format

    def table(self, form: Callable[[Tensor], Tensor], type: Any, offset: int = 0) -> Value:
        """Loads this scale's row of `form(weights)`, where `weights` is [256 scale bytes, 16 codes]."""
        scales, codes = (torch.arange(size, dtype=torch.uint8, device="cpu") for size in (256, 16))
        rows = form(self.format.decode_scales(scales)[:, None] * formats.decode_e2m1(codes))
        start = self.scale.embed(f"{self.format}.{form.__name__}", rows.view(torch.uint8).numpy().tobytes())
        return (start + self.scale * rows[0].nbytes).load(type, offset)


def codes_per_byte(format: Format) -> int:
    return 1 if format.is_fp8 else 2


def column_order(isa: Isa, format: Format) -> tuple[int, ...]:
    """Returns a step's columns, in the order in which they are dequantised."""
    return tuple(range(STEP)) if format.is_fp8 else isa.order


class WeightRow:
    """One row of the weight, numbered through all experts."""

    def __init__(self, format: Format, job: Any, index: Value) -> None:
        self.format, self._k, self._last_half = format, job.k, job.k // HALF - 1
        self.codes = job.codes + index * (job.k // codes_per_byte(format))
        if size := format.block_size:
            self.scales = job.scales + index * ((job.k + (size - 1)) // size) * (4 if format.is_fp8 else 1)

    def prefetch(self, rows_below: Value | int, step: Value) -> None:
        if self.format.is_fp8:
            # A row's turn may come only every fourth step, which is two cache lines on.
            for line in 0, CACHE_LINE:
                self.codes.prefetch(self._k * rows_below + step * STEP + line)
            return
        for start, columns_each in (self.codes, 2), (self.scales, self.format.block_size):
            start.prefetch(self._k // columns_each * rows_below + step * (STEP // columns_each))

    def fp8_halves(self, step: Value) -> Iterator[Value]:
        """Yields a step's FP8 weights as two vectors of fp32, in `FP8_UNIT`s and without any outer scale."""
        for half in step * 2, (step * 2 + 1).minimum(self._last_half):
            # An fp16 with the sign in bit 15 and the rest from bit 13 down is the E4M3 value over 256.
            bits = self.codes.load(vector(U8, HALF), half * HALF).sign_extended(U16) << 7 & 0xBF80
            values = bits.half_to_float()
            if size := self.format.block_size:
                values *= self.scales.load(vector(F32, 1), half // (size // HALF) * 4).repeat(HALF)
            yield values

    def halves(self, step: Value) -> list[Half]:
        first, second = step * 2, step * 2 + 1
        if self.format.block_size == STEP:
            blocks = step, step
        else:
            # A row may end halfway through a step. Its last half is then read twice, and multiplied by zeros
            # in x.
            blocks = first, second = first, second.minimum(self._last_half)
        return [
            Half(
                self.codes.load(vector(I64, 1), half * 8), self.scales.load(U8, block).widened(), self.format
            )
            for half, block in zip((first, second), blocks, strict=True)
        ]


def _floats(weights: Tensor) -> Tensor:
    return weights


def _words(weights: Tensor) -> Tensor:
    return weights.bfloat16()


def _byte_planes(weights: Tensor) -> Tensor:
    """Returns the low bytes of a scale's 16 bf16 weights, followed by the high bytes."""
    return _words(weights).view(torch.uint8).unflatten(-1, (-1, 2)).mT.flatten(1)


def _by_byte_shuffles(halves: list[Half], instruction: str) -> Iterator[Value]:
    """Looks up low and high bytes. A shuffle stays within 128 bits, so each half has its own tables."""
    twice = ir.concat([half.codes.repeat(2) for half in halves])
    codes = (twice >> [0, 4] * len(halves)).view(U8) & 0xF
    low, high = (
        ir.permute(
            instruction,
            ir.concat([half.table(_byte_planes, vector(U8, 16), plane) for half in halves]),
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
    """Dequantises 16 codes at a time, for any CPU that can shuffle 16 bytes."""
    for half in halves:
        yield from _by_byte_shuffles([half], instruction)


def _by_floats(halves: list[Half], instruction: str) -> Iterator[Value]:
    """Looks up fp32 with `vpermps`. One register holds a table, and only an index's low 4 bits count."""
    for half in halves:
        codes = half.codes.repeat(8).view(U32) >> [lane // 2 * 4 for lane in range(16)]
        yield ir.permute(instruction, half.table(_floats, vector(F32, 16)), codes)


def _by_words(halves: list[Half], instruction: str) -> Iterator[Value]:
    """Looks up bf16 with `vpermw`. One register holds both tables, selected by an index's fifth bit."""
    codes = ir.concat([half.codes for half in halves]).repeat(4).view(U16)
    codes >>= [lane // 8 * 4 for lane in range(STEP)]
    if halves[0].format.block_size < STEP:
        codes = codes & 0xF | [lane // 4 % 2 * 16 for lane in range(STEP)]
    tables = ir.concat([half.table(_words, vector(U16, 16)) for half in halves])
    yield ir.permute(instruction, tables, codes)


_DECODERS = {
    config.NEON: (_by_halves, "aarch64.neon.tbl1.v16i8"),
    config.SSSE3: (_by_halves, "x86.ssse3.pshuf.b.128"),
    config.AVX2: (_by_byte_shuffles, "x86.avx2.pshuf.b"),
    config.AVX512: (_by_floats, "x86.avx512.permvar.sf.512"),
    config.AVX512_BF16: (_by_words, "x86.avx512.permvar.hi.512"),
    config.AMX: (_by_words, "x86.avx512.permvar.hi.512"),
}


def rescaled(values: Value, format: Format) -> Value:
    """Converts fp32 weights, or sums of their products, from the units that they were dequantised in."""
    return values * FP8_UNIT if format.is_fp8 else values


def dequantize_step(isa: Isa, row: WeightRow, step: Value) -> Iterator[Value]:
    """Yields one step's weights, a vector at a time, in `column_order`. fp32 ones still need `rescaled`."""
    if row.format.is_fp8:
        values = ir.concat(list(row.fp8_halves(step)))
        if isa.takes_bf16:
            return iter([floats.top_halves(values * FP8_UNIT)])
        return (values.shuffle(range(first, first + isa.lanes)) for first in range(0, STEP, isa.lanes))
    decoder, instruction = _DECODERS[isa]
    return decoder(row.halves(step), instruction)
