"""Chooses the kernels for a product over experts, and runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.dispatch import packing
from fp4kit.dispatch.platforms import Platform, platform_of, warn_once
from fp4kit.dispatch.product import Explanation
from fp4kit.dispatch.self_check import TOLERANCES, first_fault
from fp4kit.formats import MXFP4, NVFP4
from fp4kit.kernels import cpu, reach
from fp4kit.kernels.fragment.grouped import choices
from fp4kit.kernels.fragment.grouped.settings import GroupedProblem
from fp4kit.kernels.general import settings as general_settings
from fp4kit.packed import Packed, Reach
from fp4kit.reference.experts import experts_of
from fp4kit.treatment import Treatment

# Takes x as it is, any scale for each of its rows, the weight, the bias, the output and the offsets.
Run = Callable[[Tensor, Tensor | None, Packed, Tensor | None, Tensor, Tensor], None]
# Each with an expert that has no rows, and rows that have no expert. They take different fragment kernels.
CHECKS = {MXFP4: (torch.float16, [1, 1, 3], 4), NVFP4: (torch.bfloat16, [290, 290, 310], 320)}
CHECK_N, CHECK_K = 72, 160

# What is wrong with a family's grouped kernels on a card, or None.
_faults: dict[tuple[object, str], str | None] = {}


class Plan(NamedTuple):
    explanation: Explanation
    run: Run


def _plan_in(family: str, reason: str, platform: Platform, problem: GroupedProblem) -> Plan:
    if family == "cpu" or (card := platform.card) is None:
        return Plan(Explanation("cpu", "torch tiles for each expert", reason), cpu.grouped_linear)
    if family == "fragment":
        from fp4kit.kernels.fragment.grouped.launcher import launcher_for

        tile = choices.choose(problem, card)
        return Plan(Explanation(family, f"grouped {tile}", reason), launcher_for(tile, problem, card))
    from fp4kit.kernels.general.grouped import grouped_linear

    settings = general_settings.choose(problem.m // problem.experts, problem.dtype, card)
    return Plan(
        Explanation(family, f"grouped {settings}", reason), functools.partial(grouped_linear, settings)
    )


def _errors(family: str, platform: Platform) -> Iterator[str]:
    generator = torch.Generator("cpu").manual_seed(0)
    for format, (dtype, ends, m) in CHECKS.items():
        shapes = (len(ends), CHECK_N, CHECK_K), (m, CHECK_K)
        weight, x = (torch.randn(shape, generator=generator, device="cpu", dtype=dtype) for shape in shapes)
        w = packing.quantize(weight.to(platform.device), format, "search", None, None, platform)
        weights = packing.dequantize(w, torch.float32).cpu().double()
        exact = torch.zeros((m, CHECK_N), dtype=torch.float64, device="cpu")
        for matrix, first, end in zip(weights, (0, *ends), ends, strict=False):
            exact[first:end] = x[first:end].double() @ matrix.T

        explanation, run = _plan_in(
            family, "", platform, GroupedProblem(format, dtype, m, CHECK_N, CHECK_K, len(ends))
        )
        y = torch.full(exact.shape, torch.nan, dtype=dtype, device=platform.device)
        run(x.to(y.device), None, w, None, y, torch.tensor(ends, dtype=torch.int32, device=y.device))
        # There are too few outputs for their rounding to average out.
        if not (error := float((y.cpu() - exact).norm() / exact.norm())) < 2 * TOLERANCES[dtype]:
            yield f"{format} ({explanation.kernel}) was off by {error:.1e}"


def _fault(family: str, platform: Platform) -> str | None:
    """Only those who use experts pay for this check, on their first product."""
    if platform.is_tested or family == "cpu" or platform.card is None:
        return None
    if (key := (platform.card, family)) not in _faults:
        if platform.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"the grouped kernels check themselves once on {platform.card.name}, which a CUDA graph "
                "cannot wait for; make one call before the capture"
            )
        fault = first_fault(_errors(family, platform), platform)
        _faults[key] = (
            fault and f"the grouped {family} kernels failed their check on {platform.card.name}: {fault}"
        )
    return _faults[key]


@functools.lru_cache(maxsize=8192)
def plan(platform: Platform, problem: GroupedProblem, weight_reach: Reach) -> Plan:
    family, reason = platform.family, platform.reason
    if family == "scaled":
        family, reason = "general", "the kernels for FP4 units take one matrix, and not a stack of experts"
    elif family == "fragment" and (obstacle := reach.obstacle(problem.format, weight_reach, problem.dtype)):
        family, reason = "general", obstacle
    while fault := _fault(family, platform):
        family, reason = "general" if family == "fragment" else "cpu", fault
    return _plan_in(family, reason, platform, problem)


def _plan_for(m: int, dtype: torch.dtype, w: Packed) -> Plan:
    experts, n, k = w.shape
    return plan(platform_of(w.device), GroupedProblem(w.format, dtype, m, n, k, experts), w.reach)


def explain(x: Tensor, w: Packed, activations: str | None) -> Explanation:
    """x need only have the right shape and dtype."""
    if len(x) == 0 or 0 in w.shape:
        return Explanation(platform_of(w.device).family, "none", "the product is empty")
    treatment = Treatment(activations, w.rotation)
    found = _plan_for(len(x), treatment.result_dtype(x.dtype), w).explanation
    return Explanation(
        found.backend, f"{treatment}, then " * treatment.changes_x + found.kernel, found.reason
    )


def linear(
    x: Tensor,
    w: Packed,
    offsets: Tensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
) -> Tensor:
    """Rows [M, K] times their experts' weights [E, N, K], transposed. They have been checked."""
    platform = platform_of(x.device)
    if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        with platform.current():
            return linear(x, w, offsets, bias, activations, input_scale)

    m, (experts, n, k) = len(x), w.shape
    out = x.new_empty((m, n))
    if m == 0 or 0 in w.shape:
        if bias is None or k:
            return out.zero_()
        return out.copy_(torch.cat((bias, bias.new_zeros(1, n)))[experts_of(offsets, m)])

    x_scales = None
    if activations is not None or w.rotation is not None:
        if input_scale is not None and input_scale.dim():
            input_scale = input_scale[experts_of(offsets, m).clamp_(max=experts - 1)]
        treatment = Treatment(activations, w.rotation, input_scale is not None)
        x, x_scales = platform.converters.prepare(x, treatment, input_scale)
    explanation, run = _plan_for(m, x.dtype, w)
    if explanation.backend != "fragment" and not x.is_cpu:
        warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")
    run(x, x_scales, w, None if bias is None else bias.contiguous(), out, offsets.contiguous())
    return out


def input_gradient(dy: Tensor, w: Packed, offsets: Tensor) -> Tensor:
    """Rows [M, N] times their experts' weights."""
    platform, (experts, _, k) = platform_of(dy.device), w.shape
    dx = dy.new_empty((len(dy), k), dtype=torch.float32 if w.rotation else dy.dtype)
    if len(dy) == 0 or 0 in w.shape:
        dx.zero_()
    elif platform.card is None or platform.family == "cpu":
        cpu.grouped_gradient(dy, w, dx, offsets)
    else:
        from fp4kit.kernels.general.grouped import grouped_gradient

        settings = general_settings.choose(len(dy) // experts, dy.dtype, platform.card)
        with platform.current():
            grouped_gradient(settings, dy.contiguous(), w, dx, offsets.contiguous())
    return reference.rotate(dx, w.rotation).to(dy.dtype)
