"""Parses JSON one value at a time: the lines of JSON Lines, or the elements of an array too large to hold."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from fp4kit.models.texts.source import MAX_CHARACTERS, Source

SUFFIXES = (".json", ".jsonl", ".ndjson")
_DECODER = json.JSONDecoder()
# Files that were joined end to end have byte-order marks inside.
_BLANK = re.compile(r"[\s\ufeff]*")
# Prose starts with a bracket too, as in "[1] Introduction" or "{{Infobox".
_STRING = r'"(\\.|[^"\\\n])*"'
_OPENING = re.compile(rf"(\[|null\b|\{{\s*\}}|[\s,])*(\{{\s*{_STRING}\s*:|\[\s*{_STRING}\s*[,\]])")


def _content_start(source: Source) -> int:
    """Returns the position of the next character that is not white space, or the end of the file."""
    while (start := _BLANK.match(source.text, source.at).end()) == len(source.text):  # type: ignore[union-attr]
        if start - source.at > MAX_CHARACTERS:
            raise source.error(f"is followed by more than {MAX_CHARACTERS} characters of white space")
        if not source.read_more():
            return len(source.text)
    return start


def holds_json(source: Source) -> bool:
    """Returns whether the file is JSON, by its name or else by how it starts. It consumes nothing."""
    if source.path.name.lower().removesuffix(".gz").endswith(SUFFIXES):
        return True
    start = _content_start(source)
    return _OPENING.match(source.text, start) is not None


def _next_character(source: Source) -> str:
    source.take(_content_start(source))
    return source.text[source.at : source.at + 1]


def _value(source: Source) -> tuple[int, Any]:
    while True:
        try:
            value, end = _DECODER.raw_decode(source.text, source.at)
            line = source.line
            source.take(end)
            return line, value
        except json.JSONDecodeError as error:
            found = source.text[error.pos : error.pos + 20].partition("\n")[0]
            fault = source.error(
                f"is not valid JSON: {error.msg.removesuffix(' at')} at {found!r}", error.pos
            )
            # No token spans two lines, so only a fault on the last one may come of a short read.
            if source.text.find("\n", error.pos) >= 0:
                raise fault from None
        except (RecursionError, ValueError):
            raise source.error("is nested too deeply, or has too long a number") from None
        if len(source.text) - source.at > MAX_CHARACTERS:
            raise source.error(f"starts a record that is broken, or longer than {MAX_CHARACTERS} characters")
        if not source.read_more():
            raise fault


def _elements(source: Source) -> Iterator[tuple[int, Any]]:
    source.take(source.at + 1)
    while _next_character(source) != "]":
        yield _value(source)
        if (following := _next_character(source)) == ",":
            source.take(source.at + 1)
        elif following != "]":
            found = repr(following) if following else "the end of the file"
            raise source.error(f"is not valid JSON: expected ',' or ']', got {found}")
    source.take(source.at + 1)


def top_level(source: Source) -> Iterator[Iterator[tuple[int, Any]]]:
    """Yields each top-level value, or its elements if it is an array, with their line numbers."""
    while first := _next_character(source):
        yield _elements(source) if first == "[" else iter([_value(source)])
