"""Tests each compiled variant of a kernel against plain torch, wherever the test suite has not run it.

Every self-test keeps one rule. A variant is tested before its first result is returned. A wrong answer or an
exception gives a warning, and the kernel is not used again. Nothing is run or remembered during a CUDA graph
capture, so a variant that first appears in one is an error.

The caller's own values may be zeros or junk, as in a warm-up, so the inputs are random. They have the
caller's dtypes, strides and alignment, and so run the same compiled variant.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from fp4kit.core.environment import warn_once
from fp4kit.core.packed import Packed
from fp4kit.dispatch.backend import Backend, SelfTestCase
from fp4kit.kernels.variants import record
from fp4kit.reference import relative_error

# --- Running a self-test


@dataclass
class KernelStatus:
    """What the self-tests have found about one kernel on one device."""

    backend: Backend
    name: str
    failure: str | None = None
    # The variants that have passed, for each shape of weight.
    passed: dict[Hashable, set[Hashable]] = field(default_factory=dict)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Records an exception as the kernel's failure, since a compiler can fail in any way."""
        try:
            yield
        except Exception as error:
            self.record_error(error)

    def record_error(self, error: Exception) -> None:
        """Records an exception as a failure, or raises it again if it says nothing about the kernel."""
        is_trusted = self.backend.is_tested and self.backend.gpu is not None
        if (
            is_trusted
            or isinstance(error, (torch.OutOfMemoryError, MemoryError, Warning))
            or self.is_capturing()
        ):
            raise error
        self.fail(describe_failure(error))

    def fail(self, finding: str) -> None:
        where = self.backend.gpu.name if self.backend.gpu else "this CPU"
        self.failure = f"the {self.name} failed its self-test on {where}: {finding}"
        warn_once(self.failure)

    def is_capturing(self) -> bool:
        return self.backend.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def status_of(backend: Backend, name: str) -> KernelStatus:
    return KernelStatus(backend, name)


def describe_failure(error: Exception) -> str:
    """Returns an exception's type and last line. Triton quotes the kernel's source before the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"


def run_self_test(status: KernelStatus, test: Callable[[], str | None]) -> None:
    """Runs a test that returns what it found wrong, with autograd, autocast and dispatch modes off."""
    if status.is_capturing():
        raise RuntimeError(
            f"the {status.name} runs a self-test on first use with this GPU and Triton, which a CUDA graph "
            "cannot wait for; make the same call once before the capture"
        )
    no_autocast = torch.autocast(status.backend.device.type, enabled=False)
    with status.catching(), _disable_current_modes(), torch.no_grad(), no_autocast:
        if finding := test():
            status.fail(finding)


def self_tested(
    status: KernelStatus,
    kernel: Callable[..., Any],
    case: SelfTestCase,
    fallback: Callable[..., Any] | None = None,
    shape: Hashable = (),
) -> Callable[..., Any]:
    """Wraps a kernel so that each variant is tested when it first runs. It must not change its inputs.

    Args:
        fallback: takes the calls once the kernel has failed. The default is the case's reference.
        shape: the weight's. Each shape is tested separately, since a small one runs little of the code.
    """
    if status.backend.is_tested:
        return kernel
    passed = status.passed.setdefault(shape, set())

    def test(arguments: tuple[Any, ...], wanted: set[Hashable]) -> str | None:
        # Random inputs test better, but only the caller's own tensors are sure to reach the same variants.
        for is_random in (True, False):
            finding, launched = _compare(kernel, case, arguments, is_random)
            if finding:
                return finding
            passed.update(launched)
            if wanted <= passed:
                break
        return None

    def run(*arguments: Any) -> Any:
        if status.failure is None:
            (launched := record.launched).clear()
            try:
                result = kernel(*arguments)
            except Exception as error:
                # torch.compile tries to pickle a weight that has no data, for its cache key.
                if any(map(is_fake, _tensors_in(arguments))):
                    raise
                status.record_error(error)
            else:
                if not launched <= passed:
                    run_self_test(status, functools.partial(test, arguments, set(launched)))
                if status.failure is None:
                    return result
        return (fallback or case.reference)(*arguments)

    return run


def self_tested_functions(
    backend: Backend, module: ModuleType, cases: Mapping[str, SelfTestCase], *leading: object
) -> dict[str, Callable[..., Any]]:
    """Returns the module's functions that `cases` names, self-tested, with `leading` as first arguments."""
    functions = {}
    for name, case in cases.items():
        status = status_of(backend, f"{module.__name__.rpartition('.')[2]}.{name} kernel")
        functions[name] = self_tested(status, functools.partial(getattr(module, name), *leading), case)
    return functions


# --- Comparing a kernel with its reference

# Relative L2 errors. Both sides are rounded to the output's dtype, and some kernels round an operand too.
TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-3}
# A single value may be off by this many tolerances, relative to the largest value.
OUTLIER = 4
# With fewer outputs than this, the test is repeated, so that rounding errors average out.
MIN_VALUES = 128
# The reference computes this many rows, which is two of the tallest tile.
SAMPLED_ROWS = 512
ALIGNMENT = 16
# No caller picks this. With a shared seed, x would equal a random weight, and the products in a sum would
# have one sign, which is the FP8 tensor cores' worst case.
SEED = 0x5E1F_7E57


def empty_like(template: Tensor) -> Tensor:
    """Returns an uninitialised tensor with the template's shape, strides and alignment."""
    offset = template.data_ptr() % ALIGNMENT // template.itemsize
    span = 1 + sum((size - 1) * step for size, step in zip(template.shape, template.stride(), strict=True))
    return template.new_empty(offset + max(span, 0)).as_strided(template.shape, template.stride(), offset)


class RandomTensors:
    """Makes random tensors like given ones, from a seeded generator that leaves torch's own alone."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(SEED)

    def normal(self, template: Tensor | None, deviation: float = 1.0, mean: float = 0.0) -> Any:
        if template is None:
            return None
        _whole_storage(values := empty_like(template)).normal_(mean, deviation, generator=self.generator)
        return values

    def integers(self, template: Tensor, end: int) -> Tensor:
        _whole_storage(values := empty_like(template)).random_(end, generator=self.generator)
        return values


def _compare(
    kernel: Callable[..., Any], case: SelfTestCase, arguments: Sequence[Any], is_random: bool
) -> tuple[str | None, set[Hashable]]:
    """Returns what the kernel got wrong, if anything, and the variants that it launched."""
    random, rounds, count = RandomTensors(next(_tensors_in(arguments)).device), [], 0
    while count < MIN_VALUES:
        inputs = case.make_inputs(random, *arguments) if is_random else arguments
        sample = [_first_rows(each) if at in case.sampled else each for at, each in enumerate(inputs)]
        expected = _results(case.reference, sample, case.outputs)
        record.launched.clear()
        results, launched = _results(kernel, inputs, case.outputs), set(record.launched)
        rounds.append(
            [(r.flatten()[: e.numel()], e.flatten()) for r, e in zip(results, expected, strict=True)]
        )
        count += max(1, expected[0].numel()) if is_random else MIN_VALUES
    for pairs in zip(*rounds, strict=True):
        result, wanted = map(torch.cat, zip(*pairs, strict=True))
        if finding := _difference(result, wanted, case.ties(*arguments), case.own_error):
            return finding, launched
    return None, launched


def _results(
    function: Callable[..., Any], arguments: Sequence[Any], outputs: tuple[int, ...]
) -> list[Tensor]:
    """Calls a function on copies of the arguments that it writes, and returns all that it produced."""
    own = [_copy(each) if at in outputs else each for at, each in enumerate(arguments)]
    # Some kernels read before their PDL wait, so the launch just before them must not be the one that copies.
    next(_tensors_in(own)).new_zeros(1)
    return list(_tensors_in((function(*own), *(own[at] for at in outputs))))


def _difference(result: Tensor, expected: Tensor, ties: float, own_error: float) -> str | None:
    if not expected.numel():
        return None
    if ties or not expected.is_floating_point():
        share = float((result != expected).float().mean())
        return f"{share:.1%} of its results differed" if share > ties else None
    # A weight may hold NaNs, and a KV cache may hold anything past its length.
    tolerance, is_finite = TOLERANCES[expected.dtype] + own_error, expected.isfinite()
    result, expected = (each.where(is_finite, 0).double() for each in (result, expected))
    worst = float((result - expected).abs().max() / expected.abs().max().clamp(min=1e-300))
    error = max(relative_error(result, expected), worst / OUTLIER)
    return None if error < tolerance else f"it was off by {error:.1e}"


def _whole_storage(tensor: Tensor) -> Tensor:
    """Returns a flat view of the storage, since a view whose elements overlap cannot be written."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _first_rows(value: Any) -> Any:
    if not isinstance(value, Tensor) or not value.dim():
        return value
    return (value.flatten(0, -2) if value.dim() > 1 else value)[:SAMPLED_ROWS]


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return empty_like(value).copy_(value)
    if isinstance(value, Packed):
        return value.with_parts(_copy)
    return type(value)(*map(_copy, value)) if isinstance(value, tuple) else value


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Packed):
        yield from value.tensors.values()
    elif isinstance(value, (tuple, list)):
        for each in value:
            yield from _tensors_in(each)
