"""`fp4kit.nn.Experts`: the expert MLPs of a mixture-of-experts layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.dispatch import fused_gemm, get_backend
from fp4kit.dispatch.moe import MOE_IN_TORCH, MoeKernels, moe_kernels
from fp4kit.kernels.problem import Fusion
from fp4kit.nn.low_rank import LowRank
from fp4kit.nn.state import FP4Module, local
from fp4kit.ops import arguments
from fp4kit.ops.experts import MOE_WITH_GRADIENTS
from fp4kit.ops.library import compute_dtype, is_lazy, is_traced, needs_dispatcher
from fp4kit.ops.linear import grouped_linear
from fp4kit.reference.experts import GATINGS, Gating, expert_ids
from fp4kit.tensor import QuantizedTensor

PROJECTIONS = ("gate_up_proj", "down_proj")
# A transformers model's own gate: a function of the module and the output of its first GEMM.
CustomGating = Callable[[Any, Tensor], Tensor]
# A model's own norm on the experts' outputs: a function of the module, the rows and each row's expert.
OutputNorm = Callable[[Any, Tensor, Tensor], Tensor]


class Experts(FP4Module):
    """The gated experts of an MoE layer, with frozen packed weights. It is deterministic and never syncs.

    Args:
        gate_up_proj: [E, 2·I, H].
        down_proj: [E, H, I].
        gate_up_proj_bias, down_proj_bias: [E, 2·I] and [E, H].
        gating: with "silu", an expert's gate rows come before its up rows, and it computes
            `silu(gate) · up`. With "gpt-oss" they are interleaved, and it computes that model's clamped form.
        activations: as for `fp4kit.grouped_linear`, in both GEMMs.
    """

    _input_scales: ClassVar = {name: f"{name}_input_scale" for name in PROJECTIONS}
    gate_up_proj: QuantizedTensor
    down_proj: QuantizedTensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    gate_up_proj_input_scale: Tensor | None
    down_proj_input_scale: Tensor | None
    _gating: Gating | CustomGating
    _output_norm: OutputNorm | None = None
    # What adapters add to each stack, while they run.
    _low_rank: Mapping[str, Sequence[LowRank]] = {}

    def __init__(
        self,
        gate_up_proj: QuantizedTensor,
        down_proj: QuantizedTensor,
        gate_up_proj_bias: Tensor | None = None,
        down_proj_bias: Tensor | None = None,
        *,
        gating: str = "silu",
        activations: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(gating, str) or gating not in GATINGS:
            raise ValueError(f"gating must be {' or '.join(map(repr, GATINGS))}, got {gating!r}")
        weights = gate_up_proj, down_proj
        _check_weights(*weights)
        for name, weight, bias in zip(PROJECTIONS, weights, (gate_up_proj_bias, down_proj_bias), strict=True):
            if bias is not None:
                arguments.check_bias(bias, tuple(weight.shape[:2]), weight, f"{name}_bias")
                self.register_parameter(
                    f"{name}_bias", bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
                )
        self._adopt(self, weights, GATINGS[gating], activations)

    @classmethod
    def _adopt(
        cls,
        module: Any,
        weights: Sequence[QuantizedTensor],
        gating: Gating | CustomGating,
        activations: str | None,
        input_scales: Sequence[Tensor | None] = (None, None),
    ) -> Experts:
        cls._take_over(module, dict(zip(cls._input_scales, weights, strict=True)), activations, *input_scales)
        module._gating = gating
        for name in cls._input_scales:
            if not hasattr(module, f"{name}_bias"):
                module.register_parameter(f"{name}_bias", None)
        return module

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Returns each token's weighted sum of its experts' outputs. It reads only those experts' weights.

        Args:
            hidden_states: [..., H].
            top_k_index: [..., k], int32 or int64. An index out of range adds nothing.
            top_k_weights: [..., k].
        """
        return self._mix(hidden_states, top_k_index, top_k_weights, None)

    def _mix(self, states: Tensor, chosen: Tensor, weights: Tensor, dtype: torch.dtype | None) -> Tensor:
        first, _ = self._input_scales
        _check_tokens(states, chosen, weights, getattr(self, first))
        tokens, top_k, dtype = states.shape[:-1].numel(), chosen.shape[-1], dtype or states.dtype
        x = self._narrowed(states.reshape(tokens, states.shape[-1]))
        x = x.to(compute_dtype(x)).contiguous()
        chosen, weights = (each.reshape(tokens, top_k).contiguous() for each in (chosen, weights))
        pairs = (x, getattr(self, f"{first}_bias")), (weights, self.down_proj_bias)
        if is_traced(*pairs[0]) or is_traced(*pairs[1]) or is_lazy(chosen) or not (x.numel() and top_k):
            return self._run(MOE_IN_TORCH, x, chosen, weights, dtype).view(states.shape)
        with (backend := get_backend(x.device)).current():
            kernels, has_parameters = moe_kernels(backend), self._output_norm is not None or self._low_rank
            wants_gradient = has_parameters or any(needs_dispatcher(*pair) for pair in pairs)
            if kernels is not MOE_IN_TORCH and wants_gradient and torch.is_grad_enabled():
                kernels = MOE_WITH_GRADIENTS
            return self._run(kernels, x, chosen, weights, dtype).view(states.shape)

    @contextlib.contextmanager
    def _adding(self, name: str, terms: Sequence[LowRank]) -> Iterator[None]:
        """Adds low-rank terms to one stack, within the block."""
        before = self._low_rank
        self._low_rank = {**before, name: terms}
        try:
            yield
        finally:
            self._low_rank = before

    def _run(
        self, kernels: MoeKernels, x: Tensor, chosen: Tensor, weights: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return kernels.combine(*self._expert_outputs(kernels, x, chosen), weights, dtype)

    def _expert_outputs(self, kernels: MoeKernels, x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a row for each pair of token and expert, and where each token's rows are."""
        (first, second), count, gating = self._input_scales, self.down_proj._shape[0], self._gating
        rows, offsets, places = kernels.route(x, chosen, count)
        if isinstance(gating, Gating):
            rows = self._grouped_gemm(kernels, first, rows, offsets, gating)
        else:
            rows = gating(self, self._grouped_gemm(kernels, first, rows, offsets))
        rows = self._grouped_gemm(kernels, second, rows, offsets)
        if self._output_norm is not None:
            rows = self._output_norm(self, rows, expert_ids(offsets, len(rows)).clamp(max=count - 1))
        return rows, places

    def _grouped_gemm(
        self,
        kernels: MoeKernels,
        name: str,
        rows: Tensor,
        offsets: Tensor,
        gating: Gating | None = None,
    ) -> Tensor:
        """Runs one GEMM and any gate after it. Unless torch must trace them, they are one launch."""
        weight, bias, scale = (getattr(self, name + ending) for ending in ("", "_bias", "_input_scale"))
        terms = self._low_rank.get(name, ())
        if kernels is not MOE_IN_TORCH and kernels is not MOE_WITH_GRADIENTS and not terms:
            checked = arguments.check_grouped_layer(rows, weight, bias, self.activations, scale)
            operands = fused_gemm.Operands(weight._packed, bias, self.activations, checked)
            if gemm := fused_gemm.find(rows, operands, Fusion(gating)):
                return gemm(rows, operands, offsets, None, None)
        y = grouped_linear(rows, weight, offsets, bias, activations=self.activations, input_scale=scale)
        for term in terms:
            y = y + term.grouped_linear(rows, offsets)
        return y if gating is None else kernels.gate(y, gating)

    def extra_repr(self) -> str:
        experts, hidden_size, intermediate_size = self.down_proj.shape
        first = local(getattr(self, next(iter(self._input_scales))))
        facts = {
            "experts": experts,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "format": first.format,
            "rotation": first.rotation,
            "activations": self.activations,
        }
        return ", ".join(f"{key}={value}" for key, value in facts.items() if value)


class UngatedExperts(Experts):
    """Experts with no gate, as in Nemotron-H. The first stack is `up_proj` [E, I, H]."""

    _input_scales: ClassVar = {name: f"{name}_input_scale" for name in ("up_proj", "down_proj")}


class PresortedExperts(Experts):
    """Experts whose parent does the routing, as in Llama 4. They have no bias."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """Takes [E · tokens, H]: every token once for each expert, as zeros where it was not chosen."""
        chosen = presorted_choices(hidden_states, self.down_proj._shape[0])
        return self._mix(hidden_states, chosen, hidden_states.new_ones(chosen.shape), None)


def own_gate(module: Any, both: Tensor) -> Tensor:
    """Gates with the model's own activation function. Pickles name this function."""
    gates, ups = both.chunk(2, -1)
    return module.act_fn(gates) * ups


def own_activation(module: Any, ups: Tensor) -> Tensor:
    """Applies the model's own activation function, in place of a gate. Pickles name this function."""
    return module.act_fn(ups)


def presorted_choices(rows: Tensor, experts: int) -> Tensor:
    """Returns each row's expert as [rows, 1], or -1 for a row of zeros, which would only give zeros."""
    is_chosen = rows.reshape(experts, -1, rows.shape[-1]).any(-1)
    return torch.arange(experts, device=rows.device)[:, None].where(is_chosen, -1).view(-1, 1)


def _check_weights(gate_up_proj: QuantizedTensor, down_proj: QuantizedTensor) -> None:
    for name, weight in zip(PROJECTIONS, (gate_up_proj, down_proj), strict=True):
        arguments.check_weight(weight, name)
        checks.stack_shape(tuple(weight.shape), name)
    experts, hidden_size, intermediate_size = down_proj.shape
    if list(gate_up_proj.shape) != (wanted := [experts, 2 * intermediate_size, hidden_size]):
        raise ValueError(
            f"gate_up_proj must have shape {wanted} to match down_proj {list(down_proj.shape)}, "
            f"got {list(gate_up_proj.shape)}"
        )
    if gate_up_proj.device != down_proj.device:
        raise ValueError(f"gate_up_proj is on {gate_up_proj.device}, but down_proj is on {down_proj.device}")


def _check_tokens(hidden_states: Tensor, index: Tensor, weights: Tensor, first: QuantizedTensor) -> None:
    width, device = first._shape[-1], first._codes.device
    for name, tensor in (
        ("hidden_states", hidden_states),
        ("top_k_index", index),
        ("top_k_weights", weights),
    ):
        checks.dense_tensor(tensor, name)
        if tensor.device != device:
            raise ValueError(f"the experts are on {device}, but {name} is on {tensor.device}")
        if tensor is not index:
            checks.float_dtype(tensor.dtype, f"the dtype of {name}")
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"top_k_index must be torch.int32 or torch.int64, got {index.dtype}")
    if hidden_states.shape[-1:] != (width,):
        raise ValueError(f"hidden_states must have shape [..., {width}], got {list(hidden_states.shape)}")
    if (
        not index.dim()
        or index.shape[:-1].numel() != hidden_states.shape[:-1].numel()
        or weights.shape != index.shape
    ):
        raise ValueError(
            f"top_k_index and top_k_weights must have a row for each token of {list(hidden_states.shape)}, "
            f"got {list(index.shape)} and {list(weights.shape)}"
        )
