"""Which of a checkpoint's activation and KV-cache scales can be written again, in any dialect."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Sequence

from fp4kit.checkpoints import kv_cache
from fp4kit.checkpoints.entries import FP8, Checkpoint, Entry
from fp4kit.checkpoints.errors import CheckpointError, some_of
from fp4kit.core.activations import ACTIVATIONS


def activations_of(entry: Entry) -> str | None:
    """The entry's kind of activations, unless fp4kit lacks that kind or its scale is unusable."""
    kind = entry.scheme.activations if entry.scheme else None
    if kind == "nvfp4":
        with contextlib.suppress(CheckpointError):
            return None if entry.read_input_scale() is None else kind
        return None
    return kind if kind in ACTIVATIONS else None


def carried(stored: Entry) -> Entry:
    """With 16-bit activations in place of any that cannot be carried over, which loses no accuracy."""
    scheme = stored.scheme and dataclasses.replace(stored.scheme, activations=activations_of(stored))
    return dataclasses.replace(stored, scheme=scheme)


def cache_scales(checkpoint: Checkpoint) -> list[Entry]:
    """Only FP8's one scale for keys and one for values mean the same in every dialect."""
    scales = [entry for entry in checkpoint.entries.values() if kv_cache.scale_of(entry.name)]
    return scales if checkpoint.has_fp8_cache and all(math.prod(each.shape) == 1 for each in scales) else []


def changes(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """What a copy in another dialect cannot keep as it is, with the tensors' names."""
    entries, kept = checkpoint.entries.values(), {entry.name for entry in cache_scales(checkpoint)}
    found: dict[str, Sequence[Entry]] = {
        "FP8 weights are written dense": [entry for entry in entries if entry.storage == FP8],
        "activations become 16-bit, as their kind is unknown or their scale is missing": [
            entry for entry in entries if entry.scheme and entry.scheme.activations != activations_of(entry)
        ],
        "scales for a quantised attention are left out": [
            entry for entry in entries if kv_cache.belongs(entry.name) and entry.name not in kept
        ],
    }
    return {what: [entry.name for entry in some] for what, some in found.items() if some}


def warn_of_changes(checkpoint: Checkpoint) -> None:
    for what, names in changes(checkpoint).items():
        warnings.warn(f"fp4kit: {what}: {some_of(names)}", stacklevel=3)
