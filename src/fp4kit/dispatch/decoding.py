"""Whether the kernels between a decoder's products can run on a platform."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fp4kit.dispatch.faults import first_fault
from fp4kit.dispatch.platforms import Platform
from fp4kit.reference import decoding as reference
from fp4kit.reference import relative_error
from fp4kit.reference.decoding import Context, Heads

CHECK_TOLERANCE = 2e-3


@functools.cache
def obstacle(platform: Platform) -> str | None:
    if platform.card is None or platform.family == "cpu":
        return platform.reason
    if not platform.is_tested and (fault := find_fault(platform)):
        return f"the decoding kernels failed their check on {platform.card.name}: {fault}"
    return None


def find_fault(platform: Platform) -> str | None:
    return first_fault(_faults(platform), platform)


def _faults(platform: Platform) -> Iterator[str]:
    from fp4kit.kernels import decoding

    results = _one_of_each(decoding, platform.device, platform.card)
    for name, exact in _one_of_each(reference, torch.device("cpu")).items():
        if not (error := relative_error(results[name], exact)) < CHECK_TOLERANCE:
            yield f"{name} was off by {error:.1e}"


def _one_of_each(kernels: ModuleType, device: torch.device, *card: Any) -> dict[str, Tensor]:
    """Two sequences, one of them padded, with 150 cached tokens and three queries to each of two keys."""
    generator = torch.Generator("cpu").manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float16).to(device)

    q, k, v, angles = random(2, 384), random(2, 128), random(2, 128), random(2, 64).float()
    heads = Heads(
        random(2, 2, 160, 64), random(2, 2, 160, 64), 0.125, random(64), random(64), 1e-6, random(6), 140
    )
    visible = torch.arange(160, device=device) >= torch.tensor([[0], [70]], device=device)
    length = torch.tensor([150], dtype=torch.int32, device=device)
    results = {
        "attention": kernels.attend(
            *card, q, k, v, heads, Context(length, visible, angles.cos(), angles.sin())
        ),
        "the cache": torch.cat((heads.keys[:, :, 150], heads.values[:, :, 150])),
        "the gate": kernels.gate(*card, k, v),
        "the logits": kernels.score(*card, k, random(5, 128), random(5)),
        "the choice": torch.cat(kernels.choose(*card, random(2, 40), 3, False)),
        "the norm": kernels.add_and_normalise(*card, k, v, random(128), 1e-6),
    }
    return {name: result.float().cpu() for name, result in results.items()}
