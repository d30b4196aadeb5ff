"""What a checkpoint's config must tell its readers of the model, and what transformers would misread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fp4kit.checkpoints import CheckpointError, Entry
from fp4kit.checkpoints.dialects import CompressedTensors, ModelOpt
from fp4kit.checkpoints.writing import Layers
from fp4kit.models import stacks
from fp4kit.models.hf import architecture
from fp4kit.models.hf.placement import Placement
from fp4kit.models.structure import owner_of


def layers_of(model: Any, entries: Sequence[Entry], config: dict[str, Any]) -> Layers:
    """For entries that are about to be written with this config."""
    placement = Placement(model, [entry.name for entry in entries])
    whole = {name: place.targets[0] for name, place in placement.places.items() if place.is_whole}
    owners = {owner_of(name): owner_of(target) for name, target in whole.items() if name.endswith(".weight")}
    embeddings = {
        layer for layer, name in owners.items() if isinstance(placement.modules[name], torch.nn.Embedding)
    }
    # A Linear that arrives in pieces, or as part of another tensor, is ignored unless those are FP4.
    fp4 = [placement.places[each.name] for each in entries if each.scheme and each.name in placement.places]
    listed = {*whole.values(), *(target for place in fp4 for target in place.targets)}
    unlisted = [
        owner_of(name)
        for name in placement.tensors
        if name not in listed and placement.is_linear_weight(name)
    ]
    dense = [placement.places.get(each.name) for each in entries if not each.scheme]
    stacked = [
        place.targets[0] for place in dense if place and placement.tensors[place.targets[0]].dim() == 3
    ]
    experts = [name for name in map(owner_of, stacked) if stacks.holds_experts(name, placement.modules[name])]
    return Layers(
        {layer: name for layer, name in owners.items() if layer != name},
        embeddings,
        unlisted,
        placement.style(),
        list(dict.fromkeys(experts)),
        functools.partial(_misreading, model, config),
    )


def _misreading(model: Any, config: dict[str, Any], dialect: str, entries: Sequence[Entry]) -> str | None:
    """A reader that does not trust the model's own code gets transformers' class, if there is one."""
    models = [model]
    if not type(model).__module__.startswith("transformers."):
        with contextlib.suppress(CheckpointError):
            models.append(architecture.built_in(config))
    for each in models:
        placement = Placement(each, [entry.name for entry in entries])
        if dialect == CompressedTensors.name and (mistake := _with_compressed_tensors(placement, entries)):
            return mistake
        # It does not know ModelOpt, and stops only if packed codes arrive where it wants a dense weight.
        if dialect == ModelOpt.name and not any(e.scheme and e.name in placement.places for e in entries):
            return "fill the FP4 layers with random weights"
    return None


def _with_compressed_tensors(placement: Placement, entries: Sequence[Entry]) -> str | None:
    """transformers reads FP4 into a Linear, and MXFP4 into experts that it stacks. Anything else is lost."""
    for name in placement.missing():
        return f"fill {name} with random weights"
    for name, module in placement.modules.items():
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and CompressedTensors.name in patch["quantization_methods"]:
            return f"rebuild {name} and leave it empty"
    for entry in entries:
        if (place := placement.places.get(entry.name)) is None:
            continue
        target = place.targets[0]
        if not place.is_whole and entry.name.endswith(".weight"):
            if not (entry.scheme and placement.tensors[target].dim() == 3):
                return f"lose {target}, which it puts together from other tensors"
            if entry.scheme.format == "nvfp4":
                return "drop the experts' global scales"
        elif entry.scheme and not (
            placement.is_linear_weight(target) and placement.renames_alike(entry.name, "_packed")
        ):
            return f"fill {target} with random weights"
    return None
