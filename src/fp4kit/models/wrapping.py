"""Wraps another library's functions, where it has no extension point for a packed layer.

Importing fp4kit changes no other library. The wrappers go in when the first packed layer is built, and they
leave a model without one alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from fp4kit.nn.state import FP4Module

# The function that a wrapper replaces.
Stock = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a class's or module's function call `wrapper` with itself first, if this version has it."""
    if (member := vars(owner).get(name)) is not None:
        stock = getattr(member, "__func__", member)
        wrapped: Any = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
        setattr(owner, name, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)


def once_needed(module: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module, once that has been imported and a packed layer has been built."""
    FP4Module._observers.append(functools.cache(lambda: wrapt.register_post_import_hook(action, module)))
