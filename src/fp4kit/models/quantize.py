"""`quantize_model`: replaces a model's Linears and experts by FP4 ones, in place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from fp4kit import nn
from fp4kit.checkpoints import CheckpointError
from fp4kit.core import checks
from fp4kit.models import fused_sets, stacks
from fp4kit.models.calibration import Outcome, batches, calibrate, key_of
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import Selection, by_reason, select
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import is_from_transformers, weight_names
from fp4kit.nn import save_guard
from fp4kit.nn.experts import PROJECTIONS
from fp4kit.nn.state import FP4Module

Model = TypeVar("Model", bound=torch.nn.Module)
# In a model that no engine serves, a layer whose amax is this many times below its set's keeps its own scale.
MAX_SPREAD = 256


def quantize_model(
    model: Model,
    format: str = "nvfp4",
    *,
    scale_rule: str = "search",
    rotation: int | None = None,
    activations: str | None = None,
    calibration: Iterable[Any] | None = None,
    skip: Iterable[str] = (),
) -> Model:
    """Turns the model's Linear layers and experts into those of `fp4kit.nn`, in place, and returns it.

    The output head, routers and PEFT adapters stay dense, as does gpt-oss's attention in MXFP4. A layer
    that cannot be quantised stays dense too, and a warning names it. If any weight is not finite, the call
    raises and the model is unchanged.

    Args:
        model: any module, on any devices.
        format, scale_rule, rotation: as for `fp4kit.quantize`.
        activations: as for `fp4kit.linear`.
        calibration: batches of `input_ids`, or dicts of the model's arguments with any `attention_mask`.
            With them, weights are rounded by GPTQ, a block at a time and on the GPU if there is one, and
            "nvfp4" activations get their input scales.
        skip: globs on full module names, such as "*.down_proj" or "model.layers.0".
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_sharded(model):
        raise ValueError("the model is sharded, so its slices would get different scales; quantise it first")
    recipe = Recipe(format, scale_rule, rotation, activations)
    quantize_layers(model, recipe, select(model, recipe, skip), calibration)
    return model


def quantize_layers(
    model: torch.nn.Module,
    recipe: Recipe,
    selection: Selection,
    calibration: Iterable[Any] | None,
    device: torch.device | None = None,
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Quantises the selected layers. Calibration runs on `device`, and calls `advance` after each layer."""
    _check_unquantised(model, has_work=bool(selection.layers))
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in selection.layers}
    for name, layer in layers.items():
        for leaf in weight_names(layer):
            _check_weight(layer, leaf, f"{name}.{leaf}".lstrip("."))
    if calibration is not None and any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("calibration needs all the model's weights; load it on the CPU, without offloading")
    uncompiled = getattr(model, "_orig_mod", model)
    data = None if calibration is None else batches.read(calibration, uncompiled)
    selection.report(stacklevel=3)

    global_scales: dict[Any, float | None] = dict.fromkeys(layers.values())
    if recipe.has_global_scale:
        global_scales |= _shared_scales(model, selection.groups, recipe)
    outcome = Outcome()
    if data is not None and layers:
        outcome = calibrate(uncompiled, global_scales, recipe, data, device, advance)
        _report_uncalibrated(layers, outcome, recipe)
    for names in selection.groups:
        group = {layers[name]: global_scales[layers[name]] for name in names}
        _adopt(group, recipe, outcome, has_data=data is not None)
    for name in selection.experts:
        _adopt_experts(layers[name], recipe, outcome, has_data=data is not None)
    if layers:
        _refuse_save_pretrained(model)


def _shared_scales(model: torch.nn.Module, groups: list[list[str]], recipe: Recipe) -> dict[Any, float]:
    """Returns each Linear's global scale. A set that an earlier call began keeps its scale."""
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    earlier: dict[object, list[Any]] = {}
    for name, layer in modules.items():
        if isinstance(layer, nn.Linear) and layer.weight.format == "nvfp4" and not layer.weight.is_meta:
            earlier.setdefault(fused_sets.set_key(name, modules), []).append(layer.weight)
    is_servable = any(map(is_from_transformers, modules.values()))
    scales = {}
    for names in groups:
        amaxes = {modules[name]: recipe.amax(modules[name].weight) for name in names}
        top, begun = max(amaxes.values()), earlier.get(fused_sets.set_key(names[0], modules), ())
        shared = fused_sets.extend_scale(begun, top) or recipe.scale_for(top)
        for layer, amax in amaxes.items():
            is_dwarfed = not is_servable and 0 < amax < top / MAX_SPREAD
            scales[layer] = recipe.scale_for(amax) if is_dwarfed else shared
    return scales


def _refuse_save_pretrained(model: torch.nn.Module) -> None:
    """Makes `save_pretrained` raise, as its output would reload with random weights. PEFT's is safe."""
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained") or type(module).__module__.startswith("peft."):
            continue
        if not any(isinstance(each, FP4Module) for each in module.modules()):
            continue
        if is_from_transformers(module):
            from fp4kit.models.hf import quantizer

            quantizer.mark(module)
        else:
            vars(module)["save_pretrained"] = save_guard.refuse


def _check_unquantised(model: torch.nn.Module, has_work: bool) -> None:
    """Raises if the model is already quantised. A second call may still quantise what the first skipped."""
    method = getattr(model, "quantization_method", None)
    if method is not None and getattr(model, "is_quantized", False):
        raise CheckpointError(f"the model is already quantised ({getattr(method, 'value', method)})")
    for name, module in model.named_modules():
        if isinstance(module, FP4Module) and not has_work:
            leaf = weight_names(module)[0]
            cause = f"is already quantised ({getattr(module, leaf).format}), and no layer is left to quantise"
            raise CheckpointError(cause, tensor=f"{name}.{leaf}".lstrip("."))


def _check_weight(layer: Any, leaf: str, name: str) -> None:
    if (weight := getattr(layer, leaf)).is_meta and hasattr(layer, "_hf_hook"):
        raise ValueError(f"{name} is offloaded; for a model that does not fit, use `fp4kit quantize`")
    if cause := checks.why_not_finite(weight):
        raise CheckpointError(cause, tensor=name)


def _report_uncalibrated(layers: dict[str, Any], outcome: Outcome, recipe: Recipe) -> None:
    missed = {
        name: outcome.failures.get(key_of(layer), "no token reached it")
        for name, layer in layers.items()
        if key_of(layer) not in outcome.calibrated
    }
    idle = {
        f"{name}.{expert}": reason
        for name, layer in layers.items()
        for expert, reason in outcome.idle_experts.get(key_of(layer), {}).items()
    }
    also = ", and left with 16-bit activations" if recipe.activations == "nvfp4" else ""
    for what, reasons in (
        (f"quantised without calibration{also}", missed),
        ("experts quantised without calibration", idle),
    ):
        if reasons:
            warnings.warn(f"fp4kit: {what}: {by_reason(reasons)}", stacklevel=4)


def _adopt(group: dict[Any, float | None], recipe: Recipe, outcome: Outcome, has_data: bool) -> None:
    """Makes the Linears FP4. `group` maps each to its global scale. Tied layers stay tied."""
    packed: dict[int, Any] = {}
    for layer, weight in [(layer, layer.weight) for layer in group]:
        calibrated, input_scale = outcome.calibrated.get(id(weight)), None
        if calibrated is None and id(weight) not in packed:
            packed[id(weight)] = torch.nn.Parameter(recipe.quantize(weight, group[layer]), False)
        elif calibrated is not None and id(weight) not in packed:
            packed[id(weight)] = torch.nn.Parameter(calibrated.weight.to(weight.device), False)
        if calibrated is not None and calibrated.input_scale is not None:
            input_scale = calibrated.input_scale.to(weight.device, copy=True)
        # No checkpoint can hold NVFP4 activations without their scale.
        lacks_scale = has_data and recipe.activations == "nvfp4" and input_scale is None
        nn.Linear._adopt(layer, packed[id(weight)], None if lacks_scale else recipe.activations, input_scale)


def _adopt_experts(module: Any, recipe: Recipe, outcome: Outcome, has_data: bool) -> None:
    weights, scales = list[Any](), []
    for dense in (getattr(module, projection) for projection in PROJECTIONS):
        packed, scale = outcome.calibrated.get(id(dense), (None, None))
        if packed is None:
            packed = recipe.quantize(stacks.to_nk_order(module, dense), None)
        weights.append(packed.to(dense.device))
        scales.append(None if scale is None else scale.to(dense.device))
    lacks_scale = has_data and recipe.activations == "nvfp4" and scales[0] is None
    gating: Any = stacks.gating_of(module)
    nn.Experts._adopt(module, weights, gating, None if lacks_scale else recipe.activations, scales)
