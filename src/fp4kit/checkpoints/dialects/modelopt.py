"""NVIDIA's Model Optimizer (ModelOpt), whose checkpoints TensorRT-LLM, vLLM and SGLang read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp4kit._version import __version__
from fp4kit.checkpoints.aux_files import MODELOPT_CONFIG
from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import (
    SCALES,
    Contents,
    Description,
    PartNames,
    Pool,
    WritableLayeredDialect,
)
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.weights import (
    FP8,
    FP8_BLOCK,
    STATIC_FP8,
    Entry,
    Scheme,
    format_of,
    fp4_entry,
    weight_shape,
)
from fp4kit.core.formats import FORMATS, Fp8Format

MIXED = "MIXED_PRECISION"
# Maps each `quant_algo` to its weight format and activation format.
_WRITTEN: dict[str, tuple[str, str | None]] = {
    "NVFP4": ("nvfp4", "nvfp4"),
    "W4A16_NVFP4": ("nvfp4", None),
    "MXFP4": ("mxfp4", "mxfp4"),
    "W4A16_MXFP4": ("mxfp4", None),
}
FP4_ALGORITHMS = {
    **_WRITTEN,
    "W4A8_NVFP4_FP8": ("nvfp4", STATIC_FP8),
    "W4A8_MXFP4_FP8": ("mxfp4", STATIC_FP8),
    # Plain NVFP4 wherever AWQ's scales were folded into the layers before. Any others are refused by name.
    "NVFP4_AWQ": ("nvfp4", "nvfp4"),
}
_BLOCKED_FP8 = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_WEIGHT_ONLY_FP8 = "W8A16_FP8"
# The algorithm for each FP8 format, unless its activations are static. It also decides the activations.
_BY_FP8_FORMAT = {
    "fp8-tensor": _WEIGHT_ONLY_FP8,
    "fp8": "FP8_PER_CHANNEL_PER_TOKEN",
    "fp8-128x128": _BLOCKED_FP8[0],
    "mxfp8": "MXFP8",
}
_FP8 = ("FP8", *_BY_FP8_FORMAT.values(), _BLOCKED_FP8[1])
_ALGORITHM_OF: dict[tuple[str, str | None], str] = {
    **{scheme: algorithm for algorithm, scheme in _WRITTEN.items()},
    **{(format, each): algorithm for format, algorithm in _BY_FP8_FORMAT.items() for each in (None, FP8)},
    ("fp8-tensor", STATIC_FP8): "FP8",
}


class ModelOpt(WritableLayeredDialect):
    name = "modelopt"
    names = PartNames("weight", "weight_scale_2", "input_scale")
    cache_scale = "{0}.{1}_proj.{1}_scale"

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        # "" stands for every layer.
        self.algorithms: dict[str, str] = {}
        self.in_use: set[str] = set()
        self.fp8_algorithms: dict[str, str] = {}
        if not quant_config:
            return
        body = quant_config.child("quantization") or quant_config
        # Its `config_groups` only restate the algorithm.
        is_mixed = body.get("quant_algo", str, "").upper() == MIXED
        for layer, section in (body.children("quantized_layers") if is_mixed else {"": body}).items():
            self._add(layer, section)
        cache = body.values.get("kv_cache_scheme") or body.values.get("kv_cache_quant_algo")
        self.has_fp8_cache = cache == "FP8" or (isinstance(cache, dict) and cache.get("num_bits") == 8)

    def _add(self, layer: str, section: Section) -> None:
        algorithm = section.get("quant_algo", str, "").upper()
        if algorithm in FP4_ALGORITHMS:
            self.formats.add(format := FP4_ALGORITHMS[algorithm][0])
            section.one_of("group_size", (FORMATS[format].block_size, None))
            self.algorithms[layer] = algorithm
            self.in_use.add(algorithm)
        elif algorithm not in _FP8:
            raise section.invalid(
                "quant_algo", f"must be a scheme that fp4kit knows ({', '.join((*FP4_ALGORITHMS, *_FP8))})"
            )
        else:
            self.fp8_algorithms[layer] = algorithm
            if algorithm in _BLOCKED_FP8 and (size := section.get("group_size", int, FP8_BLOCK)) > 0:
                self.fp8_blocks.append((size, size))

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        own = self.algorithms.get(layer)
        candidates = [FP4_ALGORITHMS[each] for each in ({own} if own else self.in_use)]
        kinds = {activations for each, activations in candidates if each == format} or {None}
        return Scheme(format, kinds.pop() if len(kinds) == 1 else "ambiguously stated")

    def quantises_fp8_inputs(self, layer: str) -> bool:
        # A layer's experts may be listed together.
        pieces = layer.split(".")
        names = (".".join(pieces[:end]) for end in range(len(pieces), -1, -1))
        return next(filter(None, map(self.fp8_algorithms.get, names)), _WEIGHT_ONLY_FP8) != _WEIGHT_ONLY_FP8

    def take_weights(self, pool: Pool) -> list[Entry]:
        stacks = [name for name, each in pool.tensors.items() if each.dtype == "U8" and len(each.shape) == 3]
        found = [self._take_stack(pool, name) for name in stacks if f"{name}_{SCALES}" in pool.tensors]
        return found + super().take_weights(pool)

    def _take_stack(self, pool: Pool, name: str) -> Entry:
        """Takes Llama 4's or gpt-oss's experts, which ModelOpt leaves stacked and transposed: [E, K/2, N]."""
        codes, scales = (_transposed(pool.tensors.pop(each)) for each in (name, f"{name}_{SCALES}"))
        format = format_of(codes, scales, self.formats or FORMATS)
        scheme = self.scheme(name.rpartition(".")[0], format.name, weight_shape(codes))
        global_name, input_scale = f"{name}_{self.names.global_scale}", pool.take(f"{name}_input_scale")
        global_scale = pool.require(global_name, codes) if format.has_global_scale else pool.take(global_name)
        return fp4_entry(name, scheme, pool.dtype, codes, scales, global_scale, input_scale)

    @classmethod
    def fp8_scales(cls, format: Fp8Format, grid: Tensor, dtype: torch.dtype) -> Tensor:
        if format.block_rows > 1:
            return grid[:, None, :, None]
        return grid.flatten() if format.name == FP8 else super().fp8_scales(format, grid, dtype)

    @classmethod
    def describe(cls, contents: Contents) -> Description:
        for layer, scheme in contents.schemes.items():
            if scheme.is_rotated:
                raise cls.inexpressible("a Hadamard rotation", layer)
        groups: dict[str, Any] = {}
        by_layer: dict[str, Any] = {}
        grouped = contents.grouped()
        is_mixed = len(grouped) > 1 or contents.has_packed_embedding
        for (format, activations), layers in grouped.items():
            if (format, activations) not in _ALGORITHM_OF:
                raise cls.inexpressible(f"{format} weights with {activations} activations", layers[0])
            algorithm: dict[str, Any] = {"quant_algo": _ALGORITHM_OF[format, activations]}
            if format in FORMATS:
                algorithm["group_size"] = FORMATS[format].block_size
            by_layer |= dict.fromkeys(layers, algorithm)
            groups[f"group_{len(groups)}"] = _group(format, activations, layers if is_mixed else ["Linear"])

        body = {"quant_algo": MIXED, "quantized_layers": by_layer} if is_mixed else algorithm
        producer = {"name": "fp4kit", "version": __version__}
        unquantized = contents.with_aliases(contents.unquantized)
        config = {
            "quant_method": cls.name,
            **body,
            "config_groups": groups,
            "ignore": unquantized,
            "producer": producer,
        }
        if contents.has_fp8_cache:
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        own = {
            **body,
            "kv_cache_quant_algo": "FP8" if contents.has_fp8_cache else None,
            "exclude_modules": unquantized,
        }
        return Description(config, {MODELOPT_CONFIG: {"producer": producer, "quantization": own}}, {})


def _transposed(stored: Stored) -> Stored:
    return stored.viewed_as((*stored.shape[:-2], *stored.shape[:-3:-1]), lambda tensor: tensor.mT)


def _group(format: str, activations: str | None, targets: list[str]) -> dict[str, Any]:
    if format not in FORMATS:
        weights = {"dynamic": False, "num_bits": 8, "type": "float"}
        is_weight_only = _ALGORITHM_OF[format, activations] == _WEIGHT_ONLY_FP8
        stated = (
            {} if is_weight_only else {"input_activations": {**weights, "dynamic": activations != STATIC_FP8}}
        )
        return {**stated, "weights": weights, "targets": targets}
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": FORMATS[format].block_size}
    if format == "mxfp4":
        weights["strategy"] = "group"
    inputs = {"input_activations": {**weights, "dynamic": activations == "mxfp4"}} if activations else {}
    return {**inputs, "weights": weights, "targets": targets}
