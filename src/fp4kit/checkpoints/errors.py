"""`CheckpointError`."""

from __future__ import annotations

import os


class CheckpointError(ValueError):
    """A checkpoint cannot be read or written. The message, `.file` and `.tensor` say where."""

    def __init__(
        self, cause: str, file: str | os.PathLike[str] | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(cause, file, tensor)
        self.cause, self.file, self.tensor = cause, file, tensor

    def __str__(self) -> str:
        place = "" if self.file is None else f"{self.file}: "
        return place + ("" if self.tensor is None else f"{self.tensor} ") + self.cause


def in_a_line(error: BaseException, limit: int = 300) -> str:
    """Another library's complaint, which may run to paragraphs."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def some_of(names: list[str], shown: int = 3) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")
