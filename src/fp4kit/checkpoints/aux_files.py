"""Finds and copies a model's auxiliary files: its tokenizer, processor, code and model card.

Everything in the source folder counts, except what the new checkpoint replaces and other copies of the
weights.
"""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fp4kit.checkpoints.config import CONFIG_FILE, Section, check_content
from fp4kit.checkpoints.errors import CheckpointError

GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MAX_FILES = 10_000

# A folder with none of these has no tokenizer.
VOCABULARY = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken", "*.spm")
# transformers reads these if they are there, whichever model they came from.
TOKENIZER = (
    *("tokenizer.json", "tokenizer.model*", "tekken.json", "tiktoken.model", "merges.txt"),
    *("vocab.json", "vocab.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
PROCESSOR = ("processor_config.json", "*preprocessor_config.json")
ADAPTER = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")

_REPLACED = (CONFIG_FILE, MODELOPT_CONFIG, *ADAPTER, "trainer_state.json")
# The same model for other runtimes, and what training or Python leaves behind.
_OTHER_FOLDERS = re.compile(
    r"\..*|__pycache__|original|metal|onnx|openvino|coreml|runs|wandb|(checkpoint-|global_step|replaced-)\d+"
)
_OTHER_FILES = re.compile(r"\..*|.*\.(gguf|onnx|onnx_data|tflite|h5|msgpack|ot|nemo|ckpt)")
_WEIGHTS = re.compile(
    r".*(model|weights|consolidated|checkpoint|optimizer|scheduler|rng_state|training_args|-of-\d).*"
    r"\.(safetensors|bin|pth?|npz)(\.index.*\.json)?"
)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def find(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Returns the folder's files that match any pattern, as relative paths."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if not file.is_dir())
    return sorted({file.relative_to(folder) for file in files if not file.name.startswith(".")})


def files_below(folder: Path) -> list[str]:
    """Lists a folder's files at any depth, and skips folders that are not part of a model."""
    names: list[str] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _OTHER_FOLDERS.fullmatch(name)]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
        if len(names) > MAX_FILES:
            raise CheckpointError(f"holds more than {MAX_FILES} files; give the model its own folder", folder)
    return names


def candidates(names: Iterable[str]) -> list[str]:
    """Returns the names that could be auxiliary files, judged by name alone."""
    return sorted(
        name
        for name in names
        for *folders, file in [name.split("/")]
        if name not in _REPLACED
        and not _OTHER_FILES.fullmatch(file)
        and not any(map(_OTHER_FOLDERS.fullmatch, folders))
    )


def without_copies(names: Collection[str], folder: Path) -> list[str]:
    """Drops other copies of the model from `names`, and keeps sub-models that have their own weights.

    A subfolder with a config is a copy if it has the model's `model_type`. Otherwise it is a sub-model, such
    as an audio codec.
    """

    def model_type(inner: str) -> object:
        try:
            return Section.read(folder / inner / CONFIG_FILE).values.get("model_type")
        except CheckpointError:
            return None

    own = model_type("")
    inner = [name.removesuffix(CONFIG_FILE) for name in names if name.endswith(f"/{CONFIG_FILE}")]
    copies = tuple(each for each in inner if model_type(each) == own)
    return [
        name
        for name in names
        if not name.startswith(copies) and (name.startswith(tuple(inner)) or not _WEIGHTS.fullmatch(name))
    ]


def readable(source: Path, names: Iterable[str]) -> list[str]:
    """Drops LFS pointers and broken links. One is an error if the model needs it, and else a warning."""
    found = []
    for name in names:
        try:
            check_content(source / name)
        except CheckpointError as error:
            if matches(name, (*VOCABULARY, *TOKENIZER, *PROCESSOR, GENERATION_CONFIG, "*.py")):
                raise
            warnings.warn(f"fp4kit: not copied: {error}", stacklevel=2)
        else:
            found.append(name)
    return found


def copy(source: Path, names: Iterable[str], target: Path) -> None:
    for name in readable(source, names):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
