"""FireEcho's 4-bit GEMMs: activations [M, K] times weights [K, N], returned as bf16."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.compat.fireecho.weights import MXFP4Weights, NativeMXFP4, NVFP4Weights, Weights
from fp4kit.core import checks
from fp4kit.core.formats import FORMATS
from fp4kit.extras import ResidualTensor, residual_linear
from fp4kit.ops import fake_quantize, linear


def mxfp4_gemm(
    activations: Tensor,
    weights: MXFP4Weights | NativeMXFP4,
    bias: Tensor | None = None,
    use_hadamard: bool = True,
) -> Tensor:
    """Computes a W4A4 GEMM in MXFP4. `use_hadamard` quantises x under a rotation that is then undone."""
    return _gemm(*_checked(activations, weights, bias, (MXFP4Weights, NativeMXFP4)), weights, use_hadamard)


def nvfp4_gemm(
    activations: Tensor, weights: NVFP4Weights, bias: Tensor | None = None, use_hadamard: bool = True
) -> Tensor:
    """Computes a W4A4 GEMM in NVFP4. With a residual x stays 16-bit, or its error would swamp the gain."""
    return _gemm(*_checked(activations, weights, bias, (NVFP4Weights,)), weights, use_hadamard)


def mxfp4_gemm_legacy(
    activations: Tensor,
    weights: MXFP4Weights | NativeMXFP4,
    bias: Tensor | None = None,
    use_hadamard: bool = True,
) -> Tensor:
    """Computes `mxfp4_gemm` by dequantising the weights on each call, as a baseline."""
    x, bias = _checked(activations, weights, bias, (MXFP4Weights, NativeMXFP4))
    # bf16 holds MXFP4 exactly, but many CPUs have no fast 16-bit GEMM.
    dtype = torch.float32 if x.is_cpu else torch.bfloat16
    x = _as_16_bit(_rounded(x, "mxfp4", use_hadamard)).to(dtype)
    return F.linear(x, weights.tensor.dequantize(dtype), None if bias is None else bias.to(dtype)).bfloat16()


def _gemm(x: Tensor, bias: Tensor | None, weights: Weights, use_hadamard: bool) -> Tensor:
    w = weights.tensor
    if isinstance(w, ResidualTensor):
        return residual_linear(_as_16_bit(x), w, bias, out_dtype=torch.bfloat16)
    if use_hadamard:
        return linear(_as_16_bit(_rounded(x, w.format, True)), w, bias, out_dtype=torch.bfloat16)
    return linear(x, w, bias, activations=w.format, out_dtype=torch.bfloat16)


def _rounded(x: Tensor, format: str, use_hadamard: bool) -> Tensor:
    """Fake-quantises x. The weights are not rotated, so x is rotated back afterwards."""
    spec = FORMATS[format]
    rotation = (16 if x.shape[-1] % 32 else 32) if use_hadamard else None
    # As a matrix of its own, each row gets its own global scale, just as in `linear`.
    matrices = x.unsqueeze(-2) if spec.has_global_scale else x
    return fake_quantize(matrices, format, scale_rule=spec.activation_rule, rotation=rotation).view(x.shape)


def _as_16_bit(x: Tensor) -> Tensor:
    """Casts x to a 16-bit dtype, which the fast kernels need."""
    return x.bfloat16() if x.dtype == torch.float32 else x


def _at_most_fp32(tensor: Tensor, name: str) -> Tensor:
    checks.float_tensor(tensor, name)
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _checked(
    x: Tensor, weights: Weights, bias: Tensor | None, kinds: tuple[type[Weights], ...]
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(weights, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"weights must be {names}, got {type(weights).__name__}")
    x, (n, k) = _at_most_fp32(x, "activations"), weights.tensor._shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(f"activations must be [M, {k}] to match weights [{k}, {n}], got {list(x.shape)}")
    if bias is not None and (bias := _at_most_fp32(bias, "bias")).shape != (n,):
        raise ValueError(f"bias must have shape [{n}], got {list(bias.shape)}")
    return x, bias
