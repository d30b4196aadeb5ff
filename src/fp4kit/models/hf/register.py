"""Makes `from_pretrained` open FP4 checkpoints through fp4kit.

A quantiser hook cannot do it. transformers picks one by `quant_method`, which FP4 shares with other formats,
and ModelOpt's older checkpoints have none in config.json. So the method is wrapped, and looks at the configs.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoints import CheckpointError, aux_files, dialects, sources
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.read import declares_fp4, find_quant_config
from fp4kit.models.api import load
from fp4kit.models.recipe import FP4Config

# Whether this call has been left to the library's own loader.
_is_stock = contextvars.ContextVar("is_stock", default=False)
# They say how to find or read files, which fp4kit does in its own way.
_UNUSED = ("proxies", "variant", "use_safetensors", "code_revision", "_commit_hash", "tqdm_class")


@functools.cache
def install() -> None:
    if importlib.util.find_spec("transformers"):
        import transformers

        _wrap(transformers.PreTrainedModel, "from_pretrained", _from_pretrained)
        _wrap(transformers.quantizers.AutoQuantizationConfig, "from_dict", _config_from_dict)
    # A diffusers that does not import has no models to load.
    with contextlib.suppress(ImportError, RuntimeError):
        _wrap(importlib.import_module("diffusers").ModelMixin, "from_pretrained", _from_pretrained)


def _wrap(kind: Any, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(kind, name).__func__

    @functools.wraps(stock)
    def method(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(functools.partial(stock, cls), cls, *args, **kwargs)

    setattr(kind, name, classmethod(method))


def _config_from_dict(stock: Callable[..., Any], cls: Any, quantization_config_dict: dict[str, Any]) -> Any:
    """Spares an FP4 config from transformers' parsers. lm-eval parses it, and passes the result back in."""
    from fp4kit.models.hf.quantizer import Plan

    is_ours = not _is_stock.get() and dialects.states_fp4(
        Section(quantization_config_dict, Path(CONFIG_FILE))
    )
    return Plan() if is_ours else stock(quantization_config_dict)


def _from_pretrained(
    stock: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    source, asked = pretrained_model_name_or_path, options.get("quantization_config")
    is_diffusers = not hasattr(cls, "config_class")
    where = {key: options[key] for key in ("revision", "subfolder", *sources.HUB_OPTIONS) if options.get(key)}
    adapter_options = dict(options.get("adapter_kwargs") or {})
    adapter, is_ours = adapter_options.pop("_adapter_model_path", None), False
    # Another library's config, such as `Mxfp4Config(dequantize=True)`, asks for that library.
    is_open = (
        asked is None or isinstance(asked, FP4Config) or getattr(asked, "quant_method", None) == "fp4kit"
    )
    if source and is_open and not options.get("gguf_file"):
        with contextlib.suppress(CheckpointError):
            config = _config_of(source, where)
            if adapter is None and (own := Section.read(config.file.with_name(aux_files.ADAPTER_CONFIG))):
                adapter = source
                if not config:
                    config = _config_of(source := own.get("base_model_name_or_path", str, ""), where)
            # transformers itself takes an `FP4Config` to a dense checkpoint.
            is_ours = declares_fp4(config) or (
                isinstance(asked, FP4Config) and (is_diffusers or bool(find_quant_config(config)))
            )
    if not is_ours:
        token = _is_stock.set(True)
        try:
            return stock(pretrained_model_name_or_path, *args, **options)
        finally:
            _is_stock.reset(token)

    adapter_name = options.get("adapter_name", "default")
    dropped = (*_UNUSED, "revision", "subfolder", *sources.HUB_OPTIONS, "adapter_kwargs", "adapter_name")
    options = {key: value for key, value in options.items() if key not in dropped}
    options["quantization_config"] = asked if isinstance(asked, FP4Config) else None
    if is_diffusers and not (options.get("dtype") or options.get("torch_dtype")):
        # As for the pipeline's other parts.
        options["dtype"] = torch.float32
    result = load(
        source, kind=cls, model_args=args, allows_adapter=True, **_located(source, where), **options
    )
    if adapter is not None:
        model = result[0] if isinstance(result, tuple) else result
        model.load_adapter(adapter, adapter_name=adapter_name, adapter_kwargs=adapter_options)
    return result


def _located(source: Any, where: dict[str, Any]) -> dict[str, Any]:
    """Drops the revision of a folder, which `from_pretrained` ignores."""
    return {key: value for key, value in where.items() if key != "revision" or not os.path.exists(source)}


def _config_of(source: Any, where: dict[str, Any]) -> Section:
    return Section.read(
        sources.locate(source, configs_only=True, **_located(source, where)).folder / CONFIG_FILE
    )
