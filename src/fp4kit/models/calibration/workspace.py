"""`Workspace`: where calibration finds weights, keeps its results and shows its progress."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# Takes a description and a number of steps, and gives a function that marks one step done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]


@contextlib.contextmanager
def _silently(description: str, steps: int) -> Iterator[Callable[[], None]]:
    yield lambda: None


class Workspace:
    """Everything is in memory. `streaming.py` has the counterpart for a model that is on disk."""

    def __init__(self, device: torch.device | None = None, progress: Progress = _silently) -> None:
        self._device, self.progress = device, progress
        self._results: dict[str, Any] = {}

    def device_for(self, block: Module) -> torch.device:
        """Returns where a block is to run: where it is, or on the GPU if it is on the host."""
        home = next(block.parameters(), torch.empty(0, device="cpu")).device
        if self._device is None and home.type == "cpu" and torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return self._device or home

    def make_room(self) -> None:
        """Hears that another block's weights are about to be read."""

    def read(self, weight: Tensor) -> Tensor:
        """Returns the values of one of the model's tensors."""
        return weight

    def running(self) -> AbstractContextManager[object]:
        """Lets the model's own `forward` run."""
        return contextlib.nullcontext()

    def saving_activations(self) -> AbstractContextManager[object]:
        """Decides where autograd keeps what it saves."""
        return contextlib.nullcontext()

    def finished(self, weights: Sequence[str]) -> None:
        """Hears that the model's weights of these names are now packed."""

    # Results, each of which is made of tensors and plain Python values

    def has(self, key: str) -> bool:
        return key in self._results

    def get(self, key: str) -> Any:
        return self._results[key]

    def put(self, key: str, result: Any) -> None:
        self._results[key] = result

    def discard(self, key: str) -> None:
        self._results.pop(key, None)
