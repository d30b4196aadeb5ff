"""Rounds a layer's experts by GPTQ, each on the tokens that are routed to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import reference
from fp4kit.models.calibration import gptq
from fp4kit.models.calibration.gptq import Hessian, gemm_input
from fp4kit.models.layers import stacks, to_nk_order
from fp4kit.models.recipe import Recipe
from fp4kit.tensor import QuantizedTensor, from_parts

# An expert's tokens go through it this many at a time.
ROWS = 2048
# An expert may get very few tokens, so its Hessian is damped as if it had seen this many more of pure noise.
NOISE_TOKENS = 32


class Tokens(NamedTuple):
    """The experts' input in the quantised model (x) and the original (x0), and each token's experts."""

    x: Tensor
    x0: Tensor
    chosen: Tensor


class QuantizedExperts(NamedTuple):
    weights: list[QuantizedTensor]
    input_scales: list[Tensor | None]
    # The experts that were rounded without data, and why.
    failures: dict[int, str]


class _StackQuantizer:
    """Quantises one projection's stack, an expert at a time."""

    def __init__(self, weights: Tensor, recipe: Recipe) -> None:
        self._weights, self._recipe = weights, recipe
        self._matrices: list[QuantizedTensor] = []
        self._input_scales: list[Tensor] = []
        self.failures: dict[int, str] = {}

    def round_next(self, inputs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """Quantises the next expert from its inputs in both models, and returns the dequantised weight."""
        recipe, expert = self._recipe, len(self._matrices)
        weight = self._weights[expert]
        hessian = Hessian(weight.shape[1], recipe.act_quant, weight.device)
        for x, x0 in inputs:
            hessian.add(x, x0)
        if failure := hessian.failure():
            self.failures[expert] = failure
            self._matrices.append(recipe.quantize(weight, None))
        else:
            self._input_scales.append(hessian.input_scale())
            self._matrices.append(_by_gptq(weight, hessian, recipe))
        return self._matrices[-1].dequantize(weight.dtype)

    def input_scale(self) -> Tensor | None:
        """Returns one input scale for all experts. One expert's few tokens would understate its amax."""
        return torch.stack(self._input_scales).max() if self._input_scales else None

    def packed(self, dtype: torch.dtype) -> Any:
        first, parts = self._matrices[0], [each._portable() for each in self._matrices]
        codes = torch.stack([each.codes for each in parts])
        scales = torch.stack([each.scales for each in parts])
        outer = [each.global_scale.view(1, 1) for each in parts if each.global_scale is not None]
        return first._like(codes, scales, torch.stack(outer) if outer else None).to(dtype)


def _by_gptq(weight: Tensor, hessian: Hessian, recipe: Recipe) -> QuantizedTensor:
    scale = recipe.scale_for(recipe.amax(weight)) if recipe.has_global_scale else None
    values = recipe.gptq_start(weight, scale)
    problem = hessian.finish(values, NOISE_TOKENS)
    per_row = values.new_full((len(values),), scale or 1.0)
    parts = gptq.quantize(values, *problem, recipe.spec, recipe.scale_rule, per_row)
    return from_parts(recipe.spec, *parts, scale, recipe.rotation, weight.dtype)


def quantize(module: Any, tensors: Mapping[str, Tensor], tokens: Tokens, recipe: Recipe) -> QuantizedExperts:
    """Quantises both stacks. `tensors` holds the module's parameters on the working device."""
    weights = [to_nk_order(module, tensors[projection]) for projection in stacks.projections(module)]
    first, second = (_StackQuantizer(each, recipe) for each in weights)
    act_quant, biases = recipe.act_quant, tensors.get(f"{stacks.projections(module)[0]}_bias")
    activation = stacks.activation_of(module)

    def gated(x: Tensor, weight: Tensor, expert: int) -> Tensor:
        return activation(
            module, F.linear(x.to(weight.dtype), weight, None if biases is None else biases[expert])
        )

    def as_seen(x: Tensor) -> Tensor:
        return reference.rotate(gemm_input(x, act_quant, None), recipe.rotation)

    for expert, original in enumerate(weights[0]):
        rows = (tokens.chosen == expert).any(1).nonzero()[:, 0]
        batches = rows.split(ROWS) if len(rows) else ()
        rounded = first.round_next((tokens.x[some], tokens.x0[some]) for some in batches)
        second.round_next(
            (gated(as_seen(tokens.x[some]), rounded, expert), gated(tokens.x0[some], original, expert))
            for some in batches
        )
    scales = [first.input_scale(), second.input_scale()]
    has_scales = recipe.activations == "nvfp4" and all(scale is not None for scale in scales)
    packed = [each.packed(module.down_proj.dtype) for each in (first, second)]
    return QuantizedExperts(packed, scales if has_scales else [None, None], second.failures | first.failures)
