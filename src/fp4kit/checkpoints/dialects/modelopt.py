"""NVIDIA's Model Optimizer (ModelOpt), whose checkpoints TensorRT-LLM, vLLM and SGLang read."""

from __future__ import annotations

from typing import Any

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
from fp4kit.checkpoints.weights import Entry, Scheme, format_of, fp4_entry, weight_shape
from fp4kit.core.formats import FORMATS

MIXED = "MIXED_PRECISION"
_STATIC_FP8 = "static float8 (tensor)"
# Maps each `quant_algo` to its weight format and activation format.
_WRITTEN: dict[str, tuple[str, str | None]] = {
    "NVFP4": ("nvfp4", "nvfp4"),
    "W4A16_NVFP4": ("nvfp4", None),
    "MXFP4": ("mxfp4", "mxfp4"),
    "W4A16_MXFP4": ("mxfp4", None),
}
FP4_ALGORITHMS = {
    **_WRITTEN,
    "W4A8_NVFP4_FP8": ("nvfp4", _STATIC_FP8),
    "W4A8_MXFP4_FP8": ("mxfp4", _STATIC_FP8),
    # Plain NVFP4 wherever AWQ's scales were folded into the layers before. Any others are refused by name.
    "NVFP4_AWQ": ("nvfp4", "nvfp4"),
}
_BLOCKED_FP8 = ("FP8_PB_WO", "FP8_BLOCK_SCALES")
_FP8 = ("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", *_BLOCKED_FP8)


class ModelOpt(WritableLayeredDialect):
    name = "modelopt"
    names = PartNames("weight", "weight_scale_2", "input_scale")
    cache_scale = "{0}.{1}_proj.{1}_scale"

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        # "" stands for every layer.
        self.algorithms: dict[str, str] = {}
        self.in_use: set[str] = set()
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
        elif algorithm in _BLOCKED_FP8 and (size := section.get("group_size", int, 0)) > 0:
            self.fp8_blocks.append((size, size))

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        own = self.algorithms.get(layer)
        candidates = [FP4_ALGORITHMS[each] for each in ({own} if own else self.in_use)]
        kinds = {activations for each, activations in candidates if each == format} or {None}
        return Scheme(format, kinds.pop() if len(kinds) == 1 else "ambiguously stated")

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
    def describe(cls, contents: Contents) -> Description:
        for layer, scheme in contents.schemes.items():
            if scheme.is_rotated:
                raise cls.inexpressible("a Hadamard rotation", layer)
        names = {scheme: algorithm for algorithm, scheme in _WRITTEN.items()}
        groups: dict[str, Any] = {}
        by_layer: dict[str, Any] = {}
        grouped = contents.grouped()
        for (format, activations), layers in grouped.items():
            if (format, activations) not in names:
                raise cls.inexpressible(f"{format} weights with {activations} activations", layers[0])
            algorithm = {"quant_algo": names[format, activations], "group_size": FORMATS[format].block_size}
            by_layer |= dict.fromkeys(layers, algorithm)
            groups[f"group_{len(groups)}"] = _group(
                format, activations, layers if len(grouped) > 1 else ["Linear"]
            )

        body = algorithm if len(grouped) == 1 else {"quant_algo": MIXED, "quantized_layers": by_layer}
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
    weights = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": FORMATS[format].block_size}
    if format == "mxfp4":
        weights["strategy"] = "group"
    inputs = {"input_activations": {**weights, "dynamic": activations == "mxfp4"}} if activations else {}
    return {**inputs, "weights": weights, "targets": targets}
