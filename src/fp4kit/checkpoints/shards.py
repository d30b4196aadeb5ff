"""The safetensors files of a checkpoint: which they are, and the tensors that their headers list."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4kit.checkpoints import documents
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.errors import CheckpointError, in_a_line, some_of

SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"
_NUMBERED = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Stored:
    """A tensor as a header describes it."""

    name: str
    file: Path
    # As safetensors spells it: "BF16", "U8", "F8_E4M3".
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Tensor]

    @classmethod
    def listed(
        cls, name: str, file: Path, dtype: str, shape: Sequence[int], read: Callable[[], Tensor]
    ) -> Stored:
        bits = re.search(r"\d+", dtype)
        return cls(
            name, file, dtype, tuple(shape), math.prod(shape) * (int(bits[0]) if bits else 8) // 8, read
        )

    def seen_as(
        self, shape: Sequence[int], convert: Callable[[Tensor], Tensor], dtype: str | None = None
    ) -> Stored:
        """The same tensor in errors, but rearranged as it is read."""
        return Stored.listed(self.name, self.file, dtype or self.dtype, shape, lambda: convert(self.read()))

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.file, self.name)

    def expect_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise self.error(f"must have dtype {' or '.join(dtypes)}, got {self.dtype}")


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: Section


def read_header(file: Path) -> Header:
    documents.check_content(file)
    try:
        # Mapped pages would count as this process's memory, and would change with the file.
        handle = safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _diagnosis(file, error) from error

    def read(name: str) -> Tensor:
        try:
            return handle.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot be read: {in_a_line(error)}", file, name) from error

    slices = {name: handle.get_slice(name) for name in handle.offset_keys()}
    tensors = {
        name: Stored.listed(name, file, each.get_dtype(), each.get_shape(), functools.partial(read, name))
        for name, each in slices.items()
    }
    return Header(tensors, Section(handle.metadata() or {}, file))


def _diagnosis(file: Path, error: Exception) -> CheckpointError:
    """safetensors does not say that a file was cut short, or where."""
    size = file.stat().st_size
    with file.open("rb") as stream, contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        length = int.from_bytes(stream.read(8), "little")
        if size < 8 or (size < 8 + length and length <= documents.MAX_BYTES and stream.peek(1)[:1] in b"{"):
            return CheckpointError(f"is truncated: it ends inside its header, after {size} bytes", file)
        header = json.loads(stream.read(min(length, documents.MAX_BYTES)))
        ends = [
            (8 + length + header[name]["data_offsets"][1], name) for name in header if name != "__metadata__"
        ]
        if lost := sorted(end for end in ends if end[0] > size):
            cause = f"is cut off: the file is truncated, with {size} of its {lost[-1][0]} bytes"
            return CheckpointError(cause, file, lost[0][1])
    return CheckpointError(f"is not a safetensors file: {in_a_line(error)}", file)


def numbered(stem: str, count: int, suffix: str) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(1, count + 1)]


def whole_set(name: str) -> list[str]:
    """All the files of a numbered set, given one of them."""
    match = _NUMBERED.fullmatch(name)
    return (match and numbered(match["stem"], int(match["count"]), match["suffix"])) or [name]


def only_set(names: Iterable[str], folder: Path) -> list[str]:
    """The one file, or the one numbered set, that `names` belong to."""
    sets = sorted({whole_set(name)[0] for name in names})
    if len(sets) > 1:
        raise CheckpointError(f"holds {some_of(sets)}, and no index says which is the model", folder)
    return whole_set(sets[0])


def read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file. Links may lead anywhere, as those in a hub cache do, but names may not."""
    index = Section.read(folder / INDEX)
    weight_map = index.child("weight_map")
    if index.file.exists() and not weight_map:
        raise index.refusal("weight_map", "must list the tensors")
    for tensor, name in weight_map.values.items():
        if not isinstance(name, str) or not name or not name.isprintable():
            raise weight_map.refusal(tensor, "must be a file's name")
        # Windows' rules take in both kinds of separator.
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:
            raise CheckpointError(
                f"is in {name}, which is outside the checkpoint's folder", index.file, tensor
            )
    return weight_map.values


def select(folder: Path, present: set[str]) -> tuple[list[str], dict[str, str]]:
    """The model's files among those `present`, and the index that chose them, if one did."""
    index = read_index(folder)
    listed = sorted(set(index.values()))
    # Saving a model as one file over a sharded one can leave the old index behind.
    if index and (SINGLE not in present or present.intersection(listed)):
        for tensor, name in index.items():
            if name not in present:
                raise CheckpointError(
                    f"is missing: {INDEX} puts it in this shard, which is absent", folder / name, tensor
                )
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
    pickles = sorted(name for name in present if name.endswith((".bin", ".pt", ".pth", ".ckpt")))
    return f", and fp4kit opens no pickles such as {pickles[0]}" if pickles else ""


def merge(headers: dict[str, Header], index: dict[str, str], folder: Path) -> dict[str, Stored]:
    """The tensors of all shards, in the order in which they lie."""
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
