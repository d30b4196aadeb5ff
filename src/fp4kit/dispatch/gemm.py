"""Runs dense and grouped FP4 GEMMs, each on a cached plan from the fastest backend that can take it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.activations import NO_ACT_QUANT, ActQuant
from fp4kit.core.environment import warn_once
from fp4kit.core.packed import Packed
from fp4kit.dispatch import cuda_graphs
from fp4kit.dispatch.backend import Backend, Explanation, Plan
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import KernelStatus, self_tested, status_of
from fp4kit.kernels.problem import GemmProblem
from fp4kit.reference.experts import expert_ids

# --- Plans


@functools.lru_cache(maxsize=16384)
def plan(backend: Backend, *fields: Any) -> Plan:
    """Returns the plan for a `GemmProblem`, given as its fields because a plain tuple is quicker to build.

    It walks down from the device's backend, past each that lacks support or has failed a self-test.
    """
    problem, candidate, reason = GemmProblem(*fields), backend, None
    while candidate.fallback is not None:
        status = status_of(backend, "grouped " * (problem.experts is not None) + f"{candidate.name} GEMM")
        unsupported = candidate.unsupported_reason(problem)
        if not (unsupported or status.failure):
            with status.catching():
                return _with_reason(_with_self_tests(candidate.plan(problem), problem, status), reason)
        candidate, reason = candidate.fallback, unsupported or status.failure
    return _with_reason(candidate.plan(problem), reason)


def _with_reason(found: Plan, fallback_reason: str | None) -> Plan:
    if found.is_tuned:
        return found.described(reason=f"{found.explanation.reason}, and this config is from the tuning file")
    return found.described(reason=fallback_reason) if fallback_reason else found


def _with_self_tests(found: Plan, problem: GemmProblem, status: KernelStatus) -> Plan:
    def plan_again(
        x: Any, scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor, *offsets: Tensor
    ) -> None:
        plan.cache_clear()
        rows = x if isinstance(x, Packed) else x.reshape(problem.m, problem.k)
        plan(status.backend, *problem).run(rows, scales, w, bias, out.view(problem.m, problem.n), *offsets)

    cases, shape = status.backend.test_cases(problem), (problem.n, problem.k)
    found = found._replace(run=self_tested(status, found.run, cases["run"], plan_again, shape))
    if found.run_backward is None:
        return found
    backward = status_of(status.backend, "grouped gradient kernel")
    return found._replace(
        run_backward=self_tested(backward, found.run_backward, cases["run_backward"], shape=shape)
    )


def _warn_of_fallback(explanation: Explanation) -> None:
    warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")


def _explain_empty(w: Packed) -> Explanation:
    return Explanation(get_backend(w.device).name, "none", "the GEMM is empty")


# --- Dense


def _describe_x(
    x: Tensor | Packed, w: Packed, activations: str | None, has_input_scale: bool
) -> tuple[Any, ...]:
    """Returns the output's leading sizes, x's dtype, its `ActQuant`, and its `ExactDtype` if it is packed."""
    *leading, _ = x.shape
    if isinstance(x, Packed):
        return [math.prod(leading)], torch.bfloat16, ActQuant(x.format.name), x.exact_dtype
    is_plain = activations is None and w.rotation is None
    act_quant = NO_ACT_QUANT if is_plain else ActQuant(activations, w.rotation, has_input_scale)
    return leading, x.dtype, act_quant, None


def explain(x: Tensor | Packed, w: Packed, activations: str | None, out_dtype: torch.dtype) -> Explanation:
    """Returns what `linear` would run. Only x's shape and dtype matter."""
    leading, dtype, act_quant, x_exact_dtype = _describe_x(x, w, activations, False)
    if (m := math.prod(leading)) == 0 or 0 in w.shape:
        return _explain_empty(w)
    fields = w.format, dtype, m, *w.shape, None, w.layout, w.exact_dtype, out_dtype, None
    return plan(get_backend(w.device), *fields, act_quant, x_exact_dtype).explanation


def linear(
    x: Tensor | Packed,
    w: Packed,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """Returns `x @ w.T + bias`, for checked x [..., K] and w [N, K]. A packed x gives a matrix."""
    device = x.device
    if (is_cuda := w.codes.is_cuda) and (index := device.index) != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return linear(x, w, bias, activations, input_scale, out_dtype)

    leading, dtype, act_quant, x_exact_dtype = _describe_x(x, w, activations, input_scale is not None)
    m, (n, k) = math.prod(leading), w.shape
    out = torch.empty(*leading, n, dtype=out_dtype, device=device)
    if m == 0 or n == 0 or k == 0:
        return out.zero_() if bias is None else out.copy_(bias)

    backend = get_backend(device)
    if input_scale is not None and input_scale.dim():
        # One scale per row, which only the converter takes.
        rows = x.reshape(m, k)  # type: ignore[union-attr]
        x, input_scale = backend.quantize_activations(rows, act_quant, input_scale)
        dtype, act_quant = act_quant.result_dtype(dtype), NO_ACT_QUANT
    bias_dtype = None if bias is None else bias.dtype
    found = plan(
        backend,
        w.format,
        dtype,
        m,
        n,
        k,
        None,
        w.layout,
        w.exact_dtype,
        out_dtype,
        bias_dtype,
        act_quant,
        x_exact_dtype,
    )
    if is_cuda and cuda_graphs.is_capturing(index):
        for each in (w, x) if isinstance(x, Packed) else (w,):
            cuda_graphs.record_capture(each, found.exact_dtype)
    if found.is_fallback:
        _warn_of_fallback(found.explanation)

    bias = None if bias is None else bias.contiguous()
    # Two views would be a fifth of the host time of one layer in an eager model.
    if len(leading) == 1 or isinstance(x, Packed) or (found.takes_any_rank and leading and x.is_contiguous()):
        found.run(x, input_scale, w, bias, out)
    else:
        found.run(x.reshape(m, k), input_scale, w, bias, out.view(m, n))
    return out


# --- Grouped


def _grouped_plan(m: int, dtype: torch.dtype, w: Packed) -> Plan:
    """Returns the plan for m rows of this dtype, after any rotation and quantisation."""
    experts, n, k = w.shape
    return plan(get_backend(w.device), w.format, dtype, m, n, k, experts, w.layout, w.exact_dtype)


def explain_grouped(x: Tensor, w: Packed, activations: str | None) -> Explanation:
    """Returns what `grouped_linear` would run. Only x's shape and dtype matter."""
    if len(x) == 0 or 0 in w.shape:
        return _explain_empty(w)
    act_quant = ActQuant(activations, w.rotation)
    found = _grouped_plan(len(x), act_quant.result_dtype(x.dtype), w)
    return found.described(
        kernel=f"{act_quant}, then " * act_quant.changes_x + found.explanation.kernel
    ).explanation


def grouped_linear(
    x: Tensor,
    w: Packed,
    offsets: Tensor,
    bias: Tensor | None,
    activations: str | None,
    input_scale: Tensor | None,
) -> Tensor:
    """Multiplies each expert's rows of x [M, K] by its matrix of w [E, N, K]. All have been checked."""
    backend = get_backend(x.device)
    if x.is_cuda and x.get_device() != torch._C._cuda_getDevice():
        with backend.current():
            return grouped_linear(x, w, offsets, bias, activations, input_scale)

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
        x, x_scales = backend.quantize_activations(x, act_quant, input_scale)
    found = _grouped_plan(m, x.dtype, w)
    if found.is_fallback:
        _warn_of_fallback(found.explanation)
    if x.is_cuda and cuda_graphs.is_capturing(x.get_device()):
        cuda_graphs.record_capture(w, found.exact_dtype)
    found.run(x, x_scales, w, None if bias is None else bias.contiguous(), out, offsets.contiguous())
    return out


def grouped_input_gradient(dy: Tensor, w: Packed, offsets: Tensor) -> Tensor:
    """Returns `grouped_linear`'s gradient with respect to x: each expert's dy times its matrix."""
    dx = dy.new_empty((len(dy), w.shape[2]), dtype=torch.float32 if w.rotation else dy.dtype)
    if len(dy) == 0 or 0 in w.shape:
        return dx.zero_().to(dy.dtype)
    with get_backend(dy.device).current():
        _grouped_plan(len(dy), dy.dtype, w).run_backward(dy.contiguous(), w, dx, offsets.contiguous())
    return reference.rotate(dx, w.rotation).to(dy.dtype)
