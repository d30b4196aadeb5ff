"""What a checkpoint holds, from its headers."""

from __future__ import annotations

import math
from typing import Any

from fp4kit.checkpoints import kv_cache
from fp4kit.checkpoints.entries import Checkpoint, Entry


def summarise(checkpoint: Checkpoint) -> dict[str, Any]:
    """As `fp4kit inspect --json` prints it."""
    entries = list(checkpoint.entries.values())
    schemes = [entry.scheme for entry in entries if entry.scheme]
    by_storage: dict[str, list[Entry]] = {}
    for entry in entries:
        by_storage.setdefault(entry.storage, []).append(entry)
    sizes = {size for scheme in schemes for size in (scheme.input_rotation, scheme.output_rotation) if size}
    model_type = checkpoint.config.get("model_type")
    return {
        "path": str(checkpoint.folder),
        "dialect": checkpoint.dialect,
        "model_type": model_type if isinstance(model_type, str) else None,
        "formats": sorted({scheme.format for scheme in schemes}),
        "activations": sorted({scheme.activations for scheme in schemes if scheme.activations}),
        "rotations": sorted(sizes),
        "has_kv_cache_scales": any(kv_cache.belongs(entry.name) for entry in entries),
        "files": [str(file.relative_to(checkpoint.folder)) for file in checkpoint.files],
        "total": _totals(entries),
        "storage": {name: _totals(some) for name, some in sorted(by_storage.items())},
        "tensors": [
            {"name": entry.name, "storage": entry.storage, "shape": list(entry.shape), "bytes": entry.nbytes}
            for entry in entries
        ],
    }


def _totals(entries: list[Entry]) -> dict[str, int]:
    parameters = sum(math.prod(entry.shape) for entry in entries)
    return {
        "tensors": len(entries),
        "parameters": parameters,
        "bytes": sum(entry.nbytes for entry in entries),
    }
