"""Chooses the kernel for a product, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4kit.dispatch import tuned
from fp4kit.dispatch.platforms import Platform, platform_of, warn_once
from fp4kit.formats import Format
from fp4kit.kernels import cpu
from fp4kit.kernels.fragment import heuristic
from fp4kit.kernels.fragment import reach as fragment_reach
from fp4kit.kernels.fragment.settings import Problem
from fp4kit.kernels.general import settings as general_settings
from fp4kit.packed import Packed, Reach

# Takes x [M, K], its row scales, the weight, the bias and the output [M, N].
Run = Callable[[Tensor, Tensor | None, Packed, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class Explanation:
    """What `linear` would run."""

    backend: str
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kernel}: {self.reason}"


class Plan(NamedTuple):
    explanation: Explanation
    run: Run
    is_fallback: bool


@functools.lru_cache(maxsize=8192)
def plan(
    platform: Platform, format: Format, reach: Reach, m: int, n: int, k: int, dtype: torch.dtype
) -> Plan:
    """Compiles nothing; that waits for the plan's first run."""
    card, reason = platform.card, platform.reason
    if platform.family == "cpu" or card is None:
        is_fallback = platform.device.type not in ("cpu", "meta")
        return Plan(Explanation("cpu", "torch tiles", reason), cpu.linear, is_fallback)

    if platform.family == "fragment":
        obstacle = fragment_reach.obstacle(format, reach, dtype)
        if obstacle is None:
            problem = Problem(format, dtype, m, n, k)
            if choice := tuned.settings_for(problem, card):
                reason += ", and these settings are from the tuning file"
            else:
                choice = heuristic.choose(problem, card)
            run = choice.launcher(problem, card)
            return Plan(Explanation("fragment", str(choice), reason), run, is_fallback=False)
        reason = obstacle

    from fp4kit.kernels.general.linear import linear as general_linear

    tile = general_settings.choose(m, dtype, card)
    is_fallback = platform.device.type == "cuda"
    return Plan(
        Explanation("general", str(tile), reason), functools.partial(general_linear, tile), is_fallback
    )


def explain(m: int, dtype: torch.dtype, w: Packed, activations: Format | None) -> Explanation:
    platform = platform_of(w.device)
    if m == 0 or 0 in w.shape:
        return Explanation(platform.family, "none", "the product is empty")
    if activations is None:
        return plan(platform, w.format, w.reach, m, *w.shape, dtype).explanation
    product = plan(platform, w.format, w.reach, m, *w.shape, torch.bfloat16).explanation
    return Explanation(product.backend, f"round x to {activations}, then {product.kernel}", product.reason)


def linear(
    x: Tensor,
    w: Packed,
    bias: Tensor | None,
    activations: Format | None,
    input_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """x [M, K] times the weight [N, K], transposed. The arguments have been checked."""
    device = x.device
    if x.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return linear(x, w, bias, activations, input_scale, out_dtype)

    m, k = x.shape
    n = w.shape[0]
    out = torch.empty(m, n, dtype=out_dtype, device=device)
    if m == 0 or n == 0 or k == 0:
        return out.zero_() if bias is None else out.copy_(bias)

    platform = platform_of(device)
    x_scales = None
    if activations is not None:
        x, x_scales = platform.converters.round_activations(x, activations, input_scale)
    explanation, run, is_fallback = plan(platform, w.format, w.reach, m, n, k, x.dtype)
    if is_fallback:
        warn_once(f"using the slower {explanation.backend} kernel, because {explanation.reason}")
    run(x, x_scales, w, None if bias is None else bias.contiguous(), out)
    return out
