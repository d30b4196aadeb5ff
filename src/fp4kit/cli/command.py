"""What every command shares: options whose value may be left out, and errors and warnings as plain lines."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import typer
from typer.core import TyperCommand

from fp4kit.cli.terminal import note

STANDARD_OUTPUT = "-"
# Typer has no optional values, so these are filled in before it parses.
BARE_OPTIONS = {"--json": STANDARD_OUTPUT, "--plot": "fp4kit-{command}.png"}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for each in self.params if not getattr(each, "is_flag", False) for name in each.opts}
        completed = []
        for arg, following in zip(args, [*args[1:], "--"], strict=False):
            is_last = following.startswith("-") and following != STANDARD_OUTPUT
            is_bare = arg in BARE_OPTIONS and arg in valued and is_last
            completed.append(f"{arg}={BARE_OPTIONS[arg].format(command=self.name)}" if is_bare else arg)
        return super().parse_args(ctx, completed)

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: _say(
                    "Warning", str(message).removeprefix("fp4kit: ")
                )
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError) as error:
            _say("Error", str(error))
            raise typer.Exit(2) from error


def _say(kind: str, text: str) -> None:
    note(f"{kind}: {text}".replace("\n", " "))
