"""Calibrates a model block by block, and each block layer by layer, in the order that they run.

One block is on the GPU at a time. The work is done on copies of the weights, so the model is not changed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fp4kit import reference
from fp4kit.core.formats import FORMATS
from fp4kit.models import linears, stacks
from fp4kit.models.calibration import experts, gptq
from fp4kit.models.calibration.batches import Batch
from fp4kit.models.calibration.capture import (
    BatchState,
    Call,
    InputCapture,
    Result,
    StopForward,
    copy_to,
    replacing_forward,
    tensors_in,
)
from fp4kit.models.calibration.gptq import Hessian, gemm_input
from fp4kit.models.layers import to_nk_order, weight_names
from fp4kit.models.recipe import Recipe
from fp4kit.models.roles import heads_of
from fp4kit.nn.experts import presorted_choices
from fp4kit.tensor import FP4Tensor

# --- One block


class Calibrated(NamedTuple):
    """A layer's quantised weight and input scale, on the CPU."""

    weight: Tensor
    input_scale: Tensor | None


class Sample(NamedTuple):
    """One batch's arguments to a block, in the original model and in the quantised one."""

    original: Call
    quantised: Call
    mask: Tensor | None


InputHook = Callable[[Any, Tensor], Tensor | None]


class Block:
    """A block that can run with its original weights, or with the layers quantised so far."""

    def __init__(self, module: Module, recipe: Recipe, device: torch.device) -> None:
        self._module, self._recipe, self._device = module, recipe, device
        self._act_quant = recipe.act_quant
        # Many CPUs have no fast 16-bit GEMM.
        self._dtype = torch.float32 if device.type == "cpu" else None
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._original = {name: self._to_device(tensor.detach()) for name, tensor in tensors.items()}
        self._quantised = dict(self._original)
        self._input_scales: dict[Module, Tensor | None] = {}

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _run(self, tensors: dict[str, Tensor], call: Call, hooks: Mapping[Module, InputHook]) -> Result:
        args, kwargs = call.fresh(self._device, self._dtype)
        with contextlib.ExitStack() as stack:
            for layer, hook_fn in hooks.items():
                hook = functools.partial(_hook, hook_fn)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return Result.of(torch.func.functional_call(self._module, tensors, args, kwargs), kwargs)

    def run_original(self, call: Call, layers: Sequence[Module], stages: list[list[Module]]) -> Result:
        """Runs the original block, and appends `layers` to `stages` in run order, grouped by shared input."""
        last: Tensor | None = None

        def note(layer: Module, x: Tensor) -> None:
            nonlocal last
            if not any(layer in stage for stage in stages):
                if x is not last:
                    stages.append([])
                stages[-1].append(layer)
                last = x

        return self._run(self._original, call, dict.fromkeys(layers, note))

    def run_quantised(self, call: Call, hooks: Mapping[Module, InputHook] | None = None) -> Result:
        rounding = dict.fromkeys(self._input_scales if self._act_quant.format else (), self._rounded)
        return self._run(self._quantised, call, {**rounding, **(hooks or {})})

    def _rounded(self, layer: Module, x: Tensor) -> Tensor:
        rows = gemm_input(x.reshape(-1, x.shape[-1]), self._act_quant, self._input_scales[layer])
        return reference.rotate(rows, self._recipe.rotation).to(x.dtype).view(x.shape)

    def hessian_of(self, layer: Any, samples: Sequence[Sample]) -> Hessian:
        hessian = Hessian(linears.features(layer)[1], self._act_quant, self._device)
        for original, quantised, mask in samples:
            x = _input_of(layer, functools.partial(self.run_quantised, quantised))
            if x is None:
                continue
            x0 = _input_of(layer, functools.partial(self._run, self._original, original))
            # An expert gets some of the tokens, and not the same ones in both models.
            tokens = tensors_in((original.args, original.kwargs))[0].shape[:-1].numel()
            is_paired = x0 is not None and x0.shape == x.shape and x.shape[:-1].numel() == tokens
            hessian.add(
                _unpadded_rows(x, mask), _unpadded_rows(x0, mask) if x0 is not None and is_paired else None
            )
        return hessian

    def quantize(
        self, layers: Sequence[Any], hessian: Hessian, global_scales: Sequence[float | None]
    ) -> list[Calibrated]:
        """Quantises layers that share an input, as one matrix."""
        recipe, heights = self._recipe, [linears.features(layer)[0] for layer in layers]
        names = [self._names[id(layer.weight)] for layer in layers]
        dense = [to_nk_order(layer, self._original[name]) for layer, name in zip(layers, names, strict=True)]
        weight = reference.rotate(torch.cat(dense).float(), recipe.rotation)
        per_layer = weight.new_tensor([scale or 1.0 for scale in global_scales])
        per_row = torch.cat([scale.expand(n) for scale, n in zip(per_layer, heights, strict=True)])
        format, rule = FORMATS[recipe.format], recipe.scale_rule
        codes, scales = gptq.quantize(weight, *hessian.finish(weight), format, rule, per_row)
        input_scale = hessian.input_scale() if recipe.activations == "nvfp4" else None

        results = []
        for index, parts in enumerate(zip(codes.split(heights), scales.split(heights), strict=True)):
            layer, scale = layers[index], global_scales[index]
            packed = FP4Tensor.from_packed(
                *parts, recipe.format, global_scale=scale, rotation=recipe.rotation, dtype=layer.weight.dtype
            )
            self._quantised[names[index]] = to_nk_order(layer, packed.dequantize(self._dtype))
            self._input_scales[layer] = input_scale
            results.append(Calibrated(packed.to("cpu", copy=True), copy_to(input_scale, torch.device("cpu"))))
        return results

    def quantize_experts(
        self, module: Any, samples: Sequence[Sample]
    ) -> tuple[dict[int, Calibrated], dict[int, str]]:
        """Returns both quantised stacks, keyed by the dense ones' ids, and the experts that had no data."""
        if not (batches := [each for sample in samples for each in self._tokens_at(module, sample)]):
            return {}, {}
        names = {leaf: self._names[id(each)] for leaf, each in module.named_parameters()}
        tensors = {leaf: self._original[name] for leaf, name in names.items()}
        tokens = experts.Tokens(*map(torch.cat, zip(*batches, strict=True)))
        weights, scales, failures = experts.quantize(module, tensors, tokens, self._recipe)
        results = {}
        for leaf, packed, scale in zip(stacks.projections(module), weights, scales, strict=True):
            values = to_nk_order(module, packed.dequantize(self._dtype))
            self._quantised[names[leaf]] = values.contiguous()
            results[id(getattr(module, leaf))] = Calibrated(
                packed.to("cpu"), copy_to(scale, torch.device("cpu"))
            )
        return results, failures

    def _tokens_at(self, module: Module, sample: Sample) -> Iterator[experts.Tokens]:
        """Yields the batch's tokens at the experts, without padding, if the batch reaches them."""

        def stop(*args: Tensor, **kwargs: Tensor) -> None:
            raise StopForward(*args, *kwargs.values())

        seen = []
        for run in (
            functools.partial(self.run_quantised, sample.quantised),
            functools.partial(self._run, self._original, sample.original, {}),
        ):
            try:
                with replacing_forward(module, stop):
                    run()
            except StopForward as reached:
                seen.append(_routed_rows(module, reached.args, sample.mask))
        if len(seen) == 2:
            (x, chosen), (x0, chosen0) = seen
            if x0.shape == x.shape and stacks.is_presorted(module):
                # The original's row is zero if it sent that token elsewhere.
                x0 = x0.where(chosen0 >= 0, x)
            is_used = (chosen >= 0).any(1)
            yield experts.Tokens(x[is_used], (x0 if x0.shape == x.shape else x)[is_used], chosen[is_used])


def _routed_rows(module: Any, inputs: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
    """Returns the rows that an experts module gets and each row's experts, without the padding."""
    if stacks.is_presorted(module):
        count = len(module.down_proj)
        inputs = inputs[0], presorted_choices(inputs[0], count)
        mask = None if mask is None else mask.flatten().repeat(count)
    return [_unpadded_rows(each, mask) for each in inputs[:2]]


def _hook(hook_fn: InputHook, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    changed = hook_fn(layer, (*args, *kwargs.values())[0])
    return None if changed is None else ((changed,), {})


def _input_of(layer: Module, run: Callable[[Mapping[Module, InputHook]], Result]) -> Tensor | None:
    def stop(layer: Module, x: Tensor) -> None:
        raise StopForward(x)

    try:
        run({layer: stop})
    except StopForward as reached:
        return reached.args[0]
    return None


def _unpadded_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Flattens x to rows, and drops the padding if the rows are the batch's tokens."""
    rows = x.reshape(-1, x.shape[-1])
    if mask is None or x.shape[:-1] not in (mask.shape, (mask.numel(),)):
        return rows
    return rows[mask.flatten().to(rows.device)]


# --- The whole model


@dataclass
class Outcome:
    """The results of calibration, keyed by the id of the original weight so that tied layers share them."""

    calibrated: dict[int, Calibrated] = field(default_factory=dict)
    # Why a weight was not calibrated, although data reached its layer.
    failures: dict[int, str] = field(default_factory=dict)
    # In a calibrated stack, the experts that were rounded without data, and why.
    idle_experts: dict[int, dict[int, str]] = field(default_factory=dict)


def key_of(layer: Module) -> int:
    """Returns the id of the layer's weight, or of an experts module's first stack."""
    return id(getattr(layer, weight_names(layer)[0]))


def blocks_of(module: Module, layers: Mapping[Module, object]) -> Iterator[Module]:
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
    """Calibrates each layer in `global_scales`, and calls `advance` after each.

    Every batch runs twice: through the original model, and through the layers quantised so far.
    """
    blocks = list(dict.fromkeys(blocks_of(model, global_scales)))
    capture, outcome = InputCapture(model, blocks, heads_of(model) - set(blocks)), Outcome()
    pairs = [(BatchState(batch), BatchState(batch)) for batch in batches]
    with _evaluating(model), stacks.within_grouped_mm_limit(model):
        while capture.waiting:
            capture.advance(state for pair in pairs for state in pair if state.call is None)
            if not (pairs := [pair for pair in pairs if pair[0].block is pair[1].block is not None]):
                break
            # Batches may take different paths, as those with and without images do.
            wanted = {original.block for original, _ in pairs}
            module = next(each for each in blocks if each in wanted)
            here = [pair for pair in pairs if pair[0].block is module]
            block = Block(module, recipe, _device_for(module, device))
            layers = {each: global_scales[each] for each in module.modules() if each in global_scales}
            _calibrate_block(block, layers, here, outcome, advance)
            del capture.waiting[module], block
    return outcome


def _calibrate_block(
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
        waiting = [
            layer for layer in filter(linears.is_linear, stage) if key_of(layer) not in outcome.calibrated
        ]
        for layer in itertools.filterfalse(linears.is_plain, waiting):
            outcome.failures[key_of(layer)] = "its own forward may change its input"
        if layers := list(filter(linears.is_plain, waiting)):
            keys, hessian = list(map(key_of, layers)), block.hessian_of(layers[0], samples)
            if failure := hessian.failure():
                outcome.failures |= dict.fromkeys(keys, failure)
            else:
                results = block.quantize(layers, hessian, [global_scales[layer] for layer in layers])
                outcome.calibrated |= dict(zip(keys, results, strict=True))
        for _ in stage:
            advance()
    for _, quantised in pairs:
        quantised.finish(block.run_quantised(quantised.call))
