"""The residual sum and the RMS norm after it, with one CTA for each token."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import moe, pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch
from fp4kit.reference.decode import Norm, Update


def norm_argument(norm: Norm | None) -> tuple[Any, ...] | None:
    """Returns a norm as kernels take it: the weight, epsilon and the offset."""
    return None if norm is None else (norm.weight, float(norm.epsilon), float(norm.offset))


@triton.jit
def load_gain(norm: tl.tuple, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads what a norm multiplies by."""
    return tl.load(norm[0] + columns, mask, other=0.0).to(tl.float32) + norm[2]


@triton.jit
def add_rms_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    multiplier: tl.tensor,
    update_norm: tl.tuple,
    places_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    norm: tl.tuple,
    sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = token * width + columns, columns < width
    # Load before the PDL wait: these are the only reads that may miss L2, and no earlier kernel writes them.
    gain = load_gain(norm, columns, mask)
    if update_norm is not None:
        update_gain = load_gain(update_norm, columns, mask)
    pdl.pdl_wait(PDL)

    row = tl.load(residual_ptr + at, mask, other=0.0)
    if update_ptr is not None:
        if places_ptr is None:
            update = tl.load(update_ptr + at, mask, other=0.0).to(tl.float32)
        else:
            update = moe.weighted_sum(update_ptr, places_ptr, weights_ptr, token, columns, width, TOP_K)
        if update_norm is not None:
            update *= tl.rsqrt(tl.sum(update * update) / width + update_norm[1]) * update_gain
        row = (row.to(tl.float32) + update * multiplier).to(row.dtype)
        tl.store(sum_ptr + at, row, mask)
    row = row.to(tl.float32)
    tl.store(out_ptr + at, row * tl.rsqrt(tl.sum(row * row) / width + norm[1]) * gain, mask)


def add_rms_norm(
    gpu: DeviceInfo, residual: Tensor, update: Update | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    (tokens, width), out = residual.shape, torch.empty_like(residual)
    total = residual if update is None else torch.empty_like(residual)
    rows, multiplier, update_norm, places, weights = update or (None, 1.0, None, None, None)
    launch(
        add_rms_norm_kernel,
        (tokens,),
        residual_ptr=residual,
        update_ptr=rows,
        multiplier=float(multiplier),
        update_norm=norm_argument(update_norm),
        places_ptr=places,
        weights_ptr=weights,
        norm=norm_argument(norm),
        sum_ptr=total,
        out_ptr=out,
        width=width,
        TOP_K=0 if places is None else places.shape[1],
        BLOCK=triton.next_power_of_2(width),
        num_warps=8,
        **pdl_options(gpu),
    )
    return total, out
