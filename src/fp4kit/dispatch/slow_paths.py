"""Tells the user when a call falls back."""

from __future__ import annotations

import warnings


class SlowPathWarning(UserWarning):
    """A call could not use the fastest kernels, or the tuning file. Each cause is reported once."""


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"fp4kit: {message}", SlowPathWarning, stacklevel=2)
