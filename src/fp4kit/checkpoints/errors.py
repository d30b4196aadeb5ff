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
        return escaped(place + ("" if self.tensor is None else f"{self.tensor} ") + self.cause)


def escaped(text: str) -> str:
    """Text from a file, with no escape sequence left for a terminal to act on."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def in_a_line(error: BaseException, limit: int = 300) -> str:
    """Another library's complaint, which may run to paragraphs."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def some_of(names: list[str], shown: int = 3) -> str:
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")
