"""The layout of NVIDIA's MMA operands, so that weights go from memory to the tensor cores unshuffled.

A matrix is cut into strips of 16 rows and chunks of 64 columns, and padded with zero bytes. A chunk
of a strip is four 16x16 operands, one for each step along K. Of each operand, lane 4 * r + c of a
warp needs four pairs of adjacent elements:

                 columns 2c, 2c + 1    columns 2c + 8, 2c + 9
    row r              pair 0                  pair 2
    row r + 8          pair 1                  pair 3

Those eight codes are one 32-bit word, and a lane's four steps are one 16-byte load:

    codes   int32 [matrices, strips, chunks, 8 r, 4 c, 4 steps]
    scales  int32 [matrices, strips, chunks, 8 r, 1 (MXFP4) or 2 (NVFP4)]

A scale word holds two adjacent blocks of row r in bytes 0 and 1, and of row r + 8 in bytes 2 and 3.

Within a code word, the bits are placed for the decoder. A bf16 whose bits 15 and 8..6 hold a code
equals that code's value times 2^-126, subnormals included. Pair 0 sits right there, pairs 1 and 2
are that pattern rotated left by 3 and by 6, and pair 3 takes the bits left over, from where one
multiply-add moves them home. With s for the sign and e, f, m for the other bits, highest first:

    bit of each half   15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
    holds              s0  e2  f2  m2  e1  f1  m1  e0  f0  m0  s2  e3  f3  s1  m3  s3

The even element of a pair is in the low half, apart from s1 and s2, which the rotation carries over.

Corrections are whole bytes. A word holds an operand's two pairs for one row, and a lane loads twice:

    corrections   uint8 [matrices, strips, chunks, 2 row halves, 8 r, 4 c, 4 steps, 2 pairs, 2 elements]
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.formats import Format, pack_nibbles, unpack_nibbles
from fp4kit.layouts.base import Layout
from fp4kit.layouts.tiling import Shape, Tiling

STRIP_ROWS = 16
CHUNK_COLUMNS = 64

# For each pair, where bits 0 to 3 of its even element sit. The odd element's are 16 further round.
_BIT_POSITIONS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (1, 3, 4, 0))
_PLACES = [
    (pair, element, bit, (position + 16 * element) % 32)
    for pair, positions in enumerate(_BIT_POSITIONS)
    for bit, position in enumerate(positions)
    for element in (0, 1)
]


class FragmentLayout(Layout):
    name = "fragment"
    storage_dtype = torch.int32
    corrections = Tiling(
        "fragment corrections", (2, 8), (4, 2, 4, 2), (0, 1, 4, 2, 3, 5), padding=(STRIP_ROWS, CHUNK_COLUMNS)
    )

    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        *batch, n, k = (1, *shape)
        chunks = (math.prod(batch), -(-n // STRIP_ROWS), -(-k // CHUNK_COLUMNS))
        return (*chunks, 8, 4, 4), (*chunks, 8, 32 // format.block_size)

    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        codes = unpack_nibbles(codes)
        _, (matrices, strips, chunks, _, scale_words) = self.storage_shapes(codes.shape, format)

        def padded(values: Tensor, columns: int) -> Tensor:
            *_, n, k = (1, *values.shape)
            return F.pad(values.reshape(matrices, n, k), (0, columns - k, 0, strips * 16 - n))

        # row half, r | step, column half, c, element  ->  pair, element | r, c, step
        codes = padded(codes, chunks * 64).view(matrices, strips, 2, 8, chunks, 4, 2, 4, 2)
        pairs = codes.permute(6, 2, 8, 0, 1, 4, 3, 7, 5).flatten(0, 1).int()
        words = pairs.new_zeros(pairs.shape[2:])
        for pair, element, bit, position in _PLACES:
            words |= (pairs[pair, element] >> bit & 1) << position

        scales = padded(scales, chunks * scale_words * 2)
        scales = scales.view(matrices, strips, 2, 8, chunks, scale_words, 2)
        scales = scales.permute(0, 1, 4, 3, 5, 2, 6).flatten(-2).contiguous()
        return words, scales.view(torch.int32).squeeze(-1)

    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        *_, n, k = (1, *shape)

        def trimmed(values: Tensor, columns: int) -> Tensor:
            matrices = values.flatten(4).flatten(1, 3)
            return matrices[:, :n, :columns].reshape(*shape[:-1], columns).contiguous()

        pairs = codes.new_zeros((4, 2, *codes.shape))
        for pair, element, bit, position in _PLACES:
            pairs[pair, element] |= (codes >> position & 1) << bit
        pairs = pairs.unflatten(0, (2, 2)).permute(3, 4, 1, 6, 5, 8, 0, 7, 2).to(torch.uint8)

        scale_bytes = scales.unsqueeze(-1).view(torch.uint8).unflatten(-1, (2, 2))
        scale_bytes = scale_bytes.permute(0, 1, 5, 3, 2, 4, 6)
        return pack_nibbles(trimmed(pairs, k)), trimmed(scale_bytes, k // format.block_size)


FRAGMENT = FragmentLayout()
