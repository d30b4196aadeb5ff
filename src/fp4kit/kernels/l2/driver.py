"""One GPU's L2 controls, through the CUDA driver. That GPU must be the current device."""

from __future__ import annotations

from typing import Any

import torch
from cuda.bindings import driver as cuda

from fp4kit.kernels.cuda_driver import call
from fp4kit.kernels.l2.window import Window

_LIMIT = cuda.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
_WINDOW = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
_POLICY_PREFIX = "CU_ACCESS_PROPERTY_"


def _policy_named(name: str) -> Any:
    return getattr(cuda.CUaccessProperty, _POLICY_PREFIX + name.upper())


def _name_of(policy: Any) -> str:
    return str(policy.name).removeprefix(_POLICY_PREFIX).lower()


class Driver:
    def __init__(self, index: int) -> None:
        names, device = cuda.CUdevice_attribute, call(cuda.cuDeviceGet, index)
        self.max_persisting: int = call(
            cuda.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_MAX_PERSISTING_L2_CACHE_SIZE, device
        )
        self.max_window: int = call(
            cuda.cuDeviceGetAttribute, names.CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE, device
        )

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured. Setting the limit would then invalidate the capture."""
        return torch.cuda.is_current_stream_capturing()

    def limit(self) -> int:
        """Returns the bytes that are set aside for persisting lines."""
        return int(call(cuda.cuCtxGetLimit, _LIMIT))

    def set_limit(self, nbytes: int) -> None:
        """Sets aside `nbytes`. On Hopper the driver rounds up to a multiple of a sixteenth of the L2."""
        call(cuda.cuCtxSetLimit, _LIMIT, nbytes)

    def window(self, stream: int) -> Window:
        value = call(cuda.cuStreamGetAttribute, stream, _WINDOW)
        found = value.accessPolicyWindow
        policies = _name_of(found.hitProp), _name_of(found.missProp)
        return Window(int(found.base_ptr), found.num_bytes, found.hitRatio, *policies)

    def set_window(self, stream: int, window: Window) -> None:
        value = cuda.CUstreamAttrValue()
        wanted = value.accessPolicyWindow
        wanted.base_ptr, wanted.num_bytes, wanted.hitRatio = window.address, window.nbytes, window.hit_ratio
        wanted.hitProp, wanted.missProp = _policy_named(window.policy), _policy_named(window.miss_policy)
        call(cuda.cuStreamSetAttribute, stream, _WINDOW, value)

    def synchronize(self, stream: int) -> None:
        call(cuda.cuStreamSynchronize, stream)

    def release_lines(self) -> None:
        """Makes persisting lines normal again. Removing their window does not."""
        call(cuda.cuCtxResetPersistingL2Cache)
