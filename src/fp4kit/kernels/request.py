"""All that the choice of kernels for a product depends on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.formats import Format
from fp4kit.layouts import Layout
from fp4kit.packed import Packed, Reach
from fp4kit.treatment import UNTREATED, Treatment

# Takes x [M, K] as a tensor or packed, any input scale, the weight, the bias and the output [M, N].
# One that takes x as it is has a scale for each row in place of the input scale.
Run = Callable[[Any, Tensor | None, Packed, Tensor | None, Tensor], None]


class Request(NamedTuple):
    # The weight's.
    format: Format
    layout: Layout
    reach: Reach
    m: int
    n: int
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    treatment: Treatment = UNTREATED
    # If x is packed already, its reach. `treatment` then says how it was rounded.
    x_reach: Reach | None = None

    @property
    def x_is_packed(self) -> bool:
        return self.x_reach is not None

    @property
    def operand_dtype(self) -> torch.dtype:
        return self.treatment.result_dtype(self.dtype)


class Route(NamedTuple):
    description: str
    run: Run
    # What it needs of the weight's scales, if that is more than x's dtype does.
    reach: Reach | None = None


def after_conversion(route: Route, request: Request, converters: Any) -> Route:
    """Puts whichever converter the request needs ahead of a product that takes x as it is."""
    description, product, _ = route
    treatment = request.treatment
    if request.x_is_packed:
        return Route(
            f"expand x, then {description}", lambda x, _, *rest: product(*converters.expand(x), *rest)
        )
    if treatment.changes_x:
        return Route(
            f"{treatment}, then {description}",
            lambda x, input_scale, *rest: product(*converters.prepare(x, treatment, input_scale), *rest),
        )
    return route


def most_tiles(m: int, experts: int, block_m: int) -> int:
    """Of x, however its rows fall to the experts. Each one's last tile may hold a single row."""
    return (m + min(experts, m) * (block_m - 1)) // block_m
