"""A checkpoint from one dialect to another, with every code and block scale as it was."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings

from fp4kit.checkpoints import Checkpoint, CheckpointError, Entry, companions, documents, kv_cache, writing
from fp4kit.checkpoints.dialects import GptOss
from fp4kit.checkpoints.entries import FP8
from fp4kit.checkpoints.errors import some_of
from fp4kit.checkpoints.experts import Style
from fp4kit.checkpoints.writing import Destination, Layers
from fp4kit.treatment import ACTIVATIONS


def convert(checkpoint: Checkpoint, destination: Destination) -> None:
    entries = list(checkpoint.entries.values())
    if not any(entry.scheme for entry in entries):
        raise CheckpointError("holds no FP4 weights; `fp4kit quantize` makes them", checkpoint.folder)
    if not checkpoint.config:
        cause = (
            "names its tensors as llama.cpp does"
            if checkpoint.dialect == "gguf"
            else f"has no {documents.CONFIG}"
        )
        raise CheckpointError(f"{cause}, so no model could be built from the result", checkpoint.files[0])

    _warn("FP8 weights are written dense", [entry for entry in entries if entry.storage == FP8])
    entries, has_fp8_cache = _with_portable_cache(
        _with_portable_activations(entries), checkpoint.has_fp8_cache
    )
    patterns = companions.needed_by(checkpoint.config, checkpoint.folder)
    add_companions = functools.partial(companions.copy, checkpoint.folder, patterns)
    writing.write(destination, entries, checkpoint.config, _layers(checkpoint), add_companions, has_fp8_cache)


def _with_portable_activations(entries: list[Entry]) -> list[Entry]:
    """Activations that cannot be carried over stay 16-bit, which loses no accuracy."""
    plain = {}
    for entry in entries:
        if not entry.scheme or not (kind := entry.scheme.activations):
            continue
        if kind not in ACTIVATIONS or (kind == "nvfp4" and entry.read_input_scale() is None):
            scheme = dataclasses.replace(entry.scheme, activations=None)
            plain[entry.name] = dataclasses.replace(entry, scheme=scheme)
    _warn(
        "activations become 16-bit, as their kind is unknown or their scale is missing", list(plain.values())
    )
    return [plain.get(entry.name, entry) for entry in entries]


def _with_portable_cache(entries: list[Entry], is_fp8: bool) -> tuple[list[Entry], bool]:
    """Only FP8's one scale for keys and one for values mean the same in every dialect."""
    of_cache = [entry for entry in entries if kv_cache.belongs(entry.name)]
    scales = [entry for entry in of_cache if kv_cache.scale_of(entry.name)]
    is_portable = is_fp8 and all(math.prod(entry.shape) == 1 for entry in scales)
    dropped = {entry.name: entry for entry in of_cache if not (is_portable and kv_cache.scale_of(entry.name))}
    _warn("scales for a quantised attention are left out", list(dropped.values()))
    return [entry for entry in entries if entry.name not in dropped], is_portable and bool(scales)


def _layers(checkpoint: Checkpoint) -> Layers:
    """transformers knows them best. Without it, or for a model that it lacks, the file's names must do."""
    try:
        from fp4kit.models.hf import architecture, placement

        return placement.Placement(architecture.skeleton(checkpoint, False), checkpoint.entries).layers()
    except (ImportError, CheckpointError):
        has_head = any(entry.layer.endswith("lm_head") for entry in checkpoint.entries.values())
        style = Style(is_interleaved=checkpoint.config.get("model_type") == GptOss.model_type)
        return Layers(tied=() if has_head else ["lm_head"], experts=style)


def _warn(what: str, entries: list[Entry]) -> None:
    if entries:
        warnings.warn(f"fp4kit: {what}: {some_of([entry.name for entry in entries])}", stacklevel=3)
