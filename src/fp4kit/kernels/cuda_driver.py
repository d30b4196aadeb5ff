"""Calls the CUDA driver API through `cuda-bindings`, on the current device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver as cuda

_SUCCESS = cuda.CUresult.CUDA_SUCCESS


class GridTooLarge(RuntimeError):
    """A cooperative launch has more CTAs than this process can keep resident."""


def bind_context() -> bool:
    """Gives this thread the primary context if it has none yet. Returns whether it did so."""
    if int(cuda.cuCtxGetCurrent()[1] or 0):
        return False
    status, context = cuda.cuDevicePrimaryCtxRetain(torch.cuda.current_device())
    return status == _SUCCESS and cuda.cuCtxSetCurrent(context)[0] == _SUCCESS


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a driver function, raises if it failed, and returns its first result, if any."""
    outcome = function(*arguments)
    if outcome[0] == _SUCCESS:
        return outcome[1] if len(outcome) > 1 else None
    if bind_context():
        return call(function, *arguments)
    is_too_large = outcome[0] == cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
    raise (GridTooLarge if is_too_large else RuntimeError)(
        f"{function.__name__} failed with {outcome[0].name}"
    )
