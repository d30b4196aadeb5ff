"""`quantize_model`: replaces a model's Linears and experts by packed ones, in place."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fp4kit import nn
from fp4kit.checkpoints import CheckpointError
from fp4kit.core import checks
from fp4kit.models import small_updates
from fp4kit.models.calibration import Calibration, Workspace, batches, budget
from fp4kit.models.calibration.batches import Batch
from fp4kit.models.dequantize import fp8_expanded
from fp4kit.models.layers import adopter, fused_sets, has_one_matrix, to_nk_order, weight_names
from fp4kit.models.recipe import FP4Config, Recipe, Target
from fp4kit.models.selection import by_reason, select
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import Model, is_from_diffusers, is_from_transformers
from fp4kit.nn.state import FP4Module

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
    tokenizer: Any = None,
    bits: float | None = None,
    embeddings: str | None = None,
    skip: Iterable[str] = (),
    towers: bool = False,
) -> Model:
    """Turns the model's Linear layers and experts into those of `fp4kit.nn`, in place, and returns it.

    Routers and PEFT adapters stay dense, as does gpt-oss's attention in MXFP4. So do towers and layers that
    cannot be quantised, and a warning names them. If any weight is not finite, the call raises and the model
    is unchanged. A small update to a dequantised weight, such as a merged adapter, is rounded stochastically.

    Args:
        model: any module, on any devices.
        format, scale_rule, rotation: as for `fp4kit.quantize`.
        activations: as for `fp4kit.linear`.
        calibration: texts, conversations or a dataset of them; or batches of `input_ids`, or dicts of the
            model's arguments with any `attention_mask`. With them, weights are rounded by GPTQ, a block at a
            time and on the GPU if there is one, and "nvfp4" activations get their input scales.
        tokenizer: the model's, if `calibration` is text.
        bits: the most that a quantised weight may take on average, scales included. The layers that gain
            most on the calibration data get FP8.
        embeddings: "fp8", "nvfp4" or "mxfp4", for the embedding and the output head. By default they stay
            dense.
        skip: globs on full module names, such as "*.down_proj" or "model.layers.0".
        towers: whether to quantise a language model's vision and audio towers too.
    """
    check_model(model)
    config = FP4Config(
        format,
        scale_rule=scale_rule,
        rotation=rotation,
        activations=activations,
        calibration=calibration,
        tokenizer=tokenizer,
        bits=bits,
        embeddings=embeddings,
        skip=skip,
        towers=towers,
    )
    with fp8_expanded(model):
        job = Quantization(model, config)
        _check_unquantised(model, has_work=bool(job.selection.layers))
        job.run(job.selection.units, report=True)
    small_updates.mark_qat(model, False)
    guard_other_savers(model)
    return model


def check_model(model: torch.nn.Module) -> None:
    checks.module(model)
    if is_sharded(model):
        raise ValueError("the model is sharded, so its slices would get different scales; quantise it first")
    if any(hasattr(type(each), "_is_qat") for each in model.modules()):
        raise ValueError("the model is from prepare_qat; fp4kit.convert_qat packs it")


class Quantization:
    """Quantises a model's selected layers: all at once, or a fused set at a time as their weights load."""

    def __init__(self, model: torch.nn.Module, config: FP4Config) -> None:
        self._model, self._config = getattr(model, "_orig_mod", model), config
        self.selection = select(model, config)
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._vocabulary = {name for unit in self.selection.vocabulary for name in unit}
        self._is_servable = any(map(is_from_transformers, self._modules.values()))
        self._is_qat = small_updates.is_marked_qat(model)
        # The NVFP4 weights of each fused set that an earlier call began.
        self._earlier: dict[object, list[Any]] = {}
        for name, layer in self._modules.items():
            if isinstance(layer, nn.Linear) and layer.weight.format == "nvfp4" and not layer.weight.is_meta:
                self._earlier.setdefault(fused_sets.set_key(name, self._modules), []).append(layer.weight)
        self._spare_bits = None
        if config.bits is not None:
            sized = [(self._layers(unit), self.recipe_of(unit).spec) for unit in self.selection.units]
            self._spare_bits = budget.spare_bits(sized, config.bits)
        # The layers to which the budget gave FP8.
        self.in_fp8: list[str] = []

    def _layers(self, unit: list[str]) -> list[Any]:
        return [self._modules[name] for name in unit]

    def recipe_of(self, unit: list[str]) -> Recipe:
        return self._config._recipe_for(unit[0] in self._vocabulary, self._is_qat)

    def run(self, units: list[list[str]], workspace: Workspace | None = None, report: bool = False) -> None:
        """Quantises these of the selection's units, with the config's calibration if it has any."""
        model = self._model
        config = self._config
        is_in_memory = workspace is None
        workspace = workspace or Workspace()
        amaxes = [self._checked_amaxes(unit, workspace) for unit in units]
        if (
            config.calibration is not None
            and is_in_memory
            and any(each.is_meta for each in model.parameters())
        ):
            raise ValueError(
                "calibration needs all the model's weights; load it on the CPU without offloading, "
                "or use `fp4kit quantize`, which reads them from disk"
            )
        data = (
            None if config.calibration is None else batches.read(config.calibration, model, config.tokenizer)
        )
        if report:
            self.selection.report(stacklevel=3)

        targets = [self._targets(*each) for each in zip(units, amaxes, strict=True)]
        calibration = None
        if data is not None and units:
            if self._spare_bits is not None:
                self._spend(self._spare_bits, units, targets, data, workspace)
            calibration = Calibration(
                model,
                {layer: each for own in targets for layer, each in own.items()},
                workspace,
                "Calibrating",
            )
            calibration.run(data)
            _report_uncalibrated(
                {name: self._modules[name] for unit in units for name in unit}, calibration, config._recipe
            )
        for unit, own in zip(units, targets, strict=True):
            pack(own, calibration, workspace)
            workspace.finished(
                [f"{name}.{leaf}" for name in unit for leaf in weight_names(self._modules[name])]
            )

    def _checked_amaxes(self, unit: list[str], workspace: Workspace) -> list[float]:
        """Raises unless the weights are finite. Returns their amaxes, if they are to share a global scale."""
        recipe, amaxes = self.recipe_of(unit), []
        for name, layer in zip(unit, self._layers(unit), strict=True):
            for leaf in weight_names(layer):
                weight = workspace.read(getattr(layer, leaf))
                check_weight(layer, weight, f"{name}.{leaf}".lstrip("."))
                if recipe.has_global_scale and has_one_matrix(layer):
                    amaxes.append(recipe.amax(to_nk_order(layer, weight)))
        return amaxes

    def _targets(self, unit: list[str], amaxes: list[float]) -> dict[Any, Target]:
        """Gives each matrix its global scale. A set that an earlier call began keeps its scale."""
        recipe, layers = self.recipe_of(unit), self._layers(unit)
        if not amaxes:
            return dict.fromkeys(layers, Target(recipe))
        begun = (
            ()
            if unit[0] in self._vocabulary
            else self._earlier.get(fused_sets.set_key(unit[0], self._modules), ())
        )
        shared = fused_sets.extend_scale(begun, top := max(amaxes)) or recipe.scale_for(top)
        return {
            layer: Target(
                recipe,
                recipe.scale_for(amax) if not self._is_servable and 0 < amax < top / MAX_SPREAD else shared,
            )
            for layer, amax in zip(layers, amaxes, strict=True)
        }

    def _spend(
        self,
        spare: float,
        units: list[list[str]],
        targets: list[dict[Any, Target]],
        data: list[Batch],
        workspace: Workspace,
    ) -> None:
        """Changes the targets of the units that the budget gives FP8."""
        free = [index for index, unit in enumerate(units) if unit[0] not in self._vocabulary]
        for place in budget.choose(self._model, [targets[index] for index in free], spare, data, workspace):
            index = free[place]
            targets[index] = dict.fromkeys(targets[index], Target(self._config._recipe.in_fp8()))
            self.in_fp8 += units[index]
        logging.getLogger("fp4kit").info("in FP8: %s", ", ".join(self.in_fp8) or "no layer")


def guard_other_savers(model: torch.nn.Module) -> None:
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


def check_weight(layer: Any, weight: Tensor, name: str) -> None:
    if weight.is_meta and hasattr(layer, "_hf_hook"):
        raise ValueError(f"{name} is offloaded; for a model that does not fit, load it with an FP4Config")
    if cause := checks.why_not_finite(weight):
        raise CheckpointError(cause, tensor=name)


def _report_uncalibrated(layers: dict[str, Any], calibration: Calibration, recipe: Recipe) -> None:
    missed = {name: reason for name, layer in layers.items() if (reason := calibration.failure(layer))}
    idle = {
        f"{name}.{expert}": reason
        for name, layer in layers.items()
        for expert, reason in calibration.idle_experts.get(layer, {}).items()
    }
    also = ", and left with 16-bit activations" if recipe.activations == "nvfp4" else ""
    for what, reasons in (
        (f"quantised without calibration{also}", missed),
        ("experts quantised without calibration", idle),
    ):
        if reasons:
            warnings.warn(f"fp4kit: {what}: {by_reason(reasons)}", stacklevel=4)


def pack(unit: dict[Any, Target], calibration: Calibration | None, workspace: Workspace) -> None:
    """Gives the layers their packed weights. Tied layers stay tied."""
    dense = {layer: [getattr(layer, leaf) for leaf in weight_names(layer)] for layer in unit}
    packed: dict[int, Any] = {}
    for layer, weights in dense.items():
        (recipe, global_scale), result, scales = unit[layer], calibration and calibration.result(layer), []
        for index, weight in enumerate(weights):
            # A weight that is on disk is quantised on the host.
            home = "cpu" if weight.is_meta and calibration else weight.device
            if id(weight) not in packed:
                if result:
                    made = result.weights[index]
                else:
                    made = recipe.quantize(to_nk_order(layer, workspace.read(weight)), global_scale)
                packed[id(weight)] = torch.nn.Parameter(made.to(home), False)
            scale = result.input_scales[index] if result else None
            scales.append(None if scale is None else scale.to(home, copy=True))
        # No checkpoint can hold NVFP4 activations without their scale.
        lacks_scale = calibration is not None and recipe.activations == "nvfp4" and scales[0] is None
        adopter(layer)(
            [packed[id(each)] for each in weights], None if lacks_scale else recipe.activations, scales
        )
