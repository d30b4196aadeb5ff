"""Reads a file's characters on demand and without seeking, so that a pipe works too."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CHUNK_BYTES = 1 << 16
# The limit for one record, and for a stretch without any text.
MAX_CHARACTERS = 16_000_000
GZIP = b"\x1f\x8b"
NOT_TEXT = {
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer",
}


class Source:
    """`text[at:]` has been read and not yet taken. Lines end in "\\n", however they were saved."""

    def __init__(self, path: Path, stream: Any) -> None:
        self.path, self.text, self.at = path, "", 0
        # The line that `at` is on, and the characters before it.
        self.line, self.taken = 1, 0
        self._stream, self.ends_a_line = stream, False
        self._ahead = head = self._read(CHUNK_BYTES)
        for magic, kind in NOT_TEXT.items():
            if head.startswith(magic):
                raise ValueError(f"{path} is {kind}; give plain text, JSON or JSON Lines, gzipped or not")
        decoder = codecs.getincrementaldecoder(json.detect_encoding(head))()
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self.error(f"the gzip data is damaged from about here: {error}", len(self.text)) from None

    def line_of(self, position: int) -> int:
        return self.line + self.text.count("\n", self.at, position)

    def error(self, cause: str, position: int | None = None, lines_on: int = 0) -> ValueError:
        line = self.line if position is None else self.line_of(position)
        return ValueError(f"{self.path}, line {line + lines_on}: {cause}")

    def read_more(self) -> bool:
        """Reads enough to at least double the unconsumed text. Returns False at the end of the file."""
        self.text, self.at = self.text[self.at :], 0
        chunk, self._ahead = self._ahead or self._read(max(CHUNK_BYTES, len(self.text))), b""
        try:
            more = self._decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            lines_on = error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = f"byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()}"
            raise self.error(f"{cause}; save the file as UTF-8", len(self.text), lines_on) from None
        self.text += more
        self.ends_a_line = more.endswith("\n") if more else self.ends_a_line
        if "\0" in more:
            raise self.error("holds a NUL character, so it is not text", self.text.index("\0"))
        return bool(chunk or more)

    def take(self, end: int) -> str:
        piece = self.text[self.at : end]
        self.line, self.taken, self.at = self.line_of(end), self.taken + len(piece), self.at + len(piece)
        return piece


def check_readable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give one file of text")
    if not path.exists():
        raise ValueError(f"{path} does not exist")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Source]:
    with path.open("rb") as file:
        yield Source(path, gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP) else file)
