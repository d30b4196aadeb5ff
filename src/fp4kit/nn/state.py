"""`FP4Module`, the base of the FP4 and FP8 layers, and its state dict.

The state dict holds plain tensors in the portable layout, so any serialiser can store it. Under FSDP,
torch's checkpoints need a key for each parameter and no others, so there a weight is one tensor of bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from fp4kit.core import checks, row_bytes
from fp4kit.core.formats import FORMATS, FP8
from fp4kit.nn import offload
from fp4kit.ops import fsdp
from fp4kit.ops.library import compute_dtype
from fp4kit.tensor import QuantizedTensor

if TYPE_CHECKING:
    from typing_extensions import Self

# The version is a state dict entry, because safetensors drops torch's own `_metadata`.
VERSION = 1
REQUIRED = ("_codes", "_scales", "_rotation")
GLOBAL_SCALE = "_global_scale"


def change_class(module: Any, cls: type[torch.nn.Module]) -> None:
    object.__setattr__(module, "__class__", cls)
    # accelerate's hooks keep the method that they wrapped.
    if hasattr(module, "_old_forward"):
        module._old_forward = cls.forward.__get__(module)


def local(weight: Any) -> Any:
    """Returns this rank's `RowShard` if FSDP has sharded the weight, and otherwise the weight."""
    return getattr(weight, "_local_tensor", weight)


class FP4Module(torch.nn.Module):
    """A module with frozen FP4 or FP8 weights, each of which may have an input scale."""

    # Maps each weight's name to the name of its input scale.
    _input_scales: ClassVar[Mapping[str, str]]
    # Called whenever a layer is made or unpickled. Filled in by fp4kit.models.
    _observers: ClassVar[list[Callable[[], None]]] = []
    activations: str | None
    # The dtype in which an fp32 input is multiplied, if PEFT has cast a 16-bit model to fp32.
    _compute_dtype: torch.dtype | None = None

    def _narrowed(self, x: Tensor) -> Tensor:
        """Returns x in `_compute_dtype`, if it would otherwise be multiplied in fp32."""
        return x.to(self._compute_dtype) if self._compute_dtype and compute_dtype(x) == torch.float32 else x

    @classmethod
    def _take_over(
        cls,
        module: Any,
        weights: Mapping[str, QuantizedTensor],
        activations: str | None,
        *input_scales: Tensor | None,
    ) -> Self:
        """Turns a dense module into this class in place, so its hooks and references to it stay valid."""
        for weight in weights.values() if activations is not None else ():
            checks.activations(activations, weight.shape[-1])
        change_class(module, cls)
        module.activations = activations
        for (name, weight), scale in zip(weights.items(), input_scales, strict=True):
            is_parameter = isinstance(weight, torch.nn.Parameter)
            setattr(
                module,
                name,
                weight.requires_grad_(False) if is_parameter else torch.nn.Parameter(weight, False),
            )
            module.register_buffer(cls._input_scales[name], None)
            setattr(module, cls._input_scales[name], scale)
        offload.reassemble_with(module, module._from_parts)
        for observer in cls._observers:
            observer()
        return module

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for observer in self._observers:
            observer()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == offload.HOOK:
            offload.reassemble_with(self, self._from_parts)
        elif name in self._input_scales.values():
            # This class saves the scales itself. accelerate fails on a non-persistent buffer of None.
            self.register_buffer(name, value, persistent=value is None)

    def _from_parts(self, name: str, state: Mapping[str, Tensor]) -> Tensor | None:
        """Returns a weight from its parts in this layer's state dict, or None if they are not there."""
        if name not in self._input_scales or (codes := state.get(name + REQUIRED[0])) is None:
            return None
        return getattr(self, name)._like(codes, state[name + REQUIRED[1]], state.get(name + GLOBAL_SCALE))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves input scales with the module but keeps them in fp32: fp16 could flush them to zero."""
        scales = {name: getattr(self, name) for name in self._input_scales.values()}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if scale is not None and (moved := getattr(self, name)).dtype != scale.dtype:
                setattr(self, name, scale.to(moved.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, scale_name in self._input_scales.items():
            weight = destination.pop(prefix + name)
            parts = (
                {"": _sharded_bytes(weight)}
                if (is_sharded := local(weight) is not weight)
                else parts_of(weight)
            )
            destination.update({prefix + name + ending: part for ending, part in parts.items()})
            if (scale := getattr(self, scale_name)) is not None:
                destination[prefix + scale_name] = scale.detach()
        if not is_sharded:
            destination[f"{prefix}version"] = torch.tensor(VERSION, device="cpu")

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
        version, missing, absent = state_dict.pop(f"{prefix}version", None), list[str](), list[str]()
        for name in self._input_scales:
            try:
                missing += _unflatten(state_dict, prefix, name, getattr(self, name), version)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"cannot load {prefix}{name}: {error}")
                return
        missing_keys += dict.fromkeys(missing)
        takes_scales = self.activations == "nvfp4"
        for name, scale_name in self._input_scales.items():
            if takes_scales and (scale := state_dict.pop(prefix + scale_name, None)) is not None:
                error_msgs += self._load_input_scale(scale, prefix, scale_name, getattr(self, name))
            elif getattr(self, scale_name) is not None:
                missing_keys.append(prefix + scale_name)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, absent, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in absent if key.removeprefix(prefix) not in self._input_scales]

    def _load_input_scale(self, scale: Tensor, prefix: str, name: str, weight: QuantizedTensor) -> list[str]:
        """Loads one input scale, or one for each expert, and returns any error messages."""
        if scale.numel() not in (1, weight.shape[:-2].numel()) or not ((scale > 0) & scale.isfinite()).all():
            each = ", or one for each expert" * (weight.dim() > 2)
            return [f"{prefix}{name} must be one positive, finite number{each}, got {scale}"]
        scale, held = scale.detach().flatten().squeeze(), getattr(self, name)
        if held is not None and held.device == weight.device and scale.dim() <= held.dim():
            # Copy in place, so that a captured CUDA graph sees the new value.
            held.copy_(scale)
        else:
            setattr(self, name, scale.to(weight.device, torch.float32, copy=True))
        return []


def parts_of(weight: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the plain tensors that hold a weight, by the endings of their keys in a state dict."""
    portable, rotation = weight._portable(), torch.tensor(weight.rotation or 0, device="cpu")
    parts = dict(zip(REQUIRED, (portable.codes, portable.scales, rotation), strict=True))
    return parts if weight.global_scale is None else {**parts, GLOBAL_SCALE: weight.global_scale}


def _sharded_bytes(weight: Any) -> Tensor:
    rows = fsdp.to_bytes(local(weight))
    shape, stride = torch.Size((len(weight), rows.shape[1])), (rows.shape[1], 1)
    return type(weight).from_local(rows, weight.device_mesh, weight.placements, shape=shape, stride=stride)


def _from_whole(value: Tensor, held: Any) -> Tensor:
    """Returns what to load from a weight that is one entry. A shard is loaded here, and then into itself."""
    if (is_sharded := local(held) is not held) != (local(value) is not value):
        raise TypeError("only one side is sharded; load it with torch's set_model_state_dict")
    if value.dtype != torch.uint8 and not isinstance(local(value), (QuantizedTensor, fsdp.RowShard)):
        raise TypeError("it is not quantised; load it into the dense layer, and then quantise that")
    if is_sharded:
        local(held).detach().copy_(local(value))
        return held
    if isinstance(value, QuantizedTensor):
        return value
    return held._like(*row_bytes.whole_parts(*fsdp.parts_in(value, held)))


def _unflatten(
    state: dict[str, Any], prefix: str, name: str, held: QuantizedTensor, version: Tensor | None
) -> list[str]:
    """Replaces a weight's parts in `state` by one tensor like `held`, and returns the missing keys."""
    key = prefix + name
    if (whole := state.get(key)) is not None:
        state[key] = _from_whole(whole, held)
        return []
    parts = {ending: state.pop(key + ending) for ending in (*REQUIRED, GLOBAL_SCALE) if key + ending in state}
    if version is not None and int(version) != VERSION:
        raise ValueError(f"this fp4kit reads version {VERSION} of a layer's state, got {int(version)}")
    missing = [key + ending for ending in REQUIRED if ending not in parts]
    if missing or version is None:
        return missing + [f"{prefix}version"] * (version is None)

    if local(held) is not held:
        raise TypeError("FSDP has sharded the layer; load an unsharded model's state before sharding")
    codes, scales, rotation = (parts[ending] for ending in REQUIRED)
    by_size = (
        name for name, each in FORMATS.items() if 0 < 2 * codes.numel() == each.block_size * scales.numel()
    )
    if (stated := FP8.name if scales.itemsize > 1 else next(by_size, held.format)) != held.format:
        raise ValueError(f"the layer is {held.format}, got {stated}")
    if held.global_scale is not None and GLOBAL_SCALE not in parts:
        return [key + GLOBAL_SCALE]
    if (rotation := int(rotation) or None) != held.rotation:
        raise ValueError(f"the layer has rotation={held.rotation}, got rotation={rotation}")
    state[key] = held._like(codes, scales, parts.get(GLOBAL_SCALE))
    return []
