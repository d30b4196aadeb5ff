"""Looks a product up in the tuning file, which is read once for a process."""

from __future__ import annotations

import functools

from fp4kit.core.environment import warn_once
from fp4kit.dispatch import tuning_file
from fp4kit.kernels.fragment import heuristic
from fp4kit.kernels.fragment.settings import Problem, Settings
from fp4kit.kernels.problem import DeviceInfo


@functools.cache
def entries(gpu: DeviceInfo) -> tuning_file.Section:
    try:
        return tuning_file.read(tuning_file.path()).get(tuning_file.section_name(gpu), {})
    except (ValueError, OSError) as error:
        warn_once(f"ignoring the tuning file: {error}")
        return {}


def settings_for(problem: Problem, gpu: DeviceInfo) -> Settings | None:
    """The file only picks among the settings that suit the problem, so it cannot make a launch fault."""
    name = tuning_file.entry_name(problem)
    if (entry := entries(gpu).get(name)) is None:
        return None
    for settings in heuristic.estimates(heuristic.tiles_for(gpu), problem, gpu):
        if tuning_file.record(settings) == entry.get("settings"):
            return settings
    warn_once(
        f"ignoring the entry {name!r} of the tuning file {tuning_file.path()}: no kernel has those settings"
    )
    return None
