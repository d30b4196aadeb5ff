"""Each family's kernels for a product over experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from fp4kit.dispatch.product import Explanation
from fp4kit.kernels import cpu
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment.grouped import choices
from fp4kit.kernels.fragment.grouped.settings import GroupedProblem
from fp4kit.kernels.general import settings as general_settings
from fp4kit.packed import Packed


class Plan(NamedTuple):
    explanation: Explanation
    # Takes x as it is, any scale for each of its rows, the weight, the bias, the output and the offsets.
    run: Callable[[Tensor, Tensor | None, Packed, Tensor | None, Tensor, Tensor], None]
    # Takes the output's gradient, the weight, the room for x's and the offsets.
    differentiate: Callable[[Tensor, Packed, Tensor, Tensor], None]


def plan_in(family: str, reason: str, card: Card | None, problem: GroupedProblem) -> Plan:
    if family == "cpu" or card is None:
        return Plan(
            Explanation("cpu", "torch tiles for each expert", reason),
            cpu.grouped_linear,
            cpu.grouped_gradient,
        )
    from fp4kit.kernels.general.grouped import grouped_gradient, grouped_linear

    settings = general_settings.choose(problem.m // problem.experts, problem.dtype, card)
    differentiate = functools.partial(grouped_gradient, settings)
    if family == "general":
        run = functools.partial(grouped_linear, settings)
        return Plan(Explanation(family, f"grouped {settings}", reason), run, differentiate)
    from fp4kit.kernels.fragment.grouped.launcher import launcher_for

    tile = choices.choose(problem, card)
    return Plan(
        Explanation(family, f"grouped {tile}", reason), launcher_for(tile, problem, card), differentiate
    )
