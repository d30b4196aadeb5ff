"""Reads and writes a checkpoint's JSON files. A wrong value is reported with its file and key."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp4kit.checkpoints.errors import CheckpointError, one_line

CONFIG_FILE = "config.json"
# The same limit as safetensors has for its header.
MAX_JSON_BYTES = 100_000_000
LFS_SIGNATURE = b"version https://git-lfs"
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "a whole number", bool: "true or false"}


def check_content(file: Path) -> None:
    """Raises unless `file` is a real file: a broken link or a Git LFS pointer is named as such."""
    if not file.is_file():
        is_broken = file.is_symlink() and not file.exists()
        state = "is not an ordinary file" if file.exists() else "does not exist"
        raise CheckpointError("is a link to a file that does not exist" if is_broken else state, file)
    with file.open("rb") as stream:
        if stream.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
            raise CheckpointError("is a Git LFS pointer, not the file itself; run `git lfs pull`", file)


@dataclass(frozen=True)
class Section:
    """A JSON object that knows its file and its path in that file. A null counts as absent."""

    values: dict[str, Any]
    file: Path
    path: str = ""

    @classmethod
    def read(cls, file: Path) -> Section:
        """Reads a JSON file. A file that does not exist gives an empty section."""
        if not file.exists() and not file.is_symlink():
            return cls({}, file)
        check_content(file)
        if (size := file.stat().st_size) > MAX_JSON_BYTES:
            raise CheckpointError(
                f"has {size} bytes, and a JSON file may have at most {MAX_JSON_BYTES}", file
            )
        return cls.parse(file.read_bytes(), file)

    @classmethod
    def parse(cls, text: str | bytes, file: Path, path: str = "") -> Section:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"is not valid JSON: {one_line(error)}", file, path or None) from error
        if not isinstance(values, dict):
            raise CheckpointError(f"must hold a JSON object, got {reprlib.repr(values)}", file, path or None)
        return cls(values, file, path)

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self.invalid(key, f"must be {_KINDS[kind]}")
        return value

    def one_of(self, key: str, known: Collection[Any], default: Any = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if isinstance(value, (dict, list)) or value not in known:
            raise self.invalid(key, f"must be {' or '.join(json.dumps(each) for each in known)}")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.values.get(key) or []
        value = [value] if isinstance(value, str) else value
        if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise self.invalid(key, "must be a list of strings")
        return value

    def child(self, key: str) -> Section:
        return Section(self.get(key, dict, {}), self.file, self._path_to(key))

    def children(self, key: str) -> dict[str, Section]:
        """Returns the objects inside the object or list at `key`, by name or index."""
        value = self.values.get(key)
        members = {str(i): each for i, each in enumerate(value)} if isinstance(value, list) else None
        parent = self.child(key) if members is None else Section(members, self.file, self._path_to(key))
        return {name: parent.child(name) for name in parent.values}

    def invalid(self, key: str, rule: str) -> CheckpointError:
        """Returns the error for a value that breaks `rule`."""
        got = json.dumps(self.values.get(key))
        got = got if len(got) <= 80 else f"{got[:80]}..."
        return CheckpointError(f"{self._path_to(key)} {rule}, got {got}", self.file)

    def _path_to(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key


def write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
