"""Launch settings for the general kernel."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp4kit.kernels.card import Card


@dataclass(frozen=True)
class Settings:
    block_m: int
    block_n: int
    block_k: int
    # What the operands are multiplied as. Each of the three holds both of them exactly.
    operands: str

    def __str__(self) -> str:
        return f"general {self.block_m}x{self.block_n}x{self.block_k} {self.operands}"


def choose(m: int, dtype: torch.dtype, card: Card) -> Settings:
    has_bf16_units = card.capability >= 80 or card.architecture.startswith("gfx")
    if dtype == torch.bfloat16 and has_bf16_units:
        operands = "bf16"
    elif dtype == torch.float16 and card.capability >= 80:
        # tf32 has fp16's precision, and the range that the weights may need.
        operands = "tf32"
    else:
        operands = "ieee"
    # Few rows need many blocks to keep memory busy; many rows need reuse.
    if operands == "ieee":
        # Without matrix units, each thread holds whole rows of both operands in registers.
        return Settings(16, 16, 64, operands)
    return Settings(16, 16, 128, operands) if m <= 16 else Settings(64, 64, 64, operands)
