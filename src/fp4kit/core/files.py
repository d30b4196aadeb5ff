"""Atomic file writes that never overwrite unless asked."""

from __future__ import annotations

import os
import uuid
from pathlib import Path


def check_writable(path: Path, overwrite: bool) -> None:
    """Raises if `path` cannot be written. Callers also check before long work, so that none is wasted."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists; pass --overwrite to replace it")
    if not path.parent.is_dir():
        raise ValueError(f"the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"the folder {path.parent} is not writable")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not an ordinary file")


def write(path: Path, content: bytes, overwrite: bool) -> None:
    partial = path.with_name(f".fp4kit-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        check_writable(path, overwrite)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
