"""`DenseExperts`: what `fp4kit.nn.Experts` become when dequantised, if they never had another class."""

from __future__ import annotations

import torch
from torch import Tensor

from fp4kit.nn.experts import CustomGating
from fp4kit.ops.experts import grouped_mm
from fp4kit.ops.library import compute_dtype
from fp4kit.reference import experts
from fp4kit.reference.experts import Gating


class DenseExperts(torch.nn.Module):
    """Computes what `Experts` does, with dense stacks. It states its layout as transformers' experts do."""

    _gate: Gating | CustomGating
    down_proj: Tensor
    is_transposed = False
    is_concatenated = property(lambda self: not getattr(self._gate, "is_interleaved", False))
    alpha = property(lambda self: getattr(self._gate, "alpha", 1.0))
    limit = property(lambda self: getattr(self._gate, "limit", None))

    def _apply_gate(self, both: Tensor) -> Tensor:
        gating = self._gate
        return experts.gate(both, gating) if isinstance(gating, Gating) else gating(self, both)

    def _grouped_gemm(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        weight, bias = getattr(self, name).to(rows.dtype), getattr(self, f"{name}_bias", None)
        rows = grouped_mm(rows, weight.mT if self.is_transposed else weight, offsets)
        if bias is None:
            return rows
        # Rows past the last offset stay zero.
        padded = torch.cat((bias, bias.new_zeros(1, bias.shape[1])))
        return rows + padded[experts.expert_ids(offsets, len(rows))].to(rows.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, chosen, weights = (
            each.reshape(-1, each.shape[-1]) for each in (hidden_states, top_k_index, top_k_weights)
        )
        rows, offsets, places = experts.route(x.to(compute_dtype(x)), chosen, len(self.down_proj))
        rows = self._apply_gate(self._grouped_gemm("gate_up_proj", rows, offsets))
        rows = self._grouped_gemm("down_proj", rows, offsets)
        return experts.combine(rows, places, weights, x.dtype).view(hidden_states.shape)
