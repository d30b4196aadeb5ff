"""Chooses each device's backend, and so its layout, once per process."""

from __future__ import annotations

import importlib
import os

import torch

from fp4kit.dispatch.backend import Backend
from fp4kit.dispatch.cpu import CpuBackend
from fp4kit.dispatch.self_test import describe_failure
from fp4kit.kernels.problem import DeviceInfo

# The test suite has been run on this pair. Everywhere else, each kernel runs a self-test on first use.
TESTED_ARCHITECTURE = "sm_90"
TESTED_TRITON = "3.6."
PORTABLE_VARIABLE = "FP4KIT_PORTABLE"
FORCED_PORTABLE = f"{PORTABLE_VARIABLE} is set"

_backends: dict[torch.device, Backend] = {}


def get_backend(device: torch.device) -> Backend:
    """Returns the device's fastest backend. A GPU must be given with its index, as a tensor's is."""
    if (backend := _backends.get(device)) is None:
        backend = _backends[device] = _detect(device)
    return backend


def _wants_portable() -> bool:
    if (value := os.environ.get(PORTABLE_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{PORTABLE_VARIABLE} must be 0 or 1, got {value!r}")
    return value == "1"


def _detect(device: torch.device) -> Backend:
    if device.type == "cpu" and _wants_portable():
        return CpuBackend(device, FORCED_PORTABLE, None, is_forced=True)
    if device.type != "cuda":
        return CpuBackend(
            device, f"the tensors are on the {device.type} device, where torch does the work", None
        )
    try:
        import triton
    except ImportError as error:
        return CpuBackend(device, f"Triton cannot be imported ({error})", None)
    return choose_backend(device, DeviceInfo.of(device), triton.__version__)


def has_cuda_bindings() -> bool:
    """Whether `cuda-bindings` is installed. torch's CUDA wheels bring it, but a source build may not."""
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return False
    return True


def choose_backend(device: torch.device, gpu: DeviceInfo, triton_version: str) -> Backend:
    """Returns the fastest backend for a GPU, given that Triton has been imported."""
    architecture, is_forced = gpu.architecture, _wants_portable()
    try:
        from fp4kit.dispatch import fragment, general, scaled
        from fp4kit.kernels import gemm_scaled
    except Exception as error:  # A Triton of another age fails in many ways.
        reason = f"the kernels cannot be imported with this Triton ({describe_failure(error)})"
        return CpuBackend(device, reason, None)

    is_tested = architecture == TESTED_ARCHITECTURE and triton_version.startswith(TESTED_TRITON)
    is_tested = is_tested and has_cuda_bindings()
    if is_forced:
        return general.GeneralBackend(device, FORCED_PORTABLE, gpu, is_tested, is_forced=True)
    if architecture in fragment.ARCHITECTURES:
        return fragment.FragmentBackend(device, f"{architecture} has tuned kernels", gpu, is_tested)
    if spec := gemm_scaled.ARCH_SPECS.get(architecture):
        reason = f"{architecture} has FP4 tensor cores, whose kernels are untuned"
        return scaled.ScaledBackend(device, reason, gpu, is_tested, layout=spec.layout)
    return general.GeneralBackend(device, f"{architecture} has no tuned kernels", gpu, is_tested)
