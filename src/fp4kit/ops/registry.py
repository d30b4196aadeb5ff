"""How a call gets into torch's machinery, and when it may go round it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import Info, make_autograd_impl
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("fp4kit", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fp4kit::{name}", fake, lib=_library)
    return getattr(torch.ops.fp4kit, name).default


def differentiate(
    operator: Any, backward: Callable[..., Any], save: Callable[..., None], tangent: Callable[..., Tensor]
) -> None:
    """Gives an operator both modes of autograd. `register_autograd` alone would drop a tangent unannounced.

    `tangent` takes the result, the arguments and the arguments' tangents, and gives the first result's.
    """
    reverse = make_autograd_impl(operator, Info(backward, save))

    def run(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
            return reverse(keyset, *args)
        primals, tangents = zip(*map(_unpacked, args), strict=True)
        if all(each is None for each in tangents):
            return reverse(keyset, *args)
        result = operator(*primals)
        first, *others = result if isinstance(result, tuple) else (result,)
        dual = forward_ad.make_dual(first, tangent(result, primals, tangents), level=0)
        return (dual, *others) if others else dual

    _library.impl(operator, run, "Autograd", with_keyset=True)


def _unpacked(argument: Any) -> tuple[Any, Tensor | None]:
    if not isinstance(argument, Tensor) or not argument.is_floating_point():
        return argument, None
    primal, tangent = forward_ad.unpack_dual(argument, level=0)
    return (argument, None) if tangent is None else (primal, tangent.to(primal.dtype))


def or_zeros(tangent: Tensor | None, primal: Tensor) -> Tensor:
    return torch.zeros_like(primal) if tangent is None else tangent


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values: torch negates it, or takes it for zeros, as it reads."""
    return tensor.is_neg() or tensor._is_zerotensor()


def resolved(tensor: Tensor) -> Tensor:
    return tensor.clone() if not torch.compiler.is_compiling() and is_lazy(tensor) else tensor


def torch_must_see(x: Tensor, other: Tensor | None) -> bool:
    """The dispatcher costs more than a small product, so only what needs it goes through it."""
    return (
        torch.compiler.is_compiling()
        or ((x.requires_grad or (other is not None and other.requires_grad)) and torch.is_grad_enabled())
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or is_lazy(x)
        or (other is not None and (type(other) not in _PLAIN_TYPES or is_lazy(other)))
        or forward_ad._current_level >= 0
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
