"""`DiskWorkspace`: calibrates a model whose blocks stay on disk, and can resume."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import io
import platform
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp4kit.core import files
from fp4kit.models.calibration.capture import replacing_forward
from fp4kit.models.calibration.workspace import Progress, Workspace
from fp4kit.models.spill import Spill
from fp4kit.models.structure import assign, empty, tensors_of, ties


def _listed(module: Module) -> Iterator[Module]:
    """Yields the members of the outermost lists, whose number is what grows with a model's depth."""
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    for child in module.children():
        yield from [child] if is_list and not isinstance(child, torch.nn.ModuleList) else _listed(child)


class DiskWorkspace(Workspace):
    """Holds one block's weights at a time, and those outside any block, such as the embedding.

    Args:
        model: as a load into `spill` leaves it, with its matrices on the meta device.
        folder: takes each result as soon as it is known. A later run finds it there, and does not repeat it.
    """

    def __init__(self, model: Module, spill: Spill, folder: Path, progress: Progress) -> None:
        super().__init__(spill.device, progress)
        self._model, self._spill, self._folder = model, spill, folder
        self._blocks = list(dict.fromkeys(_listed(model)))
        tensors = tensors_of(model)
        # The tensors are kept, so that no other takes their ids.
        self._spilled = {id(tensors[name]): (tensors[name], twins) for name, twins in ties(tensors).items()}
        in_blocks = {id(each) for block in self._blocks for each in block.parameters()}
        for key, (weight, twins) in self._spilled.items():
            if weight.is_meta and key not in in_blocks:
                assign(model, twins, self.read(weight))

    def make_room(self) -> None:
        """Returns freed pages to the system. Each block leaves holes in glibc's heap, which add up."""
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def read(self, weight: Tensor) -> Tensor:
        return self._spill.read(self._spilled[id(weight)][1], weight) if weight.is_meta else weight

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                loaded = functools.partial(self._with_weights, block, block.forward)
                stack.enter_context(replacing_forward(block, loaded))
            yield

    def _with_weights(self, block: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            for held in (module._parameters for module in block.modules()):
                for name, weight in held.items():
                    if weight is not None and weight.is_meta:
                        undo.callback(held.__setitem__, name, weight)
                        held[name] = torch.nn.Parameter(self.read(weight), False)
            return forward(*args, **kwargs)

    def saving_activations(self) -> contextlib.AbstractContextManager[object]:
        def write(tensor: Tensor) -> Path:
            torch.save(tensor.detach().clone(), file := self._spill.scratch(uuid.uuid4().hex))
            return file

        def take(file: Path) -> Tensor:
            tensor = torch.load(file, weights_only=True)
            file.unlink()
            return tensor

        return torch.autograd.graph.saved_tensors_hooks(write, take)

    def finished(self, weights: Sequence[str]) -> None:
        for name in weights:
            self._spill.put(name, self._model.get_parameter(name))
        empty(self._model, weights)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def has(self, key: str) -> bool:
        return self._file(key).exists()

    def get(self, key: str) -> Any:
        return torch.load(self._file(key), weights_only=True)

    def put(self, key: str, result: Any) -> None:
        torch.save(result, content := io.BytesIO())
        self._folder.mkdir(parents=True, exist_ok=True)
        files.write(self._file(key), content.getvalue(), overwrite=True)

    def discard(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)
