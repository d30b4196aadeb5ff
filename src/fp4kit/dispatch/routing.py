"""The kernels round the experts' products on a platform, each with its self-check."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.trials import Noise, Trial
from fp4kit.reference import experts as reference
from fp4kit.reference.experts import Gating, Routing


class Steps(NamedTuple):
    route: Callable[[Tensor, Tensor, int], Routing]
    gate: Callable[[Tensor, Gating], Tensor]
    combine: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]


def _for_combine(
    noise: Noise, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype
) -> tuple[Any, ...]:
    return noise(rows), noise.below(places, len(rows)), noise(weights), dtype


IN_TORCH = Steps(reference.route, reference.gate, reference.combine)
TRIALS = {
    "route": Trial(
        reference.route, lambda noise, x, chosen, count: (noise(x), noise.below(chosen, count), count)
    ),
    # Wide enough to reach gpt-oss's clamps.
    "gate": Trial(reference.gate, lambda noise, both, gating: (noise(both, 4), gating), sampled=(0,)),
    "combine": Trial(reference.combine, _for_combine, sampled=(1, 2)),
}


@functools.cache
def steps_for(platform: Platform) -> Steps:
    if platform.gpu is None or platform.family == "cpu":
        return IN_TORCH
    return Steps(**self_check.all_checked(platform, "fp4kit.kernels.moe", TRIALS, platform.gpu))
