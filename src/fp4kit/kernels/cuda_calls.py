"""Calls the CUDA driver through `cuda-bindings`, for the current device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver as cuda

_SUCCESS = cuda.CUresult.CUDA_SUCCESS


class GridTooLarge(RuntimeError):
    """A cooperative launch has more blocks than this process may keep resident."""


def bind_context() -> bool:
    """A thread has no context until something in it calls the CUDA runtime. Says whether it got one now."""
    if int(cuda.cuCtxGetCurrent()[1] or 0):
        return False
    status, context = cuda.cuDevicePrimaryCtxRetain(torch.cuda.current_device())
    return status == _SUCCESS and cuda.cuCtxSetCurrent(context)[0] == _SUCCESS


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's first result, if it has one."""
    outcome = function(*arguments)
    if outcome[0] == _SUCCESS:
        return outcome[1] if len(outcome) > 1 else None
    if bind_context():
        return call(function, *arguments)
    is_too_large = outcome[0] == cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
    raise (GridTooLarge if is_too_large else RuntimeError)(
        f"{function.__name__} failed with {outcome[0].name}"
    )
