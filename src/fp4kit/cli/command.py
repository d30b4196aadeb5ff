"""What every command shares: options whose value may be left out, and errors as one plain line."""

from __future__ import annotations

from typing import Any

import torch
import typer
from rich.console import Console
from typer.core import TyperCommand

from fp4kit.bench.report import printable

STANDARD_OUTPUT = "-"
# Typer has no optional values, so these are filled in before it parses.
BARE_OPTIONS = {"--json": STANDARD_OUTPUT, "--plot": "fp4kit-bench.png"}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        completed = []
        for arg, following in zip(args, [*args[1:], "--"], strict=False):
            is_bare = arg in BARE_OPTIONS and following.startswith("-") and following != STANDARD_OUTPUT
            completed.append(f"{arg}={BARE_OPTIONS[arg]}" if is_bare else arg)
        return super().parse_args(ctx, completed)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            Console(stderr=True, soft_wrap=True).print(printable(f"Error: {error}"))
            raise typer.Exit(2) from error
