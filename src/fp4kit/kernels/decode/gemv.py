"""A dense GEMV, for the layers of a decoder that are not FP4: the head, routers, and any that were skipped.

cuBLAS does not use PDL, takes two launches for a small weight, and reads a large one a tenth more slowly.
"""

from __future__ import annotations

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fp4kit.kernels import pdl
from fp4kit.kernels.pdl import pdl_options
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.kernels.variants import launch

# Each row of x reads the weight again, so with several rows and more outputs than this, cuBLAS is faster.
FEW_OUTPUTS = 2048
# A CTA holds whole rows of the weight in registers: one of up to `MAX_K` values, or enough to fill a tile.
TILE_VALUES, MAX_K = 4096, 16384


@triton.jit(do_not_specialize=["n"])
def gemv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, ks = tl.program_id(1), tl.arange(0, BLOCK_K)[None, :]
    ns = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    # Load before the PDL wait: these miss L2, and no earlier kernel writes them.
    mask = (ns < n)[:, None] & (ks < k)
    weight = tl.load(weight_ptr + ns[:, None] * k + ks, mask, other=0.0, eviction_policy="evict_first")
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + ns, ns < n).to(tl.float32)
    pdl.pdl_wait(PDL)
    x = tl.load(x_ptr + row * k + ks, ks < k, other=0.0)
    tl.store(out_ptr + row * n + ns, tl.sum(x.to(tl.float32) * weight.to(tl.float32), 1) + bias, ns < n)


def dense_linear(gpu: DeviceInfo, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(x, weight, bias)`, for a contiguous matrix x."""
    (m, k), n = x.shape, len(weight)
    is_contiguous = weight.is_contiguous() and (bias is None or bias.is_contiguous())
    if (m > 1 and m * n > FEW_OUTPUTS) or k > MAX_K or not is_contiguous:
        return F.linear(x, weight, bias)
    out, block_k = x.new_empty((m, n)), triton.next_power_of_2(k)
    block_n = max(1, TILE_VALUES // block_k)
    launch(
        gemv_kernel,
        (triton.cdiv(n, block_n), m),
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        out_ptr=out,
        n=n,
        k=k,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=4 if block_k <= TILE_VALUES else 8,
        **pdl_options(gpu),
    )
    return out
