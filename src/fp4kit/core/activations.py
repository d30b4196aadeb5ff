"""`ActQuant`: how activations are rotated and quantised before a GEMM."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fp4kit.core.formats import FORMATS

ACTIVATIONS = ("mxfp4", "nvfp4", "fp8")
# This value of `activations` means "fp8" where the FP8 tensor cores are faster, and None elsewhere.
AUTO = "auto"
ROTATIONS = (16, 32, 64, 128)


def without_auto(activations: str | None) -> str | None:
    """Returns what `activations` means off the FP8 tensor cores, and in a checkpoint."""
    return None if activations == AUTO else activations


class ActQuant(NamedTuple):
    """Rotates x as the weight was rotated, then quantises x to `format`. Either step may be None."""

    format: str | None = None
    rotation: int | None = None
    # Whether the row scales are given (static), and not computed from each row's amax (dynamic).
    has_input_scale: bool = False

    def __str__(self) -> str:
        steps = (
            self.rotation and f"rotate x (Hadamard {self.rotation})",
            self.format and f"quantise x to {self.format}",
        )
        return " and ".join(step for step in steps if step)

    @property
    def changes_x(self) -> bool:
        return self.format is not None or self.rotation is not None

    @property
    def has_row_scales(self) -> bool:
        return self.format in ("nvfp4", "fp8")

    def without_auto(self) -> ActQuant:
        return self._replace(format=without_auto(self.format))

    def k_multiple(self, format: str) -> int:
        """Returns what K must be a multiple of, for a weight in `format`."""
        blocks = (FORMATS[name].block_size for name in (format, self.format) if name in FORMATS)
        return max((self.rotation or 1, *blocks))

    def result_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns x's dtype in the GEMM. bf16 holds quantised values exactly, row scale aside."""
        return dtype if self.format is None else torch.bfloat16


NO_ACT_QUANT = ActQuant()
