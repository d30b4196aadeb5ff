"""Lets accelerate offload FP4 layers to the host or to disk.

accelerate keeps a model's state dict, and looks each parameter up in it before a call. An FP4 layer's state
dict has the weight's parts in place of the weight, so the lookup must put them together.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

# The attribute that holds accelerate's hook.
HOOK = "_hf_hook"

Assembler = Callable[[str, Mapping[str, Tensor]], Tensor | None]


class _Reassembling(Mapping[str, Tensor]):
    def __init__(self, state: Mapping[str, Tensor], assemble: Assembler) -> None:
        self._state, self._assemble = state, assemble

    def __getitem__(self, name: str) -> Tensor:
        # The parts come first: after quantising on loading, the name itself leads to the dense source.
        weight = self._assemble(name, self._state)
        return self._state[name] if weight is None else weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


def _offloading_hooks(module: Module) -> list[Any]:
    hook = vars(module).get(HOOK)
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def reassemble_with(module: Module, assemble: Assembler) -> None:
    for hook in _offloading_hooks(module):
        if not isinstance(hook.weights_map, _Reassembling):
            hook.weights_map = _Reassembling(hook.weights_map, assemble)


def offloaded_tensors(module: Module) -> Mapping[str, Tensor] | None:
    """Returns the module's own tensors by name, read on demand, or None if it is not offloaded."""
    return next((hook.weights_map for hook in _offloading_hooks(module)), None)
