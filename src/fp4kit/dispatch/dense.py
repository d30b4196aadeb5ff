"""Gives a dense product to the TMA kernel where that can take it, and otherwise to torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.environment import warn_once
from fp4kit.dispatch import self_check
from fp4kit.dispatch.platforms import Platform, platform_of
from fp4kit.dispatch.trials import Noise, Trial
from fp4kit.kernels import gemm_dense
from fp4kit.kernels.problem import DenseProblem, DeviceInfo

# TMA moves 16 aligned bytes.
ALIGNMENT = 16
VECTOR = ALIGNMENT // 2


def _has_tma_rows(matrix: Tensor, is_transposed: bool = False) -> bool:
    pitch, step = matrix.stride()[::-1] if is_transposed else matrix.stride()
    is_aligned = pitch % VECTOR == 0 and matrix.data_ptr() % ALIGNMENT == 0
    return step == 1 and is_aligned and pitch >= matrix.shape[0 if is_transposed else 1]


def _verdict(platform: Platform) -> self_check.Verdict:
    return self_check.verdict_on(platform, "TMA kernel")


def _stand_ins(
    noise: Noise, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor
) -> tuple[Any, ...]:
    return noise(a), noise(b), noise(c), len(b) ** -0.5, -2.0, noise(out)


@functools.lru_cache(maxsize=4096)
def _launcher(platform: Platform, gpu: DeviceInfo, product: DenseProblem) -> Callable[..., None]:
    verdict, trial = _verdict(platform), Trial(_with_torch, _stand_ins, outputs=(5,), sampled=(0, 2, 5))
    with verdict.watching():
        from fp4kit.kernels.gemm_dense import DenseLauncher

        launcher = DenseLauncher(gemm_dense.choose_tile(product.m, product.n, gpu), product, gpu)
        return self_check.checked(verdict, launcher, trial, shape=(product.n, product.k))
    return _with_torch


def _platform_obstacle(platform: Platform) -> str | None:
    if (gpu := platform.gpu) is None or platform.is_forced:
        return platform.reason
    if gpu.capability not in TMA_CAPABILITIES:
        return f"the TMA kernel needs Hopper or a data-centre Blackwell, and this is {gpu.architecture}"
    return _verdict(platform).fault


def plan(a: Tensor, b: Tensor, c: Tensor | None) -> DenseProblem | str:
    """The product as the kernel takes it, or why it cannot. There are few reasons, since each warns once."""
    (m, k), n = a.shape, b.shape[1]
    if obstacle := _platform_obstacle(platform_of(a.device)):
        return obstacle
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
    product, gpu = plan(a, b, None), platform_of(a.device).gpu
    return (
        str(gemm_dense.choose_tile(product.m, product.n, gpu))
        if gpu and isinstance(product, DenseProblem)
        else "torch"
    )


def _with_torch(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor) -> None:
    """Every product here has an `out`, so autocast leaves it alone."""
    if a.is_cuda and c is None:
        torch.addmm(a.new_zeros(()), a, b, alpha=alpha, beta=0, out=out)
        return
    # With beta = 1, cuBLAS may round the product before it adds c. Many CPUs have no fast 16-bit product.
    dtype = torch.float64 if torch.float64 in (a.dtype, getattr(c, "dtype", None)) else torch.float32
    sums, gpu = torch.empty_like(out, dtype=dtype), platform_of(a.device).gpu
    if gpu and gpu.capability >= 80 and (a.itemsize, sums.itemsize) == (2, 4) and a.numel() and b.numel():
        torch.mm(a, b, out_dtype=dtype, out=sums)
    else:
        torch.mm(a.to(dtype), b.to(dtype), out=sums)
    sums.mul_(alpha)
    out.copy_(sums if c is None else sums.add_(c, alpha=beta))


def matmul(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    """The matrices have been checked, and c is None just when beta is 0."""
    device = a.device
    if a.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return matmul(a, b, c, alpha, beta)

    out = a.new_empty((a.shape[0], b.shape[1]))
    if a.is_cuda and a.numel() and b.numel():
        product, platform = plan(a, b, c), platform_of(device)
        if isinstance(product, DenseProblem):
            _launcher(platform, platform.gpu, product)(a, b, c, alpha, beta, out)
            return out
        warn_once(f"matmul is using torch's product, because {product}")
    _with_torch(a, b, c, alpha, beta, out)
    return out


# The RTX 50 series has TMA too, but shared memory for only two stages of a large tile.
TMA_CAPABILITIES = (90, 100, 103)
