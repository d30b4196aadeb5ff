"""Compiles the CPU kernels for this machine, through Numba's on-disk cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core import codegen
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.kernels.cpu import config, gemm, parallel
from fp4kit.kernels.cpu.config import Isa
from fp4kit.kernels.cpu.job import Job, job_reader

_kernel: Callable[[Any], None]
read_job: Callable[[int], Any]

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread compiled could never take this lock.
    _release = global_compiler_lock.release
    os.register_at_fork(
        before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release
    )


def _features() -> str:
    """Returns the CPU features that Numba compiles for, which its own settings can narrow."""
    chosen = numba.config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if chosen is None else chosen)


@functools.cache
def host_isas() -> tuple[Isa, ...]:
    if numba.config.DISABLE_JIT:
        raise ImportError("NUMBA_DISABLE_JIT is set")
    present = {feature[1:] for feature in _features().split(",") if feature.startswith("+")}
    if platform.machine().lower() in ("aarch64", "arm64"):
        present.add("neon")  # It is part of the architecture, and LLVM lists no features on macOS.
    found = [isa for isa in config.ISAS if present.issuperset(isa.features)]
    # Linux lets a process use AMX only once it has asked.
    return tuple(isa for isa in found if isa is not config.AMX or torch.cpu._init_amx())


@functools.cache
def _fingerprint() -> str:
    """Returns a hash of the kernels' sources and the CPU. Numba's cache would only watch this file."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(formats.__file__)]
    return hashlib.sha256(b"".join([_features().encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]


def _entry(address: int) -> None:
    _kernel(read_job(address))  # noqa: F821 (each copy of this function has its own)


def compile_kernel(name: str, kernel: Callable[[Any], None], job_type: type) -> Any:
    """Compiles a function of one job to a `parallel.Function`. No other kernel may have the same name."""
    # Numba keys a closure by its pickle, which differs in each process. So the function's name is the key.
    entry = types.FunctionType(
        _entry.__code__, {"__name__": __name__, "read_job": job_reader(job_type), "_kernel": kernel}
    )
    entry.__qualname__ = f"{name}_{_fingerprint()}"
    function = parallel.Function((code := _through_cache(entry)).address)
    function.owner = code  # type: ignore[attr-defined]
    return function


@functools.cache
def compiled_once(kernel: Callable[[Any], None], job_type: type) -> Any:
    """Returns a kernel that has no variants, compiled."""
    return compile_kernel(kernel.__name__, kernel, job_type)


@functools.cache
def compiled(method: str, isa: Isa, format: Format) -> Any:
    """Returns one of `gemm.KERNELS`, compiled."""
    name = "_".join((method, isa.name, format.name)).replace("-", "_")
    return compile_kernel(name, gemm.KERNELS[method](isa, format), Job)


def _build(entry: Callable[[int], None], cache: bool) -> Any:
    return numba.cfunc(numba.void(numba.int64), cache=cache, error_model="numpy")(entry)


def _through_cache(entry: Callable[[int], None]) -> Any:
    with contextlib.suppress(Exception):
        return _build(entry, cache=True)
    # A file in the cache is damaged, and Numba would fail on it every time.
    with contextlib.suppress(Exception):
        FunctionCache(entry).flush()
        return _build(entry, cache=True)
    # No folder is writable, or the disk is full. If the kernel itself is at fault, this raises.
    return _build(entry, cache=False)
