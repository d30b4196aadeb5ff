"""Measures one FP4 GEMM: its error against fp64, and its time against the dense GEMM's."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import dispatch, reference
from fp4kit.bench import timing
from fp4kit.bench.cases import Case
from fp4kit.core.activations import AUTO, NO_ACT_QUANT, ActQuant
from fp4kit.core.formats import RESIDUAL
from fp4kit.core.packed import BAND_ROWS, Packed, as_matrices
from fp4kit.extras import quantize_residual, residual_linear
from fp4kit.kernels.problem import ceil_div
from fp4kit.ops import linear, quantize
from fp4kit.reference import relative_error
from fp4kit.reference.gemm import FP8_SUMMING_ERROR
from fp4kit.tensor import PackedTensor

# Maps x, the weight and a number of copies to another library's calls, by name.
Peer = Callable[[Tensor, PackedTensor, int], Mapping[str, Sequence[Callable[[], Tensor]]]]

CHECKED_ROWS = 64
# The fp64 references take this many weights at a time.
BAND_ELEMENTS = 1 << 24
# A result may be as far from fp64 as rounding to its dtype is, plus this for fp32 accumulation.
SUMMING_ERROR = 1e-4
# Peers may round their weights or partial sums to 16 bits.
PEER_ERROR = 1e-2
WITH_AUTO = 'fp4kit, activations="auto"'


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    activations: str | None = None
    separated: bool = False
    rotation: int | None = None
    # Whether to time `activations="auto"` too, as the peer `WITH_AUTO`.
    with_auto: bool = False


@dataclass(frozen=True)
class Result:
    group: str
    name: str | None
    m: int
    n: int
    k: int
    format: str
    kernel: str
    time_us: float
    spread: float
    dense_us: float
    speedup: float
    # The weight, x and the output, each moved once.
    gb_per_s: float
    weight_bytes: int
    dense_bytes: int
    # Relative L2 distances from the fp64 GEMM of the dequantised operands, and of the originals.
    error: float
    quantisation_error: float
    correct: bool
    peer_us: dict[str, float] = field(default_factory=dict)


def by_group(results: Sequence[Result], figure: Callable[[Result], float]) -> dict[str, dict[str, float]]:
    """Returns the geometric mean of a figure, for each format and group."""
    figures: dict[str, dict[str, list[float]]] = {}
    for result in results:
        figures.setdefault(result.format, {}).setdefault(result.group, []).append(figure(result))
    return {
        format: {group: statistics.geometric_mean(values) for group, values in groups.items()}
        for format, groups in figures.items()
    }


def exact_product(x: Tensor, weight: Tensor, act_quant: ActQuant = NO_ACT_QUANT) -> Tensor:
    bands = weight.split(max(1, BAND_ELEMENTS // weight.shape[1]))
    return torch.cat([reference.linear(x, band, act_quant) for band in bands], dim=1)


class Check(NamedTuple):
    """Some rows of a GEMM's output, and their values in fp64."""

    rows: Tensor
    exact: Tensor
    error: float
    is_correct: bool


def checked_rows(x: Tensor) -> Tensor:
    return torch.linspace(0, len(x) - 1, min(len(x), CHECKED_ROWS), dtype=torch.float64).long().to(x.device)


def judge(y: Tensor, exact: Tensor, allowance: float = 0.0) -> tuple[float, bool]:
    """Returns the error, and whether it passes."""
    error = relative_error(y, exact)
    return error, error <= relative_error(exact.to(y.dtype), exact) + SUMMING_ERROR + allowance


class Arithmetic(NamedTuple):
    """What a GEMM multiplies, once its activations have met the hardware."""

    act_quant: ActQuant
    # The weight's values as they are stored: rotated, and rounded if the FP8 tensor cores take them.
    weight: Tensor
    # The relative error that the kernel may add.
    allowance: float


def arithmetic(w: Packed, activations: str | None, rounds_weight: bool, dtype: torch.dtype) -> Arithmetic:
    if not rounds_weight:
        stored = dispatch.dequantize(replace(w, rotation=None), torch.float32)
        # A code plus its correction is rounded to x's dtype.
        allowance = torch.finfo(dtype).eps / 4 * w.format.has_corrections
        return Arithmetic(ActQuant(activations, w.rotation).without_auto(), stored, allowance)
    portable, (matrices, n, k) = dispatch.to_portable(w), as_matrices(w.shape)
    rounded = w.codes.new_empty((matrices, n, k), dtype=torch.float32)
    step = ceil_div(BAND_ELEMENTS // k + 1, BAND_ROWS) * BAND_ROWS
    for matrix, first in itertools.product(range(matrices), range(0, n, step)):
        band = portable.band(matrix, first, min(first + step, n))
        values = reference.round_weight_to_fp8(band.codes, band.scales, w.format, band.global_scale)
        rounded[matrix, first : first + step] = values
    return Arithmetic(ActQuant("fp8", w.rotation), rounded.view(w.shape), FP8_SUMMING_ERROR)


def arithmetic_of(x: Tensor, w: PackedTensor, activations: str | None) -> Arithmetic:
    plan = dispatch.plan_for(x, w._packed, activations, x.dtype)
    return arithmetic(w._packed, activations, plan.rounds_weight, x.dtype)


def check(y: Tensor, x: Tensor, w: PackedTensor, activations: str | None) -> Check:
    rows, (act_quant, weight, allowance) = checked_rows(x), arithmetic_of(x, w, activations)
    exact = exact_product(x[rows], weight, act_quant)
    return Check(rows, exact, *judge(y[rows], exact, allowance))


def operands(case: Case, options: Options) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(options.device).manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device=options.device, dtype=options.dtype)
    if case.read is None:
        return normal(case.m, case.k), normal(case.n, case.k).mul_(0.02)
    weight = case.read().to(options.device, options.dtype)
    if not weight.isfinite().all():
        raise ValueError(f"{case.name} has values that are not finite in {options.dtype}")
    return normal(case.m, case.k), weight


def _quantised(dense: Tensor, format: str, options: Options) -> tuple[PackedTensor, Callable[..., Tensor]]:
    """Returns the quantised weight, and the public call that multiplies by it."""
    if format == RESIDUAL.name:
        return quantize_residual(dense), residual_linear
    multiply = functools.partial(linear, activations=options.activations)
    return quantize(dense, format, rotation=options.rotation), multiply


def measure(case: Case, format: str, options: Options, peer: Peer | None = None) -> Result:
    device, activations = options.device, options.activations
    x, dense = operands(case, options)
    w, multiply = _quantised(dense, format, options)
    y = multiply(x, w)
    rows, exact, error, is_correct = check(y, x, w, activations)

    copies = timing.copies_needed(w.nbytes, device)
    weights = with_copies(w, copies)
    dense_copies = with_copies(dense, timing.copies_needed(dense.nbytes, device))
    peers = {} if peer is None else peer(x, w, copies)
    for name, calls in peers.items():
        if not (peer_error := relative_error(calls[0]()[rows], exact)) < PEER_ERROR:
            raise RuntimeError(f"{name} is off by {peer_error:.1e} at M, N, K = {case.m}, {case.n}, {case.k}")
    if options.with_auto:
        auto = [functools.partial(linear, x, copy, activations=AUTO) for copy in weights]
        peers, is_correct = {WITH_AUTO: auto, **peers}, is_correct and check(auto[0](), x, w, AUTO).is_correct
    contenders: dict[str, Sequence[timing.Call]] = {
        "fp4kit": [functools.partial(multiply, x, copy) for copy in weights],
        "dense": [functools.partial(F.linear, x, copy) for copy in dense_copies],
        **peers,
    }
    times = timing.time_all(contenders, device, options.separated)

    time_us = times["fp4kit"].microseconds
    return Result(
        group=case.group,
        name=case.name,
        m=case.m,
        n=case.n,
        k=case.k,
        format=format,
        kernel=dispatch.plan_for(x, w._packed, activations, x.dtype).explanation.kernel,
        time_us=time_us,
        spread=times["fp4kit"].spread,
        dense_us=times["dense"].microseconds,
        speedup=times["dense"].microseconds / time_us,
        gb_per_s=(w.nbytes + x.nbytes + y.nbytes) / time_us / 1e3,
        weight_bytes=w.nbytes,
        dense_bytes=dense.nbytes,
        error=error,
        quantisation_error=relative_error(y[rows], exact_product(x[rows], dense)),
        correct=is_correct,
        peer_us={name: times[name].microseconds for name in peers},
    )


def with_copies(weight: Any, count: int) -> list[Any]:
    return [weight, *(weight.clone() for _ in range(count - 1))]
