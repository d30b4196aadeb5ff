"""Runs dense and grouped GEMMs, each on a cached plan from the fastest backend that can take it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.activations import AUTO, NO_ACT_QUANT, ROTATIONS, ActQuant
from fp4kit.core.environment import warn_once
from fp4kit.core.packed import Packed
from fp4kit.dispatch import cuda_graphs
from fp4kit.dispatch.backend import Backend, Explanation, Plan
from fp4kit.dispatch.packing import dequantize, expand
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import KernelStatus, self_tested, status_of
from fp4kit.kernels.problem import GemmProblem
from fp4kit.reference.experts import expert_ids

# --- Plans


@functools.lru_cache(maxsize=1 << 16)
def plan(backend: Backend, *fields: Any) -> Plan:
    """Returns the plan for a `GemmProblem`, given as its fields because a plain tuple is quicker to build.

    Planning takes about a millisecond, so a range of M shares one plan. The FP8 tensor cores come first if
    the activations allow them. It then walks down from the device's backend, past each that lacks support or
    has failed a self-test.
    """
    asked, candidate, reason = GemmProblem(*fields), backend, None
    if (end := backend.range_end(asked.m)) != asked.m:
        return plan(backend, *asked._replace(m=end))
    kind = "grouped " * (asked.experts is not None) + "W8A16 " * asked.format.is_fp8
    if asked.act_quant.format in ("fp8", AUTO) and not (status := status_of(backend, "FP8 GEMM")).failure:
        with status.catching():
            if found := backend.plan_fp8(asked):
                return _with_reason(_with_self_tests(found, asked.as_w4a8(), asked, status), None)

    problem = asked._replace(act_quant=asked.act_quant.without_auto())
    while candidate.fallback is not None:
        status = status_of(backend, f"{kind}{candidate.name} GEMM")
        unsupported = candidate.unsupported_reason(problem)
        if not (unsupported or status.failure):
            with status.catching():
                return _with_reason(_with_self_tests(candidate.plan(problem), problem, asked, status), reason)
        candidate, reason = candidate.fallback, unsupported or status.failure
    return _with_reason(candidate.plan(problem), reason)


def _with_reason(found: Plan, fallback_reason: str | None) -> Plan:
    if found.is_tuned:
        return found.described(reason=f"{found.explanation.reason}, and this config is from the tuning file")
    return found.described(reason=fallback_reason) if fallback_reason else found


def _with_self_tests(found: Plan, problem: GemmProblem, asked: GemmProblem, status: KernelStatus) -> Plan:
    """Wraps the plan for `problem`, which is `asked` with "auto" decided."""

    def plan_again(
        x: Any, scales: Tensor | None, w: Packed, bias: Tensor | None, out: Tensor, *offsets: Tensor
    ) -> None:
        plan.cache_clear()
        rows = x if isinstance(x, Packed) else x.reshape(-1, problem.k)
        plan(status.backend, *asked).run(rows, scales, w, bias, out.view(-1, problem.n), *offsets)

    cases, shape = status.backend.test_cases(problem, found.rounds_weight), (problem.n, problem.k)
    found = found._replace(run=self_tested(status, found.run, cases["run"], plan_again, shape))
    if found.run_backward is None:
        return found
    backward = status_of(status.backend, "grouped gradient kernel")
    return found._replace(
        run_backward=self_tested(backward, found.run_backward, cases["run_backward"], shape=shape)
    )


def _warn_of_fallback(explanation: Explanation) -> None:
    warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")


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


def plan_for(x: Tensor | Packed, w: Packed, activations: str | None, out_dtype: torch.dtype) -> Plan:
    """Returns what `linear` would run, or `grouped_linear` for a stack. Only x's shape and dtype matter."""
    leading, dtype, act_quant, x_exact_dtype = _describe_x(x, w, activations, False)
    backend, (experts, n, k) = get_backend(w.device), (None, *w.shape)[-3:]
    if (m := math.prod(leading)) == 0 or 0 in w.shape:
        return Plan(Explanation(backend.name, "none", "the GEMM is empty"), lambda *_: None)
    fields = w.format, dtype, m, n, k, experts, w.layout, w.exact_dtype, out_dtype, None
    return plan(backend, *fields, act_quant, x_exact_dtype)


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


# The backward pass dequantises a band of about this many weights at a time. Fewer would leave SMs idle.
CPU_BAND_ELEMENTS = 1 << 20
GPU_BAND_ELEMENTS = 1 << 26
# A band starts on a whole chunk of every layout, and on a whole rotation.
BAND_ALIGNMENT = max(ROTATIONS)


def input_gradient(dy: Tensor, w: Packed, dtype: torch.dtype) -> Tensor:
    """Returns `dy @ w`. It dequantises one band of columns at a time, so each output is one dense GEMM."""
    if torch.is_autocast_enabled(kind := "cuda" if dy.is_cuda else "cpu"):
        with torch.autocast(kind, enabled=False):
            return input_gradient(dy, w, dtype)
    n, k = w.shape
    # Many CPUs have no fast 16-bit GEMM.
    dy = dy.float() if dy.is_cpu or dy.dtype != dtype else dy
    elements = CPU_BAND_ELEMENTS if dy.is_cpu else GPU_BAND_ELEMENTS
    if (width := max(1, elements // max(n, 1) // BAND_ALIGNMENT) * BAND_ALIGNMENT) >= k:
        dx = dy.mm(expand(w, dy.dtype))
        return dx if dx.dtype == dtype else dx.to(dtype)
    dx = dy.new_empty((len(dy), k), dtype=dtype)
    for first in range(0, k, width):
        columns = slice(first, first + width)
        dx[:, columns] = dy @ dequantize(w, dy.dtype, columns)
    return dx


# --- Grouped


def _grouped_plan(x: Tensor, w: Packed, out_dtype: torch.dtype, act_quant: ActQuant = NO_ACT_QUANT) -> Plan:
    experts, n, k = w.shape
    fields = w.format, x.dtype, len(x), n, k, experts, w.layout, w.exact_dtype, out_dtype, None, act_quant
    return plan(get_backend(w.device), *fields, None)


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

    act_quant = ActQuant(activations, w.rotation, input_scale is not None)
    if input_scale is not None and input_scale.dim():
        # One scale per row, which only the converter takes.
        input_scale = input_scale[expert_ids(offsets, m).clamp_(max=experts - 1)]
        (x, input_scale), act_quant = backend.quantize_activations(x, act_quant, input_scale), NO_ACT_QUANT
    found = _grouped_plan(x, w, out.dtype, act_quant)
    if found.is_fallback:
        _warn_of_fallback(found.explanation)
    if x.is_cuda and cuda_graphs.is_capturing(x.get_device()):
        cuda_graphs.record_capture(w, found.exact_dtype)
    found.run(x, input_scale, w, None if bias is None else bias.contiguous(), out, offsets.contiguous())
    return out


def grouped_input_gradient(dy: Tensor, w: Packed, offsets: Tensor) -> Tensor:
    """Returns `grouped_linear`'s gradient with respect to x: each expert's dy times its matrix."""
    dx = dy.new_empty((len(dy), w.shape[2]), dtype=torch.float32 if w.rotation else dy.dtype)
    if len(dy) == 0 or 0 in w.shape:
        return dx.zero_().to(dy.dtype)
    with get_backend(dy.device).current():
        _grouped_plan(dy, w, dy.dtype).run_backward(dy.contiguous(), w, dx, offsets.contiguous())
    return reference.rotate(dx, w.rotation).to(dy.dtype)
