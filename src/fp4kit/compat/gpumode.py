"""GPU MODE's `mxfp4-mm` problem: bf16 A, quantised on the fly, times MXFP4 B in aiter's layouts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp4kit import dispatch
from fp4kit.compat import layouts
from fp4kit.core import checks
from fp4kit.core.formats import MXFP4
from fp4kit.core.layouts import AITER
from fp4kit.core.packed import Packed
from fp4kit.ops.library import materialize

__all__ = ["custom_kernel", "generate_input"]


def _in_place(tensor: Tensor, name: str, dtype: torch.dtype, shape: tuple[int, ...], a: Tensor) -> Tensor:
    bytes_ = checks.as_bytes(tensor, name, dtype)
    if bytes_.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if bytes_.device != a.device:
        raise ValueError(f"A is on {a.device}, but {name} is on {tensor.device}")
    # The contest's own tensors always have the layout that the kernels need.
    is_ready = bytes_.is_contiguous() and bytes_.data_ptr() % 16 == 0
    return bytes_ if is_ready else bytes_.clone(memory_format=torch.contiguous_format)


def custom_kernel(data: Sequence[Tensor]) -> Tensor:
    """Returns Q(A) @ Q(B).T as a new bf16 [M, N]. Nothing computed from the values is cached between calls.

    Args:
        data: A, B, B_q, B_shuffle and B_scale_sh. Of B only the shape is used, and B_q not at all.
    """
    if not isinstance(data, (tuple, list)) or len(data) != 5:
        given = f"{len(data)} items" if isinstance(data, (tuple, list)) else type(data).__name__
        raise TypeError(f"data must be the five tensors (A, B, B_q, B_shuffle, B_scale_sh), got {given}")
    a, b, _, b_shuffle, b_scale_sh = data
    checks.dense_tensor(a, "A")
    checks.dense_tensor(b, "B")
    if a.dtype != torch.bfloat16:
        raise TypeError(f"A must be torch.bfloat16, got {a.dtype}")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[1]:
        raise ValueError(f"A and B must be [M, K] and [N, K], got {list(a.shape)} and {list(b.shape)}")
    shape = tuple(b.shape)
    checks.whole_aiter_tiles(*shape)
    for matrix in (a, b):
        checks.quantisable_shape(matrix.shape, MXFP4)

    code_shape, scale_shape = AITER.storage_shapes(shape, MXFP4)
    codes = _in_place(b_shuffle, "B_shuffle", torch.float4_e2m1fn_x2, code_shape, a)
    scales = _in_place(b_scale_sh, "B_scale_sh", MXFP4.scale_dtype, scale_shape, a)
    return dispatch.linear(
        materialize(a.detach()),
        Packed(MXFP4, AITER, shape, codes, scales, None),
        None,
        "mxfp4",
        None,
        a.dtype,
    )


def generate_input(
    m: int, n: int, k: int, seed: int, *, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the five inputs for standard normal A [m, k] and B [n, k], by default on the GPU if any."""
    if not all(isinstance(size, int) and size >= 0 for size in (m, n, k)):
        raise ValueError(f"m, n and k must be whole numbers, got {m!r}, {n!r} and {k!r}")
    checks.whole_aiter_tiles(n, k)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device=device, generator=generator) for rows in (m, n))
    b_shuffle, b_scale_sh, _ = layouts.quantize(b, "mxfp4", layout="aiter", scale_rule="even")
    return a, b, layouts.unshuffle_weight(b_shuffle), b_shuffle, b_scale_sh
