"""`LowRank`: a product of two thin factors that is added to a packed weight, without expanding either."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit.ops.experts import grouped_mm


class LowRank(NamedTuple):
    """The matrix, or stack of matrices, `up @ down`."""

    # [..., rank, K] and [..., N, rank]
    down: Tensor
    up: Tensor

    def linear(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))

    def grouped_linear(self, rows: Tensor, offsets: Tensor) -> Tensor:
        # One copy both casts a factor and gives it the strides that vectorised loads need.
        down, up = (each.new_empty(each.shape, dtype=rows.dtype).copy_(each) for each in self)
        return grouped_mm(grouped_mm(rows, down, offsets), up, offsets)


# --- A frozen term on a packed Linear, as PiSSA leaves. Rounding the sum to 4 bits would double the error


def attach(layer: Any, term: LowRank) -> None:
    """Adds `term` to the layer's weight, beside any that it has."""
    if (held := attached(layer)) is None:
        layer.register_forward_hook(_add_term)
    else:
        term = LowRank(torch.cat((held.down, term.down)), torch.cat((held.up, term.up), 1))
    for name, factor in term._asdict().items():
        layer.register_buffer(f"_low_rank_{name}", factor.detach().clone(), persistent=False)


def attached(layer: Any) -> LowRank | None:
    return LowRank(layer._low_rank_down, layer._low_rank_up) if "_low_rank_down" in layer._buffers else None


def detach(layer: Any) -> None:
    if attached(layer):
        del layer._low_rank_down, layer._low_rank_up
        del layer._forward_hooks[next(key for key, hook in layer._forward_hooks.items() if hook is _add_term)]


def _add_term(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Pickles name this function."""
    return output + LowRank(layer._low_rank_down, layer._low_rank_up).linear(inputs[0]).to(output.dtype)
