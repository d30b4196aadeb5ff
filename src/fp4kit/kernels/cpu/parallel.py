"""Runs one compiled function on several threads at once, with the GIL released.

torch's OpenMP threads spin for a while after each torch operation, and a second pool would compete with them
for the cores. So the function runs on torch's own threads wherever they can be reached.
"""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# A kernel takes its job's address. Any number of threads may call it, at any time, and share the work.
Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PAUSE_SOFT = 1


def _find_openmp() -> Any:
    """Returns torch's OpenMP runtime, if it has GNU's entry point and can be paused for a fork."""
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
    """Returns the fallback pool, which starts threads only as they are needed."""
    return ThreadPoolExecutor(os.cpu_count(), "fp4kit")


def parallel_for(function: Any, address: int, threads: int) -> None:
    """Calls `function(address)` on this many threads, and waits for all of them."""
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
        # Wait even after an interrupt, since the helpers write to memory that the caller is about to free.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _stop_openmp() -> None:
    """Stops OpenMP's threads before a fork, since a child would wait for ever on ones that it lacks."""
    if _openmp is not None:
        _openmp.omp_pause_resource_all(_PAUSE_SOFT)


def _reset_after_fork() -> None:
    _pool.cache_clear()
    if _openmp is not None:
        # Each new thread would do this, and two at once trip an assertion as torch rebuilds its pools.
        torch.init_num_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp, after_in_child=_reset_after_fork)
