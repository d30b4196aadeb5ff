"""Rounds a layer's experts by GPTQ, each on the tokens that it gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.formats import FORMATS
from fp4kit.models.calibration import gptq
from fp4kit.models.calibration.moments import Moments, as_multiplied
from fp4kit.models.recipe import Recipe
from fp4kit.tensor import FP4Tensor
from fp4kit.treatment import Treatment

# An expert's tokens go through it this many at a time.
ROWS = 2048
# An expert may get a mere handful of tokens. It is taken to have seen this many more, of pure noise.
NOISE_TOKENS = 32


class Tokens(NamedTuple):
    """What the experts get in the quantised model, and the same tokens in the original."""

    x: Tensor
    x0: Tensor
    chosen: Tensor


class Rounded(NamedTuple):
    weights: list[FP4Tensor]
    # One for all the experts. One's own few tokens would understate its peak.
    input_scales: list[Tensor | None]
    # The experts that were rounded without data, and why.
    obstacles: dict[int, str]


def quantize(
    weights: Sequence[Tensor],
    first_bias: Tensor | None,
    gate: Callable[[Tensor], Tensor],
    tokens: Tokens,
    recipe: Recipe,
) -> Rounded:
    """`weights` are the two stacks, as [E, N, K]."""
    treatment, obstacles = Treatment(recipe.activations, recipe.rotation), dict[int, str]()
    matrices: tuple[list[FP4Tensor], ...] = [], []
    scales: tuple[list[Tensor], ...] = [], []

    def solve(stack: int, expert: int, inputs: Iterator[tuple[Tensor, Tensor]]) -> FP4Tensor:
        weight = weights[stack][expert]
        moments = Moments(weight.shape[1], treatment, weight.device)
        for pair in inputs:
            moments.add(*pair)
        if obstacle := moments.obstacle():
            obstacles.setdefault(expert, obstacle)
            matrices[stack].append(recipe.quantize(weight, None))
        else:
            scales[stack].append(moments.input_scale())
            matrices[stack].append(_by_gptq(weight, moments, recipe))
        return matrices[stack][-1]

    for expert, original in enumerate(weights[0]):
        rows = (tokens.chosen == expert).any(1).nonzero()[:, 0].split(ROWS)
        rounded = solve(0, expert, ((tokens.x[some], tokens.x0[some]) for some in rows)).dequantize(
            original.dtype
        )
        bias = 0 if first_bias is None else first_bias[expert]
        treated = (
            reference.rotate(as_multiplied(tokens.x[some], treatment, None), recipe.rotation) for some in rows
        )
        hidden = (
            (
                gate(x.to(original.dtype) @ rounded.T + bias),
                gate(tokens.x0[some].to(original.dtype) @ original.T + bias),
            )
            for x, some in zip(treated, rows, strict=True)
            if len(some)
        )
        solve(1, expert, hidden)
    wants_scales = recipe.activations == "nvfp4" and all(scales)
    return Rounded(
        [_stacked(each) for each in matrices],
        [torch.stack(each).max() if wants_scales else None for each in scales],
        obstacles,
    )


def _by_gptq(weight: Tensor, moments: Moments, recipe: Recipe) -> FP4Tensor:
    scale = recipe.shared_scale([weight]) if recipe.has_global_scale else None
    values = reference.rotate(weight.float(), recipe.rotation)
    problem = moments.problem_for(values, NOISE_TOKENS)
    per_row = values.new_full((len(values),), scale or 1.0)
    parts = gptq.quantize(values, *problem, FORMATS[recipe.format], recipe.scale_rule, per_row)
    return FP4Tensor.from_packed(*parts, recipe.format, global_scale=scale, rotation=recipe.rotation)


def _stacked(matrices: Sequence[FP4Tensor]) -> FP4Tensor:
    first, parts = matrices[0], [each._portable() for each in matrices]
    codes, scales = torch.stack([each.codes for each in parts]), torch.stack([each.scales for each in parts])
    global_scales = [each.global_scale.view(1, 1) for each in parts if each.global_scale is not None]
    global_scale = torch.stack(global_scales) if global_scales else None
    return FP4Tensor.from_packed(
        codes, scales, first.format, global_scale=global_scale, rotation=first.rotation
    )
