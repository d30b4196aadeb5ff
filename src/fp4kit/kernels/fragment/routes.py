"""Chooses where x is rounded and which units multiply, by the estimated time of each way."""

from __future__ import annotations

from dataclasses import replace

import torch

from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import MXFP4
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import ExactDtype
from fp4kit.kernels.fragment import heuristic
from fp4kit.kernels.fragment.estimating import BYTES_PER_MICROSECOND
from fp4kit.kernels.fragment.settings import Problem, Settings, WarpSettings, ceil_div
from fp4kit.kernels.fragment.warp import choices as warp
from fp4kit.kernels.problem import DeviceInfo, Request, Route, after_conversion

FP8_CAPABILITIES = (89, 90)
# Microseconds on an H200: for one more dependent launch, and for those that the FP8 units take besides.
DEPENDENT_LAUNCH = 0.9
FP8_LAUNCHES = 8.0
# For a multiprocessor to take a tile of 128 by 128 through one column on the FP8 units.
FP8_COLUMN = 3.4e-3


def _fastest_special(request: Request, gpu: DeviceInfo, rounds_x: bool) -> tuple[Settings, float]:
    wanted = request.layout.name, rounds_x
    tiles = [tile for tile in heuristic.special_tiles_for(gpu) if (tile.layout, tile.rounds_x) == wanted]
    return min(heuristic.estimates(tiles, Problem.of(request), gpu).items(), key=lambda pair: pair[1])


def _without_head_start(settings: Settings, problem: Problem, gpu: DeviceInfo) -> Settings:
    """Leaves no room for the next product, which starts early anyway, behind the launch that treats its x.

    That launch takes some of the room, and two of the product's blocks would then share a multiprocessor.
    """
    if isinstance(settings, WarpSettings):
        return next(
            each for each in warp.candidates(settings.tile, problem, gpu) if each.splits == settings.splits
        )
    if settings.blocks <= gpu.num_sms:
        return replace(settings, shared_memory=gpu.shared_memory_per_cta(1))
    return settings


def suits_fp8_units(request: Request, gpu: DeviceInfo) -> bool:
    """Their sums are too coarse for fp32 output, and cuBLAS takes a bias in the output's type alone."""
    return (
        gpu.capability in FP8_CAPABILITIES
        and request.format is MXFP4
        and request.exact_dtype == ExactDtype.FP8
        and request.act_quant.format in ("mxfp4", "fp8")
        and request.x_exact_dtype in (None, ExactDtype.FP8)
        and request.out_dtype != torch.float32
        and request.bias_dtype in (None, request.out_dtype)
    )


def _fp8_time(request: Request, gpu: DeviceInfo) -> float:
    """Less that of reading x and writing a byte of it, which the bf16 units need too."""
    waves = ceil_div(ceil_div(request.m, 128) * ceil_div(request.n, 128), gpu.num_sms)
    widening = (1.6 * request.n - request.m) * request.k / BYTES_PER_MICROSECOND
    return FP8_LAUNCHES + widening + waves * request.k * FP8_COLUMN


def choose(request: Request, gpu: DeviceInfo, tuned: Settings | None = None) -> Route:
    """`tuned` takes the place of the heuristic's settings for x as it is."""
    problem, act_quant = Problem.of(request), request.act_quant
    if request.layout is FRAGMENT:
        settings = tuned or heuristic.choose(problem, gpu)
        time = heuristic.estimates([settings.tile], problem, gpu)[settings]
    else:
        settings, time = _fastest_special(request, gpu, rounds_x=False)

    if suits_fp8_units(request, gpu) and _fp8_time(request, gpu) < time:
        return on_fp8_units(request, gpu)
    if act_quant == ActQuant("mxfp4") and request.dtype == torch.bfloat16 and not request.x_is_packed:
        rounding, rounding_time = _fastest_special(request, gpu, rounds_x=True)
        if rounding_time < time + DEPENDENT_LAUNCH:
            settings = rounding
    if act_quant.changes_x and not settings.tile.rounds_x:
        settings = _without_head_start(settings, problem, gpu)
    return on_16_bit_units(settings, request, gpu)


def on_fp8_units(request: Request, gpu: DeviceInfo) -> Route:
    from fp4kit.kernels.fragment.fp8.launcher import Fp8Launcher

    first = "expand x" if request.x_is_packed else request.act_quant
    return Route(f"{first}, then the FP8 units", Fp8Launcher(request, gpu), ExactDtype.FP8)


def on_16_bit_units(settings: Settings, request: Request, gpu: DeviceInfo) -> Route:
    from fp4kit.kernels import convert
    from fp4kit.kernels.fragment.treated import TreatedLauncher

    if request.act_quant.changes_x and not (settings.tile.rounds_x or request.x_is_packed):
        return Route(f"{request.act_quant}, then {settings}", TreatedLauncher(settings, request, gpu))
    product = Route(str(settings), settings.launcher(Problem.of(request), gpu))
    return after_conversion(product, request, convert) if request.x_is_packed else product
