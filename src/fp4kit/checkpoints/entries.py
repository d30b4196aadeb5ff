"""A checkpoint in no particular dialect: the unquantised model's tensors, each read when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import companions
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.sources import Folder
from fp4kit.core.activations import ROTATIONS
from fp4kit.core.formats import FORMATS

FP8 = "fp8"


@dataclass(frozen=True)
class Scheme:
    """How a layer with an FP4 weight is meant to run."""

    format: str
    # "nvfp4" (always under a stored input scale), "mxfp4", "fp8", or words for a kind that fp4kit lacks.
    activations: str | None = None
    # The sizes of the block Hadamard rotations that must be run before and after the product.
    input_rotation: int | None = None
    output_rotation: int | None = None

    @property
    def is_rotated(self) -> bool:
        return bool(self.input_rotation or self.output_rotation)

    @property
    def fused_rotation(self) -> int | None:
        """The part of them that an `FP4Tensor` carries."""
        return self.input_rotation if self.input_rotation in ROTATIONS else None

    @property
    def has_unfused_rotations(self) -> bool:
        return self.output_rotation is not None or self.input_rotation != self.fused_rotation


def _no_input_scale() -> None:
    return None


@dataclass(frozen=True)
class Entry:
    name: str
    file: Path | None
    shape: tuple[int, ...]
    # "nvfp4", "mxfp4", "fp8" for scaled FP8, or how else the file holds it, such as "bf16".
    storage: str
    # In the file, with its scales.
    nbytes: int
    # Gives an FP4Tensor exactly when there is a scheme. The result is on the CPU.
    read: Callable[[], Tensor]
    scheme: Scheme | None = None
    # Gives an fp32 multiplier, or None if the file has none or a placeholder of zero.
    read_input_scale: Callable[[], Tensor | None] = _no_input_scale

    @classmethod
    def of(cls, stored: Stored) -> Entry:
        return cls(stored.name, stored.file, stored.shape, stored.dtype.lower(), stored.nbytes, stored.read)

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def is_quantised(self) -> bool:
        return self.storage in (*FORMATS, FP8)

    @property
    def is_layer_weight(self) -> bool:
        return self.name.endswith(".weight") and len(self.shape) == 2

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.file, self.name)


@dataclass(frozen=True)
class Checkpoint:
    source: Folder
    # None, if nothing in it is quantised.
    dialect: str | None
    entries: dict[str, Entry]
    files: list[Path]
    # config.json, less what it says of quantisation.
    config: dict[str, Any]
    # What its FP4 weights report, and its FP8 ones expand to.
    dtype: torch.dtype
    # Whether its KV-cache scales are FP8's, one for each tensor.
    has_fp8_cache: bool

    @property
    def folder(self) -> Path:
        return self.source.folder

    def copy_companions(self, target: Path) -> None:
        companions.copy(self.folder, self.source.companions(self.files), target)
