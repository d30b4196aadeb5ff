"""Tries configs on one problem for `fp4kit tune`: compiles them, checks each, and times the correct ones."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp4kit.bench import timing
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, arithmetic, exact_product, operands, with_copies
from fp4kit.dispatch.self_test import describe_failure
from fp4kit.kernels.fragment.config import Config
from fp4kit.kernels.problem import DeviceInfo, GemmProblem
from fp4kit.ops import quantize

FINALISTS = 5
# An output may be off by its own rounding, plus this fraction of a typical output for fp32 accumulation.
SUMMING_ERROR = 1e-3
# The FP8 tensor cores' error in the worst of a billion outputs, over its typical size.
WORST_OVER_TYPICAL = 10


@dataclass(frozen=True)
class Outcome:
    problem: GemmProblem
    default: Config
    # Microseconds: from one round for every correct config, and from several for the default and the fastest.
    screened: dict[Config, float]
    final: dict[Config, float]
    # Why the others were rejected.
    failures: dict[Config, str]

    @property
    def best(self) -> Config | None:
        return min(self.final, key=self.final.__getitem__, default=None)

    @property
    def gain(self) -> float | None:
        """The default's time divided by the best time, or None if the default was rejected."""
        return self.final[self.default] / min(self.final.values()) if self.default in self.final else None


def launcher_for(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> Any:
    # That module needs Triton, which the other commands do not.
    from fp4kit.dispatch.fragment import make_launcher
    from fp4kit.kernels.fragment.launch import ActQuantThenGemm

    gemm = make_launcher(config, problem, gpu)
    # An FP8 GEMM overlaps the launch that quantises x, so the two are timed together.
    return ActQuantThenGemm(gemm, problem, gpu) if config.tile.is_fp8 else gemm


def _kernel_specs(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> tuple[Any, ...]:
    return tuple(launcher_for(config, problem, gpu).kernel_specs((problem.dtype, None, config.tile.is_fp8)))


def _compile(config: Config, problem: GemmProblem, gpu: DeviceInfo) -> None:
    for spec in _kernel_specs(config, problem, gpu):
        spec.compile()


def compile_all(
    candidates_by_problem: Mapping[GemmProblem, Sequence[Config]], gpu: DeviceInfo, jobs: int
) -> Iterator[tuple[int, int]]:
    """Fills Triton's cache from other processes, and yields (done, total) as kernels finish.

    Failures are left for `run`, which meets them again and rejects those configs.
    """
    distinct = {
        _kernel_specs(config, problem, gpu): (config, problem)
        for problem, candidates in candidates_by_problem.items()
        for config in candidates
    }
    # A forked process would inherit the CUDA context.
    with ProcessPoolExecutor(min(jobs, len(distinct)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, config, problem, gpu) for config, problem in distinct.values()]
        try:
            for done, _ in enumerate(as_completed(futures), 1):
                yield done, len(futures)
        finally:
            pool.shutdown(cancel_futures=True)


def _count_wrong(y: Tensor, exact: Tensor, allowance: Tensor) -> int:
    return y.numel() - int(((y - exact).abs_() <= allowance).sum())


def run(problem: GemmProblem, candidates: Sequence[Config], gpu: DeviceInfo, options: Options) -> Outcome:
    """Checks every output of each candidate against fp64, and times it. The first is the default."""
    x, dense = operands(Case("", problem.m, problem.n, problem.k), options)
    w = quantize(dense, problem.format.name)
    act_quant, weight, own_error = arithmetic(w._packed, problem.act_quant.format, problem.is_w4a8, x.dtype)
    exact = exact_product(x, weight, act_quant).float()
    del weight
    typical = exact.square().mean().sqrt()
    allowance = (
        exact.abs() * (torch.finfo(x.dtype).eps / 2)
        + (SUMMING_ERROR + WORST_OVER_TYPICAL * own_error) * typical
    )
    weights = [copy._packed for copy in with_copies(w, timing.copies_needed(w.nbytes, x.device))]
    y = x.new_empty(exact.shape)

    calls, failures, times = {}, {}, {}
    for config in candidates:
        launcher = launcher_for(config, problem, gpu)
        try:
            launcher(x, None, weights[0], None, y.fill_(torch.nan))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler can fail in any way it likes.
            failures[config] = describe_failure(error)
            continue
        first = y.clone()
        calls[config] = [functools.partial(launcher, x, None, each, None, y) for each in weights]
        microseconds = timing.time_once(calls[config], x.device, options.separated)
        if wrong := _count_wrong(first, exact, allowance):
            failures[config] = f"{wrong} of {y.numel()} outputs are wrong"
        elif not torch.equal(y, first):
            failures[config] = "the result changes from call to call"
        else:
            times[config] = microseconds

    # A GPU that throttles favours whichever config goes first, so the finalists take turns.
    fastest = sorted(times, key=times.__getitem__)[:FINALISTS]
    finalists = {config: calls[config] for config in (candidates[0], *fastest) if config in times}
    timings = timing.time_all(finalists, x.device, options.separated)
    final = {config: result.microseconds for config, result in timings.items()}
    # Each graph had a memory pool of its own, and torch cannot free those during the next capture.
    torch.cuda.empty_cache()
    return Outcome(problem, candidates[0], times, final, failures)
