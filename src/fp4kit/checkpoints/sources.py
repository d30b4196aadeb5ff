"""Locates a checkpoint: in a folder, in one file, or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn

from fp4kit.checkpoints import aux_files, shards, staging
from fp4kit.checkpoints.config import CONFIG_FILE, Section, check_content
from fp4kit.checkpoints.errors import CheckpointError, one_line
from fp4kit.checkpoints.headers import Header, Reader, Stored
from fp4kit.core import environment

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# The arguments of `from_pretrained` that go to the hub's client.
HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")


class Folder:
    """A checkpoint on disk. `only` restricts it to one file of the folder."""

    def __init__(self, folder: Path, only: str | None = None) -> None:
        self.folder, self.only, self._reader = folder, only, Reader()

    def names(self) -> set[str]:
        """Returns the folder's files, and the files in subfolders that the index lists."""
        if self.only:
            return {self.only}
        below = [name for name in set(shards.read_index(self.folder).values()) if "/" in name]
        visible = {name for name in os.listdir(self.folder) if not name.startswith(".")}
        return visible | {name for name in below if os.path.lexists(self.folder / name)}

    def select(self, config: Section) -> tuple[list[str], dict[str, str]]:
        return ([self.only], {}) if self.only else shards.select(config, self.names())

    def all_names(self) -> Collection[str]:
        return aux_files.files_below(self.folder)

    def find_aux_files(self, weights: Collection[Path] = ()) -> list[str]:
        """Returns the model's files other than `weights`, after fetching any that are on the hub."""
        own = set(weights)
        names = [name for name in aux_files.candidates(self.all_names()) if self.folder / name not in own]
        self.fetch([name for name in names if name.endswith(f"/{CONFIG_FILE}")])
        self.fetch(names := aux_files.without_copies(names, self.folder))
        return names

    def fetch(self, names: list[str]) -> None:
        """Makes these files present in `folder`."""

    def peek(self, name: str) -> Header:
        """Reads a file's header without fetching the file."""
        return self._reader.header(self.folder / name)


class Repository(Folder):
    """A snapshot in the hub's cache. Small files are fetched first, so a refusal costs no large download."""

    def __init__(
        self, name: str, revision: str | None, subfolder: str, options: dict[str, Any], configs_only: bool
    ) -> None:
        self.name, self.subfolder, self.options = name, subfolder, options
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._token = {key: value for key, value in options.items() if key == "token"}
        self.hub = environment.require(
            "huggingface_hub", "transformers", f"{name} is no file or folder, and the hub"
        )
        # huggingface_hub does not import this submodule by itself.
        from huggingface_hub.utils import disable_progress_bars

        small = [CONFIG_FILE, aux_files.MODELOPT_CONFIG, aux_files.ADAPTER_CONFIG]
        if not configs_only:
            small += [shards.INDEX, aux_files.GENERATION_CONFIG, "*.py"]
            small += [*aux_files.VOCABULARY, *aux_files.TOKENIZER, *aux_files.PROCESSOR]
        with self._hub_errors(), disable_progress_bars():
            snapshot = self._download(small, revision)
        self.commit = snapshot.name
        super().__init__(snapshot / subfolder)

    def _download(self, patterns: list[str], revision: str | None) -> Path:
        patterns = [glob.escape(self._prefix) + each for each in patterns]
        return Path(
            self.hub.snapshot_download(self.name, revision=revision, allow_patterns=patterns, **self.options)
        )

    def names(self) -> set[str]:
        if self.options.get("local_files_only"):
            return super().names()
        try:
            with self._hub_errors():
                listed = self.hub.list_repo_files(self.name, revision=self.commit, **self._token)
            return {name.removeprefix(self._prefix) for name in listed if name.startswith(self._prefix)}
        except CheckpointError:
            # Offline, the cache is all that there is.
            cached = super().names()
            if not any(name.endswith((".safetensors", ".gguf")) for name in cached):
                raise
            return cached

    def all_names(self) -> Collection[str]:
        return {*self.names(), *super().all_names()}

    def fetch(self, names: list[str]) -> None:
        if absent := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            with self._hub_errors():
                self._download(absent, self.commit)

    def peek(self, name: str) -> Header:
        if (file := self.folder / name).exists():
            return super().peek(name)
        with self._hub_errors():
            header = self.hub.parse_safetensors_file_metadata(
                self.name, self._prefix + name, revision=self.commit, **self._token
            )

        def unread() -> NoReturn:
            raise CheckpointError("has not been downloaded", file)

        listed: dict[str, Any] = header.tensors
        tensors = {
            key: Stored.listed(key, file, each.dtype, each.shape, unread) for key, each in listed.items()
        }
        return Header(tensors, Section(header.metadata, file))

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        # The hub's errors, and those of its HTTP library, have no other class in common.
        except Exception as error:
            cause = f"is no file or folder, and the hub did not supply it: {one_line(error)}"
            raise CheckpointError(cause, self.name) from error


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str = "",
    configs_only: bool = False,
    **options: Any,
) -> Folder:
    """Finds a checkpoint. A path that exists wins over a hub model of the same name.

    `configs_only` downloads no tokenizer or code. `options` are those in `HUB_OPTIONS`.
    """
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"a checkpoint is given by its path or hub name, got {type(source).__name__}")
    if not isinstance(subfolder, (str, os.PathLike)):
        raise TypeError(f"subfolder must be a path, got {subfolder!r}")
    if not os.fspath(source):
        raise CheckpointError("a checkpoint's path must not be empty")
    path = Path(os.path.expanduser(source))
    if not os.path.lexists(path):
        if (
            isinstance(source, str)
            and _HUB_NAME.fullmatch(source)
            and path.suffix not in (".safetensors", ".gguf")
        ):
            return Repository(source, revision, subfolder, options, configs_only)
        raise CheckpointError("does not exist", path)
    if revision is not None:
        raise CheckpointError(f"is on disk, and only a hub model has revisions, got {revision!r}", path)
    if (path := path / subfolder).is_dir():
        if (path / staging.PARTIAL).exists() and not (path / CONFIG_FILE).exists():
            cause = "is being written, or its writer was killed; the next write to it restores its checkpoint"
            raise CheckpointError(cause, path)
        return Folder(path)
    check_content(path)
    if path.name in (CONFIG_FILE, shards.INDEX):
        return Folder(path.parent)
    return Folder(path.parent, path.name)
