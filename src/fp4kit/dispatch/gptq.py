"""Gives GPTQ's inner loop to the kernel where that works, and otherwise to torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.trials import Noise, Trial
from fp4kit.reference import gptq as reference

# A rounding that tips the other way changes the rest of its row.
TIES = 0.05


def best_block(ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    with (platform := platform_of(ideal.device)).current():
        return _best_block_on(platform)(ideal, factor, candidates, format)


def _stand_ins(
    noise: Noise, ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format
) -> tuple[Any, ...]:
    return noise(ideal, 2).mul_(format.decode_scales(candidates[0])), factor, candidates, format


@functools.cache
def _best_block_on(platform: Platform) -> Callable[..., tuple[Tensor, Tensor]]:
    if platform.family == "cpu":
        return reference.best_block
    trials = {"best_block": Trial(reference.best_block, _stand_ins, ties=lambda *_: TIES)}
    return self_check.all_checked(platform, "fp4kit.kernels.gptq", trials)["best_block"]
