"""Decides which of a checkpoint's activation and KV cache scales carry over into a converted copy."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Container, Sequence

from fp4kit.checkpoints import kv_cache
from fp4kit.checkpoints.errors import CheckpointError, abbreviate
from fp4kit.checkpoints.weights import FP8, Checkpoint, Entry
from fp4kit.core.activations import ACTIVATIONS


def activations_of(entry: Entry) -> str | None:
    """Returns the entry's activation format, or None if fp4kit lacks it or its scale is unusable."""
    kind = entry.scheme.activations if entry.scheme else None
    if entry.scheme and entry.scheme.has_input_scale:
        with contextlib.suppress(CheckpointError):
            return None if entry.read_input_scale() is None else kind
        return None
    return kind if kind in ACTIVATIONS else None


def carry_entry(stored: Entry) -> Entry:
    """Returns the entry with 16-bit activations if its own cannot carry over. That loses no accuracy."""
    scheme = stored.scheme and dataclasses.replace(stored.scheme, activations=activations_of(stored))
    return dataclasses.replace(stored, scheme=scheme)


def cache_scales(checkpoint: Checkpoint) -> list[Entry]:
    """Returns the KV cache scales to keep. Only per-tensor FP8 scales mean the same in every dialect."""
    scales = [entry for entry in checkpoint.entries.values() if kv_cache.scale_of(entry.name)]
    return scales if checkpoint.has_fp8_cache and all(math.prod(each.shape) == 1 for each in scales) else []


def changes(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Returns each change that converting makes, with the names of the tensors that it affects."""
    entries, kept = checkpoint.entries.values(), {entry.name for entry in cache_scales(checkpoint)}
    found: dict[str, Sequence[Entry]] = {
        "FP8 weights in E5M2, or under a rotation, are written dense": [
            entry for entry in entries if entry.storage == FP8 and not entry.scheme
        ],
        "activations become 16-bit, as their kind is unknown or their scale is missing": [
            entry for entry in entries if entry.scheme and entry.scheme.activations != activations_of(entry)
        ],
        "scales for a quantised attention are left out": [
            entry for entry in entries if kv_cache.is_kv_cache_tensor(entry.name) and entry.name not in kept
        ],
    }
    return {what: [entry.name for entry in some] for what, some in found.items() if some}


def warn_of_changes(checkpoint: Checkpoint, requantised: Container[str] = ()) -> None:
    """Warns of each change, except to the tensors that are now FP4 in place of FP8."""
    for what, names in changes(checkpoint).items():
        if names := [name for name in names if name not in requantised]:
            warnings.warn(f"fp4kit: {what}: {abbreviate(names)}", stacklevel=3)
