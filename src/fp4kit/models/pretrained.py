"""Makes `save_pretrained` and `get_memory_footprint` right for a model with FP4 layers, and `register`.

A layer cannot notify the model that holds it, and neither transformers nor diffusers has a hook that could
write a checkpoint. So the first FP4 layer to be built wraps their methods. Other models are not affected.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fp4kit.checkpoints import aux_files, staging
from fp4kit.checkpoints.write import SHARD_BYTES, Destination, parse_size
from fp4kit.models.api import check_not_sharded, save
from fp4kit.models.structure import are_equal
from fp4kit.models.wrapping import Stock, once_needed, wrap
from fp4kit.nn.state import local
from fp4kit.tensor import PackedTensor

# Arguments of `save_pretrained` that must have these values, or None.
_FIXED = {
    "safe_serialization": True,
    "push_to_hub": False,
    "variant": None,
    "use_flashpack": False,
    "distributed_checkpoint": False,
}


def register() -> None:
    """Makes `from_pretrained` keep FP4 checkpoints packed, in transformers and in diffusers.

    Whatever opens a model by its path then gets FP4 layers: `pipeline`, PEFT's auto classes and lm-eval.
    Other checkpoints load as before. Calling it again does nothing.
    """
    from fp4kit.models.hf import register

    register.install()


def _packed_weights(model: torch.nn.Module) -> list[PackedTensor]:
    return [weight for weight in map(local, model.parameters()) if isinstance(weight, PackedTensor)]


def _get_memory_footprint(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> int:
    saved = sum(each.numel() * each.element_size() - each.nbytes for each in _packed_weights(model))
    return stock(model, *args, **kwargs) - saved


def _save_pretrained(stock: Stock, model: Any, *args: Any, **kwargs: Any) -> None:
    # transformers saves only the adapter of such a model.
    has_adapter = getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "get_adapter_state_dict")
    (stock if has_adapter or not _packed_weights(model) else _save_packed)(model, *args, **kwargs)


def _save_packed(
    model: Any,
    save_directory: str | Path,
    is_main_process: bool = True,
    *,
    state_dict: dict[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    dialect: str | None = None,
    **options: Any,
) -> None:
    """Writes what `save_model` does. Like the stock method, it replaces an earlier checkpoint."""
    for key, only in _FIXED.items():
        if options.get(key) not in (None, only):
            hint = "; call push_to_hub() instead" * (key == "push_to_hub")
            raise ValueError(f"an FP4 model is saved with {key}={only}, got {options[key]!r}{hint}")
    check_not_sharded(model)
    if state_dict is not None and not _is_own_state(model, state_dict):
        raise ValueError("an FP4 model is saved with its own weights; load the state_dict into it first")
    if is_main_process:
        # One shard is held in memory, so transformers' default of 50 GB only counts as a limit.
        asked = SHARD_BYTES if max_shard_size is None else max_shard_size
        size = min(SHARD_BYTES, parse_size(str(asked), "max_shard_size"))
        path = Path(save_directory)
        save(model, Destination(path, None, True, size, keeps=_users_tokenizer(path)), dialect, None)


def _is_own_state(model: Any, state: object) -> bool:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict of tensors, got {type(state).__name__}")
    own = model.state_dict()
    return own.keys() == state.keys() and all(are_equal(each, state[key]) for key, each in own.items())


def _users_tokenizer(path: Path) -> list[str]:
    """Returns the files of a tokenizer or processor that was saved into the folder before the model."""
    folder = staging.resolved(path)
    names = [each.as_posix() for each in aux_files.find(folder, (*aux_files.TOKENIZER, *aux_files.PROCESSOR))]
    return names if set(names) - staging.owned_files(folder) else []


def _wrap_methods(kind: type) -> None:
    wrap(kind, "save_pretrained", _save_pretrained)
    wrap(kind, "get_memory_footprint", _get_memory_footprint)


once_needed("transformers.modeling_utils", lambda module: _wrap_methods(module.PreTrainedModel))
once_needed("diffusers.models.modeling_utils", lambda module: _wrap_methods(module.ModelMixin))
