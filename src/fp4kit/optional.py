"""Packages that come only with an extra."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(package: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package} ({error}); install fp4kit with its [{extra}] extra", name=package
        ) from error


def require_transformers(purpose: str) -> None:
    for package in ("transformers", "accelerate"):
        require(package, "transformers", purpose)
