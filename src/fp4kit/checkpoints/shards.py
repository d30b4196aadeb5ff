"""Finds which of a folder's files are the checkpoint's shards, and which shard holds each tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.errors import CheckpointError, abbreviate
from fp4kit.checkpoints.headers import Header, Stored

SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"
OF_DIFFUSERS = tuple(
    f"diffusion_pytorch_model{each}"
    for each in (".safetensors", "-?????-of-?????.safetensors", ".safetensors.index.json")
)
# A key of config.json that tells transformers to read another file.
WEIGHTS_KEY = "transformers_weights"
_NUMBERED = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!0{5})\d{5})(?P<suffix>\.\w+)")


def numbered(stem: str, count: int, suffix: str) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(1, count + 1)]


def _first_of_set(name: str) -> str:
    match = _NUMBERED.fullmatch(name)
    return f"{match['stem']}-00001-of-{match['count']}{match['suffix']}" if match else name


def only_set(names: Iterable[str], folder: Path) -> list[str]:
    """Returns the one file, or the one numbered set of shards, that `names` belong to."""
    sets = sorted(set(map(_first_of_set, names)))
    if len(sets) > 1:
        raise CheckpointError(f"holds {abbreviate(sets)}, and no index says which is the model", folder)
    match = _NUMBERED.fullmatch(sets[0])
    return numbered(match["stem"], int(match["count"]), match["suffix"]) if match else sets


def read_index(folder: Path) -> dict[str, str]:
    """Returns each tensor's shard. Names must stay inside the folder; links, as in a hub cache, need not."""
    index = Section.read(folder / INDEX)
    weight_map = index.child("weight_map")
    if index.file.exists() and not weight_map:
        raise index.invalid("weight_map", "must list the tensors")
    for tensor, name in weight_map.values.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise weight_map.invalid(tensor, "must be a file's name")
        # Windows paths accept both kinds of separator.
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise CheckpointError(
                f"is in {name}, which is outside the checkpoint's folder", index.file, tensor
            )
    return weight_map.values


def select(config: Section, present: set[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the model's files among those `present`, and the index that chose them, if any."""
    folder = config.file.parent
    if (named := config.get(WEIGHTS_KEY, str, INDEX)) != INDEX:
        if named not in present or not named.endswith(".safetensors"):
            raise config.invalid(WEIGHTS_KEY, f"must be {INDEX}, or a safetensors file in the folder")
        return [named], {}
    index = read_index(folder)
    listed = sorted(set(index.values()))
    # Saving a model as one file over a sharded one can leave the old index behind.
    if index and (SINGLE not in present or present.intersection(listed)):
        for tensor, name in index.items():
            if name not in present:
                raise CheckpointError(
                    f"is missing: {INDEX} puts it in this shard, which is absent", folder / name, tensor
                )
        if SINGLE in present and SINGLE not in listed:
            cause = f"holds both {SINGLE}, which transformers reads, and the shards in {INDEX}; remove one"
            raise CheckpointError(cause, folder)
        return listed, index
    if SINGLE in present:
        return [SINGLE], {}
    candidates = [name for name in present if name.endswith(".safetensors") and "/" not in name]
    if not candidates:
        raise CheckpointError(f"holds no safetensors file{_hint(present)}", folder)
    names = only_set([name for name in candidates if name.startswith("model-")] or candidates, folder)
    for name in names:
        if name not in present:
            raise CheckpointError(f"is missing, and is one of {len(names)} shards", folder / name)
    return names, {}


def _hint(present: set[str]) -> str:
    if "model_index.json" in present:
        return "; it is a diffusers pipeline, so give the folder of one of its models"
    pickles = sorted(name for name in present if name.endswith((".bin", ".pt", ".pth", ".ckpt")))
    return f", and fp4kit opens no pickles such as {pickles[0]}" if pickles else ""


def merge(headers: dict[str, Header], index: dict[str, str], folder: Path) -> dict[str, Stored]:
    """Returns the tensors of all shards, in file order."""
    for tensor, name in index.items():
        if tensor not in headers[name].tensors:
            raise CheckpointError(f"is missing, though {INDEX} puts it in this shard", folder / name, tensor)
    tensors: dict[str, Stored] = {}
    for name, header in headers.items():
        for tensor, stored in header.tensors.items():
            if index.get(tensor, name) != name:
                continue
            if tensor in tensors:
                raise stored.error(f"is also in {tensors[tensor].file.name}, and no index says which holds")
            tensors[tensor] = stored
    return tensors
