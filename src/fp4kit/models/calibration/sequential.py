"""Calibrates a model block by block, and each block layer by layer, in the order that they run.

One block is on the GPU at a time. The work is done on copies of the weights, so the model is not changed.
A result that the workspace already has is used as it is, which is how an interrupted run resumes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp4kit.models.calibration.batches import Batch
from fp4kit.models.calibration.block import Block, Calibrated, InputHook, Sample
from fp4kit.models.calibration.capture import BatchState, InputCapture
from fp4kit.models.calibration.workspace import Workspace
from fp4kit.models.layers import linears, stacks, weight_names
from fp4kit.models.layers.roles import heads_of
from fp4kit.models.recipe import Recipe, Target


def blocks_of(module: Module, layers: Container[Module]) -> Iterator[Module]:
    """Yields the members of each outermost list that holds any of `layers`, and the layers outside lists."""
    if module in layers:
        yield module
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    # A block whose layers are all skipped still counts, so that it runs only once, and on the GPU.
    kinds = {type(child) for child in module.children() if any(each in layers for each in child.modules())}
    for child in module.children():
        if is_list and type(child) in kinds and not isinstance(child, torch.nn.ModuleList):
            yield child
        elif type(child) in kinds:
            yield from blocks_of(child, layers)


@contextlib.contextmanager
def evaluating(model: Module, workspace: Workspace) -> Iterator[None]:
    """Readies the model to run as for inference, within the block."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), contextlib.ExitStack() as stack:
            stack.enter_context(workspace.running())
            stack.enter_context(stacks.within_grouped_mm_limit(model))
            if torch.cuda.is_available():
                stack.enter_context(torch.autocast("cuda", enabled=False))
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class Calibration:
    """One pass of GPTQ over the layers in `targets`. Layers that are tied share a result.

    Args:
        title: describes the pass, and keeps its results apart from another's.
    """

    def __init__(
        self, model: Module, targets: Mapping[Any, Target], workspace: Workspace, title: str
    ) -> None:
        self._model, self._workspace, self._title = model, workspace, title
        names = {id(weight): name for name, weight in model.named_parameters()}
        self._keys = {
            layer: f"{title} {names[id(getattr(layer, weight_names(layer)[0]))]}" for layer in targets
        }
        self._targets = {
            layer: each for layer, each in targets.items() if not isinstance(layer, torch.nn.Embedding)
        }
        self._embedded = {self._keys[layer] for layer in targets.keys() - self._targets.keys()}
        self._done: set[str] = set()
        self._failures: dict[str, str] = {}
        self.idle_experts: dict[Module, dict[int, str]] = {}

    def result(self, layer: Module) -> Calibrated | None:
        key = self._keys[layer]
        return Calibrated(*self._workspace.get(key)) if key in self._done else None

    def failure(self, layer: Module) -> str | None:
        """Returns why a layer that GPTQ is for has no result."""
        if layer not in self._targets or self._keys[layer] in self._done:
            return None
        return self._failures.get(self._keys[layer], "no token reached it")

    def discard(self) -> None:
        while self._done:
            self._workspace.discard(self._done.pop())

    def run(self, batches: Sequence[Batch]) -> None:
        """Runs every batch twice: through the original model, and through the layers quantised so far."""
        model, workspace = self._model, self._workspace
        blocks, heads = list(dict.fromkeys(blocks_of(model, self._targets))), heads_of(model)
        capture = InputCapture(model, blocks, heads - set(blocks))
        pairs = [(BatchState(batch), BatchState(batch)) for batch in batches]
        with evaluating(model, workspace), workspace.progress(self._title, len(self._targets)) as advance:
            while capture.waiting:
                capture.advance(state for pair in pairs for state in pair if state.call is None)
                if not (pairs := [pair for pair in pairs if pair[0].block is pair[1].block is not None]):
                    break
                # Batches may take different paths, as those with and without images do.
                wanted = {original.block for original, _ in pairs}
                module = next(each for each in blocks if each in wanted)
                here = [pair for pair in pairs if pair[0].block is module]
                if module in heads:
                    self._calibrate_head(module, here)
                    pairs = [pair for pair in pairs if pair[0].block is not module]
                    advance()
                else:
                    self._calibrate_block(module, here, advance)
                del capture.waiting[module]

    def _calibrate_head(self, head: Module, pairs: list[tuple[Any, Any]]) -> None:
        """Computes no logits. A tied head corrects no earlier error, which would move the embedding."""
        corrects = self._keys[head] not in self._embedded
        samples = [
            Sample(each.call if corrects else None, other.call, each.batch.mask) for each, other in pairs
        ]
        self._calibrate_stage(Block(head, self._workspace), [head], samples)

    def _calibrate_block(
        self, module: Module, pairs: list[tuple[Any, Any]], advance: Callable[[], None]
    ) -> None:
        block = Block(module, self._workspace)
        layers = [each for each in module.modules() if each in self._targets]
        samples = [
            Sample(original.call, quantised.call, original.batch.mask) for original, quantised in pairs
        ]
        stages: list[list[Any]] = []
        for original, _ in pairs:
            original.finish(block.run_original(original.call, dict.fromkeys(layers, _noting(stages))))
        for stage in stages:
            for layer, result in self._calibrate_stage(block, stage, samples).items():
                block.use(layer, self._targets[layer].recipe, result)
            for _ in stage:
                advance()
        for _, quantised in pairs:
            quantised.finish(block.run_quantised(quantised.call))

    def _calibrate_stage(
        self, block: Block, stage: list[Any], samples: Sequence[Sample]
    ) -> dict[Any, Calibrated]:
        """Calibrates layers that share an input. The Linears that also share a recipe are one problem."""
        problems: dict[object, list[Any]] = {}
        for layer in (each for each in stage if self._keys[each] not in self._done):
            if stacks.is_stack(layer) or linears.is_plain(layer):
                problems.setdefault(
                    layer if stacks.is_stack(layer) else self._targets[layer].recipe, []
                ).append(layer)
            else:
                self._failures[self._keys[layer]] = "its own forward may change its input"
        results = {}
        for layers in problems.values():
            keys = [self._keys[layer] for layer in layers]
            if not all(map(self._workspace.has, keys)) and (failure := self._solve(block, layers, samples)):
                self._failures |= dict.fromkeys(keys, failure)
                continue
            self._done.update(keys)
            for layer, key in zip(layers, keys, strict=True):
                results[layer] = Calibrated(*self._workspace.get(key))
                self.idle_experts[layer] = results[layer].idle_experts
        return results

    def _solve(self, block: Block, layers: list[Any], samples: Sequence[Sample]) -> str | None:
        """Puts the layers' results into the workspace, or returns why there are none."""
        recipe: Recipe = self._targets[layers[0]].recipe
        if stacks.is_stack(layers[0]):
            if (both := block.quantize_experts(layers[0], recipe, samples)) is None:
                return "no token reached it"
            results = [both]
        elif failure := (hessian := block.hessian_of(layers[0], recipe, samples)).failure():
            return failure
        else:
            results = list(block.quantize({layer: self._targets[layer] for layer in layers}, hessian))
        for layer, result in zip(layers, results, strict=True):
            self._workspace.put(self._keys[layer], tuple(result))
        return None


def _noting(stages: list[list[Module]]) -> InputHook:
    """Returns a hook that appends layers to `stages` in the order that they run, grouped by shared input."""
    last: Tensor | None = None

    def note(layer: Module, x: Tensor) -> None:
        nonlocal last
        if not any(layer in stage for stage in stages):
            if x is not last:
                stages.append([])
            stages[-1].append(layer)
            last = x

    return note
