"""Reads safetensors headers into `Stored` records, whose data is read on demand."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fp4kit.checkpoints.config import MAX_JSON_BYTES, Section, check_content
from fp4kit.checkpoints.errors import CheckpointError, one_line

# A large model has hundreds of shards, and a process may have as few as 256 files open.
OPEN_FILES = 16

# A file's size and the time of its last change.
Stamp = tuple[int, int]


@dataclass(frozen=True)
class Stored:
    """A tensor as its file's header describes it, with a function that reads it."""

    name: str
    file: Path
    # safetensors' name for it: "BF16", "U8", "F8_E4M3".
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

    def viewed_as(
        self, shape: Sequence[int], convert: Callable[[Tensor], Tensor], dtype: str | None = None
    ) -> Stored:
        """Returns this tensor with `convert` applied on reading. Errors still name the original."""
        return Stored.listed(self.name, self.file, dtype or self.dtype, shape, lambda: convert(self.read()))

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.file, self.name)

    def expect_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise self.error(f"must have dtype {' or '.join(dtypes)}, got {self.dtype}")


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: Section


class Reader:
    """Reads one checkpoint's safetensors files, and keeps the most recently used ones open."""

    def __init__(self) -> None:
        self._opened = functools.lru_cache(OPEN_FILES)(_open)

    def header(self, file: Path) -> Header:
        check_content(file)
        opened = functools.partial(self._opened, file, stamp_of(file))

        def read(name: str) -> Tensor:
            try:
                return opened().get_tensor(name)
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"cannot be read: {one_line(error)}", file, name) from error

        try:
            handle = opened()
        except (SafetensorError, OSError) as error:
            raise _diagnose(file, error) from error
        slices = {name: handle.get_slice(name) for name in handle.offset_keys()}
        tensors = {
            name: Stored.listed(name, file, each.get_dtype(), each.get_shape(), functools.partial(read, name))
            for name, each in slices.items()
        }
        return Header(tensors, Section(handle.metadata() or {}, file))


def stamp_of(file: Path) -> Stamp:
    facts = file.stat()
    return facts.st_size, facts.st_mtime_ns


def check_unchanged(file: Path, stamp: Stamp) -> None:
    """Raises if a file that is being reopened has changed since its header was checked."""
    if stamp_of(file) != stamp:
        raise CheckpointError("changed while the checkpoint was being read", file)


def _open(file: Path, stamp: Stamp) -> Any:
    check_unchanged(file, stamp)
    # Mapped pages would count as this process's memory, and would change with the file.
    return safe_open(file, "pt", backend="pread")


def _diagnose(file: Path, error: Exception) -> CheckpointError:
    """Explains why a file did not open. safetensors itself does not say that a file is truncated."""
    size = file.stat().st_size
    with file.open("rb") as stream, contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        length = int.from_bytes(stream.read(8), "little")
        if size < 8 or (size < 8 + length and length <= MAX_JSON_BYTES and stream.peek(1)[:1] in b"{"):
            return CheckpointError(f"is truncated: it ends inside its header, after {size} bytes", file)
        header = json.loads(stream.read(min(length, MAX_JSON_BYTES)))
        ends = [
            (8 + length + header[name]["data_offsets"][1], name) for name in header if name != "__metadata__"
        ]
        if lost := sorted(end for end in ends if end[0] > size):
            cause = f"is cut off: the file is truncated, with {size} of its {lost[-1][0]} bytes"
            return CheckpointError(cause, file, lost[0][1])
    return CheckpointError(f"is not a safetensors file: {one_line(error)}", file)
