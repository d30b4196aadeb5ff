"""Text files as people save them. The tokenizer has a token for each byte, so windows read back as text."""

import gzip
import json
import os
import threading

import pytest

from fp4kit.models import texts
from fp4kit.models.texts import documents, source, values
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. .* gives only")
TOKENIZER = tiny.tokenizer()
TEXTS = ["Grüße,\n世界 \u2028 😀", "two"]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
CHAT = "<s>user:Hi</s><s>assistant:Yes?</s>"


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", tokens=10_000, window=1000, tokenizer=TOKENIZER, least=1, field=None):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(map(tokenizer.decode, texts.read_windows(path, tokenizer, tokens, window, field, least)))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("ending", "pack"), [("\n", bytes), ("\r\n", gzip.compress), ("\r", bytes)])
def test_how_it_was_saved_makes_no_difference(read, encoding, ending, pack, monkeypatch):
    # Characters, line endings and records all straddle reads.
    monkeypatch.setattr(source, "CHUNK_BYTES", 7)
    records = [{"text": text} for text in TEXTS]
    for name, content, expected in (
        ("a.txt", TEXTS[0], TEXTS[:1]),
        ("a.jsonl", lines(*records), TEXTS),
        ("a.JSON.gz", json.dumps(records, indent=1), TEXTS),
    ):
        assert read(pack(content.replace("\n", ending).encode(encoding)), name) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lines({"prompt": "a", "id": 1}, {"text": "b"}, {"messages": TURNS}), ["a", "b", CHAT]),
        (
            "\n" + lines(None, {"text": None}, {}, {"text": " "}, {"messages": []}, {"text": "a"}) + "\n\n",
            ["a"],
        ),
        (lines({"text": None, "prompt": "a", "messages": None}, {"text": "b", "prompt": "b"}), ["a", "b"]),
        (lines({"prompt": "Hi", "messages": TURNS, "text": "### Hi ### Yes?"}), [CHAT]),
        (lines({"prompt": TURNS}, TURNS, TURNS), [CHAT] * 3),
        (json.dumps([TURNS, TURNS]), [CHAT] * 2),
        (json.dumps([None, {"text": "a"}, "b", ""]), ["a", "b"]),
        (json.dumps(["a", "b"]), ["a", "b"]),
        (json.dumps({"text": ["a", None, "b"]}, indent=2), ["a", "b"]),
        (json.dumps({"version": 1, "tags": ["x"], "data": [{"text": "a"}, {"prompt": "b"}]}), ["a", "b"]),
        (lines({"text": "a"}) + "\ufeff" + lines({"text": "b"}), ["a", "b"]),
        ('{"text": "half \\ud83d"}', ["half \ufffd"]),
        (
            lines(
                {
                    "messages": [
                        {"role": "user", "content": [{"type": "image"}, {"text": "Hi"}]},
                        None,
                        TURNS[1],
                    ]
                }
            ),
            [CHAT],
        ),
        *(
            (prose, [prose])
            for prose in ("[1] Notes\n", "{{Infobox}}", '"Quite," he said.', "null and void", "12")
        ),
    ],
)
def test_records(read, content, expected):
    assert read(content) == expected


def test_a_field_settles_it(read):
    assert read(lines({"id": 1}, {"text": "a", "prompt": "b", "body": "c"}), field="body") == ["c"]


def test_windows(read, monkeypatch):
    assert read("abcdefghij", tokens=9, window=4) == ["abcd", "efgh", "i"]
    assert read(lines({"text": "abcde"}, {"text": "fg"}), window=4) == ["abcd", "e", "fg"]
    with pytest.warns(UserWarning, match="gives only 3 of the 8 tokens"):
        read("abc", tokens=8)
    opening = tiny.tokenizer()
    opening.add_bos_token = True
    assert read("abcde", window=4, tokenizer=opening) == ["<s>abc", "<s>de"]
    assert read(lines({"messages": TURNS}), tokenizer=opening) == [CHAT]
    monkeypatch.setattr(texts.windows, "MAX_PIECE", 50)
    long = "".join(f"word{number} " for number in range(100)) + "x" * 200
    assert "".join(read(long)) == "".join(read(lines({"text": long}))) == long


def test_batches_hold_every_window_once():
    windows = [[number] * length for number, length in enumerate([3, 3000, 512, 1, 512, 40] * 3)]
    batches = list(texts.padded_batches(windows))
    rows = [row[mask > 0].tolist() for batch in batches for row, mask in zip(*batch.values(), strict=True)]
    assert sorted(rows) == sorted(windows)
    assert all(len(batch["input_ids"]) == 1 or batch["input_ids"].numel() <= 2048 for batch in batches)


@pytest.mark.parametrize(
    ("start", "repeated"), [("", "words "), ("", lines({"text": "words "})), ("[", '{"text": "words "},')]
)
def test_an_endless_file_is_read_only_as_far_as_needed(tmp_path, start, repeated):
    os.mkfifo(path := tmp_path / "pipe")
    written = []

    def write():
        with path.open("wb", 0) as pipe, pytest.raises(BrokenPipeError):  # noqa: PT012
            pipe.write(start.encode())
            while sum(written) < 10_000_000:
                written.append(pipe.write(1000 * repeated.encode()))

    (writer := threading.Thread(target=write)).start()
    assert sum(map(len, texts.read_windows(path, TOKENIZER, 600, 512))) == 600
    writer.join()
    assert sum(written) < 300_000


GOOD = lines({"text": "a"})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "holds no text.* line 1"),
        (b"\xff\xfe", {}, "holds no text"),
        (" \n\n \n", {}, "holds no text.* line 3"),
        (lines({"text": None}, {"text": ""}), {}, "holds no text.* line 2"),
        ("[]", {"name": "a.json"}, "holds no text"),
        ("ab\ncd\n", {"least": 512}, "too short: it ends on line 2 after 6 of 512 tokens"),
        (GOOD + lines({"text": "a", "prompt": "b"}), {}, "line 2: has both 'text' and 'prompt'.*--field"),
        (
            GOOD + "\n" + lines({"body": "a", "id": 2}),
            {},
            "line 3: has no 'text'.* only 'body', 'id'.*--field",
        ),
        (GOOD, {"field": "body"}, "holds no text in a field 'body' up to its end on line 1"),
        ("words", {"field": "body"}, "is plain text"),
        (GOOD + lines({"text": 7}), {}, "line 2: 'text' must be text or a list of messages, got 7"),
        (GOOD + "[1, 2]", {}, "line 2: the record must be text"),
        (lines({"messages": [{"from": "human"}]}), {}, "line 1: a message must have 'role' and 'content'"),
        (lines({"messages": [{"role": "user", "content": 7}]}), {}, "content must be text, got 7"),
        (GOOD + '{"text": "a\n' + GOOD, {}, "line 2: is not valid JSON"),
        (GOOD + '{"text": "a', {}, "line 2: is not valid JSON: Unterminated string"),
        (GOOD + "words\n", {}, "line 2: is not valid JSON: Expecting value at 'words'"),
        ('[{"text": "a"}\n{"text": "b"}]', {}, "line 2: .*expected ',' or ']', got '{'"),
        ('[{"text": "a"}', {}, "got the end of the file"),
        ("words", {"name": "a.jsonl"}, "line 1: is not valid JSON"),
        ("[" * 100_000, {"name": "a.json"}, "nested too deeply"),
        ("a\nb\ncafé au lait".encode("cp1252"), {}, "line 3: byte 0xE9 is not UTF-8; save the file as UTF-8"),
        (b"text\nand\x00more", {}, "line 2: holds a NUL"),
        (gzip.compress(b"words " * 100, mtime=0)[:-12], {}, "gzip data is damaged"),
        (b"PAR1\x15\x04", {}, "is a Parquet file"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_the_cause_and_the_line(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" " * 300_000, "white space"),
        (GOOD + "null\n" * 60_000, "has had no text for 1000"),
        (GOOD + "[]\n" * 60_000, "has had no text for 1000"),
        (GOOD + json.dumps([{}] * 60_000), "has had no text for 1000"),
        (
            GOOD + lines({"text": "a" * 300_000}),
            "line 2: starts a record that is broken, or longer than 1000",
        ),
        (json.dumps(TURNS * 100), "conversation of more than 1000"),
    ],
    ids=range(6),
)
def test_limits(read, content, message, monkeypatch):
    for module in (values, documents):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 1000)
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('No') }}", "refuses .*: No")],
)
def test_a_chat_needs_a_template_that_takes_it(read, template, message):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read(GOOD + lines({"messages": TURNS}), tokenizer=tokenizer)
