"""Chooses which of a model's layers to quantise, and records why the others stay dense."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from glob import has_magic

import torch
from torch.nn import Module

from fp4kit.checkpoints.errors import abbreviate
from fp4kit.checkpoints.readers import mixed_set_warning
from fp4kit.core.formats import DTYPES
from fp4kit.models import fused_sets, stacks
from fp4kit.models.recipe import Recipe
from fp4kit.models.structure import owner_of, tensors_of, ties, weight_of, without_peft_wrappers
from fp4kit.nn.experts import PROJECTIONS
from fp4kit.nn.state import FP4Module

TASK_HEADS = ("score", "classifier", "qa_outputs")


def by_reason(reasons: dict[str, str]) -> str:
    """Formats layers, grouped by their reasons, on one line."""
    layers: dict[str, list[str]] = {}
    for layer, reason in reasons.items():
        layers.setdefault(reason, []).append(layer or "the model itself")
    return "; ".join(f"{abbreviate(names, 8)} ({reason})" for reason, names in layers.items())


@dataclass(frozen=True)
class Selection:
    # The Linears, in groups that each share one global scale.
    groups: list[list[str]]
    # The modules that hold a layer's experts.
    experts: list[str]
    # The layers that cannot be quantised, each with the reason.
    refused: dict[str, str]
    # The globs in `skip` that match nothing, each with a suggestion or None.
    unmatched_globs: dict[str, str | None]
    # A warning that a fused set would be only partly in this format.
    mixed_sets: str | None

    @property
    def layers(self) -> list[str]:
        return [*(name for names in self.groups for name in names), *self.experts]

    def describe_refused(self) -> str:
        return by_reason(self.refused)

    def describe_unmatched(self, glob: str) -> str:
        hint = f"; did you mean {meant!r}?" if (meant := self.unmatched_globs[glob]) else ""
        return f"skip pattern {glob!r} matches no module's full name{hint}"

    def report(self, stacklevel: int) -> None:
        notes = list(map(self.describe_unmatched, self.unmatched_globs))
        if self.refused:
            notes.append(f"left unquantised: {self.describe_refused()}")
        elif not self.layers:
            notes.append("the model has no torch.nn.Linear left to quantise")
        for note in notes + ([self.mixed_sets] if self.mixed_sets else []):
            warnings.warn(f"fp4kit: {note}", stacklevel=stacklevel + 1)


def select(
    model: Module,
    recipe: Recipe,
    skip: Iterable[str],
    unsupported_reason: Callable[[str], str | None] = lambda layer: None,
) -> Selection:
    """Selects the layers to quantise. `unsupported_reason` may give a further reason to refuse a layer."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped, unmatched_globs = _skipped(modules, skip)
    spared = heads_of(model) | _adapters_of(model) | _gpt_oss_linears(model, recipe)
    tied = ties(tensors_of(model))
    chosen: dict[str, None] = {}
    experts: list[str] = []
    refused: dict[str, str] = {}
    for name, module in modules.items():
        if isinstance(module, FP4Module) or name in skipped or module in spared or _is_router(name, modules):
            continue
        if isinstance(module, torch.nn.Linear):
            if reason := _why_not_linear(module, recipe) or unsupported_reason(name):
                refused[name] = reason
            else:
                chosen[name] = None
        elif stacks.is_stack(module):
            if reason := _why_not_experts(name, module, recipe, tied) or unsupported_reason(name):
                refused[name] = reason
            else:
                experts.append(name)
        elif reason := _why_not_other(name, module):
            refused[name] = reason

    weights = {weight_of(name) for name in chosen}
    for name in list(chosen):
        if dense := [twin for twin in tied[weight_of(name)] if twin not in weights]:
            del chosen[name]
            refused[name] = f"tied to {dense[0]}, which stays dense"
    formats = {
        without_peft_wrappers(name): recipe.format
        if name in chosen
        else getattr(module.weight, "format", None)
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear)
    }
    groups = fused_sets.groups(chosen, modules, tied)
    return Selection(groups, experts, refused, unmatched_globs, mixed_set_warning(formats))


def _skipped(modules: dict[str, Module], skip: Iterable[str]) -> tuple[set[str], dict[str, str | None]]:
    """Returns the skipped modules, and the unmatched globs. Skipping a module skips everything in it."""
    globs = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"skip must hold globs on module names, got {skip!r}")
    matches = {glob: _matching(glob, modules) for glob in globs}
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


def heads_of(model: Module) -> set[Module]:
    heads = set()
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":
            heads.add(module)
        if callable(find := getattr(type(module), "get_output_embeddings", None)):
            heads |= {find(module), *(getattr(module, head, None) for head in TASK_HEADS)}
    # PEFT may have wrapped one.
    layers = (getattr(head, "base_layer", getattr(head, "original_module", head)) for head in heads)
    return {layer for layer in layers if isinstance(layer, torch.nn.Linear)}


def _adapters_of(model: Module) -> set[Module]:
    """Returns PEFT's own layers, which must stay trainable."""
    holders = [
        getattr(module, name, None)
        for module in model.modules()
        for name in ("prompt_encoder", *getattr(type(module), "adapter_layer_names", ()))
    ]
    return {
        layer for holder in holders if isinstance(holder, torch.nn.ModuleDict) for layer in holder.modules()
    }


def _gpt_oss_linears(model: Module, recipe: Recipe) -> set[Module]:
    """Returns gpt-oss's Linears if the format is MXFP4, because its dialect holds only FP4 experts."""
    if recipe.format == "mxfp4" and getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss":
        return {module for module in model.modules() if isinstance(module, torch.nn.Linear)}
    return set()


def _is_router(name: str, modules: dict[str, Module]) -> bool:
    """Returns whether the layer is an MoE router. A small error there would send a token to other experts."""
    *_, parent, leaf = ("", *(name := without_peft_wrappers(name)).split("."))
    if leaf == "gate":
        return not any(hasattr(modules[owner_of(name)], partner) for partner in ("up", "up_proj"))
    return "router" in (parent, leaf) or leaf == "shared_expert_gate"


def _why_not_linear(layer: torch.nn.Linear, recipe: Recipe) -> str | None:
    if type(layer) is not torch.nn.Linear:
        return f"{type(layer).__name__} is a subclass of Linear, and may use its weight in other ways"
    return _why_not_weight(layer.weight, layer.weight.shape[-1], recipe)


def _why_not_experts(name: str, module: Module, recipe: Recipe, tied: dict[str, list[str]]) -> str | None:
    if reason := stacks.unsupported_reason(module):
        return reason
    if name != without_peft_wrappers(name):
        return "a PEFT adapter adds to their weights"
    for projection in PROJECTIONS:
        weight, twins = getattr(module, projection), tied[f"{name}.{projection}".lstrip(".")]
        if len(twins) > 1:
            return f"{twins[0]} is tied to {twins[1]}"
        if reason := _why_not_weight(weight, stacks.to_nk_order(module, weight).shape[-1], recipe):
            return reason
    return None


def _why_not_weight(weight: torch.Tensor, k: int, recipe: Recipe) -> str | None:
    if type(weight) is not torch.nn.Parameter:
        return f"its weight is a {type(weight).__name__}, not a plain Parameter"
    if weight.dtype not in DTYPES:
        return f"its weight is {weight.dtype}"
    if not weight.numel():
        return "it is empty"
    multiple = recipe.act_quant.k_multiple(recipe.format)
    return f"K = {k} is not a multiple of {multiple}" if k % multiple else None


def _why_not_other(name: str, module: Module) -> str | None:
    """Returns why a layer that a user might expect to be quantised is not."""
    if type(module).__name__ == "Conv1D":
        return "Conv1D is not a Linear"
    if stacks.holds_experts(name, module):
        return f"{type(module).__name__} holds its experts in an unknown layout"
    return None
