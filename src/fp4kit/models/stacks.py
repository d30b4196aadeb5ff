"""Dense experts as transformers holds them: a module with one stacked weight for each of two projections."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp4kit import nn
from fp4kit.core import checks
from fp4kit.nn.experts import PROJECTIONS, CustomGating
from fp4kit.reference.experts import GATINGS, Gating, gate

_PARAMETERS = {name + ending for name in PROJECTIONS for ending in ("", "_bias")}
# The most groups that torch's grouped GEMM takes on a GPU. transformers runs dense experts with it.
TORCH_MAX_GROUPS = 1023


def is_stack(module: object) -> bool:
    """Returns whether this is one of transformers' dense expert modules, which all have this attribute."""
    return hasattr(module, "is_concatenated") and not isinstance(module, nn.Experts)


def holds_experts(name: str, module: torch.nn.Module) -> bool:
    """Returns whether the module holds stacked experts, in transformers' usual layout or any other."""
    is_named_so = name.endswith("experts") and any(
        each.dim() == 3 for each in module.parameters(recurse=False)
    )
    return is_named_so or is_stack(module)


def to_nk_order(module: Any, stored: Tensor) -> Tensor:
    """Converts a stack from the module's own order to [E, N, K], or back."""
    return stored.mT if module.is_transposed else stored


def is_interleaved(module: Any) -> bool:
    gating = getattr(module, "_gating", None)
    return gating.is_interleaved if isinstance(gating, Gating) else not module.is_concatenated


@contextlib.contextmanager
def within_grouped_mm_limit(model: torch.nn.Module) -> Iterator[None]:
    """Makes modules with too many experts for torch's grouped GEMM loop over them, within the block."""
    modules: list[Any] = list(filter(is_stack, model.modules()))
    with contextlib.ExitStack() as undo:
        for module in modules:
            if len(module.down_proj) > TORCH_MAX_GROUPS:
                undo.callback(setattr, module, "config", module.config)
                module.config = copy.deepcopy(module.config)
                module.config._experts_implementation = "eager"
        yield


def unsupported_reason(module: Any) -> str | None:
    """Returns why `nn.Experts` would not compute what the module does, or None if it would."""
    kind, names = type(module).__name__, {name for name, _ in module.named_parameters()}
    if not module.has_gate or not names >= set(PROJECTIONS):
        return f"{kind} has no gate"
    if getattr(module, "has_post_expert_norm", False) or names - _PARAMETERS:
        return f"{kind} has more than its two projections"
    if getattr(module, "_is_expert_parallel", False):
        return "transformers has sharded them"
    if len(module.down_proj) > checks.MAX_EXPERTS:
        return f"there are more than {checks.MAX_EXPERTS}"
    return None if gating_of(module) else f"{kind}'s activation cannot run apart from it"


def gating_of(module: Any) -> Gating | CustomGating | None:
    """Identifies the module's gating by probing it. One that the kernels lack stays the model's own."""
    own, shell = type(module)._apply_gate, copy.copy(module)
    shell.__class__ = torch.nn.Module
    width = to_nk_order(module, module.gate_up_proj).shape[1]
    # The probe has values of every magnitude, so that it shows a clamp wherever the limit is.
    ramp = torch.arange(16 * width, dtype=torch.float32, device="cpu").view(16, width)
    probe = ramp.sin() * torch.exp2(ramp % 13 - 2)
    try:
        answer = own(shell, probe.clone())
    except (AttributeError, TypeError, RuntimeError):
        return None
    alpha, limit = getattr(module, "alpha", 1.0), getattr(module, "limit", None) or math.inf
    for known in (GATINGS["silu"], GATINGS["gpt-oss"]._replace(alpha=alpha, limit=limit)):
        if known.is_interleaved != module.is_concatenated and torch.allclose(
            gate(probe, known), answer, atol=1e-6
        ):
            return known
    return own
