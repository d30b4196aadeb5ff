"""The forms in which products take x once it has been rotated or rounded."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp4kit.treatment import Treatment


@dataclass(frozen=True)
class Form:
    # "values" of 16 or 32 bits, values in "fp8", or FP4 "codes" and their block scales.
    kind: str = "values"
    # Whether a block's columns are in the order that aiter's layout decodes to.
    is_shuffled: bool = False
    # The hardware whose FP4 converts make the codes.
    converts: str | None = None

    def dtype(self, treatment: Treatment, x_dtype: torch.dtype) -> torch.dtype:
        if self.kind == "fp8":
            # E5M2 has the one mantissa bit that MXFP4 needs, and twice the range of E4M3.
            return torch.float8_e5m2 if treatment.rounding == "mxfp4" else torch.float8_e4m3fn
        return torch.uint8 if self.kind == "codes" else treatment.result_dtype(x_dtype)

    def has_row_scales(self, treatment: Treatment) -> bool:
        return treatment.has_row_scales or self.kind == "fp8"

    def has_misfits(self, treatment: Treatment) -> bool:
        """Whether a row can span more than the form holds."""
        return self.kind == "fp8" and treatment.rounding == "mxfp4"


VALUES = Form()
FP8 = Form("fp8")
AITER_VALUES = Form(is_shuffled=True)
