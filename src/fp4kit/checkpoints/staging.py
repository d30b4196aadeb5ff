"""Writes a checkpoint atomically: builds it in a hidden folder, and moves it into place when complete.

Replacing a checkpoint takes many renames, so the hidden folder records their progress:

    new/      the new checkpoint, while it is written
    scratch/  the writer's temporary files
    resume/   what an unfinished write has computed, which stays until a write succeeds
    old/      the old checkpoint's files, on their way out
    aside/    other files that are in the way, which are kept
    ready/    `new`, renamed once the way is clear

After a kill, the next write finishes the renames if `ready` exists, and otherwise undoes them.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from fp4kit.checkpoints import aux_files, shards
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.errors import CheckpointError, abbreviate
from fp4kit.checkpoints.headers import Reader

PARTIAL, SCRATCH, RESUME = ".fp4kit-partial", "scratch", "resume"

Move = tuple[Path, Path]


def resolved(path: Path) -> Path:
    """Returns where a write to `path` would land. `a/../b` is `b` even while `a` does not exist."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def reachable(path: Path) -> Path:
    """Returns a path that leads to what was written to `path`: `path` itself if it does."""
    return path if path.exists() else resolved(path)


def holds(path: Path, files: Sequence[Path]) -> bool:
    """Returns whether any of the files is in the folder, or is a link into it."""
    target = resolved(path)
    folders = (folder for file in files for folder in (file.parent, file.resolve().parent))
    return target.is_dir() and any(map(target.samefile, folders))


def check_target(path: Path, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Raises if a checkpoint may not be written to `path`. Call it before long work too, to fail early."""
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
    """Yields an empty folder to write into, and then moves its files to `path`.

    However the writing ends, `path` holds either its old checkpoint or the whole new one.
    """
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
        _recover(target, work)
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
        shutil.rmtree(work / RESUME, ignore_errors=True)
    finally:
        try:
            _recover(target, work)
        finally:
            lock.release()
        if not _files_in(work / RESUME):
            shutil.rmtree(work, ignore_errors=True)


def _replace(target: Path, work: Path) -> None:
    """Swaps in the new files. config.json leaves first and arrives last, so a mixture never has one."""
    old, aside = _files_to_remove(target, work / "new")
    with contextlib.ExitStack() as undo:

        def move(origin: Path, destination: Path) -> None:
            _move(origin, destination)
            undo.callback(destination.rename, origin)

        for name in sorted(old, key=lambda name: name != CONFIG_FILE):
            move(target / name, work / "old" / name)
        for name in aside:
            move(target / name, work / "aside" / name)
        move(work / "new", work / "ready")
        _sync(work)
        for origin, destination in (arrivals := _moves_into_place(target, work)):
            move(origin, destination)
        undo.pop_all()
    _sync(target)
    for folder in {(target / name).parent for name in old} - {target}:
        with contextlib.suppress(OSError):
            os.removedirs(folder)
    if aside:
        message = (
            f"moved {abbreviate(aside)} to {arrivals[0][1]}, so that they do not mix with the new checkpoint"
        )
        warnings.warn(f"fp4kit: {message}", stacklevel=2)


def _files_to_remove(target: Path, new: Path) -> tuple[set[str], list[str]]:
    """Returns the files to delete, and those to set aside because they clash or a loader would read them."""
    old = owned_files(target)
    clashing = {name for name in _files_in(new) if os.path.lexists(target / name)} - old
    old |= {name for name in clashing if _sha256(target / name) == _sha256(new / name)}
    for name in clashing - old:
        # The user's own model card is kept.
        if name.endswith(".md"):
            (new / name).unlink()
            clashing.remove(name)
    # A tokenizer in a folder with no checkpoint yet was put there for this one.
    is_stale = CONFIG_FILE in old or aux_files.find(new, aux_files.TOKENIZER)
    read = (*aux_files.ADAPTER, *((*aux_files.TOKENIZER, *aux_files.PROCESSOR) if is_stale else ()))
    return old, sorted({*clashing, *(name.as_posix() for name in aux_files.find(target, read))} - old)


def _moves_into_place(target: Path, work: Path) -> list[Move]:
    moves = _merge_moves(work / "ready", target)
    if _files_in(aside := work / "aside"):
        free = (
            name for count in itertools.count(1) if not os.path.lexists(name := target / f"replaced-{count}")
        )
        moves.insert(0, (aside, next(free)))
    return moves


def _recover(target: Path, work: Path) -> None:
    """Finishes or undoes an interrupted replacement, and then empties `work`. It needs no free space."""
    if (work / "ready").exists():
        moves = _moves_into_place(target, work)
    else:
        moves = _merge_moves(work / "aside", target) + _merge_moves(work / "old", target)
    for move in moves:
        _move(*move)
    # `old` goes before `ready`, or a kill in between would bring it back.
    for name in (SCRATCH, "old", "aside", "new", "ready"):
        if (work / name).exists():
            shutil.rmtree(work / name)


def _files_in(folder: Path) -> list[str]:
    files = (file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir())
    return [file.relative_to(folder).as_posix() for file in files]


def _merge_moves(origin: Path, target: Path) -> list[Move]:
    names = sorted(_files_in(origin), key=lambda name: name == CONFIG_FILE)
    return [(origin / name, target / name) for name in names]


def _move(origin: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    origin.rename(destination)


def _sync(path: Path) -> None:
    """Flushes a file or folder, or a power cut could keep a rename and lose the data."""
    # Windows cannot open a folder.
    if os.name == "posix" or path.is_file():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


# --- The manifest: which files belong to the checkpoint, so that overwriting it deletes no others


# A key in the first safetensors file's metadata. It maps each auxiliary file's name to its SHA-256.
MANIFEST_KEY = "fp4kit_files"
_SHARDS = (shards.SINGLE, "model-?????-of-?????.safetensors", *shards.OF_DIFFUSERS)
_ALWAYS_OWNED = (*_SHARDS, shards.INDEX, CONFIG_FILE, aux_files.MODELOPT_CONFIG, aux_files.GENERATION_CONFIG)


def _sha256(file: Path) -> str | None:
    if not file.is_file():
        return None
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 20):
            total.update(piece)
    return total.hexdigest()


def manifest_metadata(folder: Path) -> dict[str, str]:
    """Returns the manifest of the auxiliary files in a new checkpoint's folder."""
    names = sorted(aux_files.files_below(folder))
    return {MANIFEST_KEY: json.dumps({name: _sha256(folder / name) for name in names})}


def owned_files(folder: Path) -> set[str]:
    """Returns the folder's weights and configs, and the auxiliary files still as fp4kit wrote them."""
    listed: dict[str, object] = {}
    for name in aux_files.find(folder, (shards.SINGLE, "model-00001-of-?????.safetensors")):
        with contextlib.suppress(CheckpointError):
            text = Reader().header(folder / name).metadata.get(MANIFEST_KEY, str, "{}")
            listed |= Section.parse(text, folder / name).values

    def is_unchanged(name: str) -> bool:
        # The list comes from a file, and may name anything.
        file = folder / name
        is_inside = name.isprintable() and folder in file.parents and file.parent.resolve() == file.parent
        return is_inside and file.is_file() and _sha256(file) == listed[name]

    return {*map(str, aux_files.find(folder, _ALWAYS_OWNED)), *filter(is_unchanged, listed)}
