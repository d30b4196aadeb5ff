"""What every command shares: options whose value may be left out, and errors and warnings as plain lines."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import typer
from typer.core import TyperCommand, TyperGroup

from fp4kit.checkpoints.errors import in_a_line
from fp4kit.cli.terminal import note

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
        with _usage_errors_in_a_line():
            return super().parse_args(ctx, completed)

    def invoke(self, ctx: Any) -> Any:
        # A shell leaves the tilde in `--json=~/file`, and in quotes.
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
        # A panic in a library written in Rust is no `Exception`.
        except BaseException as error:
            if os.environ.get(TRACEBACK):
                raise
            _say("Error", _cause_of(error))
            raise typer.Exit(2) from error


class Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage_errors_in_a_line() if args else contextlib.nullcontext():
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with _usage_errors_in_a_line():
            return super().resolve_command(ctx, args)


@contextlib.contextmanager
def _usage_errors_in_a_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Typer's own copy of click has no public name for this class.
        if not hasattr(error, "format_message"):
            raise
        _say("Error", error.format_message())
        raise typer.Exit(2) from error


def _cause_of(error: BaseException) -> str:
    # On the CPU, torch reports it as a plain RuntimeError.
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return "the host is out of memory" + (f": {in_a_line(error)}" if str(error) else "")
    if isinstance(error, (ValueError, OSError, ImportError, torch.OutOfMemoryError)):
        return str(error)
    return f"{type(error).__name__}: {in_a_line(error)} ({TRACEBACK}=1 shows where)"


def _say(kind: str, text: str) -> None:
    note(f"{kind}: {text}".replace("\n", " "))
