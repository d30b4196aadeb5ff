"""The file in which `fp4kit tune` keeps its winners. docs/tuning.md has the format."""

from __future__ import annotations

import dataclasses
import json
import os
import reprlib
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from fp4kit.core import environment, files
from fp4kit.kernels.fragment.settings import Problem, Settings, WarpSettings
from fp4kit.kernels.problem import DeviceInfo

VERSION = 1
MAX_BYTES = 16 << 20
LOCK_SECONDS = 60

# Settings by problem, and those by card and versions.
Section = dict[str, dict[str, Any]]
Sections = dict[str, Section]


class DamagedError(ValueError):
    """The file is not a tuning file of any version."""


def path() -> Path:
    if folder := os.environ.get("FP4KIT_CACHE_DIR"):
        return Path(os.path.expanduser(folder), "tuning.json")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fp4kit", "tuning.json")


def section_name(gpu: DeviceInfo) -> str:
    """The multiprocessors tell a slice of a card from the whole."""
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    return f"{gpu.name}, {gpu.num_sms} multiprocessors, {versions}"


def entry_name(problem: Problem) -> str:
    format, dtype, m, n, k = problem
    return f"{format} {str(dtype).removeprefix('torch.')} {m},{n},{k}"


def record(settings: Settings) -> dict[str, Any]:
    kernel = "warp" if isinstance(settings, WarpSettings) else "pipeline"
    fields = dataclasses.asdict(settings)
    # Only the plain tiles are tuned.
    fields["tile"] = {
        name: value
        for name, value in fields["tile"].items()
        if name not in ("layout", "rounds_x", "corrects")
    }
    return {"kernel": kernel, **fields}


def read(file: Path) -> Sections:
    """A missing file is an empty one."""
    if not file.exists():
        return {}
    if not file.is_file():
        raise ValueError(f"{file} is not an ordinary file")
    if (size := file.stat().st_size) > MAX_BYTES:
        raise DamagedError(f"{file} has {size} bytes, and a tuning file has at most {MAX_BYTES}")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is not JSON ({error})") from error

    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise DamagedError(f"{file} has no version that is a whole number, but {reprlib.repr(version)}")
    if version > VERSION:
        raise ValueError(f"{file} has version {version}, and this fp4kit reads up to {VERSION}")
    if not _is_table(content.get("cards"), depth=3):
        raise DamagedError(f'{file} has no "cards" with settings by problem')
    sections: Sections = content["cards"]
    return sections


def _is_table(value: object, depth: int) -> bool:
    return isinstance(value, dict) and (
        depth == 1 or all(_is_table(each, depth - 1) for each in value.values())
    )


def update(file: Path, section: str, entries: Section) -> Path | None:
    """Adds the entries to whatever the file holds by now. If it was damaged, returns where that went."""
    file, set_aside = file.resolve(), None
    file.parent.mkdir(parents=True, exist_ok=True)
    # Readers need no lock, since the file is replaced whole.
    with FileLock(f"{file}.lock", timeout=LOCK_SECONDS):
        try:
            sections = read(file)
        except DamagedError:
            sections, set_aside = {}, file.rename(f"{file}.damaged-{uuid.uuid4().hex[:8]}")
        sections[section] = sections.get(section, {}) | entries
        content = json.dumps({"version": VERSION, "cards": sections}, indent=1).encode() + b"\n"
        if len(content) > MAX_BYTES:
            raise ValueError(f"{file} would grow past {MAX_BYTES} bytes; move it away to start a new one")
        files.write(file, content, overwrite=True)
    return set_aside
