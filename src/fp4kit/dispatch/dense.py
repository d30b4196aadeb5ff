"""Runs a 16-bit GEMM on the TMA kernel where that can take it, and otherwise on torch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp4kit.core.environment import warn_once
from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.dispatch.select import get_backend
from fp4kit.dispatch.self_test import KernelStatus, RandomTensors, self_tested, status_of
from fp4kit.dispatch.test_cases import Inputs
from fp4kit.kernels.problem import DenseProblem, DeviceInfo

# The RTX 50 series has TMA too, but shared memory for only two stages of a large tile.
TMA_CAPABILITIES = (90, 100, 103)
# TMA needs rows that are aligned to this many bytes.
ALIGNMENT = 16
VECTOR = ALIGNMENT // 2


def _has_tma_rows(matrix: Tensor, is_transposed: bool = False) -> bool:
    pitch, step = matrix.stride()[::-1] if is_transposed else matrix.stride()
    is_aligned = pitch % VECTOR == 0 and matrix.data_ptr() % ALIGNMENT == 0
    return step == 1 and is_aligned and pitch >= matrix.shape[0 if is_transposed else 1]


def _status(backend: Backend) -> KernelStatus:
    return status_of(backend, "TMA kernel")


def _test_inputs(
    random: RandomTensors, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor
) -> Inputs:
    return random.normal(a), random.normal(b), random.normal(c), len(b) ** -0.5, -2.0, random.normal(out)


@functools.lru_cache(maxsize=4096)
def _kernel_for(backend: Backend, gpu: DeviceInfo, problem: DenseProblem) -> tuple[str, Callable[..., None]]:
    """Returns the kernel's description and its launcher."""
    status, case = _status(backend), SelfTestCase(_with_torch, _test_inputs, outputs=(5,), sampled=(0, 2, 5))
    with status.catching():
        from fp4kit.kernels.gemm_dense import DenseLauncher, choose_tile

        tile = choose_tile(problem.m, problem.n, gpu)
        return str(tile), self_tested(
            status, DenseLauncher(tile, problem, gpu), case, shape=(problem.n, problem.k)
        )
    return "torch", _with_torch


def _unsupported_reason(backend: Backend) -> str | None:
    if (gpu := backend.gpu) is None or backend.is_forced:
        return backend.reason
    if gpu.capability not in TMA_CAPABILITIES:
        return f"the TMA kernel needs Hopper or a data-centre Blackwell, and this is {gpu.architecture}"
    return _status(backend).failure


def plan(a: Tensor, b: Tensor, c: Tensor | None) -> DenseProblem | str:
    """Returns the TMA kernel's problem, or why there is none. Reasons omit sizes, as each warns once."""
    (m, k), n = a.shape, b.shape[1]
    if reason := _unsupported_reason(get_backend(a.device)):
        return reason
    if a.dtype.itemsize != 2:
        return f"the operands are {a.dtype}, and the TMA kernel takes bfloat16 or float16"
    a_is_transposed, b_is_transposed = not _has_tma_rows(a), not _has_tma_rows(b)
    if (a_is_transposed and not _has_tma_rows(a, True)) or (b_is_transposed and not _has_tma_rows(b, True)):
        return (
            f"TMA needs an operand's rows or columns to be contiguous, and each aligned to {ALIGNMENT} bytes"
        )
    if n % VECTOR:
        return f"TMA needs N to be a multiple of {VECTOR}"
    if c is not None and not (c.shape == (m, n) and c.dtype == a.dtype and _has_tma_rows(c)):
        return "TMA needs c to have the result's shape and dtype, and rows that are contiguous and aligned"
    return DenseProblem(a.dtype, m, n, k, a_is_transposed, b_is_transposed, c is not None)


def describe(a: Tensor, b: Tensor) -> str:
    problem, backend = plan(a, b, None), get_backend(a.device)
    return _kernel_for(backend, backend.gpu, problem)[0] if isinstance(problem, DenseProblem) else "torch"


def _with_torch(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor) -> None:
    """Runs the GEMM with torch. Every call here has an `out`, so autocast leaves it alone."""
    if a.is_cuda and c is None:
        torch.addmm(a.new_zeros(()), a, b, alpha=alpha, beta=0, out=out)
        return
    # With beta = 1, cuBLAS may round a @ b before it adds c. Many CPUs have no fast 16-bit GEMM.
    dtype = torch.float64 if torch.float64 in (a.dtype, getattr(c, "dtype", None)) else torch.float32
    acc, gpu = torch.empty_like(out, dtype=dtype), get_backend(a.device).gpu
    if gpu and gpu.capability >= 80 and (a.itemsize, acc.itemsize) == (2, 4) and a.numel() and b.numel():
        torch.mm(a, b, out_dtype=dtype, out=acc)
    else:
        torch.mm(a.to(dtype), b.to(dtype), out=acc)
    acc.mul_(alpha)
    out.copy_(acc if c is None else acc.add_(c, alpha=beta))


def matmul(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """Returns `alpha * a @ b + beta * c`, for checked matrices. c is None exactly when beta is 0."""
    device = a.device
    if a.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return matmul(a, b, c, alpha, beta)

    out = a.new_empty((a.shape[0], b.shape[1]))
    if a.is_cuda and a.numel() and b.numel():
        problem, backend = plan(a, b, c), get_backend(device)
        if isinstance(problem, DenseProblem):
            _kernel_for(backend, backend.gpu, problem)[1](a, b, c, alpha, beta, out)
            return out
        warn_once(f"matmul is using torch's GEMM, because {problem}")
    _with_torch(a, b, c, alpha, beta, out)
    return out
