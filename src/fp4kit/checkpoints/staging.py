"""Builds a checkpoint out of sight, and puts it in place only when it is whole.

Replacing one takes many renames, so a hidden folder records how far they have got:

    new/      the new checkpoint, while it is written
    old/      the old checkpoint's files, on their way out
    aside/    other files that are in the way, which are kept
    ready/    `new`, renamed once the way is clear

After a kill, the next write finishes the renames if `ready` exists, and otherwise undoes them.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from fp4kit.checkpoints import companions, documents, manifest
from fp4kit.checkpoints.errors import CheckpointError, some_of

PARTIAL = ".fp4kit-partial"

Move = tuple[Path, Path]


def resolved(path: Path) -> Path:
    """Where a write would land. `a/../b` is `b` even while `a` does not exist."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def reachable(path: Path) -> Path:
    """A path that leads to what was written to `path`: that one itself, if it does."""
    return path if path.exists() else resolved(path)


def holds(path: Path, files: Sequence[Path]) -> bool:
    """Whether any of the files is in the folder, or is a link into it."""
    target = resolved(path)
    folders = (folder for file in files for folder in (file.parent, file.resolve().parent))
    return target.is_dir() and any(map(target.samefile, folders))


def check_target(path: Path, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Called before the work as well, so that a refusal does not waste it."""
    if not (target := resolved(path)).is_dir():
        if os.path.lexists(target):
            raise CheckpointError("exists, and is not a folder", path)
        return
    if holds(path, sources):
        raise CheckpointError("holds the source, which is never written over; choose another folder", path)
    if not overwrite and set(os.listdir(target)) - {PARTIAL}:
        cause = (
            "exists and is not empty; pass overwrite=True, or --overwrite, to replace the checkpoint in it"
        )
        raise CheckpointError(cause, path)


@contextlib.contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder. Whatever stops the writing, `path` holds either what it held or all of that."""
    check_target(path, overwrite)
    target = resolved(path)
    # Renames need one file system, and a folder that exists may be a mount point.
    work = target / PARTIAL if target.is_dir() else target.with_name(f".{target.name[:200]}{PARTIAL}")
    work.mkdir(parents=True, exist_ok=True)
    if any(each.is_symlink() for each in (work, *work.iterdir())):
        raise CheckpointError("is or holds a link, so fp4kit did not make it; remove it", work)
    lock = filelock.FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise CheckpointError("is being written by another process", path) from error
    try:
        _settle(target, work)
        check_target(path, overwrite)
        (new := work / "new").mkdir()
        yield new
        for file in (*new.rglob("*"), new):
            _sync(file)
        check_target(path, overwrite)
        if target.is_dir():
            _replace(target, work)
        else:
            new.rename(target)
        _sync(target.parent)
    finally:
        try:
            _settle(target, work)
        finally:
            lock.release()
        shutil.rmtree(work, ignore_errors=True)


def _replace(target: Path, work: Path) -> None:
    """config.json leaves first and arrives last, so no mixture of old and new ever has one."""
    old, aside = _leaving(target, work / "new")
    with contextlib.ExitStack() as undo:

        def move(origin: Path, destination: Path) -> None:
            _move(origin, destination)
            undo.callback(destination.rename, origin)

        for name in sorted(old, key=lambda name: name != documents.CONFIG):
            move(target / name, work / "old" / name)
        for name in aside:
            move(target / name, work / "aside" / name)
        move(work / "new", work / "ready")
        _sync(work)
        for origin, destination in (arrivals := _arrivals(target, work)):
            move(origin, destination)
        undo.pop_all()
    _sync(target)
    for folder in {(target / name).parent for name in old} - {target}:
        with contextlib.suppress(OSError):
            os.removedirs(folder)
    if aside:
        message = (
            f"moved {some_of(aside)} to {arrivals[0][1]}, so that they do not mix with the new checkpoint"
        )
        warnings.warn(f"fp4kit: {message}", stacklevel=2)


def _leaving(target: Path, new: Path) -> tuple[set[str], list[str]]:
    """The files to delete, and others to set aside: those in the way, and those that a loader would read."""
    old = manifest.owned(target)
    clashing = {name for name in _names(new) if os.path.lexists(target / name)} - old
    old |= {name for name in clashing if manifest.digest(target / name) == manifest.digest(new / name)}
    for name in clashing - old:
        # A model card of the user's own stays.
        if name.endswith(".md"):
            (new / name).unlink()
            clashing.remove(name)
    # A tokenizer in a folder with no checkpoint yet was put there for this one.
    is_stale = documents.CONFIG in old or companions.find(new, companions.TOKENIZER)
    read = (*companions.ADAPTER, *((*companions.TOKENIZER, *companions.PROCESSOR) if is_stale else ()))
    return old, sorted({*clashing, *(name.as_posix() for name in companions.find(target, read))} - old)


def _arrivals(target: Path, work: Path) -> list[Move]:
    moves = _merging(work / "ready", target)
    if _names(aside := work / "aside"):
        free = (
            name for count in itertools.count(1) if not os.path.lexists(name := target / f"replaced-{count}")
        )
        moves.insert(0, (aside, next(free)))
    return moves


def _settle(target: Path, work: Path) -> None:
    """Finishes or undoes any renames that were begun, and then empties `work`. It needs no free space."""
    if (work / "ready").exists():
        moves = _arrivals(target, work)
    else:
        moves = _merging(work / "aside", target) + _merging(work / "old", target)
    for move in moves:
        _move(*move)
    # `old` goes before `ready`, or a kill in between would bring it back.
    for name in ("old", "aside", "new", "ready"):
        if (work / name).exists():
            shutil.rmtree(work / name)


def _names(folder: Path) -> list[str]:
    files = (file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir())
    return [file.relative_to(folder).as_posix() for file in files]


def _merging(origin: Path, target: Path) -> list[Move]:
    names = sorted(_names(origin), key=lambda name: name == documents.CONFIG)
    return [(origin / name, target / name) for name in names]


def _move(origin: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    origin.rename(destination)


def _sync(path: Path) -> None:
    """Without it, a power cut can keep a rename and lose the data. Windows cannot open a folder."""
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
