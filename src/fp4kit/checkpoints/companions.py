"""The files that travel with a model's weights: all that the new checkpoint does not replace."""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fp4kit.checkpoints import documents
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

_REPLACED = (documents.CONFIG, MODELOPT_CONFIG, *ADAPTER, "trainer_state.json")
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
    """The folder's files that match, relative to it."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if not file.is_dir())
    return sorted({file.relative_to(folder) for file in files if not file.name.startswith(".")})


def files_below(folder: Path) -> list[str]:
    """The names of a folder's files at any depth, less the folders that are no part of a model."""
    names: list[str] = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not _OTHER_FOLDERS.fullmatch(name)]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
        if len(names) > MAX_FILES:
            raise CheckpointError(f"holds more than {MAX_FILES} files; give the model its own folder", folder)
    return names


def candidates(names: Iterable[str]) -> list[str]:
    """The names that can be companions, judged by the name alone."""
    return sorted(
        name
        for name in names
        for *folders, file in [name.split("/")]
        if name not in _REPLACED
        and not _OTHER_FILES.fullmatch(file)
        and not any(map(_OTHER_FOLDERS.fullmatch, folders))
    )


def without_copies(names: Collection[str], folder: Path) -> list[str]:
    """Leaves out copies of the model, and keeps its parts that have weights of their own.

    A folder below with a config is a copy if it has the model's type, and otherwise a part, such as a codec.
    """

    def model_type(inner: str) -> object:
        try:
            return documents.Section.read(folder / inner / documents.CONFIG).values.get("model_type")
        except CheckpointError:
            return None

    own = model_type("")
    inner = [name.removesuffix(documents.CONFIG) for name in names if name.endswith(f"/{documents.CONFIG}")]
    copies = tuple(each for each in inner if model_type(each) == own)
    return [
        name
        for name in names
        if not name.startswith(copies) and (name.startswith(tuple(inner)) or not _WEIGHTS.fullmatch(name))
    ]


def copy(source: Path, names: Iterable[str], target: Path) -> None:
    """A Git LFS pointer or a broken link is an error only where the model is known to need the file."""
    for name in names:
        try:
            documents.check_content(source / name)
        except CheckpointError as error:
            if matches(name, (*VOCABULARY, *TOKENIZER, *PROCESSOR, GENERATION_CONFIG, "*.py")):
                raise
            warnings.warn(f"fp4kit: not copied: {error}", stacklevel=2)
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
