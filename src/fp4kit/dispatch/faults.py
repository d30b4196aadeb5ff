"""Turns whatever goes wrong in a kernel's check into a line of text."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fp4kit.dispatch.platforms import Platform


def first_fault(faults: Iterator[str], platform: Platform) -> str | None:
    """Runs a lazy check as far as its first finding. An exception counts as one."""
    try:
        with torch.no_grad(), platform.current():
            return next(faults, None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler can fail in any way it likes.
        return describe_failure(error)


def describe_failure(error: Exception) -> str:
    """Triton quotes the kernel's source, and puts the cause last."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"
