"""`quantize_model`: replaces a model's Linears and experts by FP4 ones, in place."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch

from fp4kit import nn
from fp4kit.checkpoints import CheckpointError
from fp4kit.core import checks
from fp4kit.models import fused_sets, linears
from fp4kit.models.calibration import Outcome, batches, calibrate, key_of
from fp4kit.models.layers import adopter, to_nk_order, weight_names
from fp4kit.models.recipe import FP4Config, Recipe
from fp4kit.models.selection import by_reason, select
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import is_from_diffusers, is_from_transformers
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
    towers: bool = False,
) -> Model:
    """Turns the model's Linear layers and experts into those of `fp4kit.nn`, in place, and returns it.

    The output head, routers and PEFT adapters stay dense, as does gpt-oss's attention in MXFP4. So do towers
    and layers that cannot be quantised, and a warning names them. If any weight is not finite, the call
    raises and the model is unchanged.

    Args:
        model: any module, on any devices.
        format, scale_rule, rotation: as for `fp4kit.quantize`.
        activations: as for `fp4kit.linear`.
        calibration: batches of `input_ids`, or dicts of the model's arguments with any `attention_mask`.
            With them, weights are rounded by GPTQ, a block at a time and on the GPU if there is one, and
            "nvfp4" activations get their input scales.
        skip: globs on full module names, such as "*.down_proj" or "model.layers.0".
        towers: whether to quantise a language model's vision and audio towers too.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_sharded(model):
        raise ValueError("the model is sharded, so its slices would get different scales; quantise it first")
    options: dict[str, Any] = {"scale_rule": scale_rule, "rotation": rotation, "activations": activations}
    config = FP4Config(format, **options, skip=skip, towers=towers)
    job = Quantization(model, config)
    _check_unquantised(model, has_work=bool(job.selection.layers))
    job.run(job.selection.units, calibration, report=True)
    _guard_other_savers(model)
    return model


class Quantization:
    """Quantises a model's selected layers: all at once, or a fused set at a time as their weights load."""

    def __init__(self, model: torch.nn.Module, config: FP4Config) -> None:
        self._model, self._recipe = model, config._recipe
        self.selection = select(model, config._recipe, config.skip, config.towers)
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._is_servable = any(map(is_from_transformers, self._modules.values()))
        # The NVFP4 weights of each fused set that an earlier call began.
        self._earlier: dict[object, list[Any]] = {}
        for name, layer in self._modules.items():
            if isinstance(layer, nn.Linear) and layer.weight.format == "nvfp4" and not layer.weight.is_meta:
                self._earlier.setdefault(fused_sets.set_key(name, self._modules), []).append(layer.weight)

    def run(
        self,
        units: list[list[str]],
        calibration: Iterable[Any] | None = None,
        device: torch.device | None = None,
        advance: Callable[[], None] = lambda: None,
        report: bool = False,
    ) -> None:
        """Quantises these of the selection's units. Calibration runs on `device`, and calls `advance`."""
        layers = {name: self._modules[name] for unit in units for name in unit}
        for name, layer in layers.items():
            for leaf in weight_names(layer):
                _check_weight(layer, leaf, f"{name}.{leaf}".lstrip("."))
        model = getattr(self._model, "_orig_mod", self._model)
        if calibration is not None and any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(
                "calibration needs all the model's weights; load it on the CPU, without offloading"
            )
        data = None if calibration is None else batches.read(calibration, model)
        if report:
            self.selection.report(stacklevel=3)

        global_scales = [self._global_scales(unit) for unit in units]
        outcome = Outcome()
        if data is not None and layers:
            everything = {layer: scale for unit in global_scales for layer, scale in unit.items()}
            outcome = calibrate(model, everything, self._recipe, data, device, advance)
            _report_uncalibrated(layers, outcome, self._recipe)
        for unit in global_scales:
            _adopt(unit, self._recipe, outcome, has_data=data is not None)

    def _global_scales(self, unit: list[str]) -> dict[Any, float | None]:
        """Returns each Linear's global scale. A set that an earlier call began keeps its scale."""
        recipe, layers = self._recipe, [self._modules[name] for name in unit]
        if not (recipe.has_global_scale and linears.is_linear(layers[0])):
            return dict.fromkeys(layers)
        amaxes = {layer: recipe.amax(to_nk_order(layer, layer.weight)) for layer in layers}
        top, begun = max(amaxes.values()), self._earlier.get(fused_sets.set_key(unit[0], self._modules), ())
        shared = fused_sets.extend_scale(begun, top) or recipe.scale_for(top)
        return {
            layer: recipe.scale_for(amax) if not self._is_servable and 0 < amax < top / MAX_SPREAD else shared
            for layer, amax in amaxes.items()
        }


def _guard_other_savers(model: torch.nn.Module) -> None:
    """Makes any `save_pretrained` raise whose output would reload with random weights. PEFT's is safe."""
    for module in model.modules():
        is_safe = (
            is_from_transformers(module)
            or is_from_diffusers(module)
            or type(module).__module__.startswith("peft.")
        )
        if (
            hasattr(type(module), "save_pretrained")
            and not is_safe
            and any(isinstance(each, FP4Module) for each in module.modules())
        ):
            vars(module)["save_pretrained"] = _refuse_to_save


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "the FP4 weights would reload as random ones from this save_pretrained; save the state dict"
    )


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
        raise ValueError(f"{name} is offloaded; for a model that does not fit, load it with an FP4Config")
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


def _adopt(unit: dict[Any, float | None], recipe: Recipe, outcome: Outcome, has_data: bool) -> None:
    """Makes the layers FP4. `unit` maps each to its global scale. Tied layers stay tied."""
    dense = {layer: [getattr(layer, leaf) for leaf in weight_names(layer)] for layer in unit}
    packed: dict[int, Any] = {}
    for layer, weights in dense.items():
        scales = []
        for weight in weights:
            calibrated, scale = outcome.calibrated.get(id(weight), (None, None))
            if id(weight) not in packed:
                if calibrated is None:
                    calibrated = recipe.quantize(to_nk_order(layer, weight), unit[layer])
                packed[id(weight)] = torch.nn.Parameter(calibrated.to(weight.device), False)
            scales.append(None if scale is None else scale.to(weight.device, copy=True))
        # No checkpoint can hold NVFP4 activations without their scale.
        lacks_scale = has_data and recipe.activations == "nvfp4" and scales[0] is None
        adopter(layer)(
            [packed[id(each)] for each in weights], None if lacks_scale else recipe.activations, scales
        )
