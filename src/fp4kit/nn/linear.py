"""`fp4kit.nn.Linear`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4kit import checks
from fp4kit.nn import state
from fp4kit.ops.linear import linear
from fp4kit.ops.quantize import quantize
from fp4kit.tensor import FP4Tensor


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is a frozen `FP4Tensor`. Gradients reach the input and the bias.

    `activations` and `input_scale` are passed on to `fp4kit.linear`. The constructor quantises a random
    weight, which suits a layer that is about to load a state dict; `from_linear` quantises a trained one.
    """

    weight: FP4Tensor  # type: ignore[assignment]
    activations: str | None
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
        """A quantised copy of `layer`, which is left as it is."""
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
        cls, layer: Any, weight: FP4Tensor, activations: str | None, input_scale: Tensor | None = None
    ) -> Linear:
        """Turns a plain layer into this class in place, so that its hooks and all references to it hold."""
        if activations is not None:
            checks.activations(activations, layer.in_features)
        layer.__class__ = cls
        is_parameter = isinstance(weight, torch.nn.Parameter)
        layer.weight = weight.requires_grad_(False) if is_parameter else torch.nn.Parameter(weight, False)
        layer.activations = activations
        layer.register_buffer("input_scale", input_scale, persistent=False)
        # accelerate's hooks keep the method that they wrapped.
        if hasattr(layer, "_old_forward"):
            layer._old_forward = cls.forward.__get__(layer)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return linear(
            input, self.weight, self.bias, activations=self.activations, input_scale=self.input_scale
        )

    def reset_parameters(self) -> None:
        weight = self.weight
        if not isinstance(weight, FP4Tensor):
            return super().reset_parameters()
        fresh = torch.nn.Linear(self.in_features, self.out_features, True, weight.device, weight.dtype)
        with torch.no_grad():
            weight.copy_(quantize(fresh.weight, weight.format, rotation=weight.rotation))
            if self.bias is not None:
                self.bias.copy_(fresh.bias)

    def extra_repr(self) -> str:
        options = {
            "format": self.weight.format,
            "rotation": self.weight.rotation,
            "activations": self.activations,
        }
        return ", ".join(
            [super().extra_repr(), *(f"{key}={value}" for key, value in options.items() if value)]
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Linear:
        """The input scale moves with the layer but is never narrowed: fp16 would flush it to zero."""
        scale = self.input_scale
        super()._apply(fn, recurse)
        if scale is not None and self.input_scale is not None and self.input_scale.dtype != scale.dtype:
            self.input_scale = scale.to(self.input_scale.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        parts = state.flatten(destination.pop(f"{prefix}weight"))
        if self.input_scale is not None:
            parts["input_scale"] = self.input_scale.detach()
        destination.update({prefix + key: part for key, part in parts.items()})

    def _load_from_state_dict(  # type: ignore[override]
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name = f"{prefix}weight"
        try:
            missing_keys += state.unflatten(state_dict, prefix, self.weight)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {name}: {error}")
            return
        absent: list[str] = []
        scale = state_dict.pop(f"{prefix}input_scale", None) if self.activations == "nvfp4" else None
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, absent, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in absent if key != name]
        if scale is not None:
            self._load_input_scale(scale, prefix, error_msgs)
        elif self.input_scale is not None:
            missing_keys.append(f"{prefix}input_scale")

    def _load_input_scale(self, scale: Tensor, prefix: str, error_msgs: list[str]) -> None:
        if scale.numel() != 1 or not 0 < scale.item() < float("inf"):
            error_msgs.append(f"{prefix}input_scale must be one positive, finite number, got {scale}")
        elif self.input_scale is not None and self.input_scale.device == self.weight.device:
            # In place, so that a captured graph sees it.
            self.input_scale.fill_(scale.item())
        else:
            self.input_scale = scale.detach().reshape(()).to(self.weight.device, torch.float32, copy=True)
