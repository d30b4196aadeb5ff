"""Chooses which of a model's layers to quantise, and records why the others stay dense."""

from __future__ import annotations

import fnmatch
import logging
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from glob import has_magic
from typing import Any

import torch
from torch.nn import Module

from fp4kit.checkpoints.dialects import GptOss
from fp4kit.checkpoints.errors import abbreviate
from fp4kit.checkpoints.readers import mixed_set_warning
from fp4kit.core.formats import DTYPES
from fp4kit.models.layers import embeddings, fused_sets, linears, roles, stacks, to_nk_order
from fp4kit.models.layers.weight_uses import direct_users
from fp4kit.models.recipe import FP4Config, Recipe
from fp4kit.models.structure import owner_of, ties_of, weight_of, without_peft_wrappers
from fp4kit.nn.state import FP4Module


def by_reason(reasons: Mapping[str, str], separator: str = "; ") -> str:
    """Formats layers, grouped by their reasons."""
    layers: dict[str, list[str]] = {}
    for layer, reason in reasons.items():
        layers.setdefault(reason, []).append(layer or "the model itself")
    return separator.join(f"{abbreviate(names, 8)} ({reason})" for reason, names in layers.items())


@dataclass(frozen=True)
class Selection:
    # The Linears, in groups that each share one global scale.
    groups: list[list[str]]
    # The modules that hold a layer's experts.
    experts: list[str]
    # The embeddings and heads, in groups that are tied.
    vocabulary: list[list[str]]
    # The layers that stay dense, each with the reason: those that a user must be warned of, and the rest.
    refused: dict[str, str]
    spared: dict[str, str]
    # The globs in `skip` that match nothing, each with a suggestion or None.
    unmatched_globs: dict[str, str | None]
    # A warning that a fused set would be only partly in this format.
    mixed_sets: str | None

    @property
    def layers(self) -> list[str]:
        return [name for unit in self.units for name in unit]

    @property
    def units(self) -> list[list[str]]:
        """The layers, in the groups that must be quantised together."""
        return [*self.groups, *([name] for name in self.experts), *self.vocabulary]

    @property
    def left_dense(self) -> dict[str, str]:
        return self.refused | self.spared

    def describe_unmatched(self, glob: str) -> str:
        hint = f"; did you mean {meant!r}?" if (meant := self.unmatched_globs[glob]) else ""
        return f"skip pattern {glob!r} matches no module's full name{hint}"

    def report(self, stacklevel: int) -> None:
        """Warns of whatever may surprise, and logs the layers that stay dense by design."""
        if self.spared:
            logging.getLogger("fp4kit").info("left dense: %s", by_reason(self.spared))
        notes = list(map(self.describe_unmatched, self.unmatched_globs))
        if self.refused:
            notes.append(f"left unquantised: {by_reason(self.refused)}")
        elif not self.layers:
            notes.append("the model has no torch.nn.Linear left to quantise")
        for note in notes + ([self.mixed_sets] if self.mixed_sets else []):
            warnings.warn(f"fp4kit: {note}", stacklevel=stacklevel + 1)


def select(model: Module, config: FP4Config) -> Selection:
    """Selects the layers to quantise. It reads no weight, so it gives the same answer on the meta device."""
    recipe, modules = config._recipe, dict(model.named_modules(remove_duplicate=False))
    vocabulary = roles.vocabulary_of(model) if config.embeddings else set()
    skipped, unmatched_globs = _skipped(modules, config.skip)
    by_design = {
        layer: why
        for layer, why in _left_by_design(model, modules, recipe).items()
        if layer not in vocabulary
    }
    in_towers = set() if config.towers else roles.towers_of(model)
    tied, users = ties_of(model), direct_users(modules)
    chosen: dict[str, None] = {}
    experts: list[str] = []
    refused: dict[str, str] = {}
    spared: dict[str, str] = {}
    for name, module in modules.items():
        is_linear = linears.is_linear(module) or module in vocabulary
        own = config._recipe_for(module in vocabulary)
        if isinstance(module, FP4Module) or not (is_linear or stacks.holds_experts(name, module)):
            continue
        if name in skipped or module in by_design:
            spared[name] = by_design.get(module, "it is skipped")
        elif module in in_towers:
            refused[name] = "part of a vision or audio tower, which towers=True or --towers includes"
        elif reason := (
            _why_not_weight(module, module.weight, own) or why_not_packed(module, users)
            if is_linear
            else _why_not_experts(name, module, recipe, tied)
        ):
            refused[name] = reason
        elif is_linear:
            chosen[name] = None
        else:
            experts.append(name)

    # Tied layers must both be in the vocabulary, or both outside it.
    kinds = {weight_of(name): modules[name] in vocabulary for name in chosen}
    for name in list(chosen):
        if dense := [twin for twin in tied[weight_of(name)] if kinds.get(twin) != kinds[weight_of(name)]]:
            del chosen[name]
            refused[name] = f"tied to {dense[0]}, which stays dense"
    formats = {
        without_peft_wrappers(name): recipe.format
        if name in chosen
        else getattr(module.weight, "format", None)
        for name, module in modules.items()
        if linears.is_linear(module)
    }
    groups = fused_sets.groups([name for name in chosen if modules[name] not in vocabulary], modules, tied)
    by_weight = {
        tied[weight][0]: list(map(owner_of, tied[weight]))
        for weight in map(weight_of, chosen)
        if kinds[weight]
    }
    if config.embeddings and not vocabulary:
        raise ValueError(
            f"the {type(model).__name__} has no embedding or head, got embeddings={config.embeddings!r}"
        )
    return Selection(
        groups,
        experts,
        list(by_weight.values()),
        refused,
        spared,
        unmatched_globs,
        mixed_set_warning(formats),
    )


def _skipped(modules: dict[str, Module], skip: Iterable[str]) -> tuple[set[str], dict[str, str | None]]:
    """Returns the skipped modules, and the unmatched globs. Skipping a module skips everything in it."""
    matches = {glob: _matching(glob, modules) for glob in skip}
    skipped: set[str] = set().union(*matches.values())
    # Parents come before their children.
    for name in modules:
        if owner_of(name) in skipped:
            skipped.add(name)
    return skipped, {glob: _suggest_glob(glob, modules) for glob, names in matches.items() if not names}


def _suggest_glob(glob: str, modules: dict[str, Module]) -> str | None:
    """Suggests a glob that would match, for users of libraries that match a name's ending or any part."""
    return next((each for each in (f"*.{glob}", f"*{glob}*") if _matching(each, modules)), None)


def _matching(glob: str, modules: dict[str, Module]) -> set[str]:
    """Returns the names that match. A plain name is looked up, as `skip` may list every layer."""
    if not has_magic(glob):
        return {glob} & modules.keys()
    return {name for name in modules if fnmatch.fnmatchcase(name, glob)}


def _left_by_design(model: Module, modules: dict[str, Module], recipe: Recipe) -> dict[Module, str]:
    """Returns the layers that nobody expects to be quantised, each with the reason."""
    is_gpt_oss = getattr(getattr(model, "config", None), "model_type", None) == GptOss.model_type
    others = filter(linears.is_linear, modules.values()) if is_gpt_oss and recipe.format == "mxfp4" else ()
    return {
        **dict.fromkeys(others, "gpt-oss's dialect has FP4 only in the experts"),
        **dict.fromkeys(roles.routers_of(modules), "it routes tokens to experts"),
        **dict.fromkeys(roles.adapters_of(model), "it is a PEFT adapter"),
        **dict.fromkeys(roles.heads_of(model), "it is an output head"),
    }


def why_not_packed(layer: Any, users: Mapping[Module, str]) -> str | None:
    """Returns why the layer cannot hold a packed weight. `users` is from `direct_users`."""
    if layer in users:
        return f"{users[layer]} computes with its weight directly"
    is_linear = linears.is_linear(layer)
    if (linears.fp4_class if is_linear else embeddings.packed_class)(layer):
        return None
    return (
        f"{type(layer).__name__} does more with its weight than {'a Linear' if is_linear else 'look up rows'}"
    )


def _why_not_experts(name: str, module: Module, recipe: Recipe, tied: dict[str, list[str]]) -> str | None:
    if not stacks.is_stack(module):
        return f"{type(module).__name__} holds its experts in an unknown layout"
    if reason := stacks.unsupported_reason(module):
        return reason
    if name != without_peft_wrappers(name):
        return "a PEFT adapter adds to their weights"
    for projection in stacks.projections(module):
        if len(twins := tied[f"{name}.{projection}".lstrip(".")]) > 1:
            return f"{twins[0]} is tied to {twins[1]}"
        if reason := _why_not_weight(module, getattr(module, projection), recipe):
            return reason
    return None


def _why_not_weight(layer: Module, weight: torch.Tensor, recipe: Recipe) -> str | None:
    if type(weight) is not torch.nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}"
    if not weight.numel():
        return "it is empty"
    k, multiple = to_nk_order(layer, weight).shape[-1], recipe.act_quant.k_multiple(recipe.format)
    return f"K = {k} is not a multiple of {multiple}" if k % multiple else None
