"""What every command shares: safe terminal output, progress bars, and one-line errors and warnings."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import typer
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text
from typer.core import TyperCommand, TyperGroup

from fp4kit.checkpoints.errors import escaped, one_line

# --- Terminal output


def printable(text: str) -> Text:
    """Returns text from a file or a model as plain text, with no markup or escape sequence active."""
    return Text(escaped(text))


def note(text: str) -> None:
    """Prints a line on standard error, so that standard output holds only the result."""
    Console(stderr=True, soft_wrap=True, highlight=False).print(printable(text))


def plain_table(headings: tuple[str, ...], rows: list[Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


# --- Progress bars


REDRAW_SECONDS = 0.1


def progress_bar() -> Progress:
    """Returns a progress bar that redraws only when told to, since a redraw thread would disturb timings."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # One step of calibration can take minutes, so the estimate covers all the steps so far.
    return Progress(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=Console(stderr=True),
        auto_refresh=False,
        speed_estimate_period=math.inf,
    )


@contextlib.contextmanager
def counting(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Shows a progress bar, and yields a function that marks a step done and may correct the total."""
    progress = progress_bar()
    task = progress.add_task(description, total=total)
    drawn = 0.0

    def advance(corrected: int | None = None) -> None:
        nonlocal drawn, total
        total = corrected or total
        progress.update(task, total=total, advance=1)
        if time.monotonic() - drawn > REDRAW_SECONDS:
            progress.refresh()
            drawn = time.monotonic()

    progress.start()
    try:
        yield advance
    except BaseException:
        progress.live.transient = True
        progress.live.stop()
        raise
    progress.update(task, completed=total)
    progress.stop()


# --- Argument parsing, errors and warnings


STANDARD_OUTPUT = "-"
# Typer has no optional values, so these are filled in before it parses.
BARE_OPTIONS = {"--json": STANDARD_OUTPUT, "--plot": "fp4kit-{command}.png"}
PATHS = ("out", "calibration", "text", "weights", "json", "plot")
TRACEBACK = "FP4KIT_TRACEBACK"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for each in self.params if not getattr(each, "is_flag", False) for name in each.opts}
        completed = []
        for arg, following in zip(args, [*args[1:], "--"], strict=False):
            is_last = following.startswith("-") and following != STANDARD_OUTPUT
            is_bare = arg in BARE_OPTIONS and arg in valued and is_last
            completed.append(f"{arg}={BARE_OPTIONS[arg].format(command=self.name)}" if is_bare else arg)
        with _one_line_usage_errors():
            return super().parse_args(ctx, completed)

    def invoke(self, ctx: Any) -> Any:
        # A shell does not expand the tilde in `--json=~/file`, or in quotes.
        for name in PATHS:
            if isinstance(value := ctx.params.get(name), (str, Path)):
                ctx.params[name] = type(value)(os.path.expanduser(value))
        say_once = functools.cache(_say)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: say_once(
                    "Warning", str(message).removeprefix("fp4kit: ")
                )
                return super().invoke(ctx)
        except (BrokenPipeError, KeyboardInterrupt, SystemExit, typer.Exit, typer.Abort):
            raise
        # A panic in a Rust library is not an `Exception`.
        except BaseException as error:
            if os.environ.get(TRACEBACK):
                raise
            _say("Error", _cause_of(error))
            raise typer.Exit(2) from error


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _one_line_usage_errors() if args else contextlib.nullcontext():
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with _one_line_usage_errors():
            return super().resolve_command(ctx, args)


@contextlib.contextmanager
def _one_line_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Typer's own copy of click has no public name for this class.
        if not hasattr(error, "format_message"):
            raise
        _say("Error", error.format_message())
        raise typer.Exit(2) from error


def _cause_of(error: BaseException) -> str:
    # torch reports a failed CPU allocation as a plain RuntimeError.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "the host is out of memory" + (f": {one_line(error)}" if str(error) else "")
    if isinstance(error, (ValueError, OSError, ImportError, torch.OutOfMemoryError)):
        return str(error)
    return f"{type(error).__name__}: {one_line(error)} ({TRACEBACK}=1 shows where)"


def _say(kind: str, text: str) -> None:
    note(f"{kind}: {text}".replace("\n", " "))
