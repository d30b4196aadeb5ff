"""`grouped_linear`."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.dispatch import gemm
from fp4kit.ops import arguments, library
from fp4kit.ops.registry import compute_dtype, is_lazy, torch_must_see
from fp4kit.tensor import FP4Tensor
from fp4kit.wrapper import operands


def grouped_linear(
    x: Tensor,
    w: FP4Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    input_scale: float | Tensor | None = None,
) -> Tensor:
    """`linear` for a mixture of experts: each run of x's rows meets its own expert's weight, in one launch.

    Args:
        x: [M, K], with its rows sorted by expert.
        w: [E, N, K], on x's device.
        offsets: int32 [E] on x's device, the end of each expert's rows. The host never reads them, so a
            CUDA graph holds while they change. Rows past the last one give zeros. One that is below
            an earlier one, or past the end of x, counts as the nearest that is not.
        bias: [E, N].
        activations: as for `linear`.
        input_scale: as for `linear`, or a tensor [E] with one for each expert.

    Gradients flow to x and bias.
    """
    arguments.check_weight(w)
    experts, n, _ = arguments.check_stack(x, w, activations)
    checks.dense_tensor(offsets, "offsets")
    if offsets.dtype != torch.int32:
        raise TypeError(f"offsets must be torch.int32, got {offsets.dtype}")
    if offsets.shape != (experts,):
        raise ValueError(
            f"offsets must have shape [{experts}], one for each expert, got {list(offsets.shape)}"
        )
    if offsets.device != x.device:
        raise ValueError(f"x is on {x.device}, but offsets are on {offsets.device}")
    if bias is not None:
        arguments.check_bias(bias, (experts, n), x)
    if input_scale is not None:
        input_scale = arguments.checked_input_scale(input_scale, activations, x, experts)

    if (dtype := compute_dtype(x)) is not x.dtype:
        x = x.to(dtype)
    if torch_must_see(x, bias) or is_lazy(offsets):
        return library.grouped_linear(*operands(w), x, offsets, bias, activations, input_scale, dtype)
    return gemm.grouped_linear(x, w._packed, offsets, bias, activations, input_scale)
