"""Dense experts as transformers holds them: a module with one stacked weight for each of two projections."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import nn
from fp4kit.core import checks
from fp4kit.models.layers import probes
from fp4kit.nn import experts
from fp4kit.nn.experts import PROJECTIONS, CustomGating, OutputNorm, PresortedExperts, UngatedExperts
from fp4kit.reference.experts import GATINGS, Gating, gate

# The most groups that torch's grouped GEMM takes on a GPU. transformers runs dense experts with it.
TORCH_MAX_GROUPS = 1023
_PROBE_WIDTH = 4


def _is_declared(module: object) -> bool:
    """Returns whether the module states its layout, by transformers' `use_experts_implementation`."""
    return hasattr(module, "is_concatenated")


def is_stack(module: object) -> bool:
    """Returns whether this is a dense module of experts, with a stack for each projection."""
    if isinstance(module, nn.Experts):
        return False
    own = {name: each for name, each in getattr(module, "_parameters", {}).items() if each is not None}
    return _is_declared(module) or (
        own.keys() == set(PROJECTIONS) and all(each.dim() == 3 for each in own.values())
    )


def holds_experts(name: str, module: torch.nn.Module) -> bool:
    """Returns whether the module holds stacked experts, in a layout that `is_stack` knows or any other."""
    is_stacked = any(each.dim() == 3 for each in module.parameters(recurse=False))
    is_named_so = "experts" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
    return is_stacked and (is_named_so or is_stack(module) or isinstance(module, nn.Experts))


def has_gate(module: Any) -> bool:
    return hasattr(module, "gate_up_proj")


def projections(module: Any) -> tuple[str, ...]:
    return PROJECTIONS if has_gate(module) else tuple(UngatedExperts._input_scales)


def is_transposed(module: Any) -> bool:
    """Returns whether a dense module holds its stacks as [E, K, N]."""
    if _is_declared(module):
        return module.is_transposed
    return module.gate_up_proj.shape[1:] == (module.down_proj.shape[2], 2 * module.down_proj.shape[1])


def is_interleaved(module: Any) -> bool:
    gating = getattr(module, "_gating", None)
    return (
        gating.is_interleaved if isinstance(gating, Gating) else not getattr(module, "is_concatenated", True)
    )


def is_presorted(module: Any) -> bool:
    """Returns whether the module's parent does the routing, and passes it only rows."""
    return len(inspect.signature(type(module).forward).parameters) == 2


def activation_of(module: Any) -> CustomGating:
    """Returns the module's own function between its two GEMMs."""
    return (
        getattr(type(module), "_apply_gate", experts.own_gate) if has_gate(module) else experts.own_activation
    )


@contextlib.contextmanager
def within_grouped_mm_limit(model: torch.nn.Module) -> Iterator[None]:
    """Makes modules with too many experts for torch's grouped GEMM loop over them, within the block."""
    modules: list[Any] = [each for each in model.modules() if is_stack(each) and _is_declared(each)]
    with contextlib.ExitStack() as undo:
        for module in modules:
            if len(module.down_proj) > TORCH_MAX_GROUPS:
                undo.callback(setattr, module, "config", module.config)
                module.config = copy.deepcopy(module.config)
                module.config._experts_implementation = "eager"
        yield


class Replacement(NamedTuple):
    """How FP4 experts compute what a dense module does."""

    kind: type[nn.Experts]
    gating: Gating | CustomGating
    output_norm: OutputNorm | None


def unsupported_reason(module: Any) -> str | None:
    """Returns why `nn.Experts` would not compute what the module does, or None if it would."""
    kind, names = type(module).__name__, {name for name, _ in module.named_parameters(recurse=False)}
    known = {name + ending for name in projections(module) for ending in ("", "_bias")}
    if (
        not names >= set(projections(module))
        or names - known
        or len({*map(len, module.parameters(False))}) > 1
    ):
        return f"{kind} does not consist of two projections"
    if getattr(module, "_is_expert_parallel", False):
        return "transformers has sharded them"
    if len(module.down_proj) > checks.MAX_EXPERTS:
        return f"there are more than {checks.MAX_EXPERTS}"
    if not (_is_declared(module) or _is_gated_mlp(module)):
        return f"{kind} does not compute a gated MLP for each expert"
    return None if _gating_of(module) else f"{kind}'s activation cannot run apart from it"


def replacement_for(module: Any) -> Replacement:
    """Describes a dense module that has no `unsupported_reason`."""
    kind = PresortedExperts if is_presorted(module) else nn.Experts if has_gate(module) else UngatedExperts
    has_norm, gating = getattr(module, "has_post_expert_norm", False), _gating_of(module)
    assert gating is not None
    return Replacement(kind, gating, type(module)._apply_post_expert_norm if has_norm else None)


def _gating_of(module: Any) -> Gating | CustomGating | None:
    """Identifies the module's gating by probing it. One that the kernels lack stays the model's own."""
    own, shell = activation_of(module), copy.copy(module)
    shell.__class__ = torch.nn.Module
    probe = probes.sample(16, getattr(module, projections(module)[0]).shape[1 + is_transposed(module)])
    try:
        answer = own(shell, probe.clone())
    except (AttributeError, TypeError, RuntimeError):
        return None
    alpha, limit = getattr(module, "alpha", 1.0), getattr(module, "limit", None) or math.inf
    for known in (GATINGS["silu"], GATINGS["gpt-oss"]._replace(alpha=alpha, limit=limit)) * has_gate(module):
        if known.is_interleaved == is_interleaved(module) and torch.allclose(
            gate(probe, known), answer, atol=1e-6
        ):
            return known
    return own


def _is_gated_mlp(module: Any) -> bool:
    """Runs a module that does not state its layout, with narrow experts and one token for each."""
    count, hidden_size = len(module.down_proj), module.down_proj.shape[1 + is_transposed(module)]
    first = probes.sample(count, 2 * _PROBE_WIDTH, hidden_size).cos() / hidden_size
    second, x = probes.sample(count, hidden_size, _PROBE_WIDTH).sin(), probes.sample(count, hidden_size)
    stored = [each.mT if is_transposed(module) else each for each in (first, second)]
    share = 1.0 if is_presorted(module) else 0.5
    chosen = torch.arange(count, device="cpu")[:, None]
    routing = () if is_presorted(module) else (chosen, x.new_full(chosen.shape, share))
    got = probes.run(module, dict(zip(PROJECTIONS, stored, strict=True)), x, *routing)
    if not (isinstance(got, Tensor) and got.shape == x.shape and hasattr(module, "act_fn")):
        return False
    expected = share * (experts.own_gate(module, x[:, None] @ first.mT) @ second.mT)[:, 0]
    return bool((got - expected).norm() <= 1e-4 * expected.norm())
