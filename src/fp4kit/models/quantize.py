"""`quantize_model`."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from fp4kit import checks, nn
from fp4kit.checkpoints import CheckpointError
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import select
from fp4kit.models.structure import weight_of

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(
    model: Model,
    format: str = "nvfp4",
    *,
    scale_rule: str = "search",
    rotation: int | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Turns the model's Linear layers into `fp4kit.nn.Linear`, in place, and returns it.

    The output head and routers are left alone. So is any layer that cannot be quantised, with a warning
    that names it. If a weight is not finite, the model is left as it was.

    Args:
        model: any module, on any devices.
        format, scale_rule, rotation: as for `fp4kit.quantize`.
        activations: as for `fp4kit.linear`.
        skip: globs on full module names, such as "*.down_proj" or "model.layers.0".
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    recipe = Recipe(format, scale_rule, rotation, activations)
    selection = select(model, recipe, skip)
    _check_unquantised(model, has_work=bool(selection.groups))
    groups = [{name: model.get_submodule(name) for name in names} for names in selection.groups]
    for group in groups:
        for name, layer in group.items():
            _check_weight(layer, weight_of(name))
    selection.report(stacklevel=2)

    for group in groups:
        _quantize_together(list(dict.fromkeys(group.values())), recipe)
    if groups and is_from_transformers(model):
        from fp4kit.models.hf import quantizer

        quantizer.mark(model)
    return model


def is_from_transformers(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def _check_unquantised(model: torch.nn.Module, has_work: bool) -> None:
    """A second call may quantise what the first skipped."""
    method = getattr(model, "quantization_method", None)
    if method is not None and getattr(model, "is_quantized", False):
        raise CheckpointError(f"the model is already quantised ({getattr(method, 'value', method)})")
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not has_work:
            cause = f"is already quantised ({module.weight.format}), and no layer is left to quantise"
            raise CheckpointError(cause, tensor=weight_of(name))


def _check_weight(layer: Any, name: str) -> None:
    if layer.weight.is_meta and hasattr(layer, "_hf_hook"):
        raise ValueError(f"{name} is offloaded; for a model that does not fit, use `fp4kit quantize`")
    if cause := checks.why_not_finite(layer.weight):
        raise CheckpointError(cause, tensor=name)


def _quantize_together(layers: list[Any], recipe: Recipe) -> None:
    weights = {id(layer.weight): layer.weight for layer in layers}
    is_shared = recipe.has_global_scale and len(weights) > 1
    scale = recipe.shared_scale(weights.values()) if is_shared else None
    packed = {
        key: torch.nn.Parameter(recipe.quantize(weight, scale), False) for key, weight in weights.items()
    }
    for layer in layers:
        nn.Linear._adopt(layer, packed[id(layer.weight)], recipe.activations)  # type: ignore[arg-type]
