"""`Projection`: the Linears that read one input, run as one GEMM where they can be."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp4kit import dispatch, nn
from fp4kit.core.packed import Packed
from fp4kit.dispatch import concat
from fp4kit.dispatch.fused_gemm import Operands
from fp4kit.models.decoding.survey import is_intercepted
from fp4kit.tensor import QuantizedTensor


def is_plain_packed(layer: Any) -> bool:
    """Returns whether the layer does nothing but `fp4kit.linear`."""
    return (
        type(layer) is nn.Linear and not is_intercepted(layer) and isinstance(layer.weight, QuantizedTensor)
    )


def is_plain_dense(layer: Any) -> bool:
    """Returns whether the layer does nothing but `F.linear`, on an ordinary weight."""
    return (
        type(layer) is torch.nn.Linear
        and not is_intercepted(layer)
        and type(layer.weight) is torch.nn.Parameter
    )


def _can_join(layers: tuple[Any, ...]) -> bool:
    is_dense = all(map(is_plain_dense, layers))
    if not (is_dense or all(map(is_plain_packed, layers))):
        return False
    if len({(layer.weight.dtype, getattr(layer.bias, "dtype", None)) for layer in layers}) > 1:
        return False
    if is_dense:
        return True
    scales = (None if layer.input_scale is None else float(layer.input_scale) for layer in layers)
    act_quants = {(layer.activations, scale) for layer, scale in zip(layers, scales, strict=True)}
    return len(act_quants) == 1 and concat.can_concat([layer.weight._packed for layer in layers])


class Projection:
    """Gives its layers' outputs side by side. A layer may be any module, such as one with an adapter.

    It reaches the weights only through the layers, so that it keeps none alive once the model has moved.
    """

    def __init__(self, *layers: Any) -> None:
        self.layers = layers
        self._is_one_packed_gemm = len(layers) == 1 and is_plain_packed(layers[0])
        self._is_one_dense_gemm = len(layers) == 1 and is_plain_dense(layers[0])
        # Once the layers are joined: their shape, their biases, and if packed, all but the codes and scales.
        self._shape: tuple[int, int] | None = None
        self._bias: Tensor | None = None
        self._joined: Packed | None = None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each layer's [N, K]. It is empty for a layer that shows no weight, or whose bias does not match."""
        pairs = [(getattr(layer, "weight", None), getattr(layer, "bias", None)) for layer in self.layers]
        return [
            tuple(weight.shape)
            if isinstance(weight, Tensor) and (bias is None or bias.shape == weight.shape[:1])
            else ()
            for weight, bias in pairs
        ]

    def join(self, may_move: Callable[[], bool]) -> None:
        """Makes the layers one GEMM, if `may_move()` lets their weights move end to end. No value changes."""
        if len(layers := self.layers) == 1 or not _can_join(layers):
            return
        weights = [each.weight for each in layers]
        biases = [each.bias for each in layers if each.bias is not None]
        stored = [getattr(weight, "_codes", weight) for weight in weights]
        if not (all(concat.are_adjacent(parts) for parts in (stored, biases) if parts) or may_move()):
            return
        self._shape = sum(map(len, weights)), weights[0].shape[1]
        self._bias = concat.concat_in_place(biases) if biases else None
        if not isinstance(weights[0], QuantizedTensor):
            concat.concat_in_place(weights)
            self._is_one_dense_gemm = True
            return
        whole = concat.concat_weights([weight._packed for weight in weights])
        self._joined = dataclasses.replace(
            whole, codes=whole.codes.to("meta"), scales=whole.scales.to("meta")
        )
        self._is_one_packed_gemm = True

    @property
    def operands(self) -> Operands | None:
        """The arguments of the one packed GEMM that this is, if it is one."""
        if not self._is_one_packed_gemm:
            return None
        first, joined = self.layers[0], self._joined
        w = first.weight._packed
        if joined is None:
            return Operands(w, first.bias, first.activations, first.input_scale)
        codes, scales = _extended(w.codes, joined.codes), _extended(w.scales, joined.scales)
        rest = joined.global_scale, joined.row_exponents, joined.exact_dtype, joined.rotation
        w = Packed(w.format, w.layout, joined.shape, codes, scales, *rest)
        return Operands(w, self._bias, first.activations, first.input_scale)

    @property
    def dense(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias of the one dense GEMM that this is, if it is one."""
        if not self._is_one_dense_gemm:
            return None
        first = self.layers[0]
        if self._shape is None:
            return first.weight, first.bias
        return first.weight.as_strided(self._shape, (self._shape[1], 1)), self._bias

    def __call__(self, x: Tensor) -> Tensor:
        if (operands := self.operands) is not None:
            return dispatch.linear(x, *operands, x.dtype)
        if (dense := self.dense) is not None:
            return F.linear(x, *dense)
        outputs = [layer(x) for layer in self.layers]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).to(x.dtype).contiguous()


def _extended(first: Tensor, whole: Tensor) -> Tensor:
    return first.as_strided(whole.shape, whole.stride())
