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
from fp4kit.nn.state import GLOBAL_SCALE, from_parts, parts_of
from fp4kit.tensor import FP4Tensor


class Spill:
    """A file is deleted as it is read, so the spill shrinks while the checkpoint grows.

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

    def put(self, name: str, weight: Tensor) -> None:
        if name in self.sources and not isinstance(weight, FP4Tensor):
            return
        parts = (
            parts_of(weight) if isinstance(weight, FP4Tensor) else {"values": weight.detach().contiguous()}
        )
        self._folder.mkdir(exist_ok=True)
        file = self._files[name] = self._folder / str(len(self._files))
        try:
            save_file(parts, file)
        except SafetensorError as error:
            raise CheckpointError(f"could not be written: {one_line(error)}", self._folder, name) from error

    def reader(self, names: Sequence[str], held: Tensor) -> Callable[[], Tensor] | None:
        """Returns a function that reads a tensor once, under any of its names, or None if it is not here."""
        for name in names:
            if name in self._files:
                return functools.partial(self._take, self._files[name], held)
            if name in self.sources and not isinstance(held, FP4Tensor):
                return self.sources[name].read
        return None

    def _take(self, file: Path, held: Tensor) -> Tensor:
        parts = load_file(file, backend="pread")
        file.unlink()
        if not isinstance(held, FP4Tensor):
            return parts["values"]
        return from_parts(held, parts["_codes"], parts["_scales"], parts.get(GLOBAL_SCALE))
