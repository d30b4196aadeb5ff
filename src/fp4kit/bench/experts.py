"""Measures an MoE layer's two grouped GEMMs against torch's, and the whole layer around them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import nn, reference
from fp4kit.bench import timing
from fp4kit.bench.measure import PEER_ERROR, Options, arithmetic_of, checked_rows, judge
from fp4kit.ops import explain, grouped_linear, quantize
from fp4kit.reference.experts import expert_ids, route
from fp4kit.tensor import FP4Tensor

GroupedGemm = Callable[[Tensor, Tensor], Tensor]
# Maps a stack, its offsets, and x's rows and dtype to another library's GEMMs, by name.
GroupedPeer = Callable[[FP4Tensor, Sequence[Tensor], int, torch.dtype], Mapping[str, GroupedGemm]]
OURS, DENSE, WHOLE = "fp4kit", "torch", "layer"


class Layer(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    gating: str


LAYERS = {
    "cuda": (
        Layer("gpt-oss-20b", 32, 4, 2880, 2880, "gpt-oss"),
        Layer("Qwen3-30B-A3B", 128, 8, 2048, 768, "silu"),
    ),
    "cpu": (Layer("small", 8, 2, 256, 128, "silu"),),
}
TOKENS = {"cuda": (1, 16, 256, 4096), "cpu": (1, 16)}


@dataclass(frozen=True)
class ExpertsResult:
    layer: str
    tokens: int
    format: str
    kernels: list[str]
    # The time of both GEMMs.
    time_us: float
    spread: float
    dense_us: float
    speedup: float
    # The time of `nn.Experts`, which also sorts, gathers, gates and combines.
    layer_us: float
    # The larger of the two GEMMs' relative L2 distances from fp64.
    error: float
    correct: bool
    peer_us: dict[str, float] = field(default_factory=dict)


def routings(layer: Layer, tokens: int, device: torch.device) -> list[Tensor]:
    """Returns a routing for each call, in which every token draws its experts uniformly."""
    generator = torch.Generator("cpu").manual_seed(0)
    if tokens == 1:
        # Enough copies that none is reused while it is still in L2.
        turns = torch.randperm(layer.experts, generator=generator).to(device)
        return list(turns.view(-1, 1, layer.top_k))
    scores = torch.rand((timing.GRAPH_CALLS, tokens, layer.experts), generator=generator)
    return list(scores.topk(layer.top_k).indices.to(device))


def _both(gemms: Sequence[GroupedGemm], inputs: Sequence[Tensor], offsets: Tensor) -> list[Tensor]:
    return [gemm(x, offsets) for gemm, x in zip(gemms, inputs, strict=True)]


def _packed(w: FP4Tensor, activations: str | None, x: Tensor, offsets: Tensor) -> Tensor:
    return grouped_linear(x, w, offsets, activations=activations)


def _dense(w: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(x, w.mT, offs=offsets)


def _judged(
    gemms: Sequence[GroupedGemm],
    inputs: Sequence[Tensor],
    stacks: Sequence[FP4Tensor],
    offsets: Tensor,
    activations: str | None = None,
) -> tuple[float, bool]:
    """Returns the larger of the two GEMMs' errors, and whether both pass."""
    verdicts = []
    for y, x, w in zip(_both(gemms, inputs, offsets), inputs, stacks, strict=True):
        rows, (act_quant, weights, allowance) = checked_rows(x), arithmetic_of(x, w, activations)
        pairs = zip(x[rows], expert_ids(offsets, len(x))[rows].tolist(), strict=True)
        exact = torch.cat([reference.linear(row[None], weights[expert], act_quant) for row, expert in pairs])
        verdicts.append(judge(y[rows], exact, allowance))
    return max(error for error, _ in verdicts), all(passes for _, passes in verdicts)


@torch.no_grad()
def measure(
    layer: Layer, tokens: int, format: str, options: Options, peer: GroupedPeer | None = None
) -> ExpertsResult:
    name, experts, top_k, hidden, inner, gating = layer
    device, activations = options.device, options.activations
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=options.dtype)

    dense = [normal(experts, n, k).mul_(k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))]
    stacks = [quantize(weight, format) for weight in dense]
    inputs = [normal(tokens * top_k, k) for k in (hidden, inner)]
    states = normal(tokens, hidden)
    shares = normal(tokens, top_k).softmax(-1)
    choices = routings(layer, tokens, device)
    all_offsets = [route(states[:, :1], chosen, experts).offsets for chosen in choices]

    contenders: dict[str, list[GroupedGemm]] = {
        OURS: [functools.partial(_packed, w, activations) for w in stacks]
    }
    error, is_correct = _judged(contenders[OURS], inputs, stacks, all_offsets[0], activations)
    peers = [peer(w, all_offsets, tokens * top_k, options.dtype) for w in stacks] if peer else [{}]
    for other in peers[0]:
        contenders[other] = [each[other] for each in peers]
        if not (peer_error := _judged(contenders[other], inputs, stacks, all_offsets[0])[0]) < PEER_ERROR:
            raise RuntimeError(f"{other} is off by {peer_error:.1e} on {name} with {tokens} tokens")
    contenders[DENSE] = [functools.partial(_dense, weight) for weight in dense]

    calls = {
        contender: [functools.partial(_both, gemms, inputs, offsets) for offsets in all_offsets]
        for contender, gemms in contenders.items()
    }
    module = nn.Experts(stacks[0], stacks[1], gating=gating, activations=activations)
    calls[WHOLE] = [functools.partial(module, states, chosen, shares) for chosen in choices]
    timings = timing.time_all(calls, device, options.separated)
    ours, theirs, whole = (timings.pop(each) for each in (OURS, DENSE, WHOLE))
    return ExpertsResult(
        *(name, tokens, format),
        kernels=[explain(x, w, activations=activations).kernel for x, w in zip(inputs, stacks, strict=True)],
        time_us=ours.microseconds,
        spread=ours.spread,
        dense_us=theirs.microseconds,
        speedup=theirs.microseconds / ours.microseconds,
        layer_us=whole.microseconds,
        error=error,
        correct=is_correct,
        peer_us={other: each.microseconds for other, each in timings.items()},
    )
