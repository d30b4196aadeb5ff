"""`fp4kit.nn.Linear`: a drop-in for `torch.nn.Linear` with a 4-bit or 8-bit weight."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from fp4kit.core import checks
from fp4kit.nn.state import FP4Module, local
from fp4kit.ops.linear import linear
from fp4kit.ops.quantize import quantize
from fp4kit.tensor import QuantizedTensor


class Linear(FP4Module, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is frozen, in FP4 or FP8. Gradients reach the input and the bias.

    `activations` and `input_scale` are passed on to `fp4kit.linear`. The constructor quantises a random
    weight, which suits a layer that is about to load a state dict; `from_linear` quantises a trained one.
    """

    _input_scales: ClassVar = {"weight": "input_scale"}
    weight: QuantizedTensor  # type: ignore[assignment]
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "nvfp4",
        rotation: int | None = None,
        activations: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(self, quantize(self.weight, format, rotation=rotation), activations)

    @classmethod
    def from_linear(
        cls,
        layer: torch.nn.Linear,
        format: str = "nvfp4",
        *,
        scale_rule: str = "search",
        rotation: int | None = None,
        activations: str | None = None,
    ) -> Linear:
        """Returns a quantised copy of `layer`, and leaves `layer` as it is."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, got {type(layer).__name__}")
        weight = quantize(layer.weight, format, scale_rule=scale_rule, rotation=rotation)
        if cause := checks.why_not_finite(layer.weight):
            raise ValueError(f"the layer's weight {cause}")
        copy = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        if layer.bias is not None:
            copy.bias = torch.nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return cls._adopt(copy.train(layer.training), weight, activations)

    @classmethod
    def _adopt(
        cls, layer: Any, weight: QuantizedTensor, activations: str | None, input_scale: Tensor | None = None
    ) -> Linear:
        return cls._take_over(layer, {"weight": weight}, activations, input_scale)

    def forward(self, input: Tensor) -> Tensor:
        x = input if self._compute_dtype is None else self._narrowed(input)
        y = linear(x, self.weight, self.bias, activations=self.activations, input_scale=self.input_scale)
        return y if x is input else y.to(input.dtype)

    def reset_parameters(self) -> None:
        weight = self.weight
        if not isinstance(weight, QuantizedTensor):
            return super().reset_parameters()
        fresh = torch.nn.Linear(self.in_features, self.out_features, True, weight.device, weight.dtype)
        with torch.no_grad():
            weight.copy_(quantize(fresh.weight, weight.format, rotation=weight.rotation))
            if self.bias is not None:
                self.bias.copy_(fresh.bias)

    def extra_repr(self) -> str:
        options = {
            "format": local(self.weight).format,
            "rotation": local(self.weight).rotation,
            "activations": self.activations,
        }
        return ", ".join(
            [super().extra_repr(), *(f"{key}={value}" for key, value in options.items() if value)]
        )
