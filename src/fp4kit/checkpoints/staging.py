"""Builds a checkpoint out of sight, and puts it in place only when it is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from fp4kit.checkpoints import companions, documents, shards
from fp4kit.checkpoints.dialects import modelopt
from fp4kit.checkpoints.errors import CheckpointError

PARTIAL = ".fp4kit-partial"
# An older checkpoint's files, which a loader would take for part of the new one.
_STALE = (
    *(documents.CONFIG, modelopt.OWN_CONFIG, companions.GENERATION_CONFIG),
    *(shards.SINGLE, shards.INDEX, "model-?????-of-?????.safetensors"),
)


def check_target(path: Path, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Called before the work as well, so that a refusal does not waste it."""
    if not path.is_dir():
        if os.path.lexists(path):
            raise CheckpointError("exists, and is not a folder", path)
        return
    if any(path.samefile(folder) for file in sources for folder in (file.parent, file.resolve().parent)):
        raise CheckpointError("holds the source, which is never written over; choose another folder", path)
    if not overwrite and set(os.listdir(path)) - {PARTIAL}:
        cause = (
            "exists and is not empty; pass overwrite=True, or --overwrite, to replace the checkpoint in it"
        )
        raise CheckpointError(cause, path)


@contextlib.contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder. Whatever stops the writing, `path` holds either what it held or all of that."""
    check_target(path, overwrite)
    path = path.absolute()
    # Renames need one file system, and a folder that exists may be a mount point.
    work = path / PARTIAL if path.is_dir() else path.with_name(f".{path.name[:200]}{PARTIAL}")
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise CheckpointError("is being written by another process", path) from error
    new, old = work / "new", work / "old"
    try:
        for folder in (new, old):
            # A run that was killed leaves these behind.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        yield new
        for file in (*new.rglob("*"), new):
            _sync(file)
        check_target(path, overwrite)
        if path.is_dir():
            _exchange(path, new, old)
        else:
            new.rename(path)
        _sync(path.parent)
    finally:
        for folder in (new, old):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        shutil.rmtree(work, ignore_errors=True)


def _exchange(path: Path, new: Path, old: Path) -> None:
    """Other files in `path` stay. config.json leaves first and arrives last, so no mixture ever has one."""
    arriving = sorted(os.listdir(new), key=lambda name: name == documents.CONFIG)
    stale = (*_STALE, *(companions.TOKENIZER if companions.find(new, companions.TOKENIZER) else ()))
    names = {*arriving, *(name.parts[0] for name in companions.find(path, stale))}
    leaving = sorted(
        (name for name in names if os.path.lexists(path / name)), key=lambda name: name != documents.CONFIG
    )
    moves = [(path / name, old / name) for name in leaving] + [(new / name, path / name) for name in arriving]
    with contextlib.ExitStack() as undoing:
        for origin, target in moves:
            origin.rename(target)
            undoing.callback(target.rename, origin)
        undoing.pop_all()
    _sync(path)


def _sync(path: Path) -> None:
    """Without it, a power cut can keep a rename and lose the data. Windows cannot open a folder."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
