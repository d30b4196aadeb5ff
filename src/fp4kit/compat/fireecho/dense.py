"""FireEcho's dense GEMM and attention."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import extras
from fp4kit.core import checks


def _cast(tensor: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    checks.dense_tensor(tensor, name)
    return tensor.to(dtype)


def tma_matmul(
    a: Tensor, b: Tensor, alpha: float = 1.0, beta: float = 0.0, c: Tensor | None = None
) -> Tensor:
    """Computes `alpha * a @ b + beta * c`, in fp16 if a is fp16 and otherwise in bf16. No c means zeros."""
    checks.dense_tensor(a, "a")
    dtype = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    a, b = a.to(dtype), _cast(b, "b", dtype)
    if c is None or beta == 0:
        return extras.matmul(a, b, alpha=alpha)
    return extras.matmul(a, b, alpha=alpha, beta=beta, c=_cast(c, "c", dtype))


def tma_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Computes attention on [batch, heads, sequence, dim] tensors, in q's dtype."""
    checks.float_tensor(q, "q")
    k, v = _cast(k, "k", q.dtype), _cast(v, "v", q.dtype)
    return extras.attention(q, k, v, scale=scale, is_causal=is_causal, dropout_p=dropout_p).to(q.dtype)


def tma_gqa_attention(
    q: Tensor, k: Tensor, v: Tensor, num_kv_heads: int, scale: float | None = None, is_causal: bool = False
) -> Tensor:
    """Computes grouped-query attention, where k and v have `num_kv_heads` heads."""
    checks.dense_tensor(k, "k")
    if k.dim() == 4 and k.shape[1] != num_kv_heads:
        raise ValueError(f"k has {k.shape[1]} heads, got num_kv_heads={num_kv_heads!r}")
    return tma_attention(q, k, v, scale, is_causal)
