"""Chooses the kernels for a product, and runs them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core import packed
from fp4kit.core.activations import NO_ACT_QUANT, ActQuant
from fp4kit.core.environment import warn_once
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.dispatch import captures, gemm_trials, self_check, simd, tuned
from fp4kit.dispatch.converters import converters_of
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.self_check import Verdict
from fp4kit.kernels import gemm_general, gemm_scaled
from fp4kit.kernels.cpu import torch_tiles
from fp4kit.kernels.fragment import routes as fragment_routes
from fp4kit.kernels.fragment.settings import Problem
from fp4kit.kernels.problem import DeviceInfo, GemmFn, Request, Route, after_conversion


@dataclass(frozen=True)
class Explanation:
    """What `linear` would run."""

    backend: str
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


class Plan(NamedTuple):
    explanation: Explanation
    run: GemmFn
    is_fallback: bool
    # Whether `run` takes a contiguous x and output of any rank above 1.
    takes_any_rank: bool
    # The least that the weight must have, for these kernels.
    exact_dtype: ExactDtype = ExactDtype.UNKNOWN


def _obstacle(family: str, request: Request, gpu: DeviceInfo) -> str | None:
    """Why the platform's fast family cannot take the product, or None if it can."""
    if family == "scaled":
        return gemm_scaled.unsupported_reason(request, gpu)
    if request.layout is not FRAGMENT:
        # The decoder for aiter's layout takes any scale byte.
        return None
    return packed.inexact_reason(request.format, request.exact_dtype, request.operand_dtype)


@functools.lru_cache(maxsize=8192)
def plan(platform: Platform, *fields: Any) -> Plan:
    """Takes a `Request` as its fields. A GPU's kernels are not compiled until the plan first runs."""
    request, family, gpu, reason = Request(*fields), platform.family, platform.gpu, platform.reason
    if gpu and family in ("fragment", "scaled") and (obstacle := _obstacle(family, request, gpu)):
        family, reason = "general", obstacle

    while gpu and family != "cpu":
        verdict = self_check.verdict_on(platform, f"{family} GEMM")
        if verdict.fault is None:
            with verdict.watching():
                return _gpu_plan(family, reason, request, gpu, verdict)
        family, reason = step_down(family), str(verdict.fault)

    choice = simd.choose(platform, request.format, request.layout, request.operand_dtype, request.m)
    product = (
        Route(choice.description, choice.run) if choice.run else Route("torch tiles", torch_tiles.linear)
    )
    description, run, _ = after_conversion(product, request, torch_tiles)
    is_fallback = platform.device.type not in ("cpu", "meta")
    explanation = Explanation("cpu", description, reason if gpu else choice.reason)
    return Plan(explanation, run, is_fallback, getattr(run, "takes_any_rank", False))


def step_down(family: str) -> str:
    """The family that takes over from one that has failed its check. It reads the same weights in place."""
    return "cpu" if family == "general" else "general"


def _gpu_plan(family: str, reason: str, request: Request, gpu: DeviceInfo, verdict: Verdict) -> Plan:
    if family == "fragment":
        settings = tuned.settings_for(Problem.of(request), gpu) if request.layout is FRAGMENT else None
        route = fragment_routes.choose(request, gpu, settings)
        if settings and str(settings) in route.description:
            reason += ", and these settings are from the tuning file"
    elif family == "scaled":
        from fp4kit.kernels.gemm_scaled import route_for

        route = route_for(gemm_scaled.choose_config(request, gpu), request, gpu)
    else:
        from fp4kit.kernels import convert
        from fp4kit.kernels.gemm_general import linear as general_linear

        tile = gemm_general.choose_config(request.m, request.operand_dtype, gpu)
        route = after_conversion(Route(str(tile), functools.partial(general_linear, tile)), request, convert)

    def plan_again(x: Any, input_scale: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor) -> None:
        plan.cache_clear()
        rows = x if isinstance(x, Packed) else x.reshape(request.m, request.k)
        plan(verdict.platform, *request).run(rows, input_scale, w, bias, out.view(request.m, request.n))

    trial = gemm_trials.for_linear(request)
    run = self_check.checked(verdict, route.run, trial, plan_again, (request.n, request.k))
    is_fallback = family == "general" and verdict.platform.device.type != "cpu"
    needed = (
        ExactDtype.UNKNOWN
        if family == "general"
        else route.exact_dtype or packed.exact_dtype_for(request.operand_dtype)
    )
    takes_any_rank = getattr(route.run, "takes_any_rank", False)
    return Plan(Explanation(family, route.description, reason), run, is_fallback, takes_any_rank, needed)


def _describe(
    x: Tensor | Packed, w: Packed, activations: str | None, has_input_scale: bool
) -> tuple[Any, ...]:
    """The output's leading sizes, x's dtype, its treatment, and its reach if it is packed."""
    *leading, _ = x.shape
    if isinstance(x, Packed):
        return [math.prod(leading)], torch.bfloat16, ActQuant(x.format.name), x.exact_dtype
    is_plain = activations is None and w.rotation is None
    act_quant = NO_ACT_QUANT if is_plain else ActQuant(activations, w.rotation, has_input_scale)
    return leading, x.dtype, act_quant, None


def explain(x: Tensor | Packed, w: Packed, activations: str | None, out_dtype: torch.dtype) -> Explanation:
    """x need only have the right shape and dtype."""
    platform, (leading, dtype, *handling) = platform_of(w.device), _describe(x, w, activations, False)
    if (m := math.prod(leading)) == 0 or 0 in w.shape:
        return Explanation(platform.family, "none", "the product is empty")
    fields = w.format, w.layout, w.exact_dtype, m, *w.shape, dtype, out_dtype, None, *handling
    return plan(platform, *fields).explanation


def linear(
    x: Tensor | Packed,
    w: Packed,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """x [..., K] times the weight [N, K], transposed. They have been checked. Packed x gives a matrix."""
    device = x.device
    if (is_cuda := w.codes.is_cuda) and (index := device.index) != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return linear(x, w, bias, activations, input_scale, out_dtype)

    leading, dtype, act_quant, x_exact_dtype = _describe(x, w, activations, input_scale is not None)
    m, (n, k) = math.prod(leading), w.shape
    out = torch.empty(*leading, n, dtype=out_dtype, device=device)
    if m == 0 or n == 0 or k == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    if input_scale is not None and input_scale.dim():
        # One for each row, which only the converters take.
        x, input_scale = converters_of(platform_of(device)).quantize_activations(
            x.reshape(m, k),  # type: ignore[union-attr]
            act_quant,
            input_scale,
        )
        dtype, act_quant = act_quant.result_dtype(dtype), NO_ACT_QUANT

    bias_dtype = None if bias is None else bias.dtype
    fields = (
        w.format,
        w.layout,
        w.exact_dtype,
        m,
        n,
        k,
        dtype,
        out_dtype,
        bias_dtype,
        act_quant,
        x_exact_dtype,
    )
    explanation, run, is_fallback, takes_any_rank, needed = plan(platform_of(device), *fields)
    if is_cuda and captures.is_capturing(index):
        for each in (w, x) if isinstance(x, Packed) else (w,):
            captures.note(each, needed)
    if is_fallback:
        warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")
    bias = None if bias is None else bias.contiguous()
    # Two views would be a fifth of the host's time for a layer of an eager model.
    if len(leading) == 1 or isinstance(x, Packed) or (takes_any_rank and leading and x.is_contiguous()):
        run(x, input_scale, w, bias, out)
    else:
        run(x.reshape(m, k), input_scale, w, bias, out.view(m, n))
    return out
