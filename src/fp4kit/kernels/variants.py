"""Records which compiled variants a call launches, so that the self-check can tell a new one.

Triton compiles a kernel anew for dtypes, alignments and the values of some integers. Recording what was
launched needs no copy of those rules.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any


class _Record(threading.local):
    def __init__(self) -> None:
        self.launched: set[Hashable] = set()


record = _Record()


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]`, recorded. Every Triton launch goes through this, or else through `driver.Launch`."""

    def run(*arguments: Any, **options: Any) -> None:
        # The interpreter compiles nothing, and returns None.
        record.launched.add(kernel[grid](*arguments, **options) or kernel)

    return run
