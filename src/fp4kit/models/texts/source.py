"""`Source`: the records of a file, a folder or a hub dataset, which `datasets` reads as they are needed."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp4kit.checkpoints.config import check_content
from fp4kit.checkpoints.errors import abbreviate, one_line
from fp4kit.core import environment
from fp4kit.models.texts.records import FIELDS

# The splits to use if none is named, in order of preference.
FOR_CALIBRATION, FOR_EVALUATION = ("train", "validation", "test"), ("test", "validation", "train")
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
# The builder of `datasets` for each suffix. Any other file is plain text.
_BUILDERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
# What `save_to_disk` leaves in a folder.
_SAVED = ("state.json", "dataset_dict.json")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_JSON = re.compile(r'\s*(\[\s*)*(\{\s*"[^"\n]*"\s*:|\[\s*"[^\n]*"\s*[,\]])')
_ADVICE = {
    "csv": "; a .csv must have commas between its columns, and quotes around a text that has any",
    "json": "; it must be JSON or JSON Lines, saved as UTF-8",
}


class Source:
    """Opens the data. Plain text then comes as strings, and anything else as records."""

    def __init__(
        self,
        name: str,
        split: str | None = None,
        subset: str | None = None,
        preferred: Sequence[str] = FOR_CALIBRATION,
    ) -> None:
        self.name, self._split, self._preferred = name, split, preferred
        self._datasets = environment.require("datasets", "transformers", "reading text")
        # `load_dataset`'s arguments, and the builder that it will use. `load_from_disk` has none.
        self._path, self._builder = name, ""
        self._options: dict[str, Any] = {"name": subset}
        if (path := Path(name)).is_dir() and any((path / each).exists() for each in _SAVED):
            return
        if name and path.is_dir():
            self._path = os.path.abspath(name)
        elif os.path.lexists(name):
            self._open_file(path, subset)
            return
        elif not _HUB_NAME.fullmatch(name) or path.suffix in (*_BUILDERS, *_COMPRESSIONS, ".txt"):
            raise ValueError(f"{name} does not exist")
        absent = "is no file or folder, and the hub did not supply it"
        with self._reading() if path.is_dir() else self._reading(absent):
            self._builder = self._datasets.load_dataset_builder(self._path, name=subset).info.builder_name

    def _open_file(self, path: Path, subset: str | None) -> None:
        check_content(path)
        if (self._split, subset) != (None, None):
            raise ValueError(f"{path} is one file, which has no splits or subsets")
        *_, inner, last = "", "", *map(str.lower, path.suffixes)
        if last != ".zip" and zipfile.is_zipfile(path):
            raise ValueError(f"{path} is a zip archive, as a workbook is; save it as CSV UTF-8")
        suffix = inner if last in _COMPRESSIONS else last
        self._path = self._builder = _BUILDERS.get(suffix, "text")
        self._options = {"data_files": glob.escape(os.path.abspath(path))} | (
            {"sep": "\t"} if suffix == ".tsv" else {}
        )

    @contextlib.contextmanager
    def _reading(self, problem: str = "cannot be read") -> Iterator[None]:
        """Turns any error into one line. `datasets` would also log it, and report a local file's use."""
        config, logging = self._datasets.config, self._datasets.logging
        with contextlib.ExitStack() as undo:
            undo.callback(logging.set_verbosity, logging.get_verbosity())
            undo.callback(setattr, config, "HF_UPDATE_DOWNLOAD_COUNTS", config.HF_UPDATE_DOWNLOAD_COUNTS)
            logging.set_verbosity(logging.CRITICAL)
            config.HF_UPDATE_DOWNLOAD_COUNTS = False
            try:
                yield
            except UnicodeError as error:
                raise ValueError(f"{self.name} is not UTF-8 ({one_line(error)}); save it as UTF-8") from error
            # The errors of `datasets`, pandas, Arrow and the hub have no other class in common.
            except Exception as error:
                advice = _ADVICE.get(self._builder, "")
                raise ValueError(f"{self.name} {problem}: {one_line(error)}{advice}") from error

    def _dataset(self, field: str | None) -> Any:
        options: dict[str, Any] = {
            "text": {"encoding": "utf-8-sig", "keep_linebreaks": True},
            # pandas would read "007" as a number, and "None" as no value.
            "csv": {"converters": dict.fromkeys({*FIELDS, field or "text"}, str), "na_filter": False},
        }.get(self._builder, {})
        with self._reading():
            if self._builder:
                found = self._datasets.load_dataset(self._path, streaming=True, **self._options, **options)
            else:
                found = self._datasets.load_from_disk(self._path)
        splits = found if isinstance(found, Mapping) else {"train": found}
        name = self._split or next((each for each in self._preferred if each in splits), next(iter(splits)))
        if name not in splits:
            raise ValueError(
                f"{self.name} has no split {name!r}, only {abbreviate(list(map(repr, splits)), 8)}"
            )
        return splits[name]

    def _rows(self, dataset: Any) -> Iterator[Any]:
        rows = iter(dataset)
        while True:
            with self._reading():
                if (row := next(rows, None)) is None:
                    return
            # pandas takes the first column for an index if the rows are longer than the header.
            if self._builder == "csv" and "__index_level_0__" in row:
                raise ValueError(f"{self.name} has more columns than its header{_ADVICE['csv']}")
            yield row

    def records(self, field: str | None, size: int) -> Iterator[Any]:
        """Yields the records. Each file of plain text comes in pieces of whole lines, of `size` or more."""
        dataset = self._dataset(field)
        if self._builder != "text":
            yield from self._rows(dataset)
            return
        if field is not None:
            raise ValueError(f"{self.name} is plain text, which has no field {field!r}")
        for index in range(dataset.num_shards):
            lines = (row["text"] for row in self._rows(dataset.shard(dataset.num_shards, index)))
            for number, piece in enumerate(_pieces(lines, size)):
                if (
                    cause := "is UTF-16 or not text; save it as UTF-8"
                    if "\0" in piece
                    else not number and _why_not_prose(piece)
                ):
                    raise ValueError(f"{self.name} {cause}")
                yield piece


def _pieces(lines: Iterator[str], size: int) -> Iterator[str]:
    piece: list[str] = []
    length = 0
    for line in lines:
        piece.append(line)
        if (length := length + len(line)) >= size:
            yield "".join(piece)
            piece, length = [], 0
    # Editors differ in how they end a file.
    yield "".join(piece).rstrip()


def _why_not_prose(start: str) -> str | None:
    """Recognises records under another name, whose keys and ids must not be taken for text."""
    if _JSON.match(start):
        return "holds JSON; name it .json or .jsonl"
    header = start.partition("\n")[0]
    if "\t" in header and not FIELDS.isdisjoint(header.lower().split("\t")):
        return "holds a table; name it .tsv"
    return None
