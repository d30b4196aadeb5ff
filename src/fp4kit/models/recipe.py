"""`Recipe`: the format, scale rule, rotation and activations to quantise a model's layers with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit import dispatch, reference
from fp4kit.core import checks
from fp4kit.core.activations import ACTIVATIONS, AUTO, ActQuant
from fp4kit.core.formats import FORMATS, format_named
from fp4kit.ops.quantize import quantize
from fp4kit.tensor import FP4Tensor

# The value of `load_model`'s `activations` that uses whatever the checkpoint states for each layer.
AS_STORED = "checkpoint"


@dataclass(frozen=True)
class Recipe:
    format: str
    scale_rule: str
    rotation: int | None
    activations: str | None

    def __post_init__(self) -> None:
        checks.scale_rule(self.scale_rule, format_named(self.format))
        checks.rotation(self.rotation, 0)
        if self.activations is not None:
            checks.activations(self.activations, 0)

    @property
    def act_quant(self) -> ActQuant:
        """What calibration assumes and a checkpoint states. "auto" is decided only as a layer runs."""
        return ActQuant(self.activations, self.rotation).without_auto()

    @property
    def has_global_scale(self) -> bool:
        return FORMATS[self.format].has_global_scale

    def shared_scale(self, weights: Iterable[Tensor]) -> float:
        """Returns the global scale that the weights would get as one matrix, reading one at a time."""
        return self.scale_for(max(map(self.amax, weights)))

    def amax(self, weight: Tensor) -> float:
        return 0.0 if weight.is_meta else dispatch.amax(weight, self.rotation)

    def scale_for(self, amax: float) -> float:
        return reference.global_scale_for(
            torch.tensor(amax, dtype=torch.float32, device="cpu"), self.scale_rule
        ).item()

    def quantize(self, weight: Tensor, global_scale: float | None) -> FP4Tensor:
        return quantize(
            weight, self.format, scale_rule=self.scale_rule, global_scale=global_scale, rotation=self.rotation
        )


def check_activations(activations: object) -> None:
    if activations not in (None, AS_STORED, AUTO, *ACTIVATIONS):
        names = ", ".join(map(repr, (AS_STORED, AUTO, *ACTIVATIONS)))
        raise ValueError(f"activations, if given, must be one of {names}, got {activations!r}")
