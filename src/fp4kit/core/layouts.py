"""Memory layouts of codes and scales. Each is an invertible map from the portable, row-major layout."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.core.formats import Format, pack_nibbles, unpack_nibbles

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    """A swizzle of a byte matrix: zero-padded and cut into tiles, which are stored along K, then along N."""

    name: str
    # The mixed-radix digits of a row index within its tile, most significant first, and those of a column
    # index.
    row_digits: tuple[int, ...] = ()
    column_digits: tuple[int, ...] = ()
    # The order in which those digits form a byte's offset within its tile.
    order: tuple[int, ...] = ()
    # Rows and columns are padded to multiples of these.
    padding: tuple[int, int] = (1, 1)

    def padded(self, shape: Shape) -> Shape:
        if not self.order:
            return tuple(shape)
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        return (*batch, rows + -rows % self.padding[0], columns + -columns % self.padding[1])

    def _axes(self, padded: Shape) -> tuple[list[int], list[int]]:
        """Returns a shape with one axis per digit, and the order in which those axes are stored."""
        *batch, rows, columns = padded
        down, across = rows // math.prod(self.row_digits), columns // math.prod(self.column_digits)
        sizes = [math.prod(batch), down, *self.row_digits, across, *self.column_digits]
        across_axis = 2 + len(self.row_digits)
        digit_axes = [axis for axis in range(2, len(sizes)) if axis != across_axis]
        return sizes, [0, 1, across_axis, *(digit_axes[digit] for digit in self.order)]

    def tile(self, matrices: Tensor) -> Tensor:
        if not self.order:
            return matrices
        matrices, padded = torch.atleast_2d(matrices), self.padded(matrices.shape)
        matrices = F.pad(matrices, (0, padded[-1] - matrices.shape[-1], 0, padded[-2] - matrices.shape[-2]))
        sizes, stored = self._axes(padded)
        return matrices.reshape(sizes).permute(stored).reshape(padded).contiguous()

    def untile(self, tiles: Tensor, shape: Shape) -> Tensor:
        if not self.order:
            return tiles
        *_, rows, columns = (1, *shape)
        padded = self.padded(shape)
        sizes, stored = self._axes(padded)
        digits = tiles.reshape([sizes[axis] for axis in stored]).movedim(tuple(range(len(stored))), stored)
        return digits.reshape(padded)[..., :rows, :columns].reshape(shape).contiguous()


ROW_MAJOR = Tiling("row major")


class Layout(ABC):
    """An arrangement of codes and scale bytes in memory.

    `from_portable` and `to_portable` define the layout in plain torch. `kernels/layouts.py` reads and writes
    it in Triton, and is tested against them.
    """

    name: str
    storage_dtype: torch.dtype
    # Whether the layout has padding that no kernel writes.
    needs_zeroing: bool = False
    # The arrangement of the corrections, for a format that has them.
    corrections: Tiling = ROW_MAJOR

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        """Returns the shapes in which the codes and scales of a tensor of `shape` are stored."""

    @abstractmethod
    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        """Converts portable codes and scales to this layout."""

    @abstractmethod
    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        """Converts stored codes and scales to the portable layout."""


# --- Byte layouts: portable, aiter's and cuBLAS's


# Tiles of 16 rows by 32 codes, which is what the lanes of one AMD MFMA instruction read together.
AITER_CODES = Tiling("aiter codes", (16,), (16,), (0, 1), padding=(16, 32))
# Tiles of 32 rows by 8 scales. A lane's word has rows r and r + 16 of blocks g and g + 4.
AITER_SCALES = Tiling("aiter scales", (2, 16), (2, 4), (3, 1, 2, 0), padding=(256, 8))
# Tiles of 128 rows by 4 scales, in the order of Blackwell's tensor memory: row r is in lane r % 32.
BLOCKED_SCALES = Tiling("128x4 scales", (4, 32), (4,), (1, 0, 2), padding=(128, 4))


class TiledLayout(Layout):
    """A layout that moves whole bytes. A byte holds two codes, with the even element in the low nibble."""

    storage_dtype = torch.uint8

    def __init__(self, name: str, codes: Tiling, scales: Tiling) -> None:
        self.name, self.codes, self.scales = name, codes, scales
        self.needs_zeroing = scales is not ROW_MAJOR

    def storage_shapes(self, shape: Shape, format: Format) -> tuple[Shape, Shape]:
        *rows, k = shape
        code_bytes, scales = format.row_widths(k)
        return self.codes.padded((*rows, code_bytes)), self.scales.padded((*rows, scales))

    def from_portable(self, codes: Tensor, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        return self.codes.tile(codes), self.scales.tile(scales)

    def to_portable(
        self, codes: Tensor, scales: Tensor, shape: Shape, format: Format
    ) -> tuple[Tensor, Tensor]:
        code_shape, scale_shape = PORTABLE.storage_shapes(shape, format)
        return self.codes.untile(codes, code_shape), self.scales.untile(scales, scale_shape)


PORTABLE = TiledLayout("portable", ROW_MAJOR, ROW_MAJOR)
AITER = TiledLayout("aiter", AITER_CODES, AITER_SCALES)
AITER_ACTIVATIONS = TiledLayout("aiter-activations", ROW_MAJOR, AITER_SCALES)
BLOCKED = TiledLayout("blocked", ROW_MAJOR, BLOCKED_SCALES)
TILED_LAYOUTS = {layout.name: layout for layout in (PORTABLE, AITER, AITER_ACTIVATIONS, BLOCKED)}


# --- The fragment layout


STRIP_ROWS = 16
CHUNK_COLUMNS = 64

# For each pair, the positions of bits 0 to 3 of its even element. The odd element's are rotated by 16.
_BIT_POSITIONS = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (1, 3, 4, 0))
_PLACES = [
    (pair, element, bit, (position + 16 * element) % 32)
    for pair, positions in enumerate(_BIT_POSITIONS)
    for bit, position in enumerate(positions)
    for element in (0, 1)
]


class FragmentLayout(Layout):
    """The register layout of NVIDIA's MMA A fragments, so that weights reach tensor cores unshuffled.

    A matrix is zero-padded and cut into strips of 16 rows and chunks of 64 columns. One chunk of one strip is
    four 16x16 fragments. Of each fragment, lane 4 * r + c of a warp needs four pairs of adjacent elements:

                     columns 2c, 2c + 1    columns 2c + 8, 2c + 9
        row r              pair 0                  pair 2
        row r + 8          pair 1                  pair 3

    Those eight codes are one 32-bit word, and a lane's four words are one 16-byte load:

        codes   int32 [matrices, strips, chunks, 8 r, 4 c, 4 fragments]
        scales  int32 [matrices, strips, chunks, 8 r, 1 (MXFP4) or 2 (NVFP4)]

    A scale word holds two adjacent blocks of row r in bytes 0 and 1, and of row r + 8 in bytes 2 and 3.

    The bits of a code word are placed for fast dequantisation. A bf16 whose bits 15 and 8..6 hold a code
    equals that code's value times 2^-126, subnormals included. Pair 0 sits in exactly those bits. Pairs 1 and
    2 are the same pattern rotated left by 3 and by 6. Pair 3 takes the remaining bits, and one multiply-add
    moves them into place. With s for the sign and e, f, m for the other bits, highest first:

        bit of each half   15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
        holds              s0  e2  f2  m2  e1  f1  m1  e0  f0  m0  s2  e3  f3  s1  m3  s3

    The even element of a pair is in the low half, except for s1 and s2, which the rotation carries over.

    Corrections are whole bytes. A word holds a fragment's two pairs for one row, so a lane loads twice:

        corrections   uint8 [matrices, strips, chunks, 2 row halves, 8 r, 4 c, 4 fragments, 2 pairs, 2]
    """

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

        # row half, r | fragment, column half, c, element  ->  pair, element | r, c, fragment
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


LAYOUTS: dict[str, Layout] = {FRAGMENT.name: FRAGMENT, **TILED_LAYOUTS}
