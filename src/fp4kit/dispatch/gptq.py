"""Gives GPTQ's inner loop to the kernel where that works, and otherwise to torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fp4kit.dispatch.faults import first_fault
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.slow_paths import warn_once
from fp4kit.formats import FORMATS, Format
from fp4kit.reference import gptq as reference

# A rounding that tips the other way changes the rest of its row.
LEAST_AGREEMENT = 0.95


def best_block(ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    if not _has_kernel(platform := platform_of(ideal.device)):
        return reference.best_block(ideal, factor, candidates, format)
    from fp4kit.kernels import gptq as kernel

    with platform.current():
        return kernel.best_block(ideal, factor, candidates, format)


@functools.cache
def _has_kernel(platform: Platform) -> bool:
    if platform.family != "cpu" and not platform.is_tested and (fault := find_fault(platform)):
        warn_once(f"calibration is slower, because its kernel failed its check: {fault}")
        return False
    return platform.family != "cpu"


def find_fault(platform: Platform) -> str | None:
    return first_fault(_faults(platform), platform)


def _faults(platform: Platform) -> Iterator[str]:
    from fp4kit.kernels import gptq as kernel

    random = functools.partial(torch.randn, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    for format, bytes_tried in zip(FORMATS.values(), (range(125, 128), range(42, 52)), strict=True):
        size, candidates = format.block_size, torch.tensor(bytes_tried, dtype=torch.uint8, device="cpu")
        factor = random(size, size).triu(1) / 4 + (1 + random(size).abs()).diag()
        ideal, candidates = random(size, 100), candidates[:, None].repeat(1, 100)
        expected, device = reference.best_block(ideal, factor, candidates, format), platform.device
        results = kernel.best_block(ideal.to(device), factor.to(device), candidates.to(device), format)
        for own, other in zip(results, expected, strict=True):
            if (agreement := float((own.cpu() == other).float().mean())) < LEAST_AGREEMENT:
                yield f"{agreement:.0%} of {format.name}'s results agreed"
