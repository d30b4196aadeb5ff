"""What each architecture's FP4 units take, and the launch settings for a product.

None of this was timed. The tiles are those that compile to the native instruction with no spill.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fp4kit.formats import MXFP4, NVFP4, Format
from fp4kit.kernels import reach
from fp4kit.kernels.card import Card
from fp4kit.kernels.request import Request
from fp4kit.layouts import AITER, BLOCKED, Layout
from fp4kit.packed import Reach

MAX_SPLITS = 16
# A part of K is at least this many steps, so that its loads overlap and it repays the second launch.
LEAST_STEPS = 2


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int

    def reads(self, layout: Layout) -> bool:
        """A step takes whole tiles of scales, and aiter's are 256 columns wide."""
        return layout is not AITER or self.block_k % 256 == 0

    def blocks(self, m: int, n: int) -> int:
        return -(-m // self.block_m) * -(-n // self.block_n)


@dataclass(frozen=True)
class Units:
    layout: Layout
    formats: tuple[Format, ...]
    # Whose FP4 convert instructions to use.
    converts: str | None
    # By what x is in memory, each list from the narrowest up: 16-bit values that the kernel "rounds"
    # to FP4, FP4 "codes", or 16-bit "values" that stay so.
    tiles: Mapping[str, tuple[Tile, ...]]
    # Blocks are dealt out to this many dies in turn, each with an L2 of its own.
    chiplets: int = 1
    options: Mapping[str, int] = field(default_factory=dict)


UNITS = {
    "gfx950": Units(
        AITER,
        (MXFP4,),
        "cdna4",
        {
            "rounds": (Tile(16, 64, 256, 4, 2), Tile(32, 64, 256, 4, 2)),
            "codes": (Tile(16, 64, 256, 4, 2), Tile(64, 64, 256, 4, 2), Tile(128, 128, 256, 8, 2)),
            "values": (Tile(16, 64, 256, 4, 2), Tile(64, 64, 256, 4, 2)),
        },
        chiplets=8,
        # Triton would pick the 32x32x64 instruction for the larger tiles.
        options={"matrix_instr_nonkdim": 16},
    ),
    # Tensor memory has 128 lanes, which the weight's rows fill however few x has.
    "sm_100": Units(
        BLOCKED,
        (MXFP4, NVFP4),
        "blackwell",
        {
            "rounds": (Tile(16, 128, 256, 4, 3),),
            "codes": (Tile(16, 128, 256, 4, 4), Tile(128, 128, 256, 4, 4)),
            "values": (Tile(16, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
        },
    ),
    "sm_120": Units(
        BLOCKED,
        (MXFP4, NVFP4),
        "blackwell",
        {
            "rounds": (Tile(16, 128, 256, 4, 3),),
            "codes": (Tile(16, 128, 256, 4, 4), Tile(64, 128, 256, 8, 3), Tile(128, 128, 128, 8, 4)),
            "values": (Tile(16, 128, 128, 8, 3), Tile(64, 128, 128, 8, 3)),
        },
        # Left to itself, ptxas spills to fit a second block.
        options={"maxnreg": 255},
    ),
}


@dataclass(frozen=True)
class Settings:
    x_kind: str
    tile: Tile
    splits: int = 1

    def __str__(self) -> str:
        kind = {"rounds": "rounding FP4", "codes": "FP4", "values": "16-bit"}[self.x_kind]
        parts = f", K in {self.splits} parts" if self.splits > 1 else ""
        return f"{kind} dot {self.tile.block_m}x{self.tile.block_n}x{self.tile.block_k}{parts}"


def _is_native(request: Request) -> bool:
    """Whether x and the weight both go to the FP4 units, which read every E8M0 byte but no negative E4M3."""
    has_odd_scales = request.format is NVFP4 and Reach.FP32 in (request.reach, request.x_reach)
    return request.treatment.rounding == request.format.name and not has_odd_scales


def obstacle(request: Request, card: Card) -> str | None:
    if request.format not in UNITS[card.architecture].formats:
        return f"{card.architecture}'s FP4 units do not take {request.format}"
    return (
        None if _is_native(request) else reach.obstacle(request.format, request.reach, request.operand_dtype)
    )


def _x_kind(request: Request, units: Units) -> str:
    if not _is_native(request):
        return "values"
    # Every block that shares x would round it again, so only few rows are, and only from what a tile holds.
    treatment = request.treatment
    is_local = treatment.rotation is None and treatment.has_row_scales == treatment.has_input_scale
    is_16_bit = request.dtype != torch.float32 and not request.x_is_packed
    return "rounds" if is_local and is_16_bit and request.m <= units.tiles["rounds"][-1].block_m else "codes"


def choose(request: Request, card: Card) -> Settings:
    """A wider tile if x fills most of it and blocks are plenty, and then K in parts to fill the card."""
    units, m, n = UNITS[card.architecture], request.m, request.n
    x_kind = _x_kind(request, units)
    tile, *wider = (each for each in units.tiles[x_kind] if each.reads(request.layout))
    for candidate in wider:
        if m > max(tile.block_m, candidate.block_m // 2) and tile.blocks(m, n) > card.multiprocessors // 2:
            tile = candidate
    steps = -(-request.k // tile.block_k)
    splits = max(1, min(card.multiprocessors // tile.blocks(m, n), steps // LEAST_STEPS, MAX_SPLITS))
    # Equal parts may need fewer.
    return Settings(x_kind, tile, -(-steps // -(-steps // splits)))
