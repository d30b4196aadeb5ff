"""Wraps another library's function, in the class or module that holds it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the function call `wrapper` with itself first, if this version of `owner` has it."""
    if (stock := vars(owner).get(name)) is not None:
        setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))
