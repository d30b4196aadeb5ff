"""Fine-tuning: PEFT's adapters on packed layers, data parallelism, and quantisation-aware training.

Neither PEFT nor DDP has an extension point for a new kind of layer. So the first packed layer to be built
wraps a few of their functions, at once or when they are imported. The wrappers leave other models alone.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from fp4kit.models.training import data_parallel
from fp4kit.models.training.qat import convert_qat, prepare_qat
from fp4kit.nn.state import FP4Module

__all__ = ["convert_qat", "prepare_qat"]


class _AfterImport:
    """An import finder that calls a function after a package's import. PEFT is too slow to import unasked."""

    def __init__(self, package: str, action: Callable[[], None]) -> None:
        self._package, self._action = package, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._package:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        self._action()


def _wrap_peft() -> None:
    importlib.import_module("fp4kit.models.training.adapters").install()


@functools.cache
def _install() -> None:
    data_parallel.wrap_ddp()
    for package, action in (("peft", _wrap_peft), ("accelerate", data_parallel.wrap_accelerate)):
        if sys.modules.get(package) is not None:
            action()
        else:
            sys.meta_path.insert(0, _AfterImport(package, action))


FP4Module._observers.append(_install)
