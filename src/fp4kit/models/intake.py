"""`Intake`: puts packed weights into an empty model as a loader reads them, and quantises dense ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.checkpoints import CheckpointError, Entry, carry_over
from fp4kit.checkpoints.weights import STATIC_FP8
from fp4kit.core import checks
from fp4kit.core.activations import ACTIVATIONS
from fp4kit.core.formats import stored_format
from fp4kit.models import small_updates
from fp4kit.models.layers import adopter, weight_names
from fp4kit.models.quantize import Quantization
from fp4kit.models.recipe import AS_STORED, FP4Config, with_fp8_weights
from fp4kit.models.spill import Spill
from fp4kit.models.structure import assign, empty, owner_of, ties_of
from fp4kit.nn.rotated import RotatedLinear

TYPICAL_K = 1024
# A layer's `activations` and `input_scale`.
LayerActQuant = tuple[str | None, Tensor | None]


class _Unit(NamedTuple):
    """Layers that are quantised together, once all their weights have come."""

    layers: list[str]
    weights: list[str]
    missing: set[str]


class Intake:
    """One load of one model.

    Args:
        model: on the meta device.
        stored: the weights that will come packed, by the model's names.
        activations: for those weights, as for `load_model`.
        config: how to quantise the others, if at all.
        spill: takes each weight in the model's stead.
    """

    def __init__(
        self,
        model: Any,
        stored: Mapping[str, Entry],
        activations: str | None = None,
        config: FP4Config | None = None,
        spill: Spill | None = None,
    ) -> None:
        self._model, self._stored, self._config, self._spill = model, stored, config, spill
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._ties = ties_of(model)
        self._act_quants = {
            name: _act_quant(entry, None if self._is_embedding(name) else activations)
            for name, entry in stored.items()
        }
        self._keeps_activations = activations != AS_STORED
        self._adopters = {layer: adopter(self._modules[layer]) for layer in map(owner_of, stored)}
        for layer in self._adopters:
            self._check_stacks_agree(layer)

        self._job = None if config is None else Quantization(model, config)
        self._units: list[_Unit] = []
        for layers in self._job.selection.units if self._job else ():
            if layers[0] not in self._adopters:
                weights = [name for layer in layers for name in self._weights_of(layer)]
                self._units.append(_Unit(layers, weights, set(weights)))
        # Calibration needs the whole dense model.
        streams = config is not None and config.calibration is None
        self._unit_of = {name: unit for unit in self._units if streams for name in unit.weights}
        if self._job:
            self._job.selection.report(stacklevel=2)

    def _is_embedding(self, weight: str) -> bool:
        return any(
            isinstance(self._modules[owner_of(each)], torch.nn.Embedding) for each in self._ties[weight]
        )

    def _weights_of(self, layer: str) -> list[str]:
        return [f"{layer}.{leaf}" for leaf in weight_names(self._modules[layer])]

    def _check_stacks_agree(self, layer: str) -> None:
        names = self._weights_of(layer)
        first, second = (self._act_quants[name][0] for name in (names[0], names[-1]))
        if first != second:
            kinds = f"{first or '16-bit'} activations in one projection and {second or '16-bit'} in the other"
            raise self._stored[names[0]].error(f"has {kinds}; leave them 16-bit")

    def bytes_per_weight(self, name: str) -> float | None:
        """Returns the size of an element of a weight that loading packs, and None for any other."""
        if (entry := self._stored.get(name)) and entry.scheme:
            return stored_format(entry.scheme.format).row_bytes(entry.shape[-1]) / entry.shape[-1]
        if self._job and name in self._unit_of:
            return self._job.recipe_of(self._unit_of[name].layers).spec.row_bytes(TYPICAL_K) / TYPICAL_K
        return None

    def wants(self, name: str) -> bool:
        """Returns whether the loader should pass this tensor to `take`."""
        if name in self._stored or name in self._unit_of:
            return True
        if self._spill is None or not isinstance(held := self.weight(name), torch.nn.Parameter):
            return False
        # A loader compares the two copies of a tied weight, if its files have both.
        return held.dim() > 1 and sum(twin in self._spill.sources for twin in self._ties.get(name, ())) < 2

    def weight(self, name: str) -> Any:
        return getattr(self._modules.get(owner_of(name)), name.rpartition(".")[2], None)

    def take(self, name: str, tensor: Tensor) -> list[str]:
        """Puts a tensor into the model. Returns the names of the weights that are now in their final form."""
        if (unit := self._unit_of.get(name)) is None:
            # A packed weight that is stored once fills each of its tied names, so that any can be offloaded.
            entry = self._stored.get(name)
            names = (
                [each for each in self._ties[name] if self._stored.get(each) is entry] if entry else [name]
            )
            self._put(names, tensor)
            return self._spilled(names)
        if name not in unit.missing:
            return []
        if tensor.shape != (shape := self.weight(name).shape):
            raise CheckpointError(
                f"has shape {list(tensor.shape)}, but the model needs {list(shape)}", tensor=name
            )
        self._put(self._ties[name], tensor.to(self._spill.device) if self._spill else tensor)
        unit.missing.difference_update(self._ties[name])
        if unit.missing:
            return []
        assert self._job is not None
        self._job.run([unit.layers])
        self._mark_loaded(unit.weights)
        return self._spilled(unit.weights)

    def offloaded(self, names: list[str]) -> None:
        """Frees weights that are now kept elsewhere, unless a tied name still needs them."""
        empty(self._model, [name for name in names if set(self._ties.get(name, ())) <= set(names)])

    def _spilled(self, names: list[str]) -> list[str]:
        if self._spill is not None:
            for name in names:
                self._spill.put(name, self.weight(name))
            empty(self._model, names)
        return names

    def _put(self, twins: list[str], tensor: Tensor) -> None:
        assign(self._model, twins, tensor)
        self._mark_loaded(twins)

    def _mark_loaded(self, names: list[str]) -> None:
        for name in names:
            self.weight(name)._is_hf_initialized = True
            # Some initialisers compute with a weight before they notice that it was loaded.
            if self.bytes_per_weight(name):
                self._modules[owner_of(name)]._is_hf_initialized = True

    def finish(self) -> None:
        """Makes the stored layers fp4kit's, and quantises whatever had to wait for the whole model."""
        for layer in self._adopters:
            self._adopt(layer)
        # A spilled model is calibrated by whoever holds the spill.
        if self._job and self._config and (self._spill is None or self._config.calibration is None):
            self._job.run([unit.layers for unit in self._units if unit.missing])
            small_updates.mark_qat(self._model, False)

    def _adopt(self, name: str) -> None:
        layer, names = self._modules[name], self._weights_of(name)
        weights, activations = list(map(self.weight, names)), self._act_quants[names[0]][0]
        # The scale of an offloaded weight stays on the CPU.
        device = "cpu" if weights[0].is_meta else weights[0].device
        scales = [self._act_quants[each][1] for each in names]
        scales = [None if scale is None else scale.to(device) for scale in scales]
        scheme = self._stored[names[0]].scheme
        if scheme and scheme.has_unfused_rotations:
            RotatedLinear._adopt(layer, weights[0], activations, scales[0])
            layer.input_rotation = None if scheme.fused_rotation else scheme.input_rotation
            layer.output_rotation = scheme.output_rotation
        else:
            self._adopters[name](weights, activations, scales)
        # The checkpoint's own settings are kept for `save_model` to write.
        for weight in names:
            entry = self._stored[weight]
            if (kind := carry_over.activations_of(entry)) and (
                self._keeps_activations or kind != activations
            ):
                kept = vars(layer).setdefault("_stored_activations", {})
                kept[weight.rpartition(".")[2]] = (
                    kind,
                    None if kind in ("fp8", "mxfp4") else entry.read_input_scale(),
                )


def _act_quant(entry: Entry, asked: str | None) -> LayerActQuant:
    assert entry.scheme is not None
    kind = entry.scheme.activations if asked == AS_STORED else asked
    if not entry.is_fp4:
        return (None if kind == STATIC_FP8 else with_fp8_weights(kind)), None
    if kind is None:
        return None, None
    if asked == AS_STORED and kind not in ACTIVATIONS:
        raise entry.error(f"is meant for {kind} activations, which fp4kit does not have; leave them 16-bit")
    try:
        checks.activations(kind, entry.shape[-1])
    except ValueError as error:
        raise entry.error(f"cannot take {kind} activations: {error}") from None
    if asked != AS_STORED or kind != "nvfp4":
        return kind, None
    if (scale := entry.read_input_scale()) is None:
        raise entry.error(
            "has a missing or zero input scale, so its activations cannot be as the checkpoint says"
        )
    return kind, scale
