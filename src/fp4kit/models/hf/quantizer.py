"""fp4kit's transformers quantiser, which hands each weight that `from_pretrained` reads to an `Intake`.

It is registered under a method name that no checkpoint uses. Pickled models name both its classes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp4kit.checkpoints import Entry
from fp4kit.checkpoints.headers import Reader
from fp4kit.core import row_bytes
from fp4kit.core.formats import stored_format
from fp4kit.models.intake import Intake
from fp4kit.models.recipe import FP4Config
from fp4kit.models.spill import Spill
from fp4kit.models.structure import owner_of
from fp4kit.nn.state import FP4Module, parts_of
from fp4kit.tensor import QuantizedTensor, from_parts

METHOD = "fp4kit"


class Plan(QuantizationConfigMixin):
    """The quantisation config for a checkpoint that fp4kit has opened. It holds `Intake`'s arguments."""

    def __init__(
        self,
        stored: Mapping[str, Entry] | None = None,
        activations: str | None = None,
        config: FP4Config | None = None,
        spill: Spill | None = None,
        untied: Collection[str] = (),
    ) -> None:
        self.quant_method = METHOD
        self.stored, self.activations, self.config, self.spill = stored or {}, activations, config, spill
        # The tied weights that the checkpoint holds apart.
        self.untied = untied

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}

    def __deepcopy__(self, memo: object) -> Plan:
        return self


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True
    is_compileable = True
    # It exists only during a load.
    _intake: Intake | None = None
    _device_map: Mapping[str, Any] | None = None
    _error: Exception | None = None
    _tied_to: Mapping[str, str]

    def __init__(self, quantization_config: Plan | FP4Config, **kwargs: Any) -> None:
        is_plan = isinstance(quantization_config, Plan)
        super().__init__(quantization_config if is_plan else Plan(config=quantization_config), **kwargs)  # type: ignore[arg-type]

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Notes the device map. transformers calls this again once it has worked out an automatic one."""
        self._device_map = device_map if isinstance(device_map, dict) else None

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError(
                "transformers cannot shard FP4 weights; load the model, and call fp4kit.shard_model"
            )
        _check_dense(kwargs.get("checkpoint_files") or ())
        plan = self.quantization_config
        for target, source in list(model.all_tied_weights_keys.items()):
            if target in plan.untied and source in plan.untied:
                del model.all_tied_weights_keys[target]
        self._tied_to = model.all_tied_weights_keys
        with torch.device("cpu"):
            self._intake = Intake(model, plan.stored, plan.activations, plan.config, plan.spill)

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        """Returns a weight's size in bytes, by which `device_map="auto"` divides the model."""
        return (self._intake and self._intake.bytes_per_weight(param_name)) or param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._intake is not None and self._intake.wants(param_name)

    def get_quantize_ops(self) -> ConversionOps:
        return _Take(self)

    def take(self, tensors: dict[str, Any], missing_keys: set[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """Passes tensors to the intake. Returns those that transformers is to place or offload itself."""
        intake, stored, rest = self._intake, self.quantization_config.stored, {}
        assert intake is not None
        for name, value in tensors.items():
            tensor = value[0] if isinstance(value, list) else value
            if not intake.wants(name):
                rest[name] = tensor
                continue
            if name in stored and not isinstance(tensor, QuantizedTensor):
                tensor = _from_rows(tensor, stored[name], dtype)
            on_disk = list(filter(self._is_on_disk, done := intake.take(name, tensor)))
            rest |= {
                each + end: part for each in on_disk for end, part in parts_of(intake.weight(each)).items()
            }
            intake.offloaded(on_disk)
            # transformers would allocate an embedding that is stored under its tied head's name.
            missing_keys.discard(source if (source := self._tied_to.get(name)) in done else name)
        return rest

    def _is_on_disk(self, name: str) -> bool:
        places = self._device_map or {}
        while name and name not in places:
            name = owner_of(name)
        return places.get(name) == "disk"

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self._error is not None:
            raise self._error
        assert self._intake is not None
        self._intake.finish()
        self._intake, self.quantization_config = None, Plan()
        vars(model.config).pop("quantization_config", None)
        # transformers refuses `half()` and `float()` under this flag, and an FP4 weight survives any cast.
        model.is_quantized = False
        if not any(isinstance(module, FP4Module) for module in model.modules()):
            del model.hf_quantizer, model.quantization_method

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        """Keeps transformers' own writer from the model. `models/pretrained.py` sends it to `save_model`."""
        return False


def _from_rows(rows: Tensor, like: Entry, dtype: torch.dtype) -> QuantizedTensor:
    """Returns the weight whose `row_bytes` transformers has split, joined or reordered."""
    assert like.scheme is not None
    format = stored_format(like.scheme.format)
    parts = row_bytes.split(rows.to(torch.uint8), format, like.shape[-1:])
    return from_parts(format, *row_bytes.whole_parts(*parts), like.scheme.fused_rotation, dtype)


def _check_dense(files: Iterable[str]) -> None:
    """Raises on quantised files. If transformers does not know their method, it reads them without scales."""
    for file in (Path(file) for file in files if str(file).endswith(".safetensors")):
        for stored in Reader().header(file).tensors.values():
            if stored.name.endswith(".weight") and stored.dtype.startswith(("F8", "U8", "I8")):
                raise stored.error(
                    f"is {stored.dtype}; to quantise FP8 weights, call fp4kit.register() first"
                )


class _Take(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        try:
            return self._quantizer.take(input_dict, kwargs["missing_keys"], kwargs["config"].dtype)
        except Exception as error:
            self._quantizer._error = error
            return _Failure(error)


class _Failure(dict[str, Tensor]):
    """Raises when transformers reads it. It would only log an error from `convert`, after the load."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> NoReturn:
        raise self._error
