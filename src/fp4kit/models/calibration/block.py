"""Quantises one block's layers in the order that they run, on copies of its weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fp4kit import reference
from fp4kit.core.formats import FORMATS
from fp4kit.models import stacks
from fp4kit.models.calibration import experts, gptq
from fp4kit.models.calibration.moments import Moments, as_multiplied
from fp4kit.models.calibration.relay import Call, Reached, Result, moved, replacing_forward, tensors_in
from fp4kit.models.recipe import Recipe
from fp4kit.nn.experts import PROJECTIONS
from fp4kit.tensor import FP4Tensor


class Calibrated(NamedTuple):
    """A layer's new parts, on the CPU."""

    weight: Tensor
    input_scale: Tensor | None


class Sample(NamedTuple):
    """One batch at this block."""

    original: Call
    quantised: Call
    mask: Tensor | None


Watcher = Callable[[Any, Tensor], Tensor | None]


class Block:
    def __init__(self, module: Module, recipe: Recipe, device: torch.device) -> None:
        self._module, self._recipe, self._device = module, recipe, device
        self._act_quant = recipe.act_quant
        # Many CPUs have no fast 16-bit product.
        self._dtype = torch.float32 if device.type == "cpu" else None
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._names = {id(tensor): name for name, tensor in tensors.items()}
        self._original = {name: self._at_hand(tensor.detach()) for name, tensor in tensors.items()}
        self._quantised = dict(self._original)
        self._input_scales: dict[Module, Tensor | None] = {}

    def _at_hand(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _run(self, tensors: dict[str, Tensor], call: Call, watchers: Mapping[Module, Watcher]) -> Result:
        args, kwargs = call.fresh(self._device, self._dtype)
        with contextlib.ExitStack() as stack:
            for layer, watcher in watchers.items():
                hook = functools.partial(_hook, watcher)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return Result.of(torch.func.functional_call(self._module, tensors, args, kwargs), kwargs)

    def run_original(self, call: Call, layers: Sequence[Module], stages: list[list[Module]]) -> Result:
        """Also adds to `stages` those of `layers` that run: in order, and together if they share an input."""
        last: Tensor | None = None

        def note(layer: Module, x: Tensor) -> None:
            nonlocal last
            if not any(layer in stage for stage in stages):
                if x is not last:
                    stages.append([])
                stages[-1].append(layer)
                last = x

        return self._run(self._original, call, dict.fromkeys(layers, note))

    def run_quantised(self, call: Call, watchers: Mapping[Module, Watcher] | None = None) -> Result:
        rounding = dict.fromkeys(self._input_scales if self._recipe.activations else (), self._rounded)
        return self._run(self._quantised, call, {**rounding, **(watchers or {})})

    def _rounded(self, layer: Module, x: Tensor) -> Tensor:
        rows = as_multiplied(x.reshape(-1, x.shape[-1]), self._act_quant, self._input_scales[layer])
        return reference.rotate(rows, self._recipe.rotation).to(x.dtype).view(x.shape)

    def moments_of(self, layer: Any, samples: Sequence[Sample]) -> Moments:
        moments = Moments(layer.weight.shape[1], self._act_quant, self._device)
        for original, quantised, mask in samples:
            x = _input_of(layer, functools.partial(self.run_quantised, quantised))
            if x is None:
                continue
            x0 = _input_of(layer, functools.partial(self._run, self._original, original))
            # An expert gets some of the tokens, and not the same ones in both models.
            tokens = tensors_in((original.args, original.kwargs))[0].shape[:-1].numel()
            is_paired = x0 is not None and x0.shape == x.shape and x.shape[:-1].numel() == tokens
            moments.add(_real_rows(x, mask), _real_rows(x0, mask) if x0 is not None and is_paired else None)
        return moments

    def quantize(
        self, layers: Sequence[Any], moments: Moments, global_scales: Sequence[float | None]
    ) -> list[Calibrated]:
        """Layers with one input are solved as one matrix."""
        recipe, heights = self._recipe, [len(layer.weight) for layer in layers]
        names = [self._names[id(layer.weight)] for layer in layers]
        weight = reference.rotate(
            torch.cat([self._original[name] for name in names]).float(), recipe.rotation
        )
        per_layer = weight.new_tensor([scale or 1.0 for scale in global_scales])
        per_row = torch.cat([scale.expand(n) for scale, n in zip(per_layer, heights, strict=True)])
        format, rule = FORMATS[recipe.format], recipe.scale_rule
        codes, scales = gptq.quantize(weight, *moments.problem_for(weight), format, rule, per_row)
        input_scale = moments.input_scale() if recipe.activations == "nvfp4" else None

        results = []
        for index, parts in enumerate(zip(codes.split(heights), scales.split(heights), strict=True)):
            layer, scale = layers[index], global_scales[index]
            packed = FP4Tensor.from_packed(
                *parts, recipe.format, global_scale=scale, rotation=recipe.rotation, dtype=layer.weight.dtype
            )
            self._quantised[names[index]] = packed.dequantize(self._dtype)
            self._input_scales[layer] = input_scale
            results.append(Calibrated(packed.to("cpu", copy=True), moved(input_scale, torch.device("cpu"))))
        return results

    def quantize_experts(
        self, module: Any, samples: Sequence[Sample]
    ) -> tuple[dict[int, Calibrated], dict[int, str]]:
        """Both stacks, by the identity of the dense ones, and the experts that had no data."""
        if not (batches := [each for sample in samples for each in self._tokens_at(module, sample)]):
            return {}, {}
        names = {leaf: self._names[id(each)] for leaf, each in module.named_parameters()}
        tensors = {leaf: self._original[name] for leaf, name in names.items()}
        tokens = experts.Tokens(*map(torch.cat, zip(*batches, strict=True)))
        weights, scales, obstacles = experts.quantize(module, tensors, tokens, self._recipe)
        results = {}
        for leaf, packed, scale in zip(PROJECTIONS, weights, scales, strict=True):
            values = stacks.matrices(module, packed.dequantize(self._dtype))
            self._quantised[names[leaf]] = values.contiguous()
            results[id(getattr(module, leaf))] = Calibrated(
                packed.to("cpu"), moved(scale, torch.device("cpu"))
            )
        return results, obstacles

    def _tokens_at(self, module: Module, sample: Sample) -> Iterator[experts.Tokens]:
        """Those of the batch, if it gets there, without its padding."""

        def stop(*args: Tensor, **kwargs: Tensor) -> None:
            raise Reached(*args, *kwargs.values())

        seen = []
        for run in (
            functools.partial(self.run_quantised, sample.quantised),
            functools.partial(self._run, self._original, sample.original, {}),
        ):
            try:
                with replacing_forward(module, stop):
                    run()
            except Reached as reached:
                seen.append([_real_rows(each, sample.mask) for each in reached.args[:2]])
        if len(seen) == 2:
            (x, chosen), (x0, _) = seen
            yield experts.Tokens(x, x0 if x0.shape == x.shape else x, chosen)


def _hook(watcher: Watcher, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    changed = watcher(layer, (*args, *kwargs.values())[0])
    return None if changed is None else ((changed,), {})


def _input_of(layer: Module, run: Callable[[Mapping[Module, Watcher]], Result]) -> Tensor | None:
    def stop(layer: Module, x: Tensor) -> None:
        raise Reached(x)

    try:
        run({layer: stop})
    except Reached as reached:
        return reached.args[0]
    return None


def _real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Without the padding, if the rows are the batch's tokens."""
    rows = x.reshape(-1, x.shape[-1])
    if mask is None or x.shape[:-1] not in (mask.shape, (mask.numel(),)):
        return rows
    return rows[mask.flatten().to(rows.device)]
