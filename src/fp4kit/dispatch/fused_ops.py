"""Chooses between a self-tested Triton kernel and torch, for the operations that are not GEMMs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import RandomTensors, self_tested_functions
from fp4kit.dispatch.test_cases import Inputs
from fp4kit.reference import decode, experts, gptq
from fp4kit.reference.decode import AttentionLayer, DecodeState
from fp4kit.reference.experts import Gating, Routing

# --- Mixtures of experts


class MoeKernels(NamedTuple):
    route: Callable[[Tensor, Tensor, int], Routing]
    gate: Callable[[Tensor, Gating], Tensor]
    combine: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]


def _route_inputs(random: RandomTensors, x: Tensor, chosen: Tensor, count: int) -> Inputs:
    return random.normal(x), random.integers(chosen, count), count


def _gate_inputs(random: RandomTensors, both: Tensor, gating: Gating) -> Inputs:
    # Wide enough to reach gpt-oss's clamps.
    return random.normal(both, 4), gating


def _combine_inputs(
    random: RandomTensors, rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype
) -> Inputs:
    return random.normal(rows), random.integers(places, len(rows)), random.normal(weights), dtype


MOE_IN_TORCH = MoeKernels(experts.route, experts.gate, experts.combine)
MOE_CASES = {
    "route": SelfTestCase(experts.route, _route_inputs),
    "gate": SelfTestCase(experts.gate, _gate_inputs, sampled=(0,)),
    "combine": SelfTestCase(experts.combine, _combine_inputs, sampled=(1, 2)),
}


@functools.cache
def moe_kernels(backend: Backend) -> MoeKernels:
    if backend.gpu is None:
        return MOE_IN_TORCH
    from fp4kit.kernels import moe

    return MoeKernels(**self_tested_functions(backend, moe, MOE_CASES, backend.gpu))


# --- Decoding


def _attention_inputs(
    random: RandomTensors, q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, state: DecodeState
) -> Inputs:
    q, k, v, keys, values = map(random.normal, (q, k, v, layer.keys, layer.values))
    return q, k, v, layer._replace(keys=keys, values=values), state


def _all_random(random: RandomTensors, *arguments: Any) -> Inputs:
    return tuple(random.normal(each) if isinstance(each, Tensor) else each for each in arguments)


DECODE_CASES = {
    "decode_attention": SelfTestCase(decode.decode_attention, _attention_inputs, outputs=(3,)),
    "fused_add_rms_norm": SelfTestCase(decode.fused_add_rms_norm, _all_random),
    "silu_and_mul": SelfTestCase(decode.silu_and_mul, _all_random),
    "router_logits": SelfTestCase(decode.router_logits, _all_random),
    "topk_softmax": SelfTestCase(decode.topk_softmax, _all_random),
}


@functools.cache
def decode_kernels(backend: Backend) -> Any:
    """Returns a namespace with the functions of `reference.decode`, or None if the device has no Triton."""
    if backend.gpu is None:
        return None
    from fp4kit.kernels import decode as kernels

    return SimpleNamespace(**self_tested_functions(backend, kernels, DECODE_CASES, backend.gpu))


# --- GPTQ

# One rounding that tips the other way changes the rest of its row.
GPTQ_TIES = 0.05


def _gptq_inputs(
    random: RandomTensors, ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format
) -> Inputs:
    return random.normal(ideal, 2).mul_(format.decode_scales(candidates[0])), factor, candidates, format


GPTQ_CASES = {"best_block": SelfTestCase(gptq.best_block, _gptq_inputs, ties=lambda *_: GPTQ_TIES)}


@functools.cache
def _best_block_on(backend: Backend) -> Callable[..., tuple[Tensor, Tensor]]:
    if backend.gpu is None:
        return gptq.best_block
    from fp4kit.kernels import gptq as kernels

    return self_tested_functions(backend, kernels, GPTQ_CASES)["best_block"]


def gptq_best_block(
    ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format
) -> tuple[Tensor, Tensor]:
    """Runs `reference.gptq.best_block`, as a kernel where the device has one."""
    with (backend := get_backend(ideal.device)).current():
        return _best_block_on(backend)(ideal, factor, candidates, format)
