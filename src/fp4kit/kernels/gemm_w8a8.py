"""FP8 weights with FP8 activations, on cuBLAS, which reads the weight as it is stored."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core.packed import Packed
from fp4kit.kernels.problem import DeviceInfo, GemmProblem
from fp4kit.kernels.variants import record

# Up to this M, W8A16 is about as fast on an H200, since it needs no launches to quantise x.
W8A16_ROWS = 256
ALIGNMENT = 16


def takes(problem: GemmProblem, gpu: DeviceInfo) -> bool:
    """torch has row scales on Hopper, for a dense GEMM in bf16."""
    is_bf16 = problem.out_dtype == torch.bfloat16 and problem.bias_dtype in (None, torch.bfloat16)
    is_aligned = problem.n % ALIGNMENT == problem.k % ALIGNMENT == 0
    is_plain = problem.experts is None and not problem.format.block_size
    return gpu.has_wgmma and is_bf16 and is_aligned and is_plain and problem.m > W8A16_ROWS


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def linear(x: Tensor, x_scales: Tensor, w: Packed, bias: Tensor | None, out: Tensor) -> None:
    """Takes x as E4M3 values in bf16."""
    record.launched.add((torch._scaled_mm, bias is None))
    scales, bias = _aligned(w.scales), None if bias is None else _aligned(bias)
    operands = x.to(torch.float8_e4m3fn), w.codes.view(torch.float8_e4m3fn).T
    torch._scaled_mm(*operands, x_scales[:, None], scales.view(1, -1), bias, out_dtype=out.dtype, out=out)
