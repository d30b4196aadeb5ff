"""An adapter for each library's way of storing FP4 (a dialect), and the choice among them."""

from __future__ import annotations

from collections.abc import Collection

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import Dialect, Pool, WritableDialect
from fp4kit.checkpoints.dialects.compressed_tensors import CompressedTensors
from fp4kit.checkpoints.dialects.gpt_oss import GptOss
from fp4kit.checkpoints.dialects.modelopt import ModelOpt
from fp4kit.checkpoints.dialects.quark import Quark
from fp4kit.checkpoints.dialects.torchao import TorchAO
from fp4kit.checkpoints.errors import CheckpointError

__all__ = [
    "WRITABLE",
    "CompressedTensors",
    "Dialect",
    "GptOss",
    "ModelOpt",
    "Pool",
    "WritableDialect",
    "inferred",
    "stated",
    "writable",
]

_BY_METHOD: dict[str, type[Dialect]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
    "quark": Quark,
    "mxfp4": GptOss,
    "torchao": TorchAO,
}
WRITABLE: dict[str, type[WritableDialect]] = {
    each.name: each for each in (CompressedTensors, ModelOpt, GptOss)
}


def from_config(quant_config: Section) -> Dialect:
    """Returns the dialect that a quantisation config names."""
    method = quant_config.get("quant_method", str, "").lower().replace("_", "-")
    # Serving engines add suffixes, as in "modelopt_fp4", and ModelOpt's older files name no method.
    if method.startswith("modelopt") or (
        not method and {"quant_algo", "quantization"} & set(quant_config.values)
    ):
        method = "modelopt"
    if method not in _BY_METHOD:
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


def writable(name: object, model_type: object = None) -> type[WritableDialect]:
    """Returns the writable dialect of that name. None gives the default for `model_type`."""
    if name is None:
        return GptOss if model_type == GptOss.model_type else CompressedTensors
    if not isinstance(name, str) or name not in WRITABLE:
        *first, last = map(repr, WRITABLE)
        raise ValueError(f"dialect must be {', '.join(first)} or {last}, got {name!r}")
    if name == GptOss.name and model_type not in (None, GptOss.model_type):
        raise CheckpointError(f"the {name} dialect is for that architecture alone, got {model_type!r}")
    return WRITABLE[name]
