"""Puts text on the terminal as text, whatever file or model it came from."""

from __future__ import annotations

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fp4kit.checkpoints.errors import escaped


def printable(text: str) -> Text:
    """Text from outside, with no markup or escape sequence left active."""
    return Text(escaped(text))


def note(text: str) -> None:
    """A line on standard error, which leaves the result alone on standard output."""
    Console(stderr=True, soft_wrap=True, highlight=False).print(printable(text))


def plain_table(headings: tuple[str, ...], rows: list[Any]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table
