"""An adapter for each library's way of storing FP4 (a dialect), and the choice among them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import Dialect, Pool, WritableDialect
from fp4kit.checkpoints.dialects.compressed_tensors import CompressedTensors
from fp4kit.checkpoints.dialects.fp8 import Fp8
from fp4kit.checkpoints.dialects.gpt_oss import GptOss
from fp4kit.checkpoints.dialects.modelopt import ModelOpt
from fp4kit.checkpoints.dialects.quark import Quark
from fp4kit.checkpoints.dialects.torchao import TorchAO
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.weights import Entry

__all__ = [
    "WRITABLE",
    "CompressedTensors",
    "Dialect",
    "GptOss",
    "ModelOpt",
    "Pool",
    "Quark",
    "WritableDialect",
    "default_for",
    "from_config",
    "from_tensor_names",
    "method_of",
    "states_fp4",
    "writable",
]

_BY_METHOD: dict[str, type[Dialect]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "quark": Quark,
    "mxfp4": GptOss,
    "torchao": TorchAO,
    "fp8": Fp8,
}
_FP4 = re.compile(r"(nv|mx|\")fp4|float4", re.IGNORECASE)
WRITABLE: dict[str, type[WritableDialect]] = {
    each.name: each for each in (CompressedTensors, ModelOpt, GptOss)
}


def method_of(quant_config: Section) -> str:
    method = str(quant_config.values.get("quant_method") or "").lower().replace("_", "-")
    # Serving engines add suffixes, as in "modelopt_fp4", and ModelOpt's older files name no method.
    if method.startswith("modelopt") or (
        not method and {"quant_algo", "quantization"} & set(quant_config.values)
    ):
        return "modelopt"
    return method


def states_fp4(quant_config: Section) -> bool:
    """Returns whether the config is in one of the dialects and mentions FP4, whether or not it is valid."""
    if (method := method_of(quant_config)) == CompressedTensors.name:
        groups = quant_config.children("config_groups").values()
        kinds = (group.child("weights").values for group in groups)
        if any((kind.get("num_bits"), kind.get("type")) == (4, "float") for kind in kinds):
            return True
    return method in _BY_METHOD and bool(_FP4.search(json.dumps(quant_config.values, default=str)))


def from_config(quant_config: Section) -> Dialect:
    """Returns the dialect that a quantisation config names."""
    if (method := method_of(quant_config)) not in _BY_METHOD:
        raise quant_config.invalid(
            "quant_method", f"must be a scheme that fp4kit knows ({', '.join(_BY_METHOD)})"
        )
    return _BY_METHOD[method](quant_config)


def from_tensor_names(names: Collection[str], empty_config: Section) -> Dialect:
    """Infers the dialect of tensors that have no config. The fallback also reads dense tensors."""
    for kind in (TorchAO, GptOss, CompressedTensors, Quark):
        if any(name.endswith(kind.marker_suffixes) for name in names):
            return kind(empty_config)
    return ModelOpt(empty_config)


def default_for(model_type: object, entries: Iterable[Entry]) -> type[WritableDialect]:
    """Returns gpt-oss's dialect for that model if it can hold the entries, and else compressed-tensors."""
    is_gpt_oss = model_type == GptOss.model_type and all(map(GptOss.can_hold, entries))
    return GptOss if is_gpt_oss else CompressedTensors


def writable(name: object, model_type: object = None) -> type[WritableDialect] | None:
    """Returns the writable dialect of that name. None stays None, for the writer to choose by the weights."""
    if name is None:
        return None
    if not isinstance(name, str) or name not in WRITABLE:
        *first, last = map(repr, WRITABLE)
        raise ValueError(f"dialect must be {', '.join(first)} or {last}, got {name!r}")
    if name == GptOss.name and model_type not in (None, GptOss.model_type):
        raise CheckpointError(f"the {name} dialect is for that architecture alone, got {model_type!r}")
    return WRITABLE[name]
