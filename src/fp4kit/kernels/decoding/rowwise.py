"""The residual sum with the RMS norm that follows it, and the gated activation."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import overlap
from fp4kit.kernels.card import Card
from fp4kit.kernels.overlap import launch_options
from fp4kit.kernels.variants import launch

GATE_BLOCK = 1024


@triton.jit
def add_and_normalise_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    # The only read that misses the L2, and no launch ahead writes it.
    weight = tl.load(weight_ptr + columns, inside)
    overlap.follow_previous_launch(OVERLAP)

    row = tl.load(residual_ptr + at, inside, other=0.0)
    if update_ptr is not None:
        update = tl.load(update_ptr + at, inside, other=0.0)
        row = (row.to(tl.float32) + update.to(tl.float32)).to(row.dtype)
        tl.store(sum_ptr + at, row, inside)
    row = row.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + epsilon)
    tl.store(out_ptr + at, row * weight.to(tl.float32), inside)


def add_and_normalise(
    card: Card, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The sum of `residual` and any `update`, and its RMS norm. Both are contiguous rows."""
    (rows, width), out = residual.shape, torch.empty_like(residual)
    total = residual if update is None else torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    launch(add_and_normalise_kernel, (rows,))(
        residual, update, weight, total, out, width, epsilon, block, num_warps=8, **launch_options(card)
    )
    return total, out


@triton.jit
def gate_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    strides: tl.tuple,
    out_ptr: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    overlap.follow_previous_launch(OVERLAP)
    gates = tl.load(gate_ptr + row * strides[0] + columns, inside).to(tl.float32)
    ups = tl.load(up_ptr + row * strides[1] + columns, inside).to(tl.float32)
    tl.store(out_ptr + row * width + columns, gates * tl.sigmoid(gates) * ups, inside)


def gate(card: Card, gates: Tensor, ups: Tensor) -> Tensor:
    """`silu(gates) * ups`. Rows may lie any distance apart."""
    (rows, width), out = gates.shape, gates.new_empty(gates.shape)
    launch(gate_kernel, (rows, triton.cdiv(width, GATE_BLOCK)))(
        gates, ups, (gates.stride(0), ups.stride(0)), out, width, GATE_BLOCK, **launch_options(card)
    )
    return out
