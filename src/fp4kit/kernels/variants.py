"""Launches Triton kernels, and records which compiled variants ran, so that self-tests can spot new ones.

Triton specialises a kernel on dtypes, alignments and the values of some integers. Recording what was launched
avoids copying those rules.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Any


class _Record(threading.local):
    def __init__(self) -> None:
        self.launched: set[Hashable] = set()


record = _Record()


def launch(kernel: Any, grid: tuple[int, ...], /, **args: Any) -> None:
    """Runs `kernel[grid](**args)`, and records it. Every launch goes through this or `runtime.Launch`."""
    # The interpreter compiles nothing, and returns None.
    record.launched.add(kernel[grid](**args) or kernel)
