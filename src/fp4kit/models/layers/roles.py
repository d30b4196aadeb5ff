"""Finds the layers that stay dense because of the part they play: heads, routers, towers and adapters."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from fp4kit.models.layers import linears, stacks
from fp4kit.models.structure import is_from_transformers, owner_of, without_peft_wrappers

TASK_HEADS = ("score", "classifier", "qa_outputs")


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


def vocabulary_of(model: Module) -> set[Module]:
    """Returns the layers with a row for each token: embeddings and output heads, but no task head.

    In a model that cannot say which embedding is its input, all of them count.
    """
    found: set[Any] = {
        module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"
    }
    owners = [module for module in model.modules() if hasattr(type(module), "get_input_embeddings")]
    for owner in owners:
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                found.add(getattr(owner, getter)())
    weights = {id(getattr(each, "weight", None)) for each in found}
    embeddings = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    return {each for each in found if isinstance(each, torch.nn.Linear)} | {
        each for each in embeddings if not owners or id(each.weight) in weights
    }


def adapters_of(model: Module) -> set[Module]:
    """Returns PEFT's own layers, which must stay trainable."""
    holders = [
        getattr(module, name, None)
        for module in model.modules()
        for name in ("prompt_encoder", *getattr(type(module), "adapter_layer_names", ()))
    ]
    return {
        layer for holder in holders if isinstance(holder, torch.nn.ModuleDict) for layer in holder.modules()
    }


# --- Routers. A small error there would send a token to other experts


def routers_of(modules: Mapping[str, Module]) -> set[Module]:
    """Returns the Linears that stand beside a layer's experts and give a score for each.

    Where experts cannot be recognised, as when a checkpoint's own code holds them, the usual names count.
    """
    routers = {
        layer
        for name, layer in modules.items()
        if linears.is_linear(layer) and _is_named_router(name, modules)
    }
    for name, module in modules.items():
        if name and (count := _expert_count(name, module)):
            routers.update(_routers_beside(module, modules[owner_of(name)], count))
    return routers


def _expert_count(name: str, module: Module) -> int | None:
    if stacks.holds_experts(name, module):
        return next(len(each) for each in module.parameters(recurse=False) if each.dim() == 3)
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict))
    return len(module._modules) if is_list and len(set(map(type, module.children()))) == 1 else None


def _routers_beside(experts: Module, block: Module, count: int) -> Iterator[Module]:
    branches = [
        list(filter(linears.is_linear, each.modules())) for each in block.children() if each is not experts
    ]
    scoring = [branch for branch in branches if count > 1 and _gives_scores(branch, count)]
    if scoring:
        # A shared expert has one score of its own.
        scoring += [branch for branch in branches if _gives_scores(branch, 1)]
    return (layer for branch in scoring for layer in branch)


def _gives_scores(branch: list[Module], count: int) -> bool:
    """Returns whether the Linears end in `count` outputs. Attention and MLPs end in their input's width."""
    widths = [linears.features(layer)[0] for layer in branch]
    return count in widths and (len(branch) == 1 or linears.features(branch[0])[1] not in widths)


def _is_named_router(name: str, modules: Mapping[str, Module]) -> bool:
    *_, parent, leaf = ("", *(name := without_peft_wrappers(name)).split("."))
    if leaf == "gate":
        return not any(hasattr(modules[owner_of(name)], partner) for partner in ("up", "up_proj"))
    return "router" in (parent, leaf) or leaf == "shared_expert_gate"


# --- Towers. They are a small part of a model, and other readers expect them dense


def towers_of(model: Module) -> set[Module]:
    """Returns the modules that turn images or sound into a language model's inputs.

    Those are its parts that hold a model which takes no tokens, and whatever is beside a nested text model.
    """
    found: set[Module] = set()
    for outer in filter(_takes_tokens, model.modules()):
        nested: list[Any] = list(filter(_takes_tokens, outer.children()))
        is_composite = any(type(each.config) is not type(outer.config) for each in nested)
        for part in outer.children():
            if not _holds_text_model(part) and (
                is_composite or any(map(is_from_transformers, part.modules()))
            ):
                found.update(part.modules())
    return found


def _holds_text_model(module: Module) -> bool:
    return any(map(_takes_tokens, module.modules()))


def _takes_tokens(module: Module) -> bool:
    arguments = inspect.signature(type(module).forward).parameters if is_from_transformers(module) else ()
    return "input_ids" in arguments or "inputs_embeds" in arguments
