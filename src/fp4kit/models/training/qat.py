"""`prepare_qat` and `convert_qat`: quantisation-aware training, whose export is exactly what was trained.

A prepared layer keeps its code, its parameters and its state dict. Its forward pass runs on a shallow copy of
the layer, which holds the fake-quantised weights.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import reference
from fp4kit.core import checks
from fp4kit.models import quantize, small_updates
from fp4kit.models.calibration import Workspace
from fp4kit.models.layers import has_one_matrix, to_nk_order, weight_names
from fp4kit.models.recipe import FP4Config, Recipe, Target
from fp4kit.models.selection import select
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import Model, is_from_transformers, without_peft_wrappers
from fp4kit.nn.state import FP4Module, change_class
from fp4kit.ops.quantize import fake_quantize, matrix_amax


def prepare_qat(
    model: Model,
    format: str = "nvfp4",
    *,
    scale_rule: str = "search",
    rotation: int | None = None,
    skip: Iterable[str] = (),
    towers: bool = False,
) -> Model:
    """Makes a dense model multiply by what its weights would quantise to, in place, and returns it.

    The layers and the arguments are `quantize_model`'s. The weights stay dense and trainable, and get the
    gradients of `fake_quantize`.
    """
    quantize.check_model(model)
    config = FP4Config(format, scale_rule=scale_rule, rotation=rotation, skip=skip, towers=towers)
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    if packed := [name for name, each in modules.items() if isinstance(each, FP4Module)]:
        raise ValueError(
            f"{packed[0] or 'the layer'} is already quantised; call fp4kit.dequantize_model first"
        )
    selection, is_servable = select(model, config), any(map(is_from_transformers, modules.values()))
    selection.report(stacklevel=2)
    for unit in selection.units:
        layers = tuple(dict.fromkeys(modules[name] for name in unit))
        for layer in layers:
            own: type = type(layer)
            layer._qat = Rounding(config._recipe_for(False, is_qat=True), layers, is_servable, own)
            change_class(layer, _training_class(own))
    small_updates.mark_qat(model, True)
    return model


def convert_qat(model: Model) -> Model:
    """Packs the layers that `prepare_qat` prepared, in place, and returns the model.

    Each packed weight is exactly the one that a forward pass uses at this moment. If any weight is not
    finite, the call raises and the model is unchanged.
    """
    checks.module(model)
    layers: dict[str, Any] = {
        name: each for name, each in model.named_modules() if hasattr(type(each), "_is_qat")
    }
    if not layers:
        raise ValueError(
            f"the {type(model).__name__} has no layer from prepare_qat; call that before training"
        )
    is_split = is_sharded(model)
    for name, layer in layers.items():
        if not has_one_matrix(layer) and name != without_peft_wrappers(name):
            raise ValueError(
                f"{name} was trained with its adapter inside the rounding; merge the adapter first"
            )
        for leaf in weight_names(layer):
            if is_split or type(weight := getattr(layer, leaf)) is not torch.nn.Parameter:
                raise ValueError(f"{name} is sharded; load its state into a prepared model that is not")
            quantize.check_weight(layer, weight, f"{name}.{leaf}".lstrip("."))
    targets = {layer: layer._qat.target(layer) for layer in layers.values()}
    for layer in targets:
        change_class(layer, vars(layer).pop("_qat").dense_class)
    quantize.pack(targets, None, Workspace())
    small_updates.mark_qat(model, False)
    quantize.guard_other_savers(model)
    return model


@dataclass(frozen=True)
class Rounding:
    """How a prepared layer rounds its weights. Pickles name this class."""

    recipe: Recipe
    fused_set: tuple[Any, ...]
    is_servable: bool
    dense_class: type[torch.nn.Module]

    def global_scale(self, layer: Any) -> Tensor | None:
        """Returns the scale that `quantize_model` would give a Linear now, without a sync."""
        if not (self.recipe.has_global_scale and has_one_matrix(layer)):
            return None
        amaxes = {
            each: self._amax(each).to(layer.weight.device) for each in dict.fromkeys((*self.fused_set, layer))
        }
        own, top = amaxes[layer], torch.stack(list(amaxes.values())).max()
        if not self.is_servable:
            top = torch.where((own > 0) & (own < top / quantize.MAX_SPREAD), own, top)
        return reference.global_scale_for(top, self.recipe.scale_rule)

    def _amax(self, layer: Any) -> Tensor:
        # FSDP may hold a layer of the set sharded while another runs.
        weight = layer.weight.detach()
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        return matrix_amax(to_nk_order(layer, whole), self.recipe.rotation)

    def target(self, layer: Any) -> Target:
        scale = self.global_scale(layer)
        return Target(self.recipe, None if scale is None or scale.is_meta else scale.item())

    def rounded(self, layer: Any, weight: Tensor) -> Tensor:
        format, rule, rotation = self.recipe.format, self.recipe.scale_rule, self.recipe.rotation
        values = fake_quantize(
            to_nk_order(layer, weight),
            format,
            scale_rule=rule,
            global_scale=self.global_scale(layer),
            rotation=rotation,
        )
        return to_nk_order(layer, values)


@functools.cache
def _training_class(own: Any) -> type[torch.nn.Module]:
    @functools.wraps(own.forward, assigned=())
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        rounded = {name: layer._qat.rounded(layer, getattr(layer, name)) for name in weight_names(layer)}
        if own is torch.nn.Linear:
            # torch.compile 2.11 cannot trace the copy.
            return F.linear((*args, *kwargs.values())[0], rounded["weight"], layer.bias)
        shell = object.__new__(own)
        shell.__dict__.update(layer.__dict__)
        shell.__dict__["_parameters"] = {**layer._parameters, **rounded}
        return own.forward(shell, *args, **kwargs)

    def reduce(layer: Any, protocol: object) -> tuple[Any, ...]:
        return _unpickle, (own,), layer.__getstate__()

    return type(own.__name__, (own,), {"forward": forward, "__reduce_ex__": reduce, "_is_qat": True})


def _unpickle(own: type) -> Any:
    """Makes an empty layer. Pickles name this function and its module, so neither can change."""
    return object.__new__(_training_class(own))
