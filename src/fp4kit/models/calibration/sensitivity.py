"""Estimates how much each layer's quantisation error adds to the KL of the whole model.

To second order, an error e in a layer's output adds ½ eᵀ·F·e, where F is the Fisher information of the
model's prediction with respect to that output. If z is noise whose covariance is the Fisher information of
the logits, and g is z's gradient at the layer, then eᵀ·F·e is the mean of (g·e)². So one backward pass
measures every layer at once. A layer's own relative error is no substitute: it says little about the KL.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from fp4kit.models.calibration.batches import Batch
from fp4kit.models.calibration.block import Block, Calibrated, unpadded_rows
from fp4kit.models.calibration.capture import Call, Result, copy_to, replacing_forward, tensors_in
from fp4kit.models.calibration.sequential import blocks_of, evaluating
from fp4kit.models.calibration.workspace import Workspace
from fp4kit.models.layers.roles import heads_of
from fp4kit.models.recipe import Recipe
from fp4kit.models.structure import home_of, tensors_of

# Returns a layer's recipe and its quantised weights.
Trial = Callable[[Module], tuple[Recipe, Calibrated]]
# The noise is drawn for this many tokens at a time.
ROWS = 256


class _Probe(torch.autograd.Function):
    """Passes a layer's output on. The gradient of `meter` is then the layer's KL, summed over tokens."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, error: Tensor, meter: Tensor) -> Tensor:
        ctx.save_for_backward(error)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, Tensor]:  # type: ignore[override]
        (error,) = ctx.saved_tensors
        return dy, None, (dy.float() * error).sum(-1).square().sum().div(2).cpu()


class _Pass:
    """Runs each block as a checkpoint, so that only one block's weights and activations are held."""

    def __init__(self, meters: Mapping[Module, Tensor], trial: Trial, workspace: Workspace) -> None:
        self._meters, self._trial, self._workspace = meters, trial, workspace
        # Only the recomputation in the backward pass needs the errors.
        self.is_backward = False
        self._is_in_block = False

    def stand_in(self, module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_block:
            return forward(*args, **kwargs)
        with self._workspace.saving_activations():
            run = functools.partial(self._run, module, kwargs)
            output, shared_state = checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
        for key, state in shared_state.items():
            kwargs[key].update(state)
        return output

    def _run(self, module: Module, kwargs: dict[str, Any], *args: Any) -> Result:
        block, call = Block(module, self._workspace), Call.of(module, args, kwargs)
        with contextlib.ExitStack() as stack:
            for layer in (each for each in module.modules() if each in self._meters):
                if self.is_backward:
                    block.use(layer, *self._trial(layer))
                probe = functools.partial(self._probe, block, set())
                stack.enter_context(layer.register_forward_hook(probe, with_kwargs=True))
            self._is_in_block = True
            stack.callback(setattr, self, "_is_in_block", False)
            return copy_to(block.run_original(call), call.device, call.dtype)

    def _probe(
        self, block: Block, busy: set[Module], layer: Module, args: Any, kwargs: Any, y: Tensor
    ) -> Any:
        if layer in busy:
            return None
        busy.add(layer)
        with torch.no_grad():
            error = block.run_layer_quantised(layer, args, kwargs) - y if self.is_backward else y.detach()
        busy.clear()
        return _Probe.apply(y, error, self._meters[layer])


def _noise(output: Any, mask: Tensor | None, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns the model's result and a gradient for it. Without logits, that measures the squared error."""
    logits = getattr(output, "logits", None)
    result = next(each for each in tensors_in([logits, output]) if each.is_floating_point())
    rows = unpadded_rows(result, mask)
    noise = torch.empty_like(rows)
    for part, values in zip(noise.split(ROWS), rows.detach().split(ROWS), strict=True):
        signs = torch.randint(2, part.shape, generator=generator, dtype=torch.int8, device="cpu")
        z = signs.to(part.device).float().mul_(2).sub_(1)
        if logits is not None and rows.shape[1] > 1:
            # The covariance is then diag(p) - p·pᵀ.
            z *= (p := values.float().softmax(-1)).sqrt()
            z -= p * z.sum(-1, keepdim=True)
        part.copy_(z)
    return rows, noise


def _fit_for_autograd(model: Module, blocks: Iterable[Module]) -> dict[str, Tensor]:
    """Copies the tensors outside the blocks that were made in inference mode, which autograd cannot save."""
    inside = {id(tensor) for block in blocks for tensor in tensors_of(block).values()}
    return {
        name: tensor.clone()
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if tensor.is_inference() and id(tensor) not in inside
    }


def measure(
    model: Module, layers: Sequence[Module], trial: Trial, batches: Sequence[Batch], workspace: Workspace
) -> list[float]:
    """Returns each layer's share of the KL, summed over the tokens."""
    generator, totals = torch.Generator("cpu").manual_seed(0), [0.0] * len(layers)
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), evaluating(model, workspace), torch.enable_grad()):
            stack.enter_context(context)
        advance = stack.enter_context(workspace.progress("Measuring", len(batches)))
        meters = {
            layer: torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True) for layer in layers
        }
        one_pass = _Pass(meters, trial, workspace)
        blocks = dict.fromkeys(blocks_of(model, {*meters, *heads_of(model)}))
        copies = _fit_for_autograd(model, blocks)
        for block in blocks:
            stack.enter_context(
                replacing_forward(block, functools.partial(one_pass.stand_in, block, block.forward))
            )
        for batch in batches:
            args, kwargs = copy_to(batch[:2], home_of(model))
            one_pass.is_backward = False
            output = torch.func.functional_call(model, copies, args, kwargs, tie_weights=False)
            result, noise = _noise(output, batch.mask, generator)
            one_pass.is_backward = True
            if result.requires_grad:
                shares = torch.autograd.grad(result, list(meters.values()), noise, materialize_grads=True)
                totals = [total + float(share) for total, share in zip(totals, shares, strict=True)]
            del output, result, noise
            advance()
    return totals
