"""Measures how far a quantised language model's predictions are from the original's, and in which layers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import nn
from fp4kit.models.layers import linears, stacks, to_nk_order, weight_names
from fp4kit.models.structure import size_of

# How many tokens' full distributions are held in fp32 at once.
ROWS = 256


@dataclass(frozen=True)
class LayerLoss:
    name: str
    format: str
    # The relative L2 error of the layer's output on the reference's inputs, as an RMS over tokens.
    error: float


@dataclass(frozen=True)
class Report:
    tokens: int
    perplexity: float
    reference_perplexity: float
    # KL(reference || model) in nats, and whether their likeliest tokens agree, as means over tokens.
    kl: float
    top1_agreement: float
    bytes: int
    reference_bytes: int
    # Every FP4 layer that ran, the worst first.
    layers: list[LayerLoss]


def _logits(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    with stacks.within_grouped_mm_limit(model):
        return model(**inputs, use_cache=False).logits.flatten(0, 1)


def _metric_sums(logits: Tensor, reference_logits: Tensor, following: Tensor) -> Tensor:
    """Returns the sums of both models' negative log-likelihoods, of the KL, and of top-1 agreements."""
    own, other = (each.to(logits.device).float().log_softmax(-1) for each in (logits, reference_logits))
    nlls = (F.nll_loss(each, following, ignore_index=-1, reduction="sum") for each in (own, other))
    # A token that the reference rules out adds nothing, even where both are minus infinity.
    kl = (other.exp() * (other - own)).masked_fill_(other == -torch.inf, 0).sum()
    return torch.stack((*nlls, kl, (own.argmax(-1) == other.argmax(-1)).sum())).double().cpu()


def _are_alike(layer: Any, other: Any) -> bool:
    if isinstance(layer, nn.Experts) and stacks.is_stack(other):
        return to_nk_order(other, other.down_proj).shape == layer.down_proj.shape
    return (
        isinstance(layer, nn.Linear)
        and linears.is_linear(other)
        and linears.features(other) == layer.weight.shape
    )


def _weight_of(layer: Any) -> Any:
    return getattr(layer, weight_names(layer)[0])


class _LayerComparison:
    """Runs each FP4 layer on the input that the reference's layer of the same name gets."""

    def __init__(self, model: torch.nn.Module, reference: torch.nn.Module) -> None:
        others = dict(reference.named_modules())
        self._pairs: dict[str, tuple[Any, Any]] = {
            name: (layer, other)
            for name, layer in model.named_modules()
            if _are_alike(layer, other := others.get(name))
        }
        self._sums: dict[str, Tensor] = {}

    def watching(self, real: Tensor) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for name, (_, other) in self._pairs.items():
            stack.enter_context(other.register_forward_hook(functools.partial(self._compare, name, real)))
        return stack

    def _compare(
        self, name: str, real: Tensor, other: Any, inputs: tuple[Tensor, ...], expected: Tensor
    ) -> None:
        layer = self._pairs[name][0]
        x, *routing, expected = (
            each.to(_weight_of(layer).device).flatten(0, -2) for each in (*inputs, expected)
        )
        # A bias is exact, and would make the error look small.
        signal = expected.float() if getattr(layer, "bias", None) is None else expected.float() - layer.bias
        errors = (layer(x, *routing).float() - expected).square().sum(-1) / signal.square().sum(-1)
        counts = signal.any(-1) & (real.flatten().to(x.device) if len(x) == real.numel() else True)
        self._sums[name] = self._sums.get(name, 0) + torch.stack(
            (errors.where(counts, 0).sum(), counts.sum())
        )

    def losses(self) -> list[LayerLoss]:
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        losses = [
            LayerLoss(name, _weight_of(self._pairs[name][0]).format, float(mean.sqrt()))
            for name, mean in means.items()
        ]
        return sorted(losses, key=lambda loss: (loss.error == loss.error, -loss.error))


@torch.no_grad()
def evaluate(
    model: Any,
    reference: Any,
    batches: Iterable[Mapping[str, Tensor]],
    advance: Callable[[], None] = lambda: None,
    by_layer: bool = True,
) -> Report:
    """Compares the models on right-padded batches. Perplexity covers the tokens after each row's first."""
    layers = _LayerComparison(model, reference)
    totals = torch.zeros(4, dtype=torch.float64)
    tokens = 0
    predicted = 0
    for batch in batches:
        inputs = {name: value.to(model.device) for name, value in batch.items()}
        real = inputs["attention_mask"].bool()
        following = F.pad(inputs["input_ids"].masked_fill(~real, -1)[:, 1:], (0, 1), value=-1)[real]
        with layers.watching(real) if by_layer else contextlib.nullcontext():
            expected = _logits(reference, inputs)
        logits = _logits(model, inputs)
        for rows, targets in zip(
            real.flatten().nonzero()[:, 0].split(ROWS), following.split(ROWS), strict=True
        ):
            totals += _metric_sums(logits[rows], expected[rows.to(expected.device)], targets)
        tokens, predicted = tokens + len(following), predicted + int((following >= 0).sum())
        advance()
    perplexities, means = (totals[:2] / predicted).exp().tolist(), (totals[2:] / tokens).tolist()
    return Report(tokens, *perplexities, *means, size_of(model), size_of(reference), layers.losses())  # type: ignore[call-arg]
