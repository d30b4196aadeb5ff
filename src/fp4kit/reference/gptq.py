"""GPTQ within one block of columns, trying several candidate scales at once."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format


def best_block(ideal: Tensor, factor: Tensor, candidates: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Returns each row's elements [block, N] and scale byte [N] that minimise |factorᵀ·error|².

    Args:
        ideal: fp32 [block, N], the values to be rounded.
        factor: [block, block], upper triangular.
        candidates: scale bytes [candidates, N]. Of two that tie, the first wins.
    """
    scales = format.decode_scales(candidates)
    errors = (ideal[:, None] / scales).flatten(1)
    elements, feedback = torch.empty_like(errors), (factor / factor.diagonal()).T.contiguous()
    # From `column` on, `errors` still holds the values themselves.
    for column, (error, element) in enumerate(zip(errors, elements, strict=True)):
        wanted = feedback[column, : column + 1] @ errors[: column + 1]
        error -= torch.copysign(formats.round_to_e2m1(wanted.abs()), wanted, out=element)

    # In units of the first candidate, where the squares neither overflow nor vanish.
    losses = (factor.T @ errors).square_().sum(0).view_as(scales) * (scales / scales[:1]).square()
    best = losses.argmin(0, keepdim=True)
    by_candidate = elements.view(len(ideal), *scales.shape)
    return by_candidate.take_along_dim(best[None], 1)[:, 0], candidates.take_along_dim(best, 0)[0]
