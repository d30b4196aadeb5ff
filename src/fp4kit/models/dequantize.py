"""`dequantize_model`, and under it the means to make one packed layer dense, and to undo that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import nn, reference
from fp4kit.core import checks
from fp4kit.models.decoding.survey import KEPT
from fp4kit.models.layers import weight_names
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import Model
from fp4kit.nn import low_rank
from fp4kit.nn.dense_experts import DenseExperts
from fp4kit.nn.embedding import Embedding
from fp4kit.nn.low_rank import LowRank
from fp4kit.nn.offload import offloaded_tensors
from fp4kit.nn.state import FP4Module, change_class
from fp4kit.tensor import FP8Tensor, QuantizedTensor

# What only a packed layer has, beside its weights and their input scales.
_PACKED_ATTRIBUTES = (
    "activations",
    "input_rotation",
    "output_rotation",
    "_compute_dtype",
    "_dense_form",
    "_gating",
    "_low_rank",
    "_output_norm",
    "_stored_activations",
)


def dequantize_model(model: Model) -> Model:
    """Turns the model's packed layers back into their dense classes, in place, and returns it.

    The weights get the values that the packed layers multiplied by, and tied weights stay tied. They are
    trainable, unless the rest of the model is frozen or it has PEFT adapters.
    """
    checks.module(model)
    if is_sharded(model):
        raise ValueError(
            "the model is sharded, and this rank holds only a slice; dequantise it before shard_model"
        )
    layers = {name: each for name, each in model.named_modules() if isinstance(each, FP4Module)}
    for name, layer in layers.items():
        check_is_whole(layer, name or "the layer")
    others = [each.requires_grad for each in model.parameters() if not isinstance(each, QuantizedTensor)]
    is_trainable = any(others or [True]) and not getattr(model, "peft_config", None)
    forget_decoders(model)
    tied: dict[int, Tensor] = {}
    for layer in layers.values():
        expand(layer, tied, is_trainable)
    forget_quantisation(model)
    return model


def check_is_whole(layer: Any, name: str) -> None:
    """Raises unless the layer's packed weights are all here, to be expanded."""
    weight = getattr(layer, weight_names(layer)[0])
    if not isinstance(weight, QuantizedTensor):
        raise ValueError(f"{name} is sharded by FSDP; load its state into a model that is not, and use that")
    if weight.is_meta and offloaded_tensors(layer) is not None:
        raise ValueError(f"{name} is offloaded; load the model without offloading, on the CPU if need be")


def forget_decoders(model: torch.nn.Module) -> None:
    """Drops what `generate` has kept, which holds on to the packed weights."""
    for module in model.modules():
        vars(module).pop(KEPT, None)


def forget_quantisation(model: torch.nn.Module) -> None:
    """Removes what keeps other libraries from saving a module, wherever no packed layer is left in it."""
    for module in model.modules():
        own = vars(module)
        ours = [key for key in ("hf_quantizer", "save_pretrained") if _is_ours(own.get(key))]
        if ours and not any(isinstance(each, FP4Module) for each in module.modules()):
            for key in (*ours, *["quantization_method"] * ("hf_quantizer" in ours)):
                own.pop(key, None)


def _is_ours(value: object) -> bool:
    return getattr(value, "__module__", "").startswith("fp4kit.")


def dense_form(layer: Any) -> tuple[type, bool]:
    """Returns a packed layer's dense class, and whether that holds its weights as [..., K, N]."""
    if (known := vars(layer).get("_dense_form")) is not None:
        return known
    if isinstance(layer, nn.Experts):
        return DenseExperts, getattr(layer, "is_transposed", False)
    return torch.nn.Embedding if isinstance(layer, Embedding) else torch.nn.Linear, False


def dense_weight(layer: Any, name: str = "weight") -> Tensor:
    """Returns the [..., N, K] values that a packed layer multiplies by, with all that it does around them."""
    weight, term = getattr(layer, name), low_rank.attached(layer)
    rotations = [getattr(layer, f"{side}_rotation", None) for side in ("input", "output")]
    if term is None and not any(rotations):
        return weight.dequantize()
    values = reference.rotate(
        reference.rotate(weight.dequantize(torch.float32), rotations[0]).T, rotations[1]
    ).T
    if term is not None:
        with torch.autocast(values.device.type, enabled=False):
            values = values + term.up.float() @ term.down.float()
    return values.to(weight.dtype).contiguous()


class PackedState(NamedTuple):
    """What `expand` took from a layer."""

    kind: type[torch.nn.Module]
    weights: dict[str, Any]
    input_scales: dict[str, Tensor | None]
    attributes: dict[str, Any]
    term: LowRank | None


def expand(layer: Any, tied: dict[int, Tensor] | None = None, is_trainable: bool = False) -> PackedState:
    """Makes a packed layer dense, in place. Layers that share `tied` stay tied."""
    (kind, is_transposed), tied = dense_form(layer), {} if tied is None else tied
    weights = {name: getattr(layer, name) for name in weight_names(layer)}
    for name, weight in weights.items():
        if id(weight) not in tied:
            values = dense_weight(layer, name)
            tied[id(weight)] = torch.nn.Parameter(
                values.mT.contiguous() if is_transposed else values, is_trainable
            )
    _rotate_bias(layer, getattr(layer, "output_rotation", None))
    scales = {name: getattr(layer, name) for name in layer._input_scales.values()}
    attributes = {key: vars(layer).pop(key) for key in _PACKED_ATTRIBUTES if key in vars(layer)}
    if kind is DenseExperts:
        layer._gate = attributes["_gating"]
    state = PackedState(type(layer), weights, scales, attributes, low_rank.attached(layer))
    change_class(layer, kind)
    for name, weight in weights.items():
        setattr(layer, name, tied[id(weight)])
    for name in scales:
        delattr(layer, name)
    low_rank.detach(layer)
    return state


def restore(layer: Any, state: PackedState) -> None:
    """Undoes `expand`, whatever has become of the dense weights. The layer keeps its device and dtype."""
    dense = getattr(layer, next(iter(state.weights)))
    change_class(layer, state.kind)
    vars(layer).update(state.attributes)
    for name, weight in state.weights.items():
        moved = weight.to(dense.device, dense.dtype)
        setattr(layer, name, weight if moved is weight else torch.nn.Parameter(moved, False))
    for name, scale in state.input_scales.items():
        layer.register_buffer(name, None)
        setattr(layer, name, None if scale is None else scale.to(dense.device))
    _rotate_bias(layer, getattr(layer, "output_rotation", None))
    if state.term is not None:
        low_rank.attach(layer, LowRank(*(each.to(dense.device) for each in state.term)))


def _rotate_bias(layer: Any, size: int | None) -> None:
    """A `RotatedLinear` rotates its output after adding the bias. The rotation is its own inverse."""
    if size and layer.bias is not None:
        layer.bias.data = reference.rotate(layer.bias.data, size).to(layer.bias.dtype)


@contextlib.contextmanager
def fp8_expanded(model: torch.nn.Module) -> Iterator[None]:
    """Makes the layers of an FP8 model dense, so that they can be quantised. Any that are not go back to FP8.

    Beside FP4 layers, FP8 ones were chosen for it, and are left alone.
    """
    layers: list[Any] = [each for each in model.modules() if isinstance(each, FP4Module)]
    is_fp8 = all(isinstance(getattr(each, leaf), FP8Tensor) for each in layers for leaf in weight_names(each))
    tied: dict[int, Tensor] = {}

    def restore_if_dense(layer: Any, state: PackedState) -> None:
        if not isinstance(layer, FP4Module):
            restore(layer, state)

    with contextlib.ExitStack() as undo:
        for layer in (each for each in layers if is_fp8 and hasattr(each, "_dense_form")):
            undo.callback(restore_if_dense, layer, expand(layer, tied))
        tied.clear()
        yield
