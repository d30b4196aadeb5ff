"""`matmul`: a dense 16-bit GEMM with alpha and beta."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.dispatch import dense
from fp4kit.ops import library


def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, beta: float = 0.0, c: Tensor | None = None) -> Tensor:
    """Computes `alpha * a @ b + beta * c`, accumulated in fp32 and rounded once to a's dtype.

    bf16 and fp16 run in a persistent TMA kernel. Inputs that it cannot take go to torch.

    Args:
        a: [..., K].
        b: [K, N], of a's dtype.
        c: broadcasts to the result [..., N], and is never changed. It is not read when beta is 0.
    """
    alpha, beta = checks.fp32_number(alpha, "alpha"), checks.fp32_number(beta, "beta")
    a, b = _operand(a, "a"), _operand(b, "b")
    _check_factors(a, b)
    shape = (*a.shape[:-1], b.shape[1])
    c = _addend(c, beta, shape, a) if beta != 0 else None
    if a.dim() != 2:
        m = math.prod(shape[:-1])
        rows = None if c is None else c.expand(shape).reshape(m, shape[-1])
        return _run(a.reshape(m, b.shape[0]), b, rows, alpha, beta).view(shape)
    return _run(a, b, c, alpha, beta)


def _run(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    if library.needs_dispatcher(a, c) or library.needs_dispatcher(b, None):
        return _matmul(a, b, c, alpha, beta)
    return dense.matmul(a, b, c, alpha, beta)


def _operand(tensor: Tensor, name: str) -> Tensor:
    """Checks an operand, and casts it as autocast would for torch's own matmul."""
    checks.float_tensor(tensor, name)
    dtype = library.compute_dtype(tensor)
    return tensor if tensor.dtype in (dtype, torch.float64) else tensor.to(dtype)


def _check_factors(a: Tensor, b: Tensor) -> None:
    if a.dim() == 0 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise ValueError(f"a and b must be [..., K] and [K, N], got {list(a.shape)} and {list(b.shape)}")
    if max(math.prod(a.shape[:-1]), *b.shape) > checks.MAX_EXTENT:
        raise ValueError(f"M, N and K must each be at most 2^30, got {list(a.shape)} and {list(b.shape)}")
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have the same dtype, got {a.dtype} and {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"a is on {a.device}, but b is on {b.device}")


def _addend(c: Tensor | None, beta: float, shape: tuple[int, ...], a: Tensor) -> Tensor:
    if c is None:
        raise ValueError(f"beta={beta} needs a c, got None")
    c = _operand(c, "c")
    if not checks.broadcasts(c.shape, shape):
        raise ValueError(f"c must broadcast to {list(shape)}, got shape {list(c.shape)}")
    if c.device != a.device:
        raise ValueError(f"a is on {a.device}, but c is on {c.device}")
    return c


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, c, ctx.alpha, ctx.beta = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.c_kind = None if c is None else (c.shape, c.dtype)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (wants_a, wants_b, wants_c) = ctx.saved_tensors, ctx.needs_input_grad[:3]
    # The gradient of a sum is one broadcast value, which TMA cannot read.
    dy = dy.contiguous()
    da = _matmul(dy, b.T, None, ctx.alpha, 0.0) if wants_a else None
    db = _matmul(a.T, dy, None, ctx.alpha, 0.0) if wants_b else None
    dc = None
    if wants_c:
        shape, dtype = ctx.c_kind
        dc = dy.to(torch.promote_types(dy.dtype, dtype)).sum_to_size(shape).mul(ctx.beta).to(dtype)
    return da, db, dc, None, None


def _tangent(y: Tensor, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Tensor:
    (a, b, _, alpha, beta), (da, db, dc, *_) = primals, tangents
    total = _matmul(library.or_zeros(da, a), b, dc, alpha, 0.0 if dc is None else beta)
    return total if db is None else _matmul(a, db, total, alpha, 1.0)


_matmul = library.define(
    "matmul(Tensor a, Tensor b, Tensor? c, float alpha, float beta) -> Tensor",
    dense.matmul,
    lambda a, b, *_: a.new_empty((a.shape[0], b.shape[1])),
)
library.register_autograd(_matmul, _backward, _save, _tangent)
