"""Which kernel family, and so which layout, each device gets. It is settled once for a process."""

from __future__ import annotations

import contextlib
import importlib
import os
from dataclasses import dataclass

import torch

from fp4kit.core.layouts import FRAGMENT, PORTABLE, Layout
from fp4kit.kernels.gemm_scaled import ARCH_SPECS
from fp4kit.kernels.problem import DeviceInfo

# The test suite has been run on this pair. Everywhere else each kernel checks itself on first use.
TESTED_ARCHITECTURE = "sm_90"
TESTED_TRITON = "3.6."
FRAGMENT_ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90")
PORTABLE_VARIABLE = "FP4KIT_PORTABLE"
FORCED_PORTABLE = f"{PORTABLE_VARIABLE} is set"


@dataclass(frozen=True, eq=False)
class Platform:
    device: torch.device
    # The fastest family that suits it: "fragment", "scaled", "general" or "cpu".
    family: str
    reason: str
    gpu: DeviceInfo | None = None
    # Whether the test suite has been run on this architecture with this Triton.
    is_tested: bool = False
    # Whether the user has ruled out the kernels that are written for particular hardware.
    is_forced: bool = False

    @property
    def layout(self) -> Layout:
        if self.family == "scaled" and self.gpu is not None:
            return ARCH_SPECS[self.gpu.architecture].layout
        return FRAGMENT if self.family == "fragment" else PORTABLE

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current device, wherever its arguments are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()


_platforms: dict[torch.device, Platform] = {}


def platform_of(device: torch.device) -> Platform:
    """`device` is a tensor's, so a GPU has its index."""
    if (platform := _platforms.get(device)) is None:
        platform = _platforms[device] = _detect(device)
    return platform


def _wants_portable() -> bool:
    if (value := os.environ.get(PORTABLE_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{PORTABLE_VARIABLE} must be 0 or 1, got {value!r}")
    return value == "1"


def _detect(device: torch.device) -> Platform:
    if device.type == "cpu" and _wants_portable():
        return Platform(device, "cpu", FORCED_PORTABLE, is_forced=True)
    if device.type != "cuda":
        return Platform(
            device, "cpu", f"the tensors are on the {device.type} device, where torch does the work"
        )
    try:
        import triton
    except ImportError as error:
        return Platform(device, "cpu", f"Triton cannot be imported ({error})")
    return choose_platform(device, DeviceInfo.of(device), triton.__version__)


def has_cuda_bindings() -> bool:
    """torch's CUDA wheels bring it, but a build from source may not."""
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return False
    return True


def choose_platform(device: torch.device, gpu: DeviceInfo, triton_version: str) -> Platform:
    """The fastest family that suits the card."""
    architecture = gpu.architecture
    is_tested = architecture == TESTED_ARCHITECTURE and triton_version.startswith(TESTED_TRITON)
    is_tested = is_tested and has_cuda_bindings()
    if is_forced := _wants_portable():
        family, reason = "general", FORCED_PORTABLE
    elif architecture in FRAGMENT_ARCHITECTURES:
        family, reason = "fragment", f"{architecture} has tuned kernels"
    elif architecture in ARCH_SPECS:
        family, reason = "scaled", f"{architecture} has FP4 units, whose kernels are untuned"
    else:
        family, reason = "general", f"{architecture} has no tuned kernels"
    return Platform(device, family, reason, gpu, is_tested, is_forced)
