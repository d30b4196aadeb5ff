"""The product over experts, and its gradient, on the fastest family that can take them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import packed
from fp4kit.core.activations import ActQuant
from fp4kit.core.environment import warn_once
from fp4kit.core.packed import ExactDtype, Packed
from fp4kit.dispatch import captures, gemm_trials, self_check, simd
from fp4kit.dispatch.converters import converters_of
from fp4kit.dispatch.grouped import plans
from fp4kit.dispatch.grouped.plans import Plan
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.product import Explanation, step_down
from fp4kit.dispatch.self_check import Verdict
from fp4kit.kernels.fragment.grouped.settings import GroupedProblem
from fp4kit.reference.experts import expert_ids


@functools.lru_cache(maxsize=8192)
def plan(platform: Platform, problem: GroupedProblem, exact_dtype: ExactDtype) -> Plan:
    family, reason = platform.family, platform.reason
    if family == "scaled":
        family, reason = "general", "the kernels for FP4 units take one matrix, and not a stack of experts"
    elif family == "fragment" and (
        obstacle := packed.inexact_reason(problem.format, exact_dtype, problem.dtype)
    ):
        family, reason = "general", obstacle
    while platform.gpu and family != "cpu":
        verdict = self_check.verdict_on(platform, f"grouped {family} GEMM")
        if verdict.fault is None:
            with verdict.watching():
                return _checked(
                    plans.plan_in(family, reason, platform.gpu, problem), verdict, problem, exact_dtype
                )
        family, reason = step_down(family), str(verdict.fault)
    found = plans.plan_in(family, reason, platform.gpu, problem)
    if platform.family != "cpu":
        return found
    rows = problem.m // problem.experts
    reason, description, run = simd.choose(platform, problem.format, platform.layout, problem.dtype, rows)
    kernel = f"grouped {description}" if run else found.explanation.kernel
    return Plan(Explanation(family, kernel, reason), run or found.run, found.differentiate)


def _checked(found: Plan, verdict: Verdict, problem: GroupedProblem, exact_dtype: ExactDtype) -> Plan:
    def plan_again(*arguments: Any) -> None:
        plan.cache_clear()
        plan(verdict.platform, problem, exact_dtype).run(*arguments)

    shape, of_gradient = (
        (problem.n, problem.k),
        self_check.verdict_on(verdict.platform, "grouped gradient kernel"),
    )
    return found._replace(
        run=self_check.checked(verdict, found.run, gemm_trials.GROUPED, plan_again, shape),
        differentiate=self_check.checked(
            of_gradient, found.differentiate, gemm_trials.GROUPED_GRADIENT, None, shape
        ),
    )


def _plan_for(m: int, dtype: torch.dtype, w: Packed) -> Plan:
    experts, n, k = w.shape
    return plan(platform_of(w.device), GroupedProblem(w.format, dtype, m, n, k, experts), w.exact_dtype)


def explain(x: Tensor, w: Packed, activations: str | None) -> Explanation:
    """x need only have the right shape and dtype."""
    if len(x) == 0 or 0 in w.shape:
        return Explanation(platform_of(w.device).family, "none", "the product is empty")
    act_quant = ActQuant(activations, w.rotation)
    found = _plan_for(len(x), act_quant.result_dtype(x.dtype), w).explanation
    return Explanation(
        found.backend, f"{act_quant}, then " * act_quant.changes_x + found.kernel, found.reason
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
        return out.copy_(torch.cat((bias, bias.new_zeros(1, n)))[expert_ids(offsets, m)])

    x_scales = None
    if activations is not None or w.rotation is not None:
        if input_scale is not None and input_scale.dim():
            input_scale = input_scale[expert_ids(offsets, m).clamp_(max=experts - 1)]
        act_quant = ActQuant(activations, w.rotation, input_scale is not None)
        x, x_scales = converters_of(platform).quantize_activations(x, act_quant, input_scale)
    explanation, run, _ = _plan_for(m, x.dtype, w)
    if explanation.backend != "fragment" and not x.is_cpu:
        warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")
    if x.is_cuda and captures.is_capturing(x.get_device()):
        captures.note(
            w, packed.exact_dtype_for(x.dtype) if explanation.backend == "fragment" else ExactDtype.UNKNOWN
        )
    run(x, x_scales, w, None if bias is None else bias.contiguous(), out, offsets.contiguous())
    return out


def input_gradient(dy: Tensor, w: Packed, offsets: Tensor) -> Tensor:
    """Rows [M, N] times their experts' weights."""
    dx = dy.new_empty((len(dy), w.shape[2]), dtype=torch.float32 if w.rotation else dy.dtype)
    if len(dy) == 0 or 0 in w.shape:
        return dx.zero_().to(dy.dtype)
    with platform_of(dy.device).current():
        _plan_for(len(dy), dy.dtype, w).differentiate(dy.contiguous(), w, dx, offsets.contiguous())
    return reference.rotate(dx, w.rotation).to(dy.dtype)
