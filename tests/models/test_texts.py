"""Data as people have it. The tokenizer has a token for each byte, so windows read back as text."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import zipfile

import pytest
import torch

import fp4kit
from fp4kit.models import texts
from tests import tiny
from tests.models.test_save import assert_same_weights

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. .* gives only")
TOKENIZER = tiny.tokenizer()
TEXTS = ['Grüße,\n"世界"; \u2028 😀', "None", "007", "two\tthree"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
CHAT = "<s>user:Hi</s><s>assistant:Yes?</s>"


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(records, delimiter=","):
    """As Excel writes it, with CRLF."""
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def zipped(name, content):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return packed.getvalue()


def read_path(path, tokens=10_000, window=1000, tokenizer=TOKENIZER, least=1, field=None, **where):
    windows = texts.read_windows(texts.Source(str(path), **where), tokenizer, tokens, window, field, least)
    return list(map(tokenizer.decode, windows))


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def read(content, name="data.jsonl", **options):
        (path := tmp_path / str(next(numbers)) / name).parent.mkdir()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_path(path, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(*RECORDS)),
        ("a [1].JSON", json.dumps(RECORDS, indent=1).replace("\n", "\r\n")),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.csv", table(RECORDS)),
        ("a.tsv", table(RECORDS, "\t")),
    ],
    ids=lambda value: value[:10],
)
def test_the_same_texts_in_each_kind_of_file(read, name, content, encoding):
    assert read(content.encode(encoding), name) == TEXTS


@pytest.mark.parametrize("ending", ["", "\n", "\r\n \r\n"])
def test_how_a_text_file_ends_makes_no_difference(read, ending):
    assert read(TEXTS[0] + ending, "a.txt") == TEXTS[:1]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_files(read, suffix):
    zstd = pytest.importorskip("zstandard").compress
    pack = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}.get(suffix)
    for kind, content, expected in ("jsonl", lines(*RECORDS), TEXTS), ("txt", TEXTS[0], TEXTS[:1]):
        packed = pack(content.encode()) if pack else zipped(f"a.{kind}", content)
        assert read(packed, f"a.{kind}.{suffix}") == expected


def test_tables_and_folders(tmp_path):
    data, other = datasets.Dataset.from_list(RECORDS), datasets.Dataset.from_list([{"text": "held out"}])
    data.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(test=other, train=data).save_to_disk(tmp_path / "splits")
    for split, each in ("train", data), ("test", other):
        each.select_columns("text").to_parquet(
            tmp_path / "repository" / "data" / f"{split}-00000-of-00001.parquet"
        )
    (tmp_path / "notes").mkdir()
    for number, text in enumerate(TEXTS):
        (tmp_path / "notes" / f"{number}.txt").write_text(text, "utf-8-sig", newline="\r\n")
    files = "saved/data-00000-of-00001.arrow", "repository/data/train-00000-of-00001.parquet"
    for name in ("saved", "splits", "repository", "notes", *files):
        assert read_path(tmp_path / name) == TEXTS, name
    for name in ("splits", "repository"):
        assert read_path(tmp_path / name, split="test") == ["held out"]
        assert read_path(tmp_path / name, preferred=texts.FOR_EVALUATION) == ["held out"]
        with pytest.raises(ValueError, match="has no split 'dev', only '"):
            read_path(tmp_path / name, split="dev")


def test_a_name_goes_to_the_hub_and_a_file_does_not(read, monkeypatch):
    calls = []

    def refuse(*args, **options):
        calls.append((args, options))
        raise FileNotFoundError("It is not there.")

    monkeypatch.setattr(datasets.load, "get_session", refuse)
    assert (read(lines(*RECORDS)), calls) == (TEXTS, [])
    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(
        ValueError, match="some/one is no file or folder, and the hub did not supply it: It is not"
    ):
        read_path("some/one", subset="en")
    assert calls == [(("some/one",), {"name": "en"})]
    for name in ("absent", "data/absent.jsonl", ""):
        with pytest.raises(ValueError, match="does not exist"):
            read_path(name)


SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
EXCHANGES = [
    *({"prompt": "Hi", name: "Yes?"} for name in ("completion", "response", "chosen")),
    {"Prompt": "Hi", " completion": "Yes?"},
    {"instruction": "Hi", "input": "", "output": "Yes?"},
    {"instruction": "Hi", "input": "", "output": "Yes?", "text": "### Instruction: Hi ### Response: Yes?"},
    {"question": "Hi", "answer": "Yes?"},
    {"input": "Hi", "output": "Yes?"},
]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS},
        {"conversations": SHAREGPT},
        {"prompt": TURNS},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"prompt": "Hi", "chosen": TURNS, "rejected": TURNS[:1], "messages": TURNS},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"text": "Hi"}]}, None, TURNS[1]]},
        *EXCHANGES,
    ],
    ids=str,
)
def test_the_same_conversation_in_each_form(read, record):
    assert read(lines(record, record)) == [CHAT] * 2
    if record in EXCHANGES:
        assert read(table([record]).encode("utf-8-sig"), "a.csv") == [CHAT]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (
            [{"prompt": "a", "id": 1}, {"text": "b"}, {"messages": TURNS}, {"chosen": "c"}],
            ["a", "b", CHAT, "c"],
        ),
        ([{"text": None}, {}, {"text": " "}, {"messages": []}, {"text": "a"}], ["a"]),
        ([{"text": "a b", "prompt": "a"}], ["a b"]),
        ([{"text": ["a", None, "b"]}], ["a", "b"]),
        ([{"prompt": "2+2", "completion": 4}], ["<s>user:2+2</s><s>assistant:4</s>"]),
        (
            [
                {
                    "system": "S",
                    "history": [["Hi", "Yes?"]],
                    "instruction": "Add",
                    "input": "1 2",
                    "output": "3",
                }
            ],
            [f"<s>system:S</s>{CHAT}<s>user:Add\n\n1 2</s><s>assistant:3</s>"],
        ),
    ],
)
def test_records(read, records, expected):
    assert read(lines(*records)) == expected


@pytest.mark.parametrize("prose", ["[1] Notes", "{{Infobox}}", '"Quite," he said.', "text\nbook", "12"])
@pytest.mark.parametrize("name", ["LICENSE", "a.md", "a.py"])
def test_any_other_file_is_prose(read, prose, name):
    assert read(prose, name) == [prose]


def test_a_field_settles_it(read):
    assert read(lines({"id": 1}, {"text": "a", "prompt": "b", "body": "c"}), field="body") == ["c"]
    assert read(table([{"Body": "007"}]), "a.csv", field="Body") == ["007"]


def test_windows(read, monkeypatch):
    assert read("abcdefghij", "a.txt", tokens=9, window=4) == ["abcd", "efgh", "i"]
    assert read(lines({"text": "abcde"}, {"text": "fg"}), window=4) == ["abcd", "e", "fg"]
    with pytest.warns(UserWarning, match="gives only 3 of the 8 tokens"):
        read("abc", "a.txt", tokens=8)
    opening = tiny.tokenizer()
    opening.add_bos_token = True
    assert read("abcde", "a.txt", window=4, tokenizer=opening) == ["<s>abc", "<s>de"]
    assert read(lines({"messages": TURNS}), tokenizer=opening) == [CHAT]
    monkeypatch.setattr(texts.windows, "MAX_PIECE", 50)
    long = "".join(f"word{number}\n" for number in range(100)) + "x" * 200
    assert "".join(read(long, "a.txt")) == "".join(read(lines({"text": long}))) == long


def test_batches_hold_every_window_once():
    windows = [[number] * length for number, length in enumerate([3, 3000, 512, 1, 512, 40] * 3)]
    batches = list(texts.padded_batches(windows))
    rows = [row[mask > 0].tolist() for batch in batches for row, mask in zip(*batch.values(), strict=True)]
    assert sorted(rows) == sorted(windows)
    assert all(len(batch["input_ids"]) == 1 or batch["input_ids"].numel() <= 2048 for batch in batches)


def test_a_file_is_read_only_as_far_as_needed(read):
    assert read(lines({"text": "words " * 1000}) * 2000 + "broken", tokens=5) == ["words"]


GOOD = lines({"text": "a"})
LATIN = [{"id": 1, "text": "café, au lait"}, {"id": 2, "text": "thé"}]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "", {}, "holds no text"),
        ("a.txt", " \n\n \n", {}, "holds no text"),
        ("a.jsonl", lines({"text": None}, {"text": ""}), {}, "holds no text"),
        ("a.txt", "ab\ncd\n", {"least": 512}, "too short: it ends after 5 of 512 tokens"),
        (
            "a.jsonl",
            GOOD + lines({"text": "a", "prompt": "b"}),
            {},
            "record 2: has both 'prompt' and 'text'.*--field",
        ),
        (
            "a.jsonl",
            lines({"body": "a", "id": 2}),
            {},
            "record 1: has no 'text'.* only 'body', 'id'.*--field",
        ),
        ("a.jsonl", GOOD, {"field": "body"}, "has no field 'body', only 'text'"),
        ("a.txt", "words", {"field": "body"}, "is plain text"),
        ("a.jsonl", lines({"text": 7}), {}, "record 1: 'text' must be text or a list of messages, got 7"),
        ("a.jsonl", lines({"messages": [{"from": "human"}]}), {}, "a message must have 'role' and 'content'"),
        ("a.jsonl", lines({"messages": [{"role": "user", "content": 7}]}), {}, "content must be text, got 7"),
        ("a.json", json.dumps(TURNS), {}, "is one message"),
        ("a.jsonl", GOOD + '{"text": "a\n' + GOOD, {}, "cannot be read: .*JSON"),
        ("a.txt", GOOD, {}, r"holds JSON; name it \.json"),
        ("a.txt", table(RECORDS, "\t"), {}, r"holds a table; name it \.tsv"),
        ("a.txt", "café".encode("cp1252"), {}, "is not UTF-8"),
        ("a.txt", table(LATIN, "\t").encode("utf-16"), {}, "is not UTF-8"),
        ("a.txt", "words".encode("utf-16-le"), {}, "is UTF-16 or not text"),
        ("a.jsonl", lines(*LATIN).encode("cp1252"), {}, "UTF-?8"),
        ("a.jsonl", lines(*LATIN).encode("utf-16"), {}, "UTF-?8"),
        ("a.csv", table(LATIN).encode("cp1252"), {}, "is not UTF-8"),
        ("a.csv", table(LATIN, ";"), {}, "commas between"),
        ("a.csv", table(LATIN[::-1], ";"), {}, "commas between"),
        ("a.csv", table(LATIN[1:], ";"), {}, "commas between"),
        ("a.csv", "text\nHello, world\n", {}, "more columns than its header"),
        ("a.csv", table([{"messages": json.dumps(TURNS)}]), {}, "'messages' must be a list of messages"),
        ("a.xlsx", zipped("xl/workbook.xml", "<a/>"), {}, "workbook is; save it as CSV UTF-8"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", {}, "Git LFS pointer"),
        ("a.txt.gz", gzip.compress(b"words " * 100, mtime=0)[:-12], {}, "cannot be read"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_refusals_name_the_cause(read, name, content, options, message, capfd):
    with pytest.raises(ValueError, match=message):
        read(content, name, **options)
    assert not capfd.readouterr().err


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is not an ordinary file"):
        read_path(tmp_path / "pipe")


def test_chat_templates(read):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    assert read(lines({"messages": TURNS}, EXCHANGES[0]), tokenizer=tokenizer) == ["Hi\n\nYes?"] * 2
    tokenizer.chat_template = "{{ raise_exception('No') }}"
    with pytest.raises(ValueError, match=r"record 2: the chat template refuses .*: No"):
        read(GOOD + lines({"messages": TURNS}), tokenizer=tokenizer)


def calibrated(data, **options):
    torch.manual_seed(0)
    return fp4kit.quantize_model(tiny.model(num_hidden_layers=1), calibration=data, **options)


def test_python_takes_strings_records_and_datasets():
    expected = calibrated(texts.padded_batches([TOKENIZER(CHAT)["input_ids"]] * 2))
    records = datasets.Dataset.from_list([{"conversations": SHAREGPT, "id": 1}] * 2)
    for data in (
        [None, CHAT, CHAT],
        (each for each in [TURNS, TURNS]),
        records,
        records.to_iterable_dataset(),
    ):
        assert_same_weights(expected, calibrated(data, tokenizer=TOKENIZER))


@pytest.mark.parametrize(
    ("data", "tokenizer", "message"),
    [
        (["words"], None, "pass the model's tokenizer as tokenizer="),
        (RECORDS, None, "pass the model's tokenizer as tokenizer="),
        (["words"], "gpt2", "tokenizer must be a transformers tokenizer, got str"),
        ("words", TOKENIZER, "must be an iterable of texts"),
        (["a", 7], TOKENIZER, "calibration, record 2: the record must be text"),
        ({"train": datasets.Dataset.from_list(RECORDS)}, TOKENIZER, "has the splits 'train'; pass one"),
        (itertools.repeat("words"), TOKENIZER, r"more than 100 tokens; pass a part"),
        (itertools.repeat(" "), TOKENIZER, "no text for 50 records"),
        (itertools.repeat(None), TOKENIZER, "no text for 50 records"),
    ],
    ids=range(9),
)
def test_bad_data_in_python(data, tokenizer, message, monkeypatch):
    monkeypatch.setattr(texts.windows, "MAX_TOKENS", 100)
    monkeypatch.setattr(texts.windows, "MAX_BLANKS", 50)
    with pytest.raises((TypeError, ValueError), match=message):
        calibrated(data, tokenizer=tokenizer)
