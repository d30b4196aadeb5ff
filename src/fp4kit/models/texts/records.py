"""Turns a dataset's record into texts and conversations, whichever of the usual forms it has."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp4kit.checkpoints.errors import abbreviate

Chat = list[dict[str, Any]]
Content = str | Chat

# The fields of a whole conversation. The later ones are ShareGPT's and LMSYS's.
CHATS = ("messages", "conversations", "conversation")
# The fields of an exchange: Alpaca's, Dolly's, and those of fine-tuning and preference sets.
REQUESTS = ("prompt", "instruction", "question")
INPUTS = ("input", "context")
ANSWERS = ("completion", "response", "chosen", "output", "answer")
SYSTEMS = ("system", "system_prompt")
FIELDS = frozenset(("text", *CHATS, *REQUESTS, *INPUTS, *ANSWERS, *SYSTEMS))
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class Unclear(ValueError):
    """What is wrong with a record. The caller knows which record it is."""


def contents(record: Any, field: str | None = None) -> list[Content]:
    """Returns what the record says, without any part that is blank."""
    found = _of_fields(record, field) if isinstance(record, Mapping) else _of_value(record, "the record")
    return [each for each in found if words(each).strip()]


def words(content: Content) -> str:
    return content if isinstance(content, str) else "\n\n".join(turn["content"] for turn in content)


def _of_fields(record: Mapping[str, Any], field: str | None) -> list[Content]:
    if field is not None and field in record:
        return _of_value(record[field], repr(field))
    record = {_usual_name(key): value for key, value in record.items()}
    if field is not None or FIELDS.difference(INPUTS, SYSTEMS).isdisjoint(record):
        return _of_wrapper(record, field)
    forms: dict[str, list[Content]] = {
        name: [_with_system(record, _chat(record[name], repr(name)))] for name in CHATS if record.get(name)
    }
    forms |= _exchange(record) | {"text": _of_value(record.get("text"), "'text'")}
    forms = {name: each for name, each in forms.items() if "".join(map(words, each)).strip()}
    for best in forms.values():
        if all(_repeats(other, best) for other in forms.values()):
            return best
    if forms:
        raise Unclear(f"has both {' and '.join(map(repr, forms))}, and they differ; choose one with --field")
    return []


def _usual_name(key: str) -> str:
    """Reads a spreadsheet's " Completion" as "completion", so that the answers are not left out."""
    return name if (name := str(key).strip().lower()) in FIELDS else key


def _repeats(other: list[Content], best: list[Content]) -> bool:
    """Many sets repeat a conversation's start as `prompt`, or all of it in some template as `text`."""
    is_rendered = isinstance(other[0], str) and not isinstance(best[0], str)
    return _includes(best, other) or (is_rendered and _includes(other, best))


def _includes(whole: list[Content], part: list[Content]) -> bool:
    said = "\n\n".join(map(words, whole))
    return all(piece.strip() in said for each in part for piece in words(each).split("\n\n"))


def _exchange(record: Mapping[str, Any]) -> dict[str, list[Content]]:
    """Returns a request and its answer as a conversation, by its field's name. Either alone is plain text."""
    request, extra, answer = (_first(record, names) for names in (REQUESTS, INPUTS, ANSWERS))
    request, extra = (request, extra) if request else (extra, None)
    if not (request and (answer or extra)):
        return {name: _of_value(record[name], repr(name)) for name in (request, answer) if name}
    asked = _turns(record[request], "user", request)
    if extra:
        asked[-1] = {**asked[-1], "content": words([asked[-1], *_turns(record[extra], "user", extra)])}
    answered = _turns(record[answer], "assistant", answer) if answer else []
    # A preference set's answer may be the whole conversation.
    is_whole = any(turn["role"] == "user" for turn in answered) and _includes([answered], [asked])
    earlier = [each for pair in record.get("history") or () for each in _earlier(pair)]
    return {request: [_with_system(record, earlier + (answered if is_whole else asked + answered))]}


def _earlier(pair: Any) -> Chat:
    """Reads an item of Alpaca's `history`: a request with its answer, or a message."""
    if not (isinstance(pair, list) and len(pair) == 2):
        return _chat([pair], "'history'")
    return _turns(pair[0], "user", "history") + _turns(pair[1], "assistant", "history")


def _first(record: Mapping[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if record.get(name) not in (None, "", [])), None)


def _with_system(record: Mapping[str, Any], chat: Chat) -> Chat:
    name = _first(record, SYSTEMS)
    return (
        _turns(record[name], "system", name) + chat if name and chat and chat[0]["role"] != "system" else chat
    )


def _turns(value: Any, role: str, name: str) -> Chat:
    if isinstance(value, (str, int, float)):
        return [{"role": role, "content": _clean(str(value))}]
    return _chat(value, repr(name)) or [{"role": role, "content": ""}]


def _of_wrapper(record: Mapping[str, Any], field: str | None) -> list[Content]:
    """Finds a list of records under one key, as in {"version": 2, "data": [...]}."""
    sought = FIELDS if field is None else {field}
    lists = [
        value
        for value in record.values()
        if isinstance(value, list)
        and any(isinstance(item, Mapping) and sought & item.keys() for item in value)
    ]
    if len(lists) == 1:
        return [content for item in lists[0] for content in contents(item, field)]
    if _is_turn(record):
        raise Unclear("is one message; give each conversation as a record with 'messages'")
    has = abbreviate([reprlib.repr(key) for key in record], 8) or "nothing"
    if len(record) == 1 and any(mark in str(*record) for mark in ";\t"):
        raise Unclear(
            f"has the one column {has}; save it with commas between the columns, or with tabs as .tsv"
        )
    if field is not None:
        raise Unclear(f"has no field {field!r}, only {has}")
    raise Unclear(f"has no 'text', 'prompt' or 'messages', only {has}; name the one to read with --field")


def _of_value(value: Any, name: str) -> list[Content]:
    items = value if isinstance(value, list) else [value]
    if all(item is None or isinstance(item, str) for item in items):
        return [_clean(item or "") for item in items]
    return [_chat(value, name)]


def _is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    has_content = "content" in value or "tool_calls" in value
    return (isinstance(value.get("role"), str) and has_content) or (
        isinstance(value.get("from"), str) and "value" in value
    )


def _chat(turns: Any, name: str) -> Chat:
    if not isinstance(turns, list):
        kind = "a list of messages" if isinstance(turns, str) else "text or a list of messages"
        raise Unclear(f"{name} must be {kind}, got {reprlib.repr(turns)}")
    return list(_messages(filter(None, turns)))


def _messages(turns: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for turn in turns:
        if not _is_turn(turn):
            raise Unclear(
                f"a message must have 'role' and 'content', or 'from' and 'value', got {reprlib.repr(turn)}"
            )
        if not turn.get("role"):
            turn = {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]}
        content = turn.get("content")
        parts = content if isinstance(content, list) else [content]
        # A part with no text is an image or a sound.
        texts = [(part.get("text") if isinstance(part, Mapping) else part) for part in parts]
        if not all(text is None or isinstance(text, str) for text in texts):
            raise Unclear(f"a message's content must be text, got {reprlib.repr(content)}")
        # A table gives every message the keys of any, and templates test only for the key.
        present = {key: value for key, value in turn.items() if value is not None}
        yield {**present, "content": _clean("".join(filter(None, texts)))}


def _clean(text: str) -> str:
    """Evens out line ends, and replaces half of a surrogate pair, which no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\r\n", "\n")
