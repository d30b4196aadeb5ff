"""Checks on the files that a command is to write, made before its work."""

from __future__ import annotations

from pathlib import Path

from fp4kit.core import environment, files

CHART_TYPES = ("png", "svg", "pdf")


def chart_type(plot: Path) -> str:
    return plot.suffix[1:].lower()


def check(json_file: Path | None, plot: Path | None, overwrite: bool) -> None:
    paths = [path for path in (json_file, plot) if path is not None]
    for path in paths:
        files.check_writable(path, overwrite)
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--json and --plot both name {plot}")
    if plot is not None and chart_type(plot) not in CHART_TYPES:
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, got {plot}")
    if plot is not None:
        environment.require("matplotlib", "plot", "--plot")
