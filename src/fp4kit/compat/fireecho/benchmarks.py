"""FireEcho's two printed benchmarks, timed as `fp4kit bench` times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fp4kit.compat.fireecho.dense import tma_matmul
from fp4kit.compat.fireecho.gemm import mxfp4_gemm, nvfp4_gemm
from fp4kit.compat.fireecho.weights import quantize_to_mxfp4, quantize_to_nvfp4
from fp4kit.core.environment import describe, find_device
from fp4kit.ops import linear
from fp4kit.reference import relative_error

# A call, and the bytes of its weight.
Contender = tuple[Callable[[], Tensor], int]


def benchmark_tma_vs_cublas(
    sizes: Sequence[Sequence[int] | int] | None = None, warmup: int = 10, iters: int = 100
) -> None:
    """Times `tma_matmul` against torch in bf16. A size is (M, N, K), or one number for all three."""
    from fp4kit.bench.cases import cubes

    _check_counts(warmup, iters)
    device = find_device(None)
    for shape in [_shape(size) for size in (cubes(device) if sizes is None else sizes)]:
        a, b = _operands(*shape, torch.bfloat16, device)
        contenders: dict[str, Contender] = {
            "torch.matmul": (functools.partial(torch.matmul, a, b), b.nbytes),
            "tma_matmul": (functools.partial(tma_matmul, a, b), b.nbytes),
        }
        _show(contenders, a, b, warmup, iters)


def benchmark_fp4_vs_fp16(
    M: int = 4096, N: int = 4096, K: int = 4096, warmup: int = 10, iters: int = 100
) -> None:
    """Times each format's kernel alone, and with the activations quantised, against torch's dense GEMM."""
    _check_counts(warmup, iters)
    device = find_device(None)
    x, dense = _operands(*_shape((M, N, K)), torch.float16, device)
    # Many CPUs have no fast 16-bit GEMM.
    name, dtype = ("fp16", torch.float16) if x.is_cuda else ("fp32", torch.float32)
    baseline = dense.to(dtype)
    contenders: dict[str, Contender] = {
        name: (functools.partial(torch.matmul, x.to(dtype), baseline), baseline.nbytes)
    }
    for name, weights, gemm in (
        ("MXFP4", quantize_to_mxfp4(dense), mxfp4_gemm),
        ("NVFP4", quantize_to_nvfp4(dense), nvfp4_gemm),
    ):
        calls: dict[str, Callable[[], Tensor]] = {
            "kernel alone": functools.partial(linear, x, weights.tensor),  # type: ignore[arg-type]
            "quantising x": functools.partial(gemm, x, weights, use_hadamard=False),  # type: ignore[arg-type]
            "rotating x too": functools.partial(gemm, x, weights),  # type: ignore[arg-type]
        }
        contenders |= {f"{name}, {way}": (call, weights.tensor.nbytes) for way, call in calls.items()}
    _show(contenders, x, dense, warmup, iters)


def _check_counts(warmup: int, iters: int) -> None:
    for name, count, least in (("warmup", warmup, 0), ("iters", iters, 1)):
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number, at least {least}, got {count!r}")


def _shape(size: Sequence[int] | int) -> tuple[int, int, int]:
    from fp4kit.bench.cases import Case

    match (size,) * 3 if isinstance(size, int) else size:
        case [int(m), int(n), int(k)]:
            # A case refuses sizes that are empty or too large.
            case = Case("", m, n, k)
            return case.m, case.n, case.k
    raise ValueError(f"a size is a whole number or three, (M, N, K), got {size!r}")


def _operands(m: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    normal = functools.partial(
        torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype
    )
    return normal(m, k), normal(k, n).mul_(0.02)


def _show(contenders: Mapping[str, Contender], a: Tensor, b: Tensor, warmup: int, iters: int) -> None:
    from fp4kit.bench import measure, timing

    (m, k), n = a.shape, b.shape[1]
    rows = measure.checked_rows(a)
    exact = measure.exact_product(a[rows], b.T)
    print(f"M, N, K = {m}, {n}, {k} on {describe(a.device)['device']}")
    print(f"{'':22}{'ms':>10}{'TFLOP/s':>10}{'weight MB':>11}{'error':>10}")
    for name, (call, weight_bytes) in contenders.items():
        error = relative_error(call()[rows], exact)
        # A CPU has nothing left to warm up, and is timed for a fixed while.
        for _ in range(warmup if a.is_cuda else 0):
            call()
        microseconds = timing.time_once([call] * iters, a.device, separated=False)
        rate = 2 * m * n * k / microseconds / 1e6
        print(f"{name:22}{microseconds / 1e3:10.4f}{rate:10.2f}{weight_bytes / 1e6:11.2f}{error:10.1e}")
