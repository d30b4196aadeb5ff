"""One adapter for each library's way of storing FP4, and the choice among them."""

from __future__ import annotations

from collections.abc import Collection

from fp4kit.checkpoints.dialects.base import Dialect, Pool, WritableDialect
from fp4kit.checkpoints.dialects.compressed_tensors import CompressedTensors
from fp4kit.checkpoints.dialects.gpt_oss import GptOss
from fp4kit.checkpoints.dialects.modelopt import ModelOpt
from fp4kit.checkpoints.dialects.quark import Quark
from fp4kit.checkpoints.dialects.torchao import TorchAO
from fp4kit.checkpoints.documents import Section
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


def stated(statement: Section) -> Dialect:
    """The dialect that a quantisation config names."""
    method = statement.get("quant_method", str, "").lower().replace("_", "-")
    # Serving engines add suffixes, as in "modelopt_fp4", and ModelOpt's older files name no method.
    if method.startswith("modelopt") or (
        not method and {"quant_algo", "quantization"} & set(statement.values)
    ):
        method = "modelopt"
    if method not in _BY_METHOD:
        raise statement.refusal(
            "quant_method", f"must be a scheme that fp4kit knows ({', '.join(_BY_METHOD)})"
        )
    return _BY_METHOD[method](statement)


def inferred(names: Collection[str], nothing: Section) -> Dialect:
    """For tensors that come with no config. The last choice also takes those that are not quantised."""
    for kind in (TorchAO, GptOss, CompressedTensors, Quark):
        if any(name.endswith(kind.telltales) for name in names):
            return kind(nothing)
    return ModelOpt(nothing)


def writable(name: object, model_type: object = None) -> type[WritableDialect]:
    """With no name, the default for that kind of model."""
    if name is None:
        return GptOss if model_type == GptOss.model_type else CompressedTensors
    if not isinstance(name, str) or name not in WRITABLE:
        *first, last = map(repr, WRITABLE)
        raise ValueError(f"dialect must be {', '.join(first)} or {last}, got {name!r}")
    if name == GptOss.name and model_type not in (None, GptOss.model_type):
        raise CheckpointError(f"the {name} dialect is for that architecture alone, got {model_type!r}")
    return WRITABLE[name]
