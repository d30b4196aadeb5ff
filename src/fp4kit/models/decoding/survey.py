"""Walks a model once for each `generate`, to learn whether it has changed or runs unknown code."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

from fp4kit.tensor import PackedTensor

# The attribute of a model that holds what `generate` keeps.
KEPT = "_fp4kit_generation"
# Modules from here act on their tensors and plain attributes alone.
KNOWN_CODE = ("transformers.", "torch.nn.modules.", "fp4kit.", "peft.tuners.lora.", "peft.utils.")
# transformers leaves these hooks on a model for good. They do nothing to a step that returns only logits.
IDLE_HOOKS = ("transformers.utils.output_capturing", "transformers.modeling_utils")

_IGNORED = (vars(torch.nn.Module()).keys() - {"training"}) | {KEPT, "generation_config"}
_SCALARS = frozenset((type(None), bool, int, float, str))


def is_intercepted(module: torch.nn.Module) -> bool:
    """Returns whether calling the module does more than its class's `forward`."""
    if module._forward_hooks or module._forward_pre_hooks:
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if any(getattr(hook, "__module__", None) not in IDLE_HOOKS for hook in hooks):
            return True
    return "forward" in vars(module)


class Survey(NamedTuple):
    # It is equal for two surveys only if a graph that was captured at one is right at the other.
    fingerprint: list[object]
    # Whether all that a step runs is known code. A hook may depend on anything, or count its calls.
    is_known: bool
    devices: set[torch.device]


class _Walk:
    def __init__(self) -> None:
        self.facts: list[object] = []
        self.devices: set[torch.device] = set()
        self.classes: set[type] = set()
        self.is_known = not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
        self._configs: set[int] = set()

    def module(self, module: torch.nn.Module) -> None:
        fields, intercepted = vars(module), is_intercepted(module)
        self.is_known &= not intercepted
        self.classes.add(type(module))
        # This runs for hundreds of modules before a first token, so the common cases make no call.
        own = {key: fields[key] for key in fields.keys() - _IGNORED}
        for key, each in own.items():
            if type(each) not in _SCALARS:
                own[key] = self._value(each)
        for tensor in (*fields["_parameters"].values(), *fields["_buffers"].values()):
            self.facts.append(None if tensor is None else self._tensor(tensor))
        self.facts += id(module), type(module), intercepted, own
        for child in fields["_modules"].values():
            if child is not None:
                self.module(child)

    def _tensor(self, tensor: Tensor) -> object:
        """Describes a tensor without reading it. A graph sees new values at the same address by itself."""
        if isinstance(tensor, PackedTensor):
            packed = tensor._packed
            packed.stamp, scale = packed.stamp or object(), packed.global_scale
            self.devices.add(packed.codes.device)
            # A GEMM over several layers has its own copy of their global scales.
            return packed.stamp, packed.codes.data_ptr(), scale is None or _version(scale)
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            self.is_known = False
            return id(tensor)
        if type(tensor) is torch.nn.Parameter:
            self.devices.add(tensor.device)
        return (
            tensor.data_ptr(),
            tensor.storage_offset(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.numel() == 1 and _version(tensor),
        )

    def _value(self, value: Any) -> object:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._configs:
            return id(value)
        if isinstance(value, dict):
            return [(key, self._value(each)) for key, each in value.items()]
        if isinstance(value, (list, tuple, set)):
            return [self._value(each) for each in value]
        if isinstance(value, Tensor):
            return self._tensor(value)
        if hasattr(value, "model_type"):
            self._configs.add(id(value))
            return self._value(vars(value))
        # A bound method is a new object each time.
        return id(getattr(value, "__func__", value))


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def survey(model: torch.nn.Module) -> Survey:
    (walk := _Walk()).module(model)
    methods: list[Any] = [kind.forward for kind in walk.classes]  # type: ignore[attr-defined]
    is_known = all((each.__module__ or "").startswith(KNOWN_CODE) for each in (*walk.classes, *methods))
    return Survey([*walk.facts, set(methods)], walk.is_known and is_known, walk.devices)
