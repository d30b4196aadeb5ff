"""Measures a layer's two grouped products against torch's, and the whole layer round them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import nn
from fp4kit.bench import timing
from fp4kit.bench.measure import CHECKED_ROWS, PEER_ERROR, Options, judge
from fp4kit.ops import explain, grouped_linear, quantize
from fp4kit.reference.experts import experts_of, route
from fp4kit.tensor import FP4Tensor

Product = Callable[[Tensor, Tensor], Tensor]
# Given a stack, the rows of x and their dtype, another library's products of x and offsets by contender.
GroupedPeer = Callable[[FP4Tensor, int, torch.dtype], Mapping[str, Product]]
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
    # Of both products.
    time_us: float
    spread: float
    dense_us: float
    speedup: float
    # Of `nn.Experts`, which also sorts, gathers, gates and combines.
    layer_us: float
    # The worse product's relative L2 distance from fp64.
    error: float
    correct: bool
    peer_us: dict[str, float] = field(default_factory=dict)


def routings(layer: Layer, tokens: int, device: torch.device) -> list[Tensor]:
    """Each call has its own, in which every token draws its experts evenly."""
    generator = torch.Generator("cpu").manual_seed(0)
    if tokens == 1:
        # So that none is met again while it is still in L2.
        turns = torch.randperm(layer.experts, generator=generator).to(device)
        return list(turns.view(-1, 1, layer.top_k))
    scores = torch.rand((timing.GRAPH_CALLS, tokens, layer.experts), generator=generator)
    return list(scores.topk(layer.top_k).indices.to(device))


def exact_rows(x: Tensor, w: FP4Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows from all over x, and their products in fp64."""
    rows = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), device=x.device).long()
    weights, owners = w.dequantize(torch.float32), experts_of(offsets, len(x))[rows].tolist()
    return rows, torch.stack(
        [weights[e].double() @ x[row].double() for row, e in zip(rows, owners, strict=True)]
    )


def _both(products: Sequence[Product], inputs: Sequence[Tensor], offsets: Tensor) -> list[Tensor]:
    return [product(x, offsets) for product, x in zip(products, inputs, strict=True)]


def _packed(w: FP4Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return grouped_linear(x, w, offsets)


def _dense(w: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(x, w.mT, offs=offsets)


@torch.no_grad()
def measure(
    layer: Layer, tokens: int, formats: Sequence[str], options: Options, peer: GroupedPeer | None = None
) -> Iterator[ExpertsResult]:
    device, generator = options.device, torch.Generator(options.device).manual_seed(0)
    _, experts, top_k, hidden, inner, gating = layer

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=options.dtype)

    dense = [normal(experts, n, k).mul_(k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))]
    states, shares = normal(tokens, hidden), normal(tokens, top_k).softmax(-1)
    inputs, choices = [normal(tokens * top_k, k) for k in (hidden, inner)], routings(layer, tokens, device)
    all_offsets = [route(states[:, :1], chosen, experts).offsets for chosen in choices]

    def calls(products: Sequence[Product]) -> list[timing.Call]:
        each = [functools.partial(_both, products, inputs, offsets) for offsets in all_offsets]
        for call in each:
            call()
        return list(each)

    for format in formats:
        stacks = [quantize(weight, format) for weight in dense]
        contenders: dict[str, list[Product]] = {OURS: [functools.partial(_packed, w) for w in stacks]}
        for w in stacks if peer else ():
            for name, product in peer(w, tokens * top_k, options.dtype).items():  # type: ignore[misc]
                contenders.setdefault(name, []).append(product)
        verdicts: dict[str, list[tuple[float, bool]]] = {name: [] for name in contenders}
        for index, (x, w) in enumerate(zip(inputs, stacks, strict=True)):
            rows, exact = exact_rows(x, w, all_offsets[0])
            for name, products in contenders.items():
                verdicts[name].append(judge(products[index](x, all_offsets[0])[rows], exact))
        errors = {name: max(error for error, _ in each) for name, each in verdicts.items()}
        for name, error in errors.items():
            if name != OURS and not error < PEER_ERROR:
                raise RuntimeError(f"{name} is off by {error:.1e} on {layer.name} with {tokens} tokens")

        module = nn.Experts(*stacks, gating=gating)
        timed = {name: calls(products) for name, products in contenders.items()}
        timed[DENSE] = calls([functools.partial(_dense, weight) for weight in dense])
        timed[WHOLE] = [functools.partial(module, states, chosen, shares) for chosen in choices]
        timings = timing.time_all(timed, device, options.separated)
        times = {name: each.microseconds for name, each in timings.items()}
        ours, theirs, whole = (times.pop(name) for name in (OURS, DENSE, WHOLE))
        kernels = [explain(x, w).kernel for x, w in zip(inputs, stacks, strict=True)]
        is_correct = all(passed for _, passed in verdicts[OURS])
        yield ExpertsResult(
            layer.name,
            tokens,
            format,
            kernels,
            ours,
            timings[OURS].spread,
            theirs,
            theirs / ours,
            whole,
            errors[OURS],
            is_correct,
            times,
        )
