"""The small files that travel with a model's weights."""

from __future__ import annotations

import fnmatch
import shutil
from collections.abc import Sequence
from pathlib import Path

from fp4kit.checkpoints import documents

GENERATION_CONFIG = "generation_config.json"
VOCABULARY = (
    "tokenizer.json",
    "tokenizer.model*",
    "vocab.*",
    "tekken.json",
    "sp*.model",
    "sentencepiece*.model",
    "*tiktoken.model",
    "*.tiktoken",
    "*.spm",
)
TOKENIZER = (
    *VOCABULARY,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
PROCESSOR = ("*processor_config.json",)
LICENCE = ("LICENSE*", "NOTICE*", "USE_POLICY*")
# A model's own code is copied, and never run unasked.
CODE = ("*.py",)
PATTERNS = (GENERATION_CONFIG, *TOKENIZER, *PROCESSOR, *LICENCE, *CODE)


def find(folder: Path, patterns: Sequence[str]) -> list[Path]:
    """Relative to the folder."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if not file.is_dir())
    return sorted({file.relative_to(folder) for file in files if not fnmatch.fnmatch(file.name, ".*")})


def copy(source: Path, patterns: Sequence[str], target: Path) -> None:
    for name in find(source, patterns):
        documents.check_content(source / name)
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)


def needed_by(config: dict[str, object], folder: Path) -> list[str]:
    """A folder's Python files belong to its model only if a config refers to some."""
    names = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
    configs = [config, *(documents.Section.read(folder / name).values for name in names)]
    has_code = any("auto_map" in each for each in configs)
    return [pattern for pattern in PATTERNS if has_code or pattern not in CODE]
