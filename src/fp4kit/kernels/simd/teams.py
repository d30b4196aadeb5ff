"""Runs one machine-code function on several threads at once, with the GIL released.

torch's OpenMP threads spin for a while after each of its operations, and threads of our own would have to
fight them for the cores. So the function runs on those very threads wherever they can be reached.
"""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# It takes one address. However many threads call it, and whenever they do, they finish the work between them.
Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PAUSE_SOFT = 1


def _find_openmp() -> Any:
    """The runtime that torch is linked to, if it has GNU's entry point and can be made ready for a fork."""
    try:
        runtime = ctypes.CDLL(torch._C.__file__)
        runtime.GOMP_parallel.argtypes = Function, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        runtime.omp_pause_resource_all.argtypes = (ctypes.c_int,)
    except (OSError, AttributeError):
        return None
    return runtime


_openmp = _find_openmp()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    """It starts threads only as they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), "fp4kit")


def run(function: Any, address: int, threads: int) -> None:
    if threads == 1:
        function(address)
    elif _openmp is not None:
        _openmp.GOMP_parallel(function, address, threads, 0)
    else:
        _run_on_pool(function, address, threads)


def _run_on_pool(function: Any, address: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(function, address))
    except RuntimeError:
        pass  # No thread can start, or Python is exiting. Fewer will do.
    try:
        function(address)
    finally:
        # Even after an interrupt, since they write to memory that the caller is about to free.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _dismiss_openmp() -> None:
    """A child would wait for ever on threads that it did not inherit. Both sides start new ones on demand."""
    if _openmp is not None:
        _openmp.omp_pause_resource_all(_PAUSE_SOFT)


def _start_afresh() -> None:
    _pool.cache_clear()
    if _openmp is not None:
        # Each new thread would do this, and two at once trip an assertion as torch rebuilds its pools.
        torch.init_num_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_openmp, after_in_child=_start_afresh)
