"""`load_model`, `save_model` and `generate`. They check their arguments, and import `hf/` when called."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4kit.checkpoints import Checkpoint, dialects, open_checkpoint
from fp4kit.checkpoints.sources import HUB_OPTIONS
from fp4kit.checkpoints.write import Destination
from fp4kit.core import checks
from fp4kit.core.environment import require_transformers
from fp4kit.core.formats import DTYPES_BY_NAME
from fp4kit.models.decoding import hook
from fp4kit.models.hf import diffusion
from fp4kit.models.recipe import FP4Config, check_activations
from fp4kit.models.sharding import is_sharded
from fp4kit.models.structure import is_from_diffusers, is_from_transformers
from fp4kit.nn.state import local


def load_model(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    device_map: Any = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    dtype: torch.dtype | str | None = None,
    activations: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Loads a checkpoint as a transformers or diffusers model whose FP4 weights stay packed.

    Args:
        source: a folder, or a name on the Hugging Face Hub.
        device: where the whole model goes. By default, the CPU.
        device_map: as for transformers, in place of `device`.
        max_memory: how much a map like "auto" may put on each device, as in {0: "20GB", "cpu": "64GB"}.
        dtype: of the activations and the dense weights. By default, the checkpoint's.
        activations: None keeps them in `dtype`, and "checkpoint" quantises them as the file says.
            "mxfp4", "nvfp4" and "fp8" do so in every FP4 layer, with no stored scale.
        revision: a hub model's branch, tag or commit.
        trust_remote_code: whether the checkpoint's own Python files may run.
        options: any other arguments of `from_pretrained`, such as `attn_implementation` or `token`. An
            `FP4Config` as `quantization_config` quantises a dense or FP8 checkpoint.
    """
    if device is not None and device_map is not None:
        raise ValueError(f"give device or device_map, not both; got {device!r} and {device_map!r}")
    if max_memory is not None and not isinstance(device_map, str):
        raise ValueError(f'max_memory needs a device_map such as "auto", got {device_map!r}')
    placing = device_map if device is None else torch.device(device)
    options |= {"dtype": dtype, "activations": activations, "revision": revision, "max_memory": max_memory}
    return load(source, device_map=placing, trust_remote_code=trust_remote_code, **options)


def load(source: str | os.PathLike[str], allows_adapter: bool = False, **options: Any) -> Any:
    """Does the work of `load_model`, and of `from_pretrained` after `register`."""
    older = options.pop("torch_dtype", None)
    if isinstance(dtype := options.pop("dtype", None) or older, str):
        dtype = None if dtype == "auto" else DTYPES_BY_NAME.get(dtype, dtype)
    if dtype is not None:
        checks.float_dtype(dtype, "dtype")
    check_activations(activations := options.pop("activations", None))
    if (config := options.get("quantization_config")) is not None:
        if not isinstance(config, FP4Config):
            raise TypeError(f"quantization_config must be an fp4kit.FP4Config, got {type(config).__name__}")
        if activations is not None:
            raise ValueError(f"give activations to the FP4Config, got {activations!r} beside it")
    # A copy, since transformers writes to it.
    options["max_memory"] = dict(options.get("max_memory") or {}) or None
    where = {key: options.pop(key) for key in ("revision", "subfolder", *HUB_OPTIONS) if key in options}
    where = {key: value for key, value in where.items() if value is not None}
    checkpoint = open_checkpoint(
        source, dtype=dtype, tensors_only=allows_adapter, without_fp4=config is not None, **where
    )
    device_map = options.pop("device_map", None)
    trust_remote_code = bool(options.pop("trust_remote_code", False))
    return loader_for(checkpoint, "load_model")(
        checkpoint, os.fspath(source), device_map, activations, trust_remote_code, **options
    )


def loader_for(checkpoint: Checkpoint, purpose: str) -> Callable[..., Any]:
    """Returns `load_checkpoint` for the library that the checkpoint's model belongs to."""
    if diffusion.CLASS_KEY in checkpoint.config:
        return diffusion.load_checkpoint
    require_transformers(purpose)
    from fp4kit.models.hf.load import load_checkpoint

    return load_checkpoint


def saver_for(model: object) -> Callable[..., None]:
    """Returns `save_checkpoint` for the library that the model belongs to."""
    if is_from_diffusers(model):
        return diffusion.save_checkpoint
    if not is_from_transformers(model):
        kind = type(model).__name__
        raise TypeError(
            f"model must be from transformers or diffusers, got {kind}; save any other by its state dict"
        )
    from fp4kit.models.hf.save import save_checkpoint

    return save_checkpoint


def save_model(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> None:
    """Writes a quantised transformers or diffusers model as a checkpoint that other libraries read.

    Args:
        model: from `quantize_model` or `load_model`.
        path: the folder. It gets the whole checkpoint or none of it.
        dialect: "compressed-tensors", the default; "modelopt"; or "gpt-oss", the default for that
            architecture's MXFP4 experts. A model that the dialect cannot express is refused.
        tokenizer: a tokenizer or processor. By default, the files that came with the model are copied.
        overwrite: whether to replace a checkpoint that is already in the folder.
    """
    save(getattr(model, "_orig_mod", model), Destination(Path(path), None, overwrite), dialect, tokenizer)


def save(model: Any, destination: Destination, dialect: str | None, tokenizer: Any) -> None:
    """Does the work of `save_model` and of `save_pretrained`."""
    kind = dialects.writable(dialect, getattr(getattr(model, "config", None), "model_type", None))
    if getattr(model, "peft_config", None):
        raise ValueError("the model has PEFT adapters; save those by themselves, and the base without them")
    if isinstance(model, torch.nn.Module):
        check_not_sharded(model)
    save_checkpoint = saver_for(model)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    save_checkpoint(model, dataclasses.replace(destination, dialect=kind), tokenizer)


def check_not_sharded(model: torch.nn.Module) -> None:
    if is_sharded(model):
        raise ValueError("the model is sharded, and this rank holds only a slice; save it before shard_model")
    if any(local(each) is not each for each in model.parameters()):
        raise ValueError(
            "FSDP has sharded the model; load its full state dict into one that is not, and save that"
        )


def generate(model: Any, inputs: Tensor | None = None, **options: Any) -> Any:
    """Generates like `model.generate(inputs, **options)`, on the loop that an FP4 model takes by itself.

    Here a dense model takes it too, as does one with hooks or code of its own, whose Python then does not run
    in every step. On a GPU, a call that falls back to transformers' loop gives a `SlowPathWarning`.
    """
    model = getattr(model, "_orig_mod", model)
    if not (hasattr(model, "generate") and hasattr(model, "generation_config")):
        raise TypeError(f"model must be a transformers model that generates, got {type(model).__name__}")
    return hook.generate(model, inputs, options)
