"""How a call gets into torch's machinery, and when it may go round it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("fp4kit", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4kit::{name}", fake, lib=_library)
    return getattr(torch.ops.fp4kit, name).default


def differentiate(operator: Any, backward: Callable[..., Any], save: Callable[..., None]) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def torch_must_see(x: Tensor, other: Tensor | None) -> bool:
    """The dispatcher costs more than a small product, so only autograd and tracers go through it."""
    return (
        torch.compiler.is_compiling()
        or ((x.requires_grad or (other is not None and other.requires_grad)) and torch.is_grad_enabled())
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def compute_dtype(x: Tensor) -> torch.dtype:
    """x's, or autocast's where that is on."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype
