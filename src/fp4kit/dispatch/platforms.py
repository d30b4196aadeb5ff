"""Which kernel family, and so which layout, each device gets. It is settled once for a process."""

from __future__ import annotations

import contextlib
import functools
import importlib
from dataclasses import dataclass
from types import ModuleType

import torch

from fp4kit.dispatch.slow_paths import warn_once
from fp4kit.kernels.card import Card
from fp4kit.kernels.scaled.settings import UNITS
from fp4kit.layouts import FRAGMENT, PORTABLE, Layout

# The test suite has been run on this pair. Everywhere else a family first checks itself.
TESTED_ARCHITECTURE = "sm_90"
TESTED_TRITON = "3.6."
FRAGMENT_ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90")


@dataclass(frozen=True, eq=False)
class Platform:
    device: torch.device
    # The fastest family that works here: "fragment", "scaled", "general" or "cpu".
    family: str
    reason: str
    card: Card | None = None
    # Whether the test suite has been run on this architecture with this Triton.
    is_tested: bool = False

    @property
    def layout(self) -> Layout:
        if self.family == "scaled" and self.card is not None:
            return UNITS[self.card.architecture].layout
        return FRAGMENT if self.family == "fragment" else PORTABLE

    @functools.cached_property
    def converters(self) -> ModuleType:
        """The quantise and dequantise kernels. Both modules have the same functions."""
        return importlib.import_module("fp4kit.kernels." + ("cpu" if self.family == "cpu" else "convert"))

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Triton launches on the current device, wherever its arguments are."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()


_platforms: dict[torch.device, Platform] = {}


def platform_of(device: torch.device) -> Platform:
    """`device` is a tensor's, so a GPU has its index."""
    if (platform := _platforms.get(device)) is None:
        platform = _platforms[device] = _detect(device)
    return platform


def _detect(device: torch.device) -> Platform:
    if device.type != "cuda":
        return Platform(
            device, "cpu", f"the tensors are on the {device.type} device, where torch does the work"
        )
    try:
        import triton
    except ImportError as error:
        return Platform(device, "cpu", f"Triton cannot be imported ({error})")
    return choose_platform(device, Card.of(device), triton.__version__)


def has_cuda_bindings() -> bool:
    """torch's CUDA wheels bring it, but a build from source may not."""
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return False
    return True


def choose_platform(device: torch.device, card: Card, triton_version: str) -> Platform:
    """The fastest family that suits the card and passes its check."""
    from fp4kit.dispatch.self_check import find_fault

    if card.architecture in FRAGMENT_ARCHITECTURES:
        families, reason = ["fragment", "general"], f"{card.architecture} has tuned kernels"
    elif card.architecture in UNITS:
        families = ["scaled", "general"]
        reason = f"{card.architecture} has FP4 units, whose kernels passed their check here but are untuned"
    else:
        families, reason = ["general"], f"{card.architecture} has no tuned kernels"
    tested = card.architecture == TESTED_ARCHITECTURE and triton_version.startswith(TESTED_TRITON)
    tested = tested and has_cuda_bindings()
    for family in families:
        platform = Platform(device, family, reason, card, tested)
        if tested or (fault := find_fault(platform)) is None:
            return platform
        reason = (
            f"the {family} kernels failed their check on {card.name} with Triton {triton_version}: {fault}"
        )
        warn_once(reason)
    return Platform(device, "cpu", reason, card)
