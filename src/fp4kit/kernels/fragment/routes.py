"""Chooses where x is rounded and which units multiply, by the estimated time of each way."""

from __future__ import annotations

from dataclasses import replace

import torch

from fp4kit.formats import MXFP4
from fp4kit.kernels.card import Card
from fp4kit.kernels.fragment import heuristic
from fp4kit.kernels.fragment.estimating import BYTES_PER_MICROSECOND
from fp4kit.kernels.fragment.settings import Problem, Settings, WarpSettings, ceil_div
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.request import Request, Route, after_conversion
from fp4kit.layouts import FRAGMENT
from fp4kit.packed import Reach
from fp4kit.treatment import Treatment

FP8_CAPABILITIES = (89, 90)
# Microseconds on an H200: for one more dependent launch, and for those that the FP8 units take besides.
DEPENDENT_LAUNCH = 0.9
FP8_LAUNCHES = 8.0
# For a multiprocessor to take a tile of 128 by 128 through one column on the FP8 units.
FP8_COLUMN = 3.4e-3


def _fastest_special(request: Request, card: Card, rounds_x: bool) -> tuple[Settings, float]:
    wanted = request.layout.name, rounds_x
    tiles = [tile for tile in heuristic.special_tiles_for(card) if (tile.layout, tile.rounds_x) == wanted]
    return min(heuristic.estimates(tiles, Problem.of(request), card).items(), key=lambda pair: pair[1])


def _without_head_start(settings: Settings, problem: Problem, card: Card) -> Settings:
    """Leaves no room for the next product, which starts early anyway, behind the launch that treats its x.

    That launch takes some of the room, and two of the product's blocks would then share a multiprocessor.
    """
    if isinstance(settings, WarpSettings):
        return next(
            each for each in warp.candidates(settings.tile, problem, card) if each.splits == settings.splits
        )
    if settings.blocks <= card.multiprocessors:
        return replace(settings, shared_memory=card.share_of_shared_memory(1))
    return settings


def suits_fp8_units(request: Request, card: Card) -> bool:
    """Their sums are too coarse for fp32 output, and cuBLAS takes a bias in the output's type alone."""
    return (
        card.capability in FP8_CAPABILITIES
        and request.format is MXFP4
        and request.reach == Reach.FP8
        and request.treatment.rounding in ("mxfp4", "fp8")
        and request.x_reach in (None, Reach.FP8)
        and request.out_dtype != torch.float32
        and request.bias_dtype in (None, request.out_dtype)
    )


def _fp8_time(request: Request, card: Card) -> float:
    """Less that of reading x and writing a byte of it, which the bf16 units need too."""
    waves = ceil_div(ceil_div(request.m, 128) * ceil_div(request.n, 128), card.multiprocessors)
    widening = (1.6 * request.n - request.m) * request.k / BYTES_PER_MICROSECOND
    return FP8_LAUNCHES + widening + waves * request.k * FP8_COLUMN


def choose(request: Request, card: Card, tuned: Settings | None = None) -> Route:
    """`tuned` takes the place of the heuristic's settings for x as it is."""
    problem, treatment = Problem.of(request), request.treatment
    if request.layout is FRAGMENT:
        settings = tuned or heuristic.choose(problem, card)
        time = heuristic.estimates([settings.tile], problem, card)[settings]
    else:
        settings, time = _fastest_special(request, card, rounds_x=False)

    if suits_fp8_units(request, card) and _fp8_time(request, card) < time:
        return on_fp8_units(request, card)
    if treatment == Treatment("mxfp4") and request.dtype == torch.bfloat16 and not request.x_is_packed:
        rounding, rounding_time = _fastest_special(request, card, rounds_x=True)
        if rounding_time < time + DEPENDENT_LAUNCH:
            settings = rounding
    if treatment.changes_x and not settings.tile.rounds_x:
        settings = _without_head_start(settings, problem, card)
    return on_16_bit_units(settings, request, card)


def on_fp8_units(request: Request, card: Card) -> Route:
    from fp4kit.kernels.fragment.fp8.launcher import Fp8Launcher

    first = "expand x" if request.x_is_packed else request.treatment
    return Route(f"{first}, then the FP8 units", Fp8Launcher(request, card), Reach.FP8)


def on_16_bit_units(settings: Settings, request: Request, card: Card) -> Route:
    from fp4kit.kernels import convert
    from fp4kit.kernels.fragment.treated import TreatedLauncher

    if request.treatment.changes_x and not (settings.tile.rounds_x or request.x_is_packed):
        return Route(f"{request.treatment}, then {settings}", TreatedLauncher(settings, request, card))
    product = Route(str(settings), settings.launcher(Problem.of(request), card))
    return after_conversion(product, request, convert) if request.x_is_packed else product
