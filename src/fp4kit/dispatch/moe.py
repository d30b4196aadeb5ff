"""Chooses between self-tested Triton kernels and torch, for all of an MoE layer but its packed GEMMs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.dispatch.self_test import RandomTensors, self_tested_functions
from fp4kit.dispatch.test_cases import Inputs, grouped_offsets
from fp4kit.reference import experts
from fp4kit.reference.experts import Gating, Routing


class MoeKernels(NamedTuple):
    """The functions of these names in `reference/experts.py`."""

    route: Callable[[Tensor, Tensor, int], Routing]
    gate: Callable[[Tensor, Gating], Tensor]
    combine: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]
    gate_gradient: Callable[[Tensor, Tensor, Gating], Tensor]
    combine_gradient: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    grouped_mm: Callable[[Tensor, Tensor, Tensor], Tensor]
    grouped_outer: Callable[[Tensor, Tensor, Tensor], Tensor]


def _route_inputs(random: RandomTensors, x: Tensor, chosen: Tensor, count: int) -> Inputs:
    return random.normal(x), random.integers(chosen, count), count


def _gate_inputs(random: RandomTensors, both: Tensor, gating: Gating) -> Inputs:
    # Wide enough to reach gpt-oss's clamps.
    return random.normal(both, 4), gating


def _combine_inputs(
    random: RandomTensors, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype
) -> Inputs:
    return random.normal(rows), random.integers(places, len(rows)), random.normal(weights), dtype


def _gate_gradient_inputs(random: RandomTensors, dy: Tensor, *arguments: Any) -> Inputs:
    return random.normal(dy), *_gate_inputs(random, *arguments)


def _combine_gradient_inputs(
    random: RandomTensors, dy: Tensor, rows: Tensor, places: Tensor, weights: Tensor
) -> Inputs:
    return random.normal(dy), random.normal(rows), places, random.normal(weights)


def _grouped_inputs(random: RandomTensors, rows: Tensor, other: Tensor, offsets: Tensor) -> Inputs:
    return random.normal(rows), random.normal(other), grouped_offsets(random, offsets, len(rows))


MOE_IN_TORCH = MoeKernels(*(getattr(experts, name) for name in MoeKernels._fields))
MOE_CASES = {
    "route": SelfTestCase(experts.route, _route_inputs),
    "combine": SelfTestCase(experts.combine, _combine_inputs, sampled=(1, 2)),
    "combine_gradient": SelfTestCase(experts.combine_gradient, _combine_gradient_inputs),
}
GATING_CASES = {
    "gate": SelfTestCase(experts.gate, _gate_inputs, sampled=(0,)),
    "gate_gradient": SelfTestCase(experts.gate_gradient, _gate_gradient_inputs, sampled=(0, 1)),
}
GROUPED_CASES = {
    "grouped_mm": SelfTestCase(experts.grouped_mm, _grouped_inputs, sampled=(0,)),
    "grouped_outer": SelfTestCase(experts.grouped_outer, _grouped_inputs),
}


@functools.cache
def moe_kernels(backend: Backend) -> MoeKernels:
    if backend.gpu is None:
        return MOE_IN_TORCH
    from fp4kit.kernels import gating, grouped_mm, moe

    return MoeKernels(
        **self_tested_functions(backend, moe, MOE_CASES, backend.gpu),
        **self_tested_functions(backend, gating, GATING_CASES, backend.gpu),
        **self_tested_functions(backend, grouped_mm, GROUPED_CASES, backend.gpu),
    )
