"""Tries launch settings on one problem: compiles them, checks each result, and times those that are right."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass

import torch
from torch import Tensor

from fp4kit.bench import timing
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, exact_product, operands, with_copies
from fp4kit.dispatch.self_check import describe_failure
from fp4kit.kernels.fragment.settings import Problem, Settings
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.ops import quantize

FINALISTS = 5
# An output may be off by its rounding, and by this share of a typical output for the summing in fp32.
SUMMING_ERROR = 1e-3


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    default: Settings
    # Microseconds, from one round for all that were right, and from several for the default and the fastest.
    screened: dict[Settings, float]
    final: dict[Settings, float]
    # Why the others were rejected.
    faults: dict[Settings, str]

    @property
    def best(self) -> Settings | None:
        return min(self.final, key=self.final.__getitem__, default=None)

    @property
    def gain(self) -> float | None:
        """The default's time over the best's, unless it was rejected."""
        return self.final[self.default] / min(self.final.values()) if self.default in self.final else None


def _compile(settings: Settings, problem: Problem, gpu: DeviceInfo) -> None:
    for binary in settings.launcher(problem, gpu).binaries((problem.dtype, None, False)):
        binary.compile()


def compile_all(
    contenders: Mapping[Problem, Sequence[Settings]], gpu: DeviceInfo, jobs: int
) -> Iterator[tuple[int, int]]:
    """Fills Triton's cache, and yields how many kernels of how many are done.

    Failures are left for `run`, which meets them again and rejects those settings.
    """
    distinct = {
        tuple(settings.launcher(problem, gpu).binaries((problem.dtype, None, False))): (settings, problem)
        for problem, candidates in contenders.items()
        for settings in candidates
    }
    # A forked process would inherit the CUDA context.
    with ProcessPoolExecutor(min(jobs, len(distinct)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, settings, problem, gpu) for settings, problem in distinct.values()]
        try:
            for done, _ in enumerate(as_completed(futures), 1):
                yield done, len(futures)
        finally:
            pool.shutdown(cancel_futures=True)


def _count_wrong(y: Tensor, exact: Tensor, allowance: Tensor) -> int:
    return y.numel() - int(((y - exact).abs_() <= allowance).sum())


def run(problem: Problem, candidates: Sequence[Settings], gpu: DeviceInfo, options: Options) -> Outcome:
    """The first candidate is the default. Every output of each is checked against fp64, on dirty memory."""
    x, dense = operands(Case("", problem.m, problem.n, problem.k), options)
    w = quantize(dense, problem.format.name)
    exact = exact_product(x, w.dequantize(torch.float32)).float()
    typical = exact.square().mean().sqrt()
    allowance = exact.abs() * (torch.finfo(x.dtype).eps / 2) + SUMMING_ERROR * typical
    weights = [copy._packed for copy in with_copies(w, timing.copies_needed(w.nbytes, x.device))]
    y = x.new_empty(exact.shape)

    calls, faults, times = {}, {}, {}
    for settings in candidates:
        launcher = settings.launcher(problem, gpu)
        try:
            launcher(x, None, weights[0], None, y.fill_(torch.nan))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler can fail in any way it likes.
            faults[settings] = describe_failure(error)
            continue
        first = y.clone()
        calls[settings] = [functools.partial(launcher, x, None, weight, None, y) for weight in weights]
        microseconds = timing.time_once(calls[settings], x.device, options.separated)
        if wrong := _count_wrong(first, exact, allowance):
            faults[settings] = f"{wrong} of {y.numel()} outputs are wrong"
        elif not torch.equal(y, first):
            faults[settings] = "the result changes from call to call"
        else:
            times[settings] = microseconds

    # A card that throttles favours whoever goes first, so the finalists take turns.
    fastest = sorted(times, key=times.__getitem__)[:FINALISTS]
    finalists = {settings: calls[settings] for settings in (candidates[0], *fastest) if settings in times}
    timings = timing.time_all(finalists, x.device, options.separated)
    final = {settings: result.microseconds for settings, result in timings.items()}
    return Outcome(problem, candidates[0], times, final, faults)
