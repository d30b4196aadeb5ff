"""Spends a budget of bits: chooses the fused sets and experts that get FP8 in place of FP4."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.nn import Module

from fp4kit.core.formats import FP8, Format
from fp4kit.models.calibration import Calibrated, Calibration, Workspace, sensitivity
from fp4kit.models.calibration.batches import Batch, first_tokens
from fp4kit.models.layers import to_nk_order, weight_names
from fp4kit.models.recipe import Recipe, Target

# The trial and the measurement take this much of the calibration data.
TRIAL_TOKENS = 8192
_SHARES = "shares of the KL"

# Layers that must have one format, each with its target.
Unit = Mapping[Any, Target]


def _shapes(layers: Iterable[Module]) -> list[tuple[int, int]]:
    """Returns the rows and K of each weight, with tied weights counted once."""
    weights = {
        id(each := getattr(layer, leaf)): (layer, each) for layer in layers for leaf in weight_names(layer)
    }
    shapes = (to_nk_order(*each).shape for each in weights.values())
    return [(shape[:-1].numel(), shape[-1]) for shape in shapes]


def size_in_bits(layers: Iterable[Module], format: Format) -> int:
    """Returns the size of the dense layers' weights in a format, with their scales for blocks and rows."""
    return sum(8 * rows * format.row_bytes(k) for rows, k in _shapes(layers))


def spare_bits(units: Sequence[tuple[Iterable[Module], Format]], bits: float) -> float:
    """Returns what the budget leaves once each unit has its format, or raises if that is too much already."""
    count = sum(rows * k for layers, _ in units for rows, k in _shapes(layers))
    if (least := sum(size_in_bits(*each) for each in units)) > bits * count:
        needed = math.ceil(100 * least / count) / 100
        raise ValueError(f"bits must be at least {needed} for this model with these embeddings, got {bits}")
    return bits * count - least


def choose(
    model: Module, units: Sequence[Unit], spare: float, data: Sequence[Batch], workspace: Workspace
) -> list[int]:
    """Returns the indices of the units that remove the most KL for each extra bit, as many as fit."""
    costs = [
        size_in_bits(unit, FP8) - size_in_bits(unit, next(iter(unit.values())).recipe.spec) for unit in units
    ]
    if not min(costs, default=0) <= spare < sum(costs):
        return [index for index, cost in enumerate(costs) if cost <= spare]
    targets = {layer: target for unit in units for layer, target in unit.items()}
    shares = dict(
        zip(targets, _shares(model, targets, first_tokens(data, TRIAL_TOKENS), workspace), strict=True)
    )
    gains = [sum(map(shares.__getitem__, unit)) / cost for unit, cost in zip(units, costs, strict=True)]
    if not all(map(math.isfinite, gains)):
        raise ValueError(
            "the model's gradients on the calibration data are not finite, so bits cannot be shared out"
        )
    chosen = []
    for index in sorted(range(len(units)), key=lambda index: -gains[index]):
        if costs[index] <= spare:
            spare -= costs[index]
            chosen.append(index)
    return sorted(chosen)


def _shares(model: Module, targets: Unit, data: Sequence[Batch], workspace: Workspace) -> list[float]:
    """Rounds every layer to FP4 by GPTQ, which helps some far more than others, and measures what is left."""
    if workspace.has(_SHARES):
        return workspace.get(_SHARES)
    (calibration := Calibration(model, targets, workspace, "Trying 4 bits")).run(data)

    def trial(layer: Any) -> tuple[Recipe, Calibrated]:
        recipe, scale = targets[layer]
        if (result := calibration.result(layer)) is None:
            dense = (to_nk_order(layer, workspace.read(getattr(layer, leaf))) for leaf in weight_names(layer))
            result = Calibrated([recipe.quantize(each, scale) for each in dense], [None], {})
        return recipe, result

    workspace.put(_SHARES, shares := sensitivity.measure(model, list(targets), trial, data, workspace))
    calibration.discard()
    return shares
