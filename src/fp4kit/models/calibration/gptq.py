"""GPTQ for block-scaled formats: each weight is rounded to compensate for the errors of those before it.

Factor the Hessian as H = R·Rᵀ, with R upper triangular. A row's squared output error is then |Rᵀ·e|², where e
holds its weights' errors. Term j of that sum depends only on the errors up to j, so weight j is chosen to
minimise it. Weights are held transposed throughout, as [K, N].
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core import formats
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import Format
from fp4kit.dispatch.fused_ops import gptq_best_block
from fp4kit.kernels.cpu.torch_tiles import slices
from fp4kit.reference.fp8 import row_scales
from fp4kit.reference.quantization import choose_scales

# The scale bytes to try, as offsets from a plain rule's byte. They put a block's amax at 3 to 8 scales.
CANDIDATES = {
    "e4m3": ("absmax", range(-2, 8), formats.E4M3_MAX_BYTE),
    "e8m0": ("even", range(-1, 2), formats.E8M0_MAX_FINITE_BYTE),
}
# FP8 has no block scales, so its blocks only batch the updates.
FP8_COLUMNS = 32
BAND_ELEMENTS = 1 << 27


def activation_order(importance: Tensor, block_size: int) -> Tensor:
    """Orders the inputs by importance, keeping blocks whole, so the most weights can correct the first."""
    blocks = importance.view(-1, block_size)
    starts = block_size * blocks.sum(1).argsort(descending=True, stable=True)
    return (
        starts[:, None] + blocks.argsort(dim=1, descending=True, stable=True)[starts // block_size]
    ).flatten()


def quantize(
    weight: Tensor, hessian: Tensor, correction: Tensor, format: Format, rule: str, global_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of the Q that best solves `hessian @ (Q - weight).T = correction`.

    Args:
        weight: fp32 [N, K].
        hessian: H [K, K], positive definite.
        correction: [K, N], the correlation of each input with the error inherited from earlier layers.
        global_scale: [N], all ones unless the format is NVFP4.
    """
    order = activation_order(hessian.diagonal(), format.block_size or 1)
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
    bands = []
    # Rows do not affect each other, and a head has enough of them to fill the memory.
    for rows in slices(0, len(weight), max(1, BAND_ELEMENTS // len(order))):
        outer = row_scales(weight[rows])[:, 0] if format.is_fp8 else global_scale[rows]
        target = torch.linalg.solve_triangular(factor, correction[order, rows] / outer, upper=True)
        codes, scales = _round(weight[rows].T[order] / outer, factor, target, format, rule)
        codes, size = codes[places := order.argsort()].T, format.block_size
        bands.append(
            (codes, outer[:, None])
            if format.is_fp8
            else (formats.pack_nibbles(codes), scales[places[::size] // size].T)
        )
    codes, scales = (torch.cat(parts).contiguous() for parts in zip(*bands, strict=True))
    return codes, scales


def _round(
    values: Tensor, factor: Tensor, target: Tensor, format: Format, rule: str
) -> tuple[Tensor, Tensor]:
    """Rounds values [K, N] in order, a block at a time. Returns a code for each, and any block scales."""
    blocks = slices(0, len(values), format.block_size or FP8_COLUMNS)
    errors, codes = torch.empty_like(values), torch.empty_like(values, dtype=torch.uint8)
    scales = codes.new_empty((len(blocks), values.shape[1]))
    for index, block in enumerate(blocks):
        own, before = factor[block, block], slice(block.start)
        residual = target[block].addmm(factor[before, block].T, errors[before])
        ideal = values[block] + torch.linalg.solve_triangular(own.T, residual, upper=False)
        if format.is_fp8:
            codes[block] = _round_to_fp8(ideal, own)
            errors[block] = values[block] - formats.decode_fp8(codes[block])
        else:
            elements, scales[index] = gptq_best_block(ideal, own, _candidates(ideal, format, rule), format)
            codes[block] = formats.encode_e2m1(elements)
            errors[block] = values[block] - elements * format.decode_scales(scales[index])
    return codes, scales


def _round_to_fp8(ideal: Tensor, factor: Tensor) -> Tensor:
    """Returns one block's codes. It overwrites each column of `ideal` with its error."""
    codes, feedback = torch.empty_like(ideal, dtype=torch.uint8), (factor / factor.diagonal()).T.contiguous()
    for column, (error, code) in enumerate(zip(ideal, codes, strict=True)):
        code.copy_(formats.encode_fp8(feedback[column, : column + 1] @ ideal[: column + 1]))
        error -= formats.decode_fp8(code)
    return codes


def _candidates(ideal: Tensor, format: Format, rule: str) -> Tensor:
    """Returns the scale bytes to try, [candidates, N]."""
    plain, steps, largest = CANDIDATES[format.scale_type]
    chosen = choose_scales(ideal.T.abs(), format, plain if rule == "search" else rule, ideal.new_ones(())).T
    if rule != "search":
        return chosen
    offsets = torch.arange(steps.start, steps.stop, device=ideal.device)
    return (chosen + offsets[:, None]).clamp_(1, largest).to(torch.uint8)


# --- The Hessian of a layer's inputs


# Added to the Hessian's diagonal, as a fraction of its mean. Only this anchors a dead input's weights.
DAMPING = 0.01
# Added to each diagonal entry as a fraction of itself, to suppress chance correlations. Enough damping by the
# mean to do that would drown most inputs, because a few inputs dwarf the rest.
SHRINKAGE = 0.3
# The fraction of earlier layers' error to correct. Correcting all of it overfits the calibration text.
ERROR_CORRECTION = 0.5


def gemm_input(rows: Tensor, act_quant: ActQuant, input_scale: Tensor | None) -> Tensor:
    """Returns the rows as the GEMM sees them, rotated and quantised, in fp32."""
    values, row_scales = reference.quantize_activations(rows.float(), act_quant, input_scale)
    return values.float() if row_scales is None else values * row_scales[:, None]


class Hessian:
    """Accumulates a layer's input statistics over tokens.

    x is the layer's input in the quantised model, and x₀ its input in the original. Each token's pair is
    normalised to about unit length.
    """

    def __init__(self, width: int, act_quant: ActQuant, device: torch.device) -> None:
        self.act_quant, self.tokens = act_quant, 0
        self._amax = torch.zeros((), dtype=torch.float32, device=device)
        # Σ x·xᵀ, which is half the Hessian of the squared error, and Σ x·(x₀ - x)ᵀ.
        self._xtx, self._drift = (self._amax.new_zeros(width, width) for _ in range(2))

    def add(self, rows: Tensor, original_rows: Tensor | None) -> None:
        if not len(rows):
            return
        rotation, x = self.act_quant.rotation, gemm_input(rows, self.act_quant, None)
        self.tokens += len(rows)
        self._amax = torch.maximum(self._amax, reference.rotate(rows, rotation).abs().max())
        x0 = x if original_rows is None else reference.rotate(original_rows, rotation).float()
        # A text's first token often has a huge activation, and would outweigh all the others.
        lengths = torch.hypot(x.norm(dim=1, keepdim=True), x0.norm(dim=1, keepdim=True))
        lengths.masked_fill_(lengths == 0, 1)
        drift, x = (x0 - x).div_(lengths), x / lengths
        self._xtx.addmm_(x.T, x)
        self._drift.addmm_(x.T, drift)

    def input_scale(self) -> Tensor:
        """Returns NVFP4's input scale, under which the largest input seen just fits."""
        return reference.global_scale_for(self._amax, "absmax")

    def failure(self) -> str | None:
        """Returns why the statistics cannot be used, or None if they can."""
        power = self._xtx.diagonal().mean().item()
        if not math.isfinite(power + self._drift.diagonal().mean().item()):
            return "its inputs were not finite"
        return None if power else "its inputs were all zero" if self.tokens else "no token reached it"

    def finish(self, weight: Tensor, noise_tokens: int = 0) -> tuple[Tensor, Tensor]:
        """Returns the damped Hessian and the correction for `quantize`. It reuses the sums' memory."""
        second, power = self._xtx, self._xtx.diagonal().mean()
        correction = (self._drift.div_(power) @ weight.T).mul_(ERROR_CORRECTION)
        del self._drift, self._xtx
        second.div_(power).diagonal().mul_(1 + SHRINKAGE).add_(DAMPING + noise_tokens / self.tokens)
        return second, correction
