"""Reads and writes the tuning file, where `fp4kit tune` keeps the fastest configs. See docs/tuning.md."""

from __future__ import annotations

import functools
import json
import os
import re
import reprlib
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from fp4kit.core import environment, files
from fp4kit.core.environment import warn_once
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.fragment.config import Config, MmaConfig
from fp4kit.kernels.problem import DeviceInfo, GemmProblem

VERSION = 1
MAX_BYTES = 16 << 20
LOCK_SECONDS = 60
MAX_MICROSECONDS = 1e12
_M_IN_NAME = re.compile(r" ([0-9]{1,10}),")

# A section has an entry for each problem. The file has a section for each GPU and set of versions.
Section = dict[str, dict[str, Any]]
Sections = dict[str, Section]


class DamagedError(ValueError):
    """The file is not a tuning file of any version."""


def path() -> Path:
    if folder := os.environ.get("FP4KIT_CACHE_DIR"):
        return Path(os.path.expanduser(folder), "tuning.json")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fp4kit", "tuning.json")


def section_name(gpu: DeviceInfo) -> str:
    """Returns a section's key. The SM count tells a MIG slice from the whole GPU."""
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions().items())
    return f"{gpu.name}, {gpu.num_sms} multiprocessors, {versions}"


def entry_name(problem: GemmProblem) -> str:
    dtype = "float8_e4m3fn" if problem.is_w4a8 else str(problem.operand_dtype).removeprefix("torch.")
    return f"{problem.format} {dtype} {problem.m},{problem.n},{problem.k}"


def serialize_config(config: Config) -> dict[str, Any]:
    """Returns a config under the keys of version 1 of the file. The entry's name says if it is for FP8."""
    sides = {"block_m": config.tile.block_m, "block_n": config.tile.block_n}
    if isinstance(config, MmaConfig):
        tile = config.tile
        return {
            "kernel": "warp",
            "tile": {
                **sides,
                "warps": tile.warps,
                "slices": tile.warps_k,
                "stages": tile.stages,
                "resident": tile.ctas_per_sm,
            },
            "splits": config.split_k,
            "room": config.max_ctas_per_sm,
        }
    return {
        "kernel": "pipeline",
        "tile": {**sides, "chunks": config.tile.chunks, "resident": config.tile.ctas_per_sm},
        "blocks": config.num_ctas,
        "shared_memory": config.shared_memory,
        "shared_tiles": config.split_tiles,
        "cluster": config.cluster_size,
    }


def read(file: Path) -> Sections:
    """Returns the file's sections. A missing file has none."""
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
    """Adds entries to what the file holds by now. If it was damaged, returns where it was moved to."""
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


@functools.cache
def entries(gpu: DeviceInfo) -> Section:
    """Returns the entries for this GPU and these versions. The file is read once per process."""
    try:
        return read(path()).get(section_name(gpu), {})
    except (ValueError, OSError) as error:
        warn_once(f"ignoring the tuning file: {error}")
        return {}


@functools.cache
def tuned_sizes(gpu: DeviceInfo) -> frozenset[int]:
    """Returns each M that has an entry."""
    return frozenset(int(match[1]) for name in entries(gpu) if (match := _M_IN_NAME.search(name)))


def tuned_time(problem: GemmProblem, gpu: DeviceInfo) -> float | None:
    """Returns the microseconds that the problem's tuned config took."""
    time = entries(gpu).get(entry_name(problem), {}).get("microseconds")
    return time if isinstance(time, (int, float)) and 0 < time < MAX_MICROSECONDS else None


def tuned_config(problem: GemmProblem, gpu: DeviceInfo) -> Config | None:
    """Returns the problem's tuned config. The file only picks among legal configs, so it cannot fault."""
    name = entry_name(problem)
    if (entry := entries(gpu).get(name)) is None:
        return None
    for config in heuristics.tunable_configs(problem, gpu):
        if serialize_config(config) == entry.get("settings"):
            return config
    warn_once(f"ignoring the entry {name!r} of the tuning file {path()}: no kernel has that config")
    return None
