"""`Block`: a copy of one block's weights on the working device, both original and as quantised so far."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fp4kit import reference
from fp4kit.core.activations import ActQuant
from fp4kit.models.calibration import experts, gptq
from fp4kit.models.calibration.capture import Call, Result, StopForward, replacing_forward, tensors_in
from fp4kit.models.calibration.gptq import Hessian, gemm_input
from fp4kit.models.calibration.workspace import Workspace
from fp4kit.models.layers import linears, stacks, to_nk_order, weight_names
from fp4kit.models.recipe import Recipe, Target
from fp4kit.nn.experts import presorted_choices
from fp4kit.tensor import from_parts


class Calibrated(NamedTuple):
    """A layer's quantised weights and their input scales, on the CPU."""

    weights: Sequence[Any]
    input_scales: Sequence[Tensor | None]
    # The experts that were rounded without data, and why.
    idle_experts: dict[int, str]


class Sample(NamedTuple):
    """One batch's arguments to a block, in the original model and in the quantised one."""

    # None if the error of earlier layers is not to be corrected.
    original: Call | None
    quantised: Call
    mask: Tensor | None


InputHook = Callable[[Any, Tensor], Tensor | None]


class Block:
    def __init__(self, module: Module, workspace: Workspace) -> None:
        workspace.make_room()
        self._module, self._device = module, workspace.device_for(module)
        # Many CPUs have no fast 16-bit GEMM.
        self._dtype = torch.float32 if self._device.type == "cpu" else None
        tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._original = {
            name: self._to_device(workspace.read(each).detach()) for name, each in tensors.items()
        }
        self._quantised = dict(self._original)
        names = {id(tensor): name for name, tensor in tensors.items()}
        # For each layer, the block's name for each of its parameters.
        self._names = {
            layer: {leaf: names[id(each)] for leaf, each in layer.named_parameters()}
            for layer in module.modules()
        }
        self._act_quants: dict[Module, tuple[ActQuant, Tensor | None]] = {}

    def _to_device(self, tensor: Tensor) -> Tensor:
        dtype = self._dtype if tensor.is_floating_point() else None
        # Autograd cannot save a tensor that was made in inference mode.
        return tensor.to(self._device, dtype, copy=tensor.is_inference())

    # Running

    def _run(self, tensors: dict[str, Tensor], call: Call, hooks: Mapping[Module, InputHook]) -> Result:
        args, kwargs = call.fresh(self._device, self._dtype)
        with contextlib.ExitStack() as stack:
            for layer, hook_fn in hooks.items():
                hook = functools.partial(_hook, hook_fn)
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return Result.of(torch.func.functional_call(self._module, tensors, args, kwargs), kwargs)

    def run_original(self, call: Call, hooks: Mapping[Module, InputHook] | None = None) -> Result:
        return self._run(self._original, call, hooks or {})

    def run_quantised(self, call: Call, hooks: Mapping[Module, InputHook] | None = None) -> Result:
        rounding = dict.fromkeys(self._act_quants, self._rounded)
        return self._run(self._quantised, call, {**rounding, **(hooks or {})})

    def run_layer_quantised(self, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensors = {leaf: self._quantised[name] for leaf, name in self._names[layer].items()}
        if layer in self._act_quants:
            args, kwargs = _hook(self._rounded, layer, args, kwargs)
        return torch.func.functional_call(layer, tensors, args, kwargs)

    def _rounded(self, layer: Module, x: Tensor) -> Tensor:
        act_quant, input_scale = self._act_quants[layer]
        rows = gemm_input(x.reshape(-1, x.shape[-1]), act_quant, input_scale)
        return reference.rotate(rows, act_quant.rotation).to(x.dtype).view(x.shape)

    def use(self, layer: Module, recipe: Recipe, result: Calibrated) -> None:
        """Makes the layer run quantised from now on."""
        for leaf, weight in zip(weight_names(layer), result.weights, strict=True):
            values = weight.to(self._device).dequantize(self._dtype)
            self._quantised[self._names[layer][leaf]] = to_nk_order(layer, values).contiguous()
        if recipe.act_quant.format and linears.is_linear(layer):
            scale = result.input_scales[0]
            self._act_quants[layer] = recipe.act_quant, None if scale is None else scale.to(self._device)

    # Linears

    def hessian_of(self, layer: Any, recipe: Recipe, samples: Sequence[Sample]) -> Hessian:
        hessian = Hessian(linears.features(layer)[1], recipe.act_quant, self._device)
        for original, quantised, mask in samples:
            x = _input_of(layer, functools.partial(self.run_quantised, quantised))
            if x is None:
                continue
            x0 = original and _input_of(layer, functools.partial(self.run_original, original))
            # An expert gets some of the tokens, and not the same ones in both models.
            tokens = tensors_in((quantised.args, quantised.kwargs))[0].shape[:-1].numel()
            is_paired = x0 is not None and x0.shape == x.shape and x.shape[:-1].numel() == tokens
            hessian.add(
                unpadded_rows(x, mask), unpadded_rows(x0, mask) if x0 is not None and is_paired else None
            )
        return hessian

    def quantize(self, targets: Mapping[Any, Target], hessian: Hessian) -> Iterator[Calibrated]:
        """Quantises layers that share an input and a recipe, as one matrix."""
        (recipe,) = {each.recipe for each in targets.values()}
        dense = [to_nk_order(layer, self._original[self._names[layer]["weight"]]) for layer in targets]
        heights, global_scales = list(map(len, dense)), [each.global_scale for each in targets.values()]
        weight = torch.cat(list(map(recipe.gptq_start, dense, global_scales)))
        per_row = torch.cat(
            [weight.new_full((n,), each or 1.0) for each, n in zip(global_scales, heights, strict=True)]
        )
        parts = gptq.quantize(weight, *hessian.finish(weight), recipe.spec, recipe.scale_rule, per_row)
        input_scale = hessian.input_scale().cpu() if recipe.activations == "nvfp4" else None
        for layer, scale, *own in zip(
            targets, global_scales, *(each.split(heights) for each in parts), strict=True
        ):
            codes, scales = (each.to("cpu", copy=True) for each in own)
            packed = from_parts(recipe.spec, codes, scales, scale, recipe.rotation, layer.weight.dtype)
            yield Calibrated([packed], [input_scale], {})

    # Experts

    def quantize_experts(self, module: Any, recipe: Recipe, samples: Sequence[Sample]) -> Calibrated | None:
        """Quantises both stacks, if any token reaches them."""
        if not (batches := [each for sample in samples for each in self._tokens_at(module, sample)]):
            return None
        tensors = {leaf: self._original[name] for leaf, name in self._names[module].items()}
        tokens = experts.Tokens(*map(torch.cat, zip(*batches, strict=True)))
        weights, scales, idle = experts.quantize(module, tensors, tokens, recipe)
        return Calibrated(
            [each.cpu() for each in weights], [None if each is None else each.cpu() for each in scales], idle
        )

    def _tokens_at(self, module: Module, sample: Sample) -> Iterator[experts.Tokens]:
        """Yields the batch's tokens at the experts, without padding, if the batch reaches them."""

        def stop(*args: Tensor, **kwargs: Tensor) -> None:
            raise StopForward(*args, *kwargs.values())

        seen = []
        for run, call in (self.run_quantised, sample.quantised), (self.run_original, sample.original):
            try:
                with replacing_forward(module, stop):
                    run(call or sample.quantised)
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
    return [unpadded_rows(each, mask) for each in inputs[:2]]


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


def unpadded_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """Flattens x to rows, and drops the padding if the rows are the batch's tokens."""
    rows = x.reshape(-1, x.shape[-1])
    if mask is None or x.shape[:-1] not in (mask.shape, (mask.numel(),)):
        return rows
    return rows[mask.flatten().to(rows.device)]
