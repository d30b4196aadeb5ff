"""Makes transformers' log messages and errors safe to print, since they quote a checkpoint's files."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import transformers

from fp4kit.checkpoints.errors import CheckpointError, escaped, one_line


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds back transformers' log messages, and logs them escaped afterwards. An error drops them."""
    logger = transformers.logging.get_logger("transformers")
    records: dict[logging.LogRecord, None] = {}

    def hold(record: logging.LogRecord) -> bool:
        record.msg, record.args = escaped(record.getMessage()), ()
        records[record] = None
        return False

    with contextlib.ExitStack() as undo:
        for handler in (handlers := list(logger.handlers)):
            handler.addFilter(hold)
            undo.callback(handler.removeFilter, hold)
        yield
    for record in records:
        for handler in handlers:
            handler.handle(record)


@contextlib.contextmanager
def blaming(file: Path, what: str) -> Iterator[None]:
    """Turns any exception into a `CheckpointError` about `file`. A bad config can raise any kind."""
    try:
        with deferred():
            yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = f"transformers {transformers.__version__} cannot {what}: {one_line(error)}"
        raise CheckpointError(cause, file) from error
