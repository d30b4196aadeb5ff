"""The commands' progress bars."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

REDRAW_SECONDS = 0.1


def progress_bar() -> Progress:
    """It redraws only when told to, since another thread would disturb the timings."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), auto_refresh=False)


@contextlib.contextmanager
def counting(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields the call that marks one step done, and may correct the total. A failure erases the bar."""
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
