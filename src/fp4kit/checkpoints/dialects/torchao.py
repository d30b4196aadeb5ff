"""torchao's tensor subclasses, flattened into safetensors with a JSON record of each in the header."""

from __future__ import annotations

import functools
import math

import torch

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import Dialect, Pool
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.weights import (
    FP8_DTYPES,
    SCALE_DTYPES,
    Entry,
    Scheme,
    fp4_entry,
    fp8_entry,
    weight_shape,
)
from fp4kit.core.formats import DTYPES_BY_NAME, MXFP4, NVFP4, Format
from fp4kit.core.layouts import BLOCKED_SCALES

_FORMATS = {"MXTensor": MXFP4, "NVFP4Tensor": NVFP4, "Float8Tensor": None}
_KNOWN_PARTS = {"qdata", "scale", "per_tensor_scale", "act_per_tensor_scale"}


class TorchAO(Dialect):
    name = "torchao"
    marker_suffixes = ("_qdata",)

    def take_weights(self, pool: Pool) -> list[Entry]:
        records = {
            name: Section.parse(text, metadata.file, name)
            for metadata in pool.metadata
            for name, text in metadata.values.items()
            if text.startswith('{"_type"')
        }
        weights = []
        for name, record in records.items():
            if record.one_of("_type", ("Tensor", *_FORMATS)) != "Tensor":
                weights.append(_take(name, record, pool))
        return weights


def _take(name: str, record: Section, pool: Pool) -> Entry:
    layer, _, parameter = name.rpartition(".")
    parts: dict[str, Stored] = {}
    for part in dict.fromkeys(("qdata", "scale", *record.strings("_tensor_data_names"))):
        key = f"{layer}._{parameter}_{part}"
        if (stored := pool.take(key)) is None:
            raise CheckpointError(
                f"is missing, though the header lists it as part of {name}", record.file, key
            )
        if part not in _KNOWN_PARTS:
            raise stored.error("is a part of a quantised weight that fp4kit does not know how to apply")
        parts[part] = stored

    fields, format = record.child("_data"), _FORMATS[record.values["_type"]]
    dtype = DTYPES_BY_NAME.get(fields.child("orig_dtype").get("_data", str), pool.dtype)
    codes, scales = parts["qdata"], parts["scale"]
    is_fp8 = format is None or codes.dtype in FP8_DTYPES
    if format is not None:
        fields.one_of("block_size", [format.block_size])
        if not is_fp8:
            fields.child("elem_dtype").one_of("_data", ["float4_e2m1fn_x2"], "float4_e2m1fn_x2")
        if fields.get("is_swizzled_scales", bool):
            scales = _row_major(scales, codes.shape if is_fp8 else weight_shape(codes), format)
    if format is None or is_fp8:
        return fp8_entry(name, dtype, codes, scales)

    input_scale = parts.get("act_per_tensor_scale")
    activations = None
    if fields.values.get("act_quant_kwargs"):
        activations = "dynamic nvfp4" if format is NVFP4 and input_scale is None else format.name
    scheme = Scheme(format.name, activations)
    return fp4_entry(name, scheme, dtype, codes, scales, parts.get("per_tensor_scale"), input_scale)


def _row_major(scales: Stored, weight_shape: tuple[int, ...], format: Format) -> Stored:
    """Unswizzles blocked scales. Only the record says that they are blocked: their shape may not."""
    shape = (*weight_shape[:-1], weight_shape[-1] // format.block_size)
    scales.expect_dtype(*SCALE_DTYPES[format.scale_type])
    if math.prod(scales.shape) != (count := math.prod(BLOCKED_SCALES.padded(shape))):
        raise scales.error(f"must hold {count} blocked scales, got shape {list(scales.shape)}")
    untile = functools.partial(BLOCKED_SCALES.untile, shape=shape)
    return scales.viewed_as(shape, lambda tensor: untile(tensor.view(torch.uint8)))
