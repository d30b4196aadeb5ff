"""The operations around a mixture of experts' two grouped GEMMs. Unless one says so, it never syncs."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Gating(NamedTuple):
    """`gate · sigmoid(alpha · (gate + cubic · gate³)) · (up + shift)`.

    The gate is first capped at `limit`, and up is clipped at it.
    """

    # Whether gate and up columns alternate. Otherwise all gate columns come first.
    is_interleaved: bool = False
    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0


GATINGS = {"silu": Gating(), "gpt-oss": Gating(True, 1.702, 7.0, 1.0)}
# GELU's tanh approximation, since (1 + tanh(x)) / 2 is sigmoid(2x).
GELU_TANH = Gating(alpha=math.sqrt(8 / math.pi), cubic=0.044715)


class Routing(NamedTuple):
    """Tokens sorted by expert. A pair is a token and one of its chosen experts."""

    # [pairs, width]: each pair's token, in a stable sort by expert. Pairs with an invalid expert come last.
    rows: Tensor
    # int32 [experts]: where each expert's rows end.
    offsets: Tensor
    # [tokens, top k]: each pair's row, or -1 if its expert is invalid.
    places: Tensor


def clamp_offsets(offsets: Tensor, rows: int) -> Tensor:
    """Clamps each offset between the previous one and the number of rows, as every kernel does."""
    return offsets.clamp(0, rows).cummax(0).values


def expert_ids(offsets: Tensor, rows: int) -> Tensor:
    """Returns each row's expert. Rows past the last offset get the number of experts."""
    indices = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(clamp_offsets(offsets, rows), indices, right=True)


def sum_by_expert(rows: Tensor, offsets: Tensor) -> Tensor:
    """Sums each expert's rows into fp32 [experts, width], without floating-point atomics."""
    edges = F.pad(clamp_offsets(offsets, rows.shape[0]), (1, 0))
    # torch's own check of the offsets would wait for the device.
    return torch.segment_reduce(rows.float(), "sum", offsets=edges, unsafe=True)


def route(x: Tensor, chosen: Tensor, experts: int) -> Routing:
    exists = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.long().where(exists, experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True, out_int32=True)
    # Copy, then permute. Indexing one row twice would add its gradients in no fixed order.
    rows = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[order]
    return Routing(rows, offsets, order.argsort().view(chosen.shape).where(exists, -1))


def split_gate_up(both: Tensor, is_interleaved: bool, dim: int = -1) -> tuple[Tensor, ...]:
    """Splits a fused projection into its gate and up halves."""
    dim %= both.dim()
    return both.unflatten(dim, (-1, 2) if is_interleaved else (2, -1)).unbind(dim + is_interleaved)


def gate(both: Tensor, gating: Gating) -> Tensor:
    is_interleaved, alpha, limit, shift, cubic = gating
    gates, ups = split_gate_up(both.float(), is_interleaved)
    gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    logits = gates + cubic * gates**3 if cubic else gates
    return (gates * torch.sigmoid(alpha * logits) * (ups + shift)).to(both.dtype)


def combine(rows: Tensor, places: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns each token's weighted sum of its rows. The last row must be zero if any place is -1."""
    return (rows[places].float() * weights.float().where(places >= 0, 0)[..., None]).sum(1).to(dtype)


# --- Training


def gate_gradient(dy: Tensor, both: Tensor, gating: Gating) -> Tensor:
    """Returns `gate`'s gradient with respect to `both`."""
    is_interleaved, alpha, limit, shift, cubic = gating
    raw_gates, raw_ups = split_gate_up(both.float(), is_interleaved)
    gates, ups = raw_gates.clamp(max=limit), raw_ups.clamp(-limit, limit)
    sigmoid = torch.sigmoid(alpha * (gates + cubic * gates**3 if cubic else gates))
    slope = sigmoid + gates * sigmoid * (1 - sigmoid) * alpha * (1 + 3 * cubic * gates**2)
    dgates = (dy * slope * (ups + shift)).where(raw_gates <= limit, 0)
    dups = (dy * gates * sigmoid).where(raw_ups.abs() <= limit, 0)
    return torch.stack((dgates, dups), 1 + is_interleaved).flatten(1).to(both.dtype)


def combine_gradient(dy: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `combine`'s gradients with respect to the rows and the weights. No two places are the same."""
    exists, dy = places >= 0, dy.float()[:, None]
    # A spare last row takes the pairs whose place is -1.
    drows = rows.new_zeros(len(rows) + 1, rows.shape[1])
    drows = drows.index_put((places,), (dy * weights[..., None]).to(rows.dtype))
    return drows[:-1], (rows[places] * dy).sum(-1).where(exists, 0).to(weights.dtype)


def _rows_by_expert(offsets: Tensor, rows: int) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise((0, *clamp_offsets(offsets, rows).tolist()))]


def grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Returns each expert's rows of x [M, K] times its matrix of a dense w [E, N, K]. It syncs."""
    out = x.new_zeros(len(x), w.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for matrix, rows in zip(w, _rows_by_expert(offsets, len(x)), strict=True):
            if rows.start < rows.stop:
                out[rows] = x[rows].float() @ matrix.float().T
    return out


def grouped_outer(dy: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Returns `grouped_mm`'s gradient with respect to w. It syncs."""
    dw = x.new_empty(len(offsets), dy.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for expert, rows in enumerate(_rows_by_expert(offsets, len(x))):
            dw[expert] = dy[rows].float().T @ x[rows].float()
    return dw
