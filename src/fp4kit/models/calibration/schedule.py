"""Takes a model's blocks in the order that they run, one on the GPU at a time. The model is not changed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from fp4kit.models import stacks
from fp4kit.models.calibration.batches import Batch
from fp4kit.models.calibration.block import Block, Calibrated, Sample
from fp4kit.models.calibration.relay import Relay, Runner
from fp4kit.models.recipe import Recipe
from fp4kit.models.selection import heads_of
from fp4kit.models.structure import weight_names


@dataclass
class Outcome:
    """By the identity of the original weight, so that tied layers share theirs."""

    calibrated: dict[int, Calibrated] = field(default_factory=dict)
    # Why a weight is not among those, if the data did reach its layer.
    obstacles: dict[int, str] = field(default_factory=dict)
    # In a calibrated stack, the experts that were rounded without data, and why.
    idle_experts: dict[int, dict[int, str]] = field(default_factory=dict)


def key_of(layer: Module) -> int:
    """A layer of experts goes by its first stack."""
    return id(getattr(layer, weight_names(layer)[0]))


def blocks_of(module: Module, layers: Mapping[Module, object]) -> Iterator[Module]:
    """The members of each outermost list that holds any of `layers`, and the layers outside those."""
    if module in layers:
        yield module
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    # A member that is all skipped still counts, so that it runs once, and on the GPU.
    kinds = {type(child) for child in module.children() if any(each in layers for each in child.modules())}
    for child in module.children():
        if is_list and type(child) in kinds and not isinstance(child, torch.nn.ModuleList):
            yield child
        elif type(child) in kinds:
            yield from blocks_of(child, layers)


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), contextlib.ExitStack() as stack:
            if torch.cuda.is_available():
                stack.enter_context(torch.autocast("cuda", enabled=False))
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _device_for(block: Module, device: torch.device | None) -> torch.device:
    home = next(block.parameters(), torch.empty(0, device="cpu")).device
    if device is None and home.type == "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device or home


def calibrate(
    model: Module,
    global_scales: Mapping[Any, float | None],
    recipe: Recipe,
    batches: list[Batch],
    device: torch.device | None,
    advance: Callable[[], None],
) -> Outcome:
    """`global_scales` has each layer to quantise, and `advance` is called after each.

    Every batch runs twice: through the original model, and through the layers quantised so far.
    """
    blocks = list(dict.fromkeys(blocks_of(model, global_scales)))
    relay, outcome = Relay(model, blocks, heads_of(model) - set(blocks)), Outcome()
    pairs = [(Runner(batch), Runner(batch)) for batch in batches]
    with _evaluating(model), stacks.within_torchs_limit(model):
        while relay.waiting:
            relay.advance(runner for pair in pairs for runner in pair if runner.call is None)
            if not (pairs := [pair for pair in pairs if pair[0].block is pair[1].block is not None]):
                break
            # Batches may take different ways, as those with and without images do.
            wanted = {original.block for original, _ in pairs}
            module = next(each for each in blocks if each in wanted)
            here = [pair for pair in pairs if pair[0].block is module]
            block = Block(module, recipe, _device_for(module, device))
            layers = {each: global_scales[each] for each in module.modules() if each in global_scales}
            _pass(block, layers, here, outcome, advance)
            del relay.waiting[module], block
    return outcome


def _pass(
    block: Block,
    global_scales: Mapping[Any, float | None],
    pairs: list[tuple[Any, Any]],
    outcome: Outcome,
    advance: Callable[[], None],
) -> None:
    samples = [Sample(original.call, quantised.call, original.batch.mask) for original, quantised in pairs]
    stages: list[list[Any]] = []
    for original, _ in pairs:
        original.finish(block.run_original(original.call, list(global_scales), stages))
    for stage in stages:
        for module in filter(stacks.is_stack, stage):
            both, outcome.idle_experts[key_of(module)] = block.quantize_experts(module, samples)
            outcome.calibrated |= both
        linears = itertools.filterfalse(stacks.is_stack, stage)
        if layers := [layer for layer in linears if key_of(layer) not in outcome.calibrated]:
            keys, moments = list(map(key_of, layers)), block.moments_of(layers[0], samples)
            if obstacle := moments.obstacle():
                outcome.obstacles |= dict.fromkeys(keys, obstacle)
            else:
                results = block.quantize(layers, moments, [global_scales[layer] for layer in layers])
                outcome.calibrated |= dict(zip(keys, results, strict=True))
        for _ in stage:
            advance()
    for _, quantised in pairs:
        quantised.finish(block.run_quantised(quantised.call))
