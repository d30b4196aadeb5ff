"""Chooses between a self-tested Triton kernel and torch, for the operations that are not GEMMs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.dispatch.cpu import available_isas
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import (
    SAMPLED_ROWS,
    SEED,
    KernelStatus,
    RandomTensors,
    self_tested,
    self_tested_functions,
)
from fp4kit.dispatch.test_cases import Inputs
from fp4kit.reference import decode, experts, gptq
from fp4kit.reference.decode import Heads, LayerCache, Norm, Update
from fp4kit.reference.experts import Gating, Routing

# --- Decoding


def _attention_inputs(
    random: RandomTensors, qkv: Tensor, heads: Heads, cache: LayerCache, *rest: Any
) -> Inputs:
    qkv, keys, values = map(random.normal, (qkv, cache.keys, cache.values))
    return qkv, heads, cache._replace(keys=keys, values=values), *rest


def _norm_inputs(random: RandomTensors, residual: Tensor, update: Update | None, norm: Norm) -> Inputs:
    update = update and update._replace(rows=random.normal(update.rows))
    return random.normal(residual), update, norm._replace(weight=random.normal(norm.weight))


def _all_random(random: RandomTensors, *arguments: Any) -> Inputs:
    return tuple(random.normal(each) if isinstance(each, Tensor) else each for each in arguments)


def _dense_inputs(random: RandomTensors, x: Tensor, weight: Tensor, bias: Tensor | None) -> Inputs:
    """A whole head could take gigabytes, and any number of its rows runs the same variant."""
    return _all_random(random, x, weight[:SAMPLED_ROWS], None if bias is None else bias[:SAMPLED_ROWS])


DECODE_CASES = {
    "decode_attention": SelfTestCase(decode.decode_attention, _attention_inputs, outputs=(2,)),
    "prefill_attention": SelfTestCase(decode.prefill_attention, _attention_inputs, outputs=(2,)),
    "add_rms_norm": SelfTestCase(decode.add_rms_norm, _norm_inputs),
    "dense_linear": SelfTestCase(decode.dense_linear, _dense_inputs),
    "topk_softmax": SelfTestCase(decode.topk_softmax, _all_random),
}


@functools.cache
def decode_kernels(backend: Backend) -> Any:
    """Returns a namespace with the functions of `DECODE_CASES`, for a device that has Triton."""
    from fp4kit.kernels import decode as kernels

    return SimpleNamespace(**self_tested_functions(backend, kernels, DECODE_CASES, backend.gpu))


def _topk_route(x: Tensor, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Routing, Tensor]:
    chosen, weights = decode.topk_softmax(logits, top_k, renormalize)
    return experts.route(x, chosen, logits.shape[1]), weights


def _cpu_examples(dtype: torch.dtype, has_experts: bool) -> list[tuple[Any, ...]]:
    """Returns each CPU kernel with its reference, and ragged arguments that use all its options."""
    from fp4kit.kernels.cpu import attention, gemv, router
    from fp4kit.kernels.cpu import decode as rows

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device="cpu")

    generator = torch.Generator("cpu").manual_seed(SEED)
    x, norm = normal(3, 72), Norm(normal(72), 0.1, 1.0)
    length = torch.tensor([18], dtype=torch.int32, device="cpu")
    head_norm = norm._replace(weight=normal(24))
    cache = LayerCache(
        normal(3, 2, 20, 24), normal(3, 2, 20, 24), normal(3, 20) < 1, normal(3, 20, 12).float()
    )
    heads = Heads(0.1, head_norm, head_norm, normal(4), 13)
    examples = [
        (rows.add_rms_norm, decode.add_rms_norm, x, Update(normal(3, 72), 0.5, norm), norm),
        (rows.gate, experts.gate, normal(3, 200), Gating(False, 1.5, 1.5, 1.0, 0.1)),
        (attention.decode_attention, decode.decode_attention, normal(3, 192), heads, cache, length),
        (gemv.dense_linear, decode.dense_linear, x, normal(43, 72), normal(43)),
        (router.topk_route, _topk_route, x, normal(3, 11), 4, True),
    ]
    return examples if has_experts else examples[:-1]


@functools.cache
def has_cpu_decode_kernels(backend: Backend, dtype: torch.dtype, has_experts: bool) -> bool:
    """Compiles and self-tests the CPU's decoder kernels, and returns whether they can be used."""
    if backend.device.type != "cpu" or backend.is_forced or not available_isas()[0]:
        return False
    from fp4kit.kernels.cpu.graph import Graph

    def replayed(kernel: Callable[..., Any], *arguments: Any) -> Any:
        results = kernel(graph := Graph(is_recording=True), *arguments)
        graph.replay()
        return results

    status = KernelStatus(backend, "CPU's decode step")
    for kernel, reference, *arguments in _cpu_examples(dtype, has_experts):
        case = SelfTestCase(reference, lambda _, *same: same)
        self_tested(status, functools.partial(replayed, kernel), case)(*arguments)
    return status.failure is None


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
