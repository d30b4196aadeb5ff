"""What the process runs on: the device, versions and optional packages, and the slow-path warning."""

from __future__ import annotations

import importlib
import platform
import warnings
from types import ModuleType

import torch

from fp4kit._version import __version__


def find_device(name: str | None) -> torch.device:
    """Returns the named device. The default is the current GPU if there is one, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu, cuda or cuda:INDEX, got {name!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not 0 <= (device.index or 0) < torch.cuda.device_count():
        raise ValueError(f"there is no device {name!r}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _triton_version() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return str(triton.__version__)


def versions() -> dict[str, str | None]:
    """Returns the versions that a kernel's speed depends on."""
    return {"fp4kit": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def describe(device: torch.device) -> dict[str, str | None]:
    on_cpu = f"{_cpu_name()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else on_cpu
    return {"device": name, "python": platform.python_version(), **versions()}


def require(package: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional package, or raises an error that names the extra to install."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package} ({error}); install fp4kit with its [{extra}] extra", name=package
        ) from error


def require_transformers(purpose: str) -> None:
    for package in ("transformers", "accelerate"):
        require(package, "transformers", purpose)


class SlowPathWarning(UserWarning):
    """A call could not use the fastest kernels or the tuning file. Each cause is reported once."""


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"fp4kit: {message}", SlowPathWarning, stacklevel=2)
