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
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoints import CheckpointError, aux_files, dialects, sources
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.read import declares_fp4, find_quant_config, open_checkpoint
from fp4kit.models.api import load
from fp4kit.models.recipe import FP4Config
from fp4kit.models.wrapping import Stock, wrap

# Whether this call has been left to the library's own loader.
_is_stock = contextvars.ContextVar("is_stock", default=False)
_WHERE = ("revision", "subfolder", *sources.HUB_OPTIONS)
# They say how to find or read files, which fp4kit does in its own way.
_UNUSED = ("proxies", "variant", "use_safetensors", "code_revision", "_commit_hash", "tqdm_class")


@functools.cache
def install() -> None:
    if importlib.util.find_spec("transformers"):
        import transformers

        wrap(transformers.PreTrainedModel, "from_pretrained", _from_pretrained)
        wrap(transformers.quantizers.AutoQuantizationConfig, "from_dict", _config_from_dict)
    # A diffusers that does not import has no models to load.
    with contextlib.suppress(ImportError, RuntimeError):
        wrap(importlib.import_module("diffusers").ModelMixin, "from_pretrained", _from_pretrained)


def _config_from_dict(stock: Stock, cls: Any, quantization_config_dict: dict[str, Any]) -> Any:
    """Spares an FP4 config from transformers' parsers. lm-eval parses it, and passes the result back in."""
    from fp4kit.models.hf.quantizer import Plan

    is_ours = not _is_stock.get() and dialects.states_fp4(
        Section(quantization_config_dict, Path(CONFIG_FILE))
    )
    return Plan() if is_ours else stock(cls, quantization_config_dict)


def _from_pretrained(
    stock: Stock, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    source, asked = pretrained_model_name_or_path, options.get("quantization_config")
    is_diffusers, is_ours = not hasattr(cls, "config_class"), False
    where = {key: options[key] for key in _WHERE if options.get(key)}
    adapter_options = dict(options.get("adapter_kwargs") or {})
    adapter = adapter_options.pop("_adapter_model_path", None)
    # Another library's config, such as `Mxfp4Config(dequantize=True)`, asks for that library.
    if (
        source
        and not options.get("gguf_file")
        and (asked is None or type(asked).__module__.startswith("fp4kit."))
    ):
        # The stock loader has its own errors for what cannot be found or read.
        with contextlib.suppress(CheckpointError):
            config = _config_of(source, where)
            if adapter is None and (own := Section.read(config.file.with_name(aux_files.ADAPTER_CONFIG))):
                adapter, source = source, source if config else own.get("base_model_name_or_path", str, "")
                config = _config_of(source, where)
            # transformers itself takes an `FP4Config` to a dense checkpoint.
            needs_us = isinstance(asked, FP4Config) and (is_diffusers or bool(find_quant_config(config)))
            is_ours = needs_us or _is_fp4(config, os.path.isdir(source))
    if not is_ours:
        token = _is_stock.set(True)
        try:
            return stock(cls, pretrained_model_name_or_path, *args, **options)
        finally:
            _is_stock.reset(token)

    adapter_name = options.pop("adapter_name", "default")
    options = {
        key: value for key, value in options.items() if key not in (*_UNUSED, *_WHERE, "adapter_kwargs")
    }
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


def _is_fp4(config: Section, is_local: bool) -> bool:
    """Goes by the quantisation config. In a folder that has none, the tensors' headers decide."""
    if find_quant_config(config) or not (is_local and any(config.file.parent.glob("*.safetensors"))):
        return declares_fp4(config)
    return any(
        entry.is_fp4 for entry in open_checkpoint(config.file.parent, headers_only=True).entries.values()
    )


def _located(source: Any, where: dict[str, Any]) -> dict[str, Any]:
    """Drops the revision of a folder, which `from_pretrained` ignores."""
    return {key: value for key, value in where.items() if key != "revision" or not os.path.exists(source)}


def _config_of(source: Any, where: dict[str, Any]) -> Section:
    return Section.read(
        sources.locate(source, configs_only=True, **_located(source, where)).folder / CONFIG_FILE
    )
