"""Which of a folder's files belong to its checkpoint, so that overwriting it deletes no others."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path

from fp4kit.checkpoints import companions, documents, shards
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Reader

# In the metadata of the first safetensors file: each companion's name, with its SHA-256.
KEY = "fp4kit_files"
_SHARDS = (shards.SINGLE, "model-?????-of-?????.safetensors")
_ALWAYS = (*_SHARDS, shards.INDEX, documents.CONFIG, companions.MODELOPT_CONFIG, companions.GENERATION_CONFIG)


def digest(file: Path) -> str | None:
    if not file.is_file():
        return None
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 20):
            total.update(piece)
    return total.hexdigest()


def metadata(folder: Path) -> dict[str, str]:
    """Lists the companions that have been put into a new checkpoint's folder."""
    names = sorted(companions.files_below(folder))
    return {KEY: json.dumps({name: digest(folder / name) for name in names})}


def owned(folder: Path) -> set[str]:
    """The folder's weights and configs, and the companions that are still as fp4kit wrote them."""
    listed: dict[str, object] = {}
    for name in companions.find(folder, (shards.SINGLE, "model-00001-of-?????.safetensors")):
        with contextlib.suppress(CheckpointError):
            text = Reader().header(folder / name).metadata.get(KEY, str, "{}")
            listed |= Section.parse(text, folder / name).values

    def is_unchanged(name: str) -> bool:
        # The list comes from a file, and may name anything.
        file = folder / name
        is_inside = name.isprintable() and folder in file.parents and file.parent.resolve() == file.parent
        return is_inside and file.is_file() and digest(file) == listed[name]

    return {*map(str, companions.find(folder, _ALWAYS)), *filter(is_unchanged, listed)}
