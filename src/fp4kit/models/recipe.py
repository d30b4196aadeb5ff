"""What to quantise a model with: the public `FP4Config`, and the `Recipe` that it holds for each layer."""

from __future__ import annotations

import dataclasses
import importlib
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import dispatch, reference
from fp4kit.core import checks
from fp4kit.core.activations import ACTIVATIONS, AUTO, ActQuant
from fp4kit.core.formats import FP8, WEIGHT_FORMATS, Format, format_named
from fp4kit.models import small_updates
from fp4kit.ops.quantize import quantize
from fp4kit.tensor import QuantizedTensor

# The value of `load_model`'s `activations` that uses whatever the checkpoint states for each layer.
AS_STORED = "checkpoint"
MAX_BITS = 16
# The share of stochastic rounding's error that GPTQ makes up for. From a half, it would undo the rounding.
NOISE_LEFT_TO_GPTQ = 1 / 3


def with_fp8_weights(activations: str | None) -> str | None:
    """Returns what `activations` means for a layer with an FP8 weight, whose x is never quantised to FP4."""
    return activations if activations in (None, AUTO) else FP8.name


@dataclass(frozen=True)
class Recipe:
    format: str
    scale_rule: str
    rotation: int | None
    activations: str | None
    # Whether to round even a small update to nearest, as quantisation-aware training does.
    is_qat: bool = False

    def __post_init__(self) -> None:
        checks.scale_rule(self.scale_rule, format_named(self.format, known=WEIGHT_FORMATS))
        # A NumPy integer becomes a plain one, which a config can hold.
        object.__setattr__(self, "rotation", checks.rotation(self.rotation, 0))
        if self.activations is not None:
            checks.activations(self.activations, 0)

    @property
    def act_quant(self) -> ActQuant:
        """What calibration assumes and a checkpoint states. "auto" is decided only as a layer runs."""
        return ActQuant(self.activations, self.rotation).without_auto()

    @property
    def spec(self) -> Format:
        return WEIGHT_FORMATS[self.format]

    @property
    def has_global_scale(self) -> bool:
        return self.spec.has_global_scale

    def in_fp8(self) -> Recipe:
        """Returns the recipe of a layer that gets FP8 in place of this one."""
        return Recipe(FP8.name, "search", None, with_fp8_weights(self.activations))

    def amax(self, weight: Tensor) -> float:
        return 0.0 if weight.is_meta else dispatch.amax(weight, self.rotation)

    def scale_for(self, amax: float) -> float:
        return reference.global_scale_for(
            torch.tensor(amax, dtype=torch.float32, device="cpu"), self.scale_rule
        ).item()

    def quantize(self, weight: Tensor, global_scale: float | None) -> QuantizedTensor:
        nearest = self._to_nearest(weight, global_scale)
        return nearest if self.is_qat else small_updates.keep(weight, nearest)

    def gptq_start(self, weight: Tensor, global_scale: float | None) -> Tensor:
        """Returns the rotated fp32 values for GPTQ to round, with any small update already rounded in.

        GPTQ would keep only as much of such an update as the calibration data brings out.
        """
        values, nearest = weight.float(), self._to_nearest(weight, global_scale)
        if not self.is_qat and (kept := small_updates.keep(weight, nearest)) is not nearest:
            values = kept.dequantize(torch.float32).lerp_(values, NOISE_LEFT_TO_GPTQ)
        return reference.rotate(values, self.rotation)

    def _to_nearest(self, weight: Tensor, global_scale: float | None) -> QuantizedTensor:
        return quantize(
            weight, self.format, scale_rule=self.scale_rule, global_scale=global_scale, rotation=self.rotation
        )


class Target(NamedTuple):
    """How one layer is to be quantised."""

    recipe: Recipe
    # None leaves it to each matrix.
    global_scale: float | None = None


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
        tokenizer: Any = None,
        bits: float | None = None,
        embeddings: str | None = None,
        skip: Iterable[str] = (),
        towers: bool = False,
    ) -> None:
        least = 4 + 8 / format_named(format).block_size
        self._recipe = Recipe(format, scale_rule, rotation, activations)
        globs = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if not all(isinstance(glob, str) for glob in globs):
            raise TypeError(f"skip must hold globs on module names, got {skip!r}")
        if not isinstance(towers, bool):
            raise TypeError(f"towers must be True or False, got {towers!r}")
        if bits is not None:
            if not isinstance(bits, numbers.Real):
                raise TypeError(f"bits must be a number, got {bits!r}")
            if not least <= bits <= MAX_BITS:
                raise ValueError(f"bits must be from {least} to {MAX_BITS} with {format}, got {bits}")
            if calibration is None:
                raise ValueError(f"bits={bits} needs calibration, on which to measure the layers")
        if tokenizer is not None and not (callable(tokenizer) and hasattr(tokenizer, "bos_token_id")):
            raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
        self._embedding_recipe = None
        if embeddings is not None:
            rules = format_named(embeddings, "embeddings", WEIGHT_FORMATS).scale_rules
            self._embedding_recipe = Recipe(
                embeddings, scale_rule if scale_rule in rules else "search", None, None
            )
        self.calibration = calibration
        self.tokenizer = tokenizer
        self.bits = None if bits is None else float(bits)
        self.embeddings, self.skip, self.towers = embeddings, globs, towers

    def _recipe_for(self, is_vocabulary: bool, is_qat: bool = False) -> Recipe:
        return (is_vocabulary and self._embedding_recipe) or dataclasses.replace(self._recipe, is_qat=is_qat)

    @property
    def quant_method(self) -> str:
        """The name by which transformers finds fp4kit's quantiser. Asking for it registers the quantiser."""
        return importlib.import_module("fp4kit.models.hf.quantizer").METHOD

    def to_dict(self) -> dict[str, Any]:
        """Returns the arguments, except for the calibration data and the tokenizer."""
        extras = {key: value for key in ("bits", "embeddings") if (value := getattr(self, key)) is not None}
        recipe = {key: value for key, value in vars(self._recipe).items() if key != "is_qat"}
        return {**recipe, **extras, "skip": list(self.skip), "towers": self.towers}

    def __deepcopy__(self, memo: object) -> FP4Config:
        # transformers copies its arguments, and the calibration data may be a generator.
        return self

    def __repr__(self) -> str:
        return f"FP4Config({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def check_activations(activations: object) -> None:
    if activations not in (None, AS_STORED, AUTO, *ACTIVATIONS):
        names = ", ".join(map(repr, (AS_STORED, AUTO, *ACTIVATIONS)))
        raise ValueError(f"activations, if given, must be one of {names}, got {activations!r}")
