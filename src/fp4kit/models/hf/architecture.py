"""Reads a checkpoint's config as transformers does, and builds the empty model that it describes."""

from __future__ import annotations

import contextlib
import copy
import itertools
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fp4kit.checkpoints import Checkpoint, CheckpointError, aux_files
from fp4kit.checkpoints.config import CONFIG_FILE, Section, write_json
from fp4kit.checkpoints.read import QUANT_CONFIG_KEYS
from fp4kit.models.hf.logs import blaming

# Building even an empty layer takes a millisecond.
MAX_LAYERS = 10_000
_LAYER_COUNT = re.compile(r"(n|num)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|layers|depth")
MODULES_PER_TENSOR, SPARE_MODULES = 10, 20_000
# For a config that names no class of transformers' own, in order of preference.
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM", "AutoModel")


def skeleton(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Builds the checkpoint's model on the meta device."""
    stated = Section(checkpoint.config, checkpoint.folder / CONFIG_FILE)
    if checkpoint.dialect == "gguf":
        raise CheckpointError(
            "is GGUF, from which no model is built; load_tensors reads it", checkpoint.files[0]
        )
    if not stated:
        raise CheckpointError("is missing or empty, and a model cannot be built without it", stated.file)
    _check_depth(stated)
    own_code = stated.child("auto_map").values
    is_known = stated.get("model_type", str) in transformers.CONFIG_MAPPING
    if own_code and not is_known and not trust_remote_code:
        cause = "asks for the checkpoint's own code to run; if you trust it, pass trust_remote_code"
        raise CheckpointError(cause, stated.file)
    if not own_code and not is_known:
        raise stated.invalid("model_type", f"must be one that transformers {transformers.__version__} knows")

    with blaming(stated.file, "build a model from it"), torch.device("meta"), _module_limit(checkpoint):
        if own_code and trust_remote_code:
            config = _own_config(checkpoint.folder)
            if name := next((name for name in _AUTO_CLASSES if name in own_code), None):
                return getattr(transformers, name).from_config(config, trust_remote_code=True)
        else:
            config = _plain_config(stated.values)
        return _model_class(config, stated)(config)


def requested(
    checkpoint: Checkpoint, trust_remote_code: bool, kind: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Builds the model that `from_pretrained`'s options ask for, and returns it with the options left over.

    `kind` is its class, or None for the checkpoint's own.
    """
    options, stated = dict(options), Section(checkpoint.config, checkpoint.folder / CONFIG_FILE)
    given = options.pop("config", None)
    if kind is None:
        model = skeleton(checkpoint, trust_remote_code)
        if given is None and not any(hasattr(model.config, key) for key in options):
            return model, options
        kind, given = type(model), model.config if given is None else given
    _check_depth(stated)
    with blaming(stated.file, "build a model from it"), torch.device("meta"), _module_limit(checkpoint):
        is_path = not isinstance(given, transformers.PreTrainedConfig)
        config = (
            kind.config_class.from_pretrained(given or checkpoint.folder) if is_path else copy.deepcopy(given)
        )
        for key in [key for key in options if hasattr(config, key)]:
            setattr(config, key, options.pop(key))
        return kind(_without_quantisation(config)), options


def built_in(config: dict[str, Any]) -> Any:
    """Builds transformers' own model for a config, on the meta device."""
    stated = Section(config, Path(CONFIG_FILE))
    with blaming(stated.file, "build a model from it"), torch.device("meta"):
        return _model_class(plain := _plain_config(config), stated)(plain)


def _check_depth(config: Section) -> None:
    """Refuses an absurd layer count up front, because some configs build a list of layers as they load."""
    waiting = [config]
    while waiting:
        section = waiting.pop()
        for key, value in section.values.items():
            if isinstance(value, dict):
                waiting.append(section.child(key))
            elif isinstance(value, int) and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
                raise section.invalid(key, f"must be at most {MAX_LAYERS}")


@contextlib.contextmanager
def _module_limit(checkpoint: Checkpoint) -> Iterator[None]:
    """Stops building a model that has far more modules than the checkpoint's tensors could fill."""
    limit = MODULES_PER_TENSOR * len(checkpoint.entries) + SPARE_MODULES
    counter, thread = itertools.count(), threading.current_thread()

    def count(*_: object) -> None:
        if threading.current_thread() is thread and next(counter) > limit:
            cause = (
                f"asks for over {limit} modules, and there are {len(checkpoint.entries)} tensors to fill them"
            )
            raise CheckpointError(cause, checkpoint.folder / CONFIG_FILE)

    with torch.nn.modules.module.register_module_module_registration_hook(count):
        yield


def _own_config(folder: Path) -> Any:
    return _without_quantisation(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True))


def _without_quantisation(config: Any) -> Any:
    for section in (config, config.get_text_config()):
        for key in QUANT_CONFIG_KEYS:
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
        write_json(Path(folder, CONFIG_FILE), values)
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
    raise stated.invalid("architectures", "must name a model of transformers")


def generation_config(checkpoint: Checkpoint) -> Any:
    """Returns the checkpoint's generation config, or None if it has none."""
    stated = Section.read(checkpoint.folder / aux_files.GENERATION_CONFIG)
    with blaming(stated.file, "read it"):
        return transformers.GenerationConfig.from_dict(stated.values) if stated else None
