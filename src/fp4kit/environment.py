"""The device and the versions in use, for `fp4kit info`, benchmark records and the tuning file."""

from __future__ import annotations

import platform

import torch

from fp4kit._version import __version__


def find_device(name: str | None) -> torch.device:
    """The named device, or by default the current GPU if there is one."""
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
    """Those that a kernel's speed depends on."""
    return {"fp4kit": __version__, "torch": str(torch.__version__), "triton": _triton_version()}


def _cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def describe(device: torch.device) -> dict[str, str | None]:
    on_cpu = f"{_cpu_name()} CPU, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else on_cpu
    return {"device": name, "python": platform.python_version(), **versions()}
