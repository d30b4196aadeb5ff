"""Whether Triton's kernels or torch's do the work round the experts' products."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit.dispatch.faults import first_fault
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.slow_paths import warn_once
from fp4kit.kernels.card import Card
from fp4kit.reference import experts as reference
from fp4kit.reference import relative_error
from fp4kit.reference.experts import GATINGS, Gating, Routing

CHECK_TOLERANCE = 1e-3


class Steps(NamedTuple):
    route: Callable[[Tensor, Tensor, int], Routing]
    gate: Callable[[Tensor, Gating], Tensor]
    combine: Callable[[Tensor, Tensor, Tensor, torch.dtype], Tensor]


IN_TORCH = Steps(reference.route, reference.gate, reference.combine)
_settled: dict[Card, Steps] = {}


def steps_for(platform: Platform) -> Steps:
    if (card := platform.card) is None or platform.family == "cpu":
        return IN_TORCH
    if card not in _settled:
        from fp4kit.kernels import routing

        steps = Steps(*(functools.partial(getattr(routing, name), card) for name in Steps._fields))
        if not platform.is_tested:
            if platform.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return IN_TORCH
            if fault := first_fault(_faults(steps, platform.device), platform):
                warn_once(f"the routing kernels failed their check on {card.name}: {fault}")
                steps = IN_TORCH
        _settled[card] = steps
    return _settled[card]


def _faults(steps: Steps, device: torch.device) -> Iterator[str]:
    """Each way of sorting, and each of gating."""
    generator = torch.Generator("cpu").manual_seed(0)
    for (tokens, top_k), gating in zip(((3, 2), (65, 8)), GATINGS.values(), strict=True):
        x = 4 * torch.randn((tokens, 48), generator=generator, device="cpu", dtype=torch.float16)
        chosen = torch.randint(5, (tokens, top_k), generator=generator, device="cpu")
        results = []
        for (route, gate, combine), where in ((steps, device), (IN_TORCH, x.device)):
            rows, offsets, places = route(x.to(where), chosen.to(where), 5)
            y = combine(gate(rows, gating), places, x[:, :top_k].contiguous().to(where), torch.float32)
            results.append((y.cpu(), torch.cat((offsets, places.flatten())).tolist()))
        (y, order), (exact, exact_order) = results
        if order != exact_order:
            yield f"{tokens} tokens were sorted wrongly"
        if not (error := relative_error(y, exact)) < CHECK_TOLERANCE:
            yield f"{tokens} tokens were off by {error:.1e}"
