"""Measures `extras.matmul` against torch's GEMM."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from fp4kit import extras
from fp4kit.bench import timing
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, checked_rows, exact_product, judge, operands, with_copies
from fp4kit.dispatch import dense


@dataclass(frozen=True)
class DenseResult:
    m: int
    n: int
    k: int
    kernel: str
    time_us: float
    spread: float
    torch_us: float
    speedup: float
    tflop_per_s: float
    # The relative L2 distance from the fp64 result.
    error: float
    correct: bool


def measure(case: Case, options: Options) -> DenseResult:
    a, weight = operands(case, options)
    b, rows = weight.T.contiguous(), checked_rows(a)
    error, is_correct = judge(extras.matmul(a, b)[rows], exact_product(a[rows], weight))

    copies = with_copies(b, timing.copies_needed(b.nbytes, options.device))
    contenders = {
        name: [functools.partial(matmul, a, copy) for copy in copies]
        for name, matmul in (("fp4kit", extras.matmul), ("torch", torch.mm))
    }
    ours, theirs = timing.time_all(contenders, options.device, options.separated).values()
    return DenseResult(
        *(case.m, case.n, case.k),
        kernel=dense.describe(a, b),
        time_us=ours.microseconds,
        spread=ours.spread,
        torch_us=theirs.microseconds,
        speedup=theirs.microseconds / ours.microseconds,
        tflop_per_s=2 * case.m * case.n * case.k / ours.microseconds / 1e6,
        error=error,
        correct=is_correct,
    )
