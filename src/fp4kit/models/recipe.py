"""What to quantise a model with: the public `FP4Config`, and the `Recipe` that it holds for each layer."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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


class FP4Config:
    """Quantises a model as it loads: `from_pretrained(name, quantization_config=FP4Config("nvfp4"))`.

    The arguments and the result are `quantize_model`'s. Each fused set is quantised as soon as its weights
    have been read, so the dense model never exists, unless there is `calibration`.
    """

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        scale_rule: str = "search",
        rotation: int | None = None,
        activations: str | None = None,
        calibration: Iterable[Any] | None = None,
        skip: Iterable[str] = (),
        towers: bool = False,
    ) -> None:
        self._recipe = Recipe(format, scale_rule, rotation, activations)
        globs = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"skip must hold globs on module names, got {skip!r}")
        if not isinstance(towers, bool):
            raise TypeError(f"towers must be True or False, got {towers!r}")
        self.calibration, self.skip, self.towers = calibration, globs, towers

    @property
    def quant_method(self) -> str:
        """The name by which transformers finds fp4kit's quantiser. Asking for it registers the quantiser."""
        return importlib.import_module("fp4kit.models.hf.quantizer").METHOD

    def to_dict(self) -> dict[str, Any]:
        """Returns the arguments, except for the calibration data."""
        return {**dataclasses.asdict(self._recipe), "skip": list(self.skip), "towers": self.towers}

    def __deepcopy__(self, memo: object) -> FP4Config:
        # transformers copies its arguments, and the calibration data may be a generator.
        return self

    def __repr__(self) -> str:
        return f"FP4Config({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def check_activations(activations: object) -> None:
    if activations not in (None, AS_STORED, AUTO, *ACTIVATIONS):
        names = ", ".join(map(repr, (AS_STORED, AUTO, *ACTIVATIONS)))
        raise ValueError(f"activations, if given, must be one of {names}, got {activations!r}")
