"""A checkpoint's config as transformers reads it, and the empty model that it describes."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, companions, documents
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.errors import in_a_line
from fp4kit.checkpoints.reading import STATEMENT_KEYS

# Building even an empty layer takes a millisecond.
MAX_LAYERS = 10_000
# For a config that names no class of transformers' own, in order of preference.
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel")


@contextlib.contextmanager
def blaming(file: Path, what: str) -> Iterator[None]:
    """A wrong value in a config fails deep inside transformers, as any kind of exception."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        cause = f"transformers {transformers.__version__} cannot {what}: {in_a_line(error)}"
        raise CheckpointError(cause, file) from error


def skeleton(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """The model on the meta device."""
    stated = Section(checkpoint.config, checkpoint.folder / documents.CONFIG)
    if checkpoint.dialect == "gguf":
        raise CheckpointError(
            "is GGUF, from which no model is built; load_tensors reads it", checkpoint.files[0]
        )
    if not stated:
        raise CheckpointError("is missing or empty, and a model cannot be built without it", stated.file)
    for section in (stated, stated.child("text_config")):
        if section.get("num_hidden_layers", int, 0) > MAX_LAYERS:
            raise section.refusal("num_hidden_layers", f"must be at most {MAX_LAYERS}")
    own_code = stated.child("auto_map").values
    is_known = stated.get("model_type", str) in transformers.CONFIG_MAPPING
    if own_code and not is_known and not trust_remote_code:
        cause = "asks for the checkpoint's own code to run; if you trust it, pass trust_remote_code"
        raise CheckpointError(cause, stated.file)
    if not own_code and not is_known:
        raise stated.refusal("model_type", f"must be one that transformers {transformers.__version__} knows")

    with blaming(stated.file, "build a model from it"), torch.device("meta"):
        if own_code and trust_remote_code:
            config = _own_config(checkpoint.folder)
            if name := next((name for name in _AUTO_CLASSES if name in own_code), None):
                return getattr(transformers, name).from_config(config, trust_remote_code=True)
        else:
            config = _plain_config(stated.values)
        return _model_class(config, stated)(config)


def _own_config(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    for section in (config, config.get_text_config()):
        for key in STATEMENT_KEYS:
            vars(section).pop(key, None)
    return config


def _plain_config(values: dict[str, Any]) -> Any:
    # An implementation with a slash in its name is code on the hub.
    values = {key: each for key, each in values.items() if not ("implementation" in key and "/" in str(each))}
    is_composite = "text_config" in transformers.CONFIG_MAPPING[values["model_type"]].sub_configs
    if not is_composite and isinstance(values.get("text_config"), dict):
        values = {**values.pop("text_config"), **values}
    # AutoConfig's corrections for older files apply only to what it reads from one.
    with tempfile.TemporaryDirectory() as folder:
        documents.write(Path(folder, documents.CONFIG), values)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _model_class(config: Any, stated: Section) -> Any:
    for name in stated.strings("architectures"):
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind
    for name in _AUTO_CLASSES:
        if type(config) in (classes := getattr(transformers, name)._model_mapping):
            found = classes[type(config)]
            return found[0] if isinstance(found, (list, tuple)) else found
    raise stated.refusal("architectures", "must name a model of transformers")


def generation_config(checkpoint: Checkpoint) -> Any:
    """None, if the checkpoint has none."""
    stated = Section.read(checkpoint.folder / companions.GENERATION_CONFIG)
    with blaming(stated.file, "read it"):
        return transformers.GenerationConfig.from_dict(stated.values) if stated else None
