"""transformers' complaints about a checkpoint, which quote its files."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import transformers

from fp4kit.checkpoints.errors import CheckpointError, escaped, in_a_line


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Logs them afterwards, with no escape sequence left active. After an error they are dropped."""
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
    """A wrong value in a config fails deep inside transformers, as any kind of exception."""
    try:
        with held():
            yield
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        cause = f"transformers {transformers.__version__} cannot {what}: {in_a_line(error)}"
        raise CheckpointError(cause, file) from error
