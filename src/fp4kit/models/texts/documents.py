"""Reads the texts and conversations in a file."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from fp4kit.checkpoints.errors import abbreviate
from fp4kit.models.texts import values
from fp4kit.models.texts.source import MAX_CHARACTERS, Source

FIELDS = ("messages", "text", "prompt")
Chat = list[dict[str, Any]]
# A JSON escape can spell half of a pair, and no tokenizer takes that.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    line: int
    content: str | Chat


class _Unclear(Exception):
    """What is wrong with a record. The caller knows its line."""


def read(source: Source, field: str | None, piece: int) -> Iterator[Document]:
    """Yields the documents that are not blank. Plain text comes about `piece` characters at a time."""
    is_json = values.holds_json(source)
    if field is not None and not is_json:
        raise source.error(f"is plain text, which has no field {field!r}")
    last_text = 0
    for document in _records(source, field) if is_json else _pieces(source, piece):
        if _words(document.content).strip():
            last_text = source.taken
            yield document
        elif source.taken - last_text > MAX_CHARACTERS:
            raise source.error(f"has had no {wanted(field)} for {MAX_CHARACTERS} characters")


def wanted(field: str | None) -> str:
    return "text" if field is None else f"text in a field {field!r}"


def _pieces(source: Source, size: int) -> Iterator[Document]:
    while True:
        while len(source.text) - source.at <= size and source.read_more():
            pass
        if (end := len(source.text)) == source.at:
            return
        if end > source.at + size:
            # Before a space, since that is where tokenizers split.
            end = source.text.rfind(" ", source.at + size // 2, source.at + size)
            end = source.at + size if end < 0 else end
        yield Document(source.line, source.take(end))


def _records(source: Source, field: str | None) -> Iterator[Document]:
    for elements in values.top_level(source):
        line, turns, start = source.line, [], source.taken
        try:
            for line, value in elements:
                if not _is_turn(value) or field is not None:
                    yield from (Document(line, content) for content in [*_contents(value, field)] or [""])
                elif source.taken - start > MAX_CHARACTERS:
                    raise _Unclear(f"is in a conversation of more than {MAX_CHARACTERS} characters")
                else:
                    turns.append(value)
            yield Document(line, _chat(turns))
        except _Unclear as cause:
            raise ValueError(f"{source.path}, line {line}: {cause}") from None


def _contents(record: Any, field: str | None) -> Iterator[str | Chat]:
    if not isinstance(record, dict):
        yield from _texts(record, "the record")
        return
    names = [name for name in (FIELDS if field is None else [field]) if name in record]
    if not names:
        yield from _wrapped(record, field)
        return
    found = {name: list(_texts(record[name], repr(name))) for name in names}
    words = {name: "\n".join(map(_words, each)).strip() for name, each in found.items()}
    # Chat sets often repeat the first message as `prompt`, or all of them as `text`.
    best = next((name for name in names if words[name]), names[0])
    for name in names:
        if words[name] not in words[best] and not all(_says(words[name], each) for each in found[best]):
            raise _Unclear(f"has both {best!r} and {name!r}, and they differ; choose one with --field")
    yield from found[best]


def _says(text: str, content: str | Chat) -> bool:
    return not isinstance(content, str) and all(turn["content"].strip() in text for turn in content)


def _wrapped(record: dict[str, Any], field: str | None) -> Iterator[str | Chat]:
    """Finds a list of records under one key, as in {"version": 2, "data": [...]}."""
    filled = {key: value for key, value in record.items() if value not in (None, "", [], {})}
    lists = [value for value in filled.values() if isinstance(value, list)]
    sought = set(FIELDS if field is None else [field])
    lists = [each for each in lists if any(isinstance(item, dict) and sought & item.keys() for item in each)]
    if len(lists) == 1:
        for item in lists[0]:
            yield from _contents(item, field)
    elif filled and field is None:
        has = abbreviate([reprlib.repr(key) for key in record], 8)
        raise _Unclear(
            f"has no 'text', 'prompt' or 'messages', only {has}; name the one to read with --field"
        )


def _texts(value: Any, name: str) -> Iterator[str | Chat]:
    if value is None or isinstance(value, str):
        yield _clean(value or "")
    elif isinstance(value, list) and all(item is None or isinstance(item, str) for item in value):
        yield from (_clean(item or "") for item in value)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield _chat(value)
    else:
        raise _Unclear(f"{name} must be text or a list of messages, got {reprlib.repr(value)}")


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value


def _chat(turns: Iterable[Any]) -> Chat:
    chat = []
    for turn in filter(None, turns):
        if not _is_turn(turn) and not (isinstance(turn, dict) and "role" in turn and turn.get("tool_calls")):
            raise _Unclear(f"a message must have 'role' and 'content', got {reprlib.repr(turn)}")
        content = turn.get("content")
        parts = content if isinstance(content, list) else [content]
        # A part with no text is an image or a sound.
        texts = [(part.get("text") if isinstance(part, dict) else part) for part in parts]
        if not all(text is None or isinstance(text, str) for text in texts):
            raise _Unclear(f"a message's content must be text, got {reprlib.repr(content)}")
        # Tables saved as JSON give every message the keys of any, and templates test only for the key.
        present = {key: value for key, value in turn.items() if value is not None}
        chat.append({**present, "content": _clean("".join(filter(None, texts)))})
    return chat


def _clean(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text).replace("\r\n", "\n")


def _words(content: str | Chat) -> str:
    return content if isinstance(content, str) else "\n".join(turn["content"] for turn in content)
