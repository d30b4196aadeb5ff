"""GPTQ for block-scaled formats: each weight is rounded so as to make up for the errors of those before it.

With the inputs' second moments factored as H = R·Rᵀ, R upper triangular, a row's squared output error is
|Rᵀ·e|² for its weights' errors e. Term j of that depends on the errors up to j alone, so it is made as small
as it can be by the choice of weight j. Throughout, weights are held transposed, as [K, N].
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit import formats
from fp4kit.formats import Format
from fp4kit.reference.scale_rules import choose_scales

# The scale bytes that are tried, counted from that of a plain rule. They put a block's peak at 3 to 8 scales.
CANDIDATES = {"e4m3": ("absmax", range(-2, 8), formats.E4M3_MAX_BYTE), "e8m0": ("even", range(-1, 2), 252)}


def order_of(importance: Tensor, block_size: int) -> Tensor:
    """The inputs that matter most go first, while most is left to make up for them. Blocks stay whole."""
    blocks = importance.view(-1, block_size)
    starts = block_size * blocks.sum(1).argsort(descending=True, stable=True)
    return (
        starts[:, None] + blocks.argsort(dim=1, descending=True, stable=True)[starts // block_size]
    ).flatten()


def quantize(
    weight: Tensor, moments: Tensor, pull: Tensor, format: Format, rule: str, global_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The portable codes and scales of the Q that brings `moments @ (Q - weight).T` nearest to `pull`.

    Args:
        weight: fp32 [N, K].
        moments: H, positive definite.
        pull: [K, N], how what the outputs lack already correlates with each input.
        global_scale: [N], all ones for MXFP4.
    """
    size, order = format.block_size, order_of(moments.diagonal(), format.block_size)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(moments[backwards[:, None], backwards]).flip(0, 1)
    values = weight.T[order] / global_scale
    owed = torch.linalg.solve_triangular(factor, pull[order] / global_scale, upper=True)

    errors, codes = torch.empty_like(values), torch.empty_like(values, dtype=torch.uint8)
    scales = codes.new_empty(len(values) // size, values.shape[1])
    for index, first in enumerate(range(0, len(values), size)):
        block, own = slice(first, first + size), factor[first : first + size, first : first + size]
        debt = owed[block].addmm(factor[:first, block].T, errors[:first])
        ideal = values[block] + torch.linalg.solve_triangular(own.T, debt, upper=False)
        elements, scales[index] = _best_block(ideal, own, format, rule)
        codes[block] = formats.encode_e2m1(elements)
        errors[block] = values[block] - elements * format.decode_scales(scales[index])

    places = order.argsort()
    return formats.pack_nibbles(codes[places].T).contiguous(), scales[places[::size] // size].T.contiguous()


def _candidates(ideal: Tensor, format: Format, rule: str) -> Tensor:
    """Scale bytes [candidates, N]."""
    plain, steps, largest = CANDIDATES[format.scale_type]
    chosen = choose_scales(ideal.T.abs(), format, plain if rule == "search" else rule, ideal.new_ones(())).T
    if rule != "search":
        return chosen
    offsets = torch.arange(steps.start, steps.stop, device=ideal.device)
    return (chosen + offsets[:, None]).clamp_(1, largest).to(torch.uint8)


def _best_block(ideal: Tensor, factor: Tensor, format: Format, rule: str) -> tuple[Tensor, Tensor]:
    """Rounds the block under every candidate scale at once, and keeps each row's best elements and scale."""
    candidates = _candidates(ideal, format, rule)
    scales = format.decode_scales(candidates)
    errors = (ideal[:, None] / scales).flatten(1)
    elements, feedback = torch.empty_like(errors), (factor / factor.diagonal()).T.contiguous()
    # Ahead of `column`, `errors` still holds the values themselves.
    for column, (error, element) in enumerate(zip(errors, elements, strict=True)):
        wanted = feedback[column, : column + 1] @ errors[: column + 1]
        error -= torch.copysign(formats.round_to_e2m1(wanted.abs()), wanted, out=element)

    # In units of the first candidate, where the squares neither overflow nor vanish.
    losses = (factor.T @ errors).square_().sum(0).view_as(scales) * (scales / scales[:1]).square()
    best = losses.argmin(0, keepdim=True)
    by_candidate = elements.view(len(ideal), *scales.shape)
    return by_candidate.take_along_dim(best[None], 1)[:, 0], candidates.take_along_dim(best, 0)[0]
