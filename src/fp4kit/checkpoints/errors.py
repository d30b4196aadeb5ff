"""`CheckpointError`, and helpers that keep its messages short and safe to print."""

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
    """Returns text from a file with its control characters escaped, so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(error: BaseException, limit: int = 300) -> str:
    """Returns another library's error message as one line of at most `limit` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}..."


def abbreviate(names: list[str], shown: int = 3) -> str:
    """Lists the first few names, and says how many more there are."""
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more} more" if more > 0 else "")
