"""`Spill`: keeps a model's weights on disk until they are saved, so that it need not fit in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp4kit.checkpoints import CheckpointError, Entry
from fp4kit.checkpoints.errors import one_line
from fp4kit.nn.state import GLOBAL_SCALE, parts_of
from fp4kit.tensor import QuantizedTensor


class Spill:
    """A file is deleted as it is saved, so the spill shrinks while the checkpoint grows.

    Args:
        folder: for the files.
        device: where weights are quantised.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self.device = folder, device
        # The source's entries, by the model's names. A weight that stays dense is copied from there, and so
        # keeps its own dtype.
        self.sources: dict[str, Entry] = {}
        self._files: dict[str, Path] = {}

    def scratch(self, name: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        return self._folder / name

    def put(self, name: str, weight: Tensor) -> None:
        if name in self.sources and not isinstance(weight, QuantizedTensor):
            return
        parts = (
            parts_of(weight)
            if isinstance(weight, QuantizedTensor)
            else {"values": weight.detach().contiguous()}
        )
        try:
            save_file(parts, self._files.setdefault(name, self.scratch(str(len(self._files)))))
        except SafetensorError as error:
            raise CheckpointError(f"could not be written: {one_line(error)}", self._folder, name) from error

    def reader(self, names: Sequence[str], held: Tensor, keeps: bool = False) -> Callable[[], Tensor] | None:
        """Returns a function that reads a tensor, under any of its names, or None if it is not here."""
        for name in names:
            if name in self._files:
                return functools.partial(self._load, self._files[name], held, keeps)
            if name in self.sources and not isinstance(held, QuantizedTensor):
                return self.sources[name].read
        return None

    def read(self, names: Sequence[str], held: Tensor) -> Tensor:
        """Returns a tensor as the model would hold it, and leaves it here."""
        if (read := self.reader(names, held, keeps=True)) is None:
            raise CheckpointError("has no values: it is on the meta device", tensor=names[0])
        return read().to(held.dtype)

    def _load(self, file: Path, held: Tensor, keeps: bool) -> Tensor:
        parts = load_file(file, backend="pread")
        if not keeps:
            file.unlink()
        if not isinstance(held, QuantizedTensor):
            return parts["values"]
        return held._like(parts["_codes"], parts["_scales"], parts.get(GLOBAL_SCALE))
