"""What calibration keeps of a layer's inputs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.core.activations import ActQuant

# Added to each input's second moment, as a share of the mean. It alone holds a dead input's weights in place.
FLOOR = 0.01
# Added as a share of the input's own, to keep chance correlations out. A share of the mean that did so would
# drown most inputs, since a few dwarf the rest.
SHRINKAGE = 0.3
# How much of the earlier layers' error is made up for. All of it would fit the calibration text too closely.
CATCH_UP = 0.5


def as_multiplied(rows: Tensor, act_quant: ActQuant, input_scale: Tensor | None) -> Tensor:
    """Rotated and rounded, in fp32."""
    values, row_scales = reference.quantize_activations(rows.float(), act_quant, input_scale)
    return values.float() if row_scales is None else values * row_scales[:, None]


class Moments:
    """Sums over tokens of a layer's input x in the quantised model, and its input x₀ in the original.

    Both are scaled to about unit length first.
    """

    def __init__(self, width: int, act_quant: ActQuant, device: torch.device) -> None:
        self.act_quant, self.tokens = act_quant, 0
        self._peak = torch.zeros((), dtype=torch.float32, device=device)
        # Σ x·xᵀ, which is half the Hessian of the squared error, and Σ x·(x₀ - x)ᵀ.
        self._second, self._drift = (self._peak.new_zeros(width, width) for _ in range(2))

    def add(self, rows: Tensor, original_rows: Tensor | None) -> None:
        if not len(rows):
            return
        rotation, x = self.act_quant.rotation, as_multiplied(rows, self.act_quant, None)
        self.tokens += len(rows)
        self._peak = torch.maximum(self._peak, reference.rotate(rows, rotation).abs().max())
        x0 = x if original_rows is None else reference.rotate(original_rows, rotation).float()
        # A text's first token often has a huge activation, and would outweigh all the others.
        lengths = torch.hypot(x.norm(dim=1, keepdim=True), x0.norm(dim=1, keepdim=True))
        lengths.masked_fill_(lengths == 0, 1)
        drift, x = (x0 - x).div_(lengths), x / lengths
        self._second.addmm_(x.T, x)
        self._drift.addmm_(x.T, drift)

    def input_scale(self) -> Tensor:
        """NVFP4's, under which the largest input that was seen just fits."""
        return reference.global_scale_for(self._peak, "absmax")

    def obstacle(self) -> str | None:
        power = self._second.diagonal().mean().item()
        if not math.isfinite(power + self._drift.diagonal().mean().item()):
            return "its inputs were not finite"
        return None if power else "its inputs were all zero" if self.tokens else "no token reached it"

    def problem_for(self, weight: Tensor, noise_tokens: int = 0) -> tuple[Tensor, Tensor]:
        """The `moments` and the `pull` that GPTQ takes. The sums are used up, since each may be gigabytes."""
        second, power = self._second, self._second.diagonal().mean()
        pull = (self._drift.div_(power) @ weight.T).mul_(CATCH_UP)
        del self._drift, self._second
        second.div_(power).diagonal().mul_(1 + SHRINKAGE).add_(FLOOR + noise_tokens / self.tokens)
        return second, pull
