"""Each family's kernels for a product over experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.dispatch.product import Explanation
from fp4kit.kernels import gemm_general
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.fragment.grouped import choices
from fp4kit.kernels.fragment.grouped.settings import GroupedProblem
from fp4kit.kernels.problem import DeviceInfo


class Plan(NamedTuple):
    explanation: Explanation
    # Takes x as it is, any scale for each of its rows, the weight, the bias, the output and the offsets.
    run: Callable[[Tensor, Tensor | None, Packed, Tensor | None, Tensor, Tensor], None]
    # Takes the output's gradient, the weight, the room for x's and the offsets.
    differentiate: Callable[[Tensor, Packed, Tensor, Tensor], None]


def plan_in(family: str, reason: str, gpu: DeviceInfo | None, problem: GroupedProblem) -> Plan:
    if family == "cpu" or gpu is None:
        return Plan(
            Explanation("cpu", "torch tiles for each expert", reason),
            torch_tiles.grouped_linear,
            torch_tiles.grouped_gradient,
        )
    from fp4kit.kernels.gemm_general import grouped_gradient, grouped_linear

    settings = gemm_general.choose_config(problem.m // problem.experts, problem.dtype, gpu)
    differentiate = functools.partial(grouped_gradient, settings)
    if family == "general":
        run = functools.partial(grouped_linear, settings)
        return Plan(Explanation(family, f"grouped {settings}", reason), run, differentiate)
    from fp4kit.kernels.fragment.grouped.launcher import launcher_for

    tile = choices.choose(problem, gpu)
    return Plan(
        Explanation(family, f"grouped {tile}", reason), launcher_for(tile, problem, gpu), differentiate
    )
