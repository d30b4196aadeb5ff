"""GPTQ for block-scaled formats: each weight is rounded so as to make up for the errors of those before it.

With the inputs' second moments factored as H = R·Rᵀ, R upper triangular, a row's squared output error is
|Rᵀ·e|² for its weights' errors e. Term j of that depends on the errors up to j alone, so it is made as small
as it can be by the choice of weight j. Throughout, weights are held transposed, as [K, N].
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.core import formats
from fp4kit.core.formats import Format
from fp4kit.dispatch.fused_ops import gptq_best_block
from fp4kit.reference.quantization import choose_scales

# The scale bytes that are tried, counted from that of a plain rule. They put a block's peak at 3 to 8 scales.
CANDIDATES = {
    "e4m3": ("absmax", range(-2, 8), formats.E4M3_MAX_BYTE),
    "e8m0": ("even", range(-1, 2), formats.E8M0_MAX_FINITE_BYTE),
}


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

    errors, elements = torch.empty_like(values), torch.empty_like(values)
    scales = values.new_empty((len(values) // size, values.shape[1]), dtype=torch.uint8)
    for index, first in enumerate(range(0, len(values), size)):
        block, own = slice(first, first + size), factor[first : first + size, first : first + size]
        debt = owed[block].addmm(factor[:first, block].T, errors[:first])
        ideal = values[block] + torch.linalg.solve_triangular(own.T, debt, upper=False)
        elements[block], scales[index] = gptq_best_block(ideal, own, _candidates(ideal, format, rule), format)
        errors[block] = values[block] - elements[block] * format.decode_scales(scales[index])
    del factor, own, values, owed, errors

    codes, places = formats.encode_e2m1(elements), order.argsort()
    return formats.pack_nibbles(codes[places].T).contiguous(), scales[places[::size] // size].T.contiguous()


def _candidates(ideal: Tensor, format: Format, rule: str) -> Tensor:
    """Scale bytes [candidates, N]."""
    plain, steps, largest = CANDIDATES[format.scale_type]
    chosen = choose_scales(ideal.T.abs(), format, plain if rule == "search" else rule, ideal.new_ones(())).T
    if rule != "search":
        return chosen
    offsets = torch.arange(steps.start, steps.stop, device=ideal.device)
    return (chosen + offsets[:, None]).clamp_(1, largest).to(torch.uint8)
