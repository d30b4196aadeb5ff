"""Checks each compiled variant of a kernel against plain torch, where the test suite has not run it.

Every check keeps one rule. A variant is checked before its first result is returned. A wrong answer or an
exception gives a warning, and the kernel is not used again. Nothing is checked or remembered during a CUDA
graph capture, so a variant that first appears in one is an error.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from fp4kit.core.environment import warn_once
from fp4kit.dispatch.platforms import Platform
from fp4kit.dispatch.trials import Trial, tensors_in
from fp4kit.kernels.variants import record


@dataclass
class Verdict:
    """What the checks have found of one kernel on one platform."""

    platform: Platform
    name: str
    fault: str | None = None
    # The variants that have passed, for each shape of weight.
    passed: dict[Hashable, set[Hashable]] = field(default_factory=dict)

    def check(self, test: Callable[[], str | None]) -> None:
        """Runs a test that returns what it found wrong, out of sight of the caller's modes."""
        if self._is_capturing():
            raise RuntimeError(
                f"the {self.name} checks itself on first use with this GPU and Triton, which a CUDA graph "
                "cannot wait for; make the same call once before the capture"
            )
        device_type = self.platform.device.type
        with (
            self.watching(),
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast(device_type, enabled=False),
        ):
            if finding := test():
                self._fail(finding)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Takes an exception for a fault, since a compiler can fail in any way."""
        try:
            yield
        except Exception as error:
            self.blame(error)

    def blame(self, error: Exception) -> None:
        """Raises the error again if it says nothing of the kernel."""
        is_trusted = self.platform.is_tested and self.platform.gpu is not None
        if (
            is_trusted
            or isinstance(error, (torch.OutOfMemoryError, MemoryError, Warning))
            or self._is_capturing()
        ):
            raise error
        self._fail(describe_failure(error))

    def _fail(self, finding: str) -> None:
        where = self.platform.gpu.name if self.platform.gpu else "this CPU"
        self.fault = f"the {self.name} failed its check on {where}: {finding}"
        warn_once(self.fault)

    def _is_capturing(self) -> bool:
        return self.platform.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def verdict_on(platform: Platform, name: str) -> Verdict:
    return Verdict(platform, name)


def checked(
    verdict: Verdict,
    kernel: Callable[..., Any],
    trial: Trial,
    fallback: Callable[..., Any] | None = None,
    shape: Hashable = (),
) -> Callable[..., Any]:
    """The kernel, with its variants checked as they appear. It must leave its inputs as they were.

    Args:
        fallback: takes the calls once the kernel has failed. By default, the trial's reference does.
        shape: a weight's. Each checks its variants anew, since a small one runs little of their code.
    """
    if verdict.platform.is_tested:
        return kernel
    passed = verdict.passed.setdefault(shape, set())

    def test(arguments: tuple[Any, ...], wanted: set[Hashable]) -> str | None:
        # Stand-ins make the better test, but only the caller's own tensors are sure to reach the variants.
        for with_stand_ins in (True, False):
            finding, launched = trial.run(kernel, arguments, with_stand_ins)
            if finding:
                return finding
            passed.update(launched)
            if wanted <= passed:
                break
        return None

    def run(*arguments: Any) -> Any:
        if verdict.fault is None:
            (launched := record.launched).clear()
            try:
                result = kernel(*arguments)
            except Exception as error:
                # torch.compile tries to pickle a weight that has no data, for its cache key.
                if any(map(is_fake, tensors_in(arguments))):
                    raise
                verdict.blame(error)
            else:
                if not launched <= passed:
                    verdict.check(functools.partial(test, arguments, set(launched)))
                if verdict.fault is None:
                    return result
        return (fallback or trial.reference)(*arguments)

    return run


def all_checked(
    platform: Platform, module: str, trials: Mapping[str, Trial], *leading: object
) -> dict[str, Callable[..., Any]]:
    """The module's functions that `trials` names, each checked, and with `leading` as its first arguments."""
    functions = {}
    for name, trial in trials.items():
        verdict = verdict_on(platform, f"{module.rpartition('.')[2]}.{name} kernel")
        functions[name] = trial.reference
        with verdict.watching():
            kernel = functools.partial(getattr(importlib.import_module(module), name), *leading)
            functions[name] = checked(verdict, kernel, trial)
    return functions


def describe_failure(error: Exception) -> str:
    """Triton quotes the kernel's source, and puts the cause last."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"
