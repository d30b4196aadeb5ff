"""What happens to x on its way into a product."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fp4kit.formats import FORMATS

ACTIVATIONS = ("mxfp4", "nvfp4", "fp8")
ROTATIONS = (16, 32, 64, 128)


class Treatment(NamedTuple):
    """x is rotated as the weight was, and then rounded to the grid that `rounding` names."""

    rounding: str | None = None
    rotation: int | None = None
    # The rows' scales are given, and not found from their peaks.
    has_input_scale: bool = False

    def __str__(self) -> str:
        steps = (
            self.rotation and f"rotate x in {self.rotation}s",
            self.rounding and f"round x to {self.rounding}",
        )
        return " and ".join(step for step in steps if step)

    @property
    def changes_x(self) -> bool:
        return self.rounding is not None or self.rotation is not None

    @property
    def has_row_scales(self) -> bool:
        return self.rounding in ("nvfp4", "fp8")

    def column_multiple(self, format: str) -> int:
        """What K must be a multiple of, for a weight in this format."""
        blocks = (FORMATS[name].block_size for name in (format, self.rounding) if name in FORMATS)
        return max(self.rotation or 1, *blocks)

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """bf16 holds a rounded value exactly, short of its row's scale."""
        return dtype if self.rounding is None else torch.bfloat16


UNTREATED = Treatment()
