"""Dequantises a whole matrix for the backward pass, through a launch that costs the host little."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.formats import Format
from fp4kit.core.layouts import FRAGMENT
from fp4kit.core.packed import Packed
from fp4kit.kernels.fragment.launch import WORDS
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.quantize import dequantize_kernel, grid_over
from fp4kit.kernels.runtime import I32, I32_X16, KernelSpec, Launch, address_of, pointer


def kernel_spec(gpu: DeviceInfo, format: Format, rotation: int | None, dtype: torch.dtype) -> KernelSpec:
    params = {
        **dict.fromkeys(("codes_ptr", "scales_ptr"), WORDS),
        **dict.fromkeys(("matrix_stride", "row_stride", "n", "k", "first_column"), I32),
        "corrections_ptr": None,
        "global_scale_ptr": pointer(torch.float32 if format.has_global_scale else None),
        "out_ptr": pointer(dtype, aligned=True),
        "width": I32_X16,
        "FORMAT": format,
        "LAYOUT": FRAGMENT.name,
        "ROTATION": rotation,
        "LIMIT": torch.finfo(dtype).max,
    }
    return KernelSpec(dequantize_kernel, params, gpu.capability, num_warps=4, pdl=False)


@functools.cache
def _launch_for(gpu: DeviceInfo, device_index: int, *variant: Any) -> Launch:
    return Launch(kernel_spec(gpu, *variant), device_index, {"matrix_stride": 0, "first_column": 0})


def expand(gpu: DeviceInfo, w: Packed, out: Tensor) -> None:
    """Writes the values of w [N, K], which has no corrections, to a contiguous `out`."""
    (n, k), scale, device_index = w.shape, w.global_scale, out.get_device()
    args = {
        "codes_ptr": w.codes.data_ptr(),
        "scales_ptr": w.scales.data_ptr(),
        "global_scale_ptr": address_of(scale),
        "row_stride": int(scale is not None and scale.numel() > 1),
        "out_ptr": out.data_ptr(),
        "n": n,
        "k": k,
        "width": k,
    }
    launch = _launch_for(gpu, device_index, w.format, w.rotation, out.dtype)
    launch(torch._C._cuda_getCurrentRawStream(device_index), *grid_over(1, n, k), args)
