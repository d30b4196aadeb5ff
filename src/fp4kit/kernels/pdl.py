"""Programmatic dependent launch (PDL) for the Triton kernels that run between GEMMs."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from fp4kit.kernels import codecs
from fp4kit.kernels.problem import DeviceInfo


def pdl_options(gpu: DeviceInfo) -> dict[str, Any]:
    """Returns the launch options and the `PDL` argument of a kernel that calls `pdl_wait`."""
    return {"PDL": gpu.has_pdl, **codecs.OPTIONS} | ({"launch_pdl": True} if gpu.has_pdl else {})


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, which hides its launch latency, and waits for the previous kernel."""
    if PDL:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()
