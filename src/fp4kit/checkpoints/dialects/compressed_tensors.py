"""compressed-tensors, which llm-compressor writes and vLLM and transformers read."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fp4kit.checkpoints.dialects import transforms
from fp4kit.checkpoints.dialects.base import Contents, Description, Pool
from fp4kit.checkpoints.dialects.layered import Spelling, WritableLayeredDialect
from fp4kit.checkpoints.dialects.targets import Targets
from fp4kit.checkpoints.documents import Section
from fp4kit.checkpoints.entries import Entry, Scheme
from fp4kit.checkpoints.experts import is_expert
from fp4kit.checkpoints.readers import TRANSFORMERS, VLLM
from fp4kit.core.formats import FORMATS, FORMATS_BY_BLOCK_SIZE

PACKINGS = {f"{name}-pack-quantized": name for name in FORMATS}
MIXED = "mixed-precision"
_OTHER_PACKINGS = (MIXED, "float-quantized", "naive-quantized", "mxfp8-quantized", "dense")

_FLOAT4 = {"num_bits": 4, "type": "float", "symmetric": True}
_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_WEIGHTS = {
    "nvfp4": {**_FLOAT4, "group_size": 16, "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {**_FLOAT4, "group_size": 32, "strategy": "group", "scale_dtype": "torch.uint8"},
}
_ACTIVATIONS = {
    None: None,
    # Block scales are found on each call, under a stored global scale.
    "nvfp4": {**_WEIGHTS["nvfp4"], "dynamic": "local"},
    "mxfp4": {**_WEIGHTS["mxfp4"], "dynamic": True},
    "fp8": {**_FLOAT8, "strategy": "token", "dynamic": True},
}


class Group(NamedTuple):
    formats: set[str]
    activations: Section
    has_output_activations: bool
    targets: Targets


class CompressedTensors(WritableLayeredDialect):
    name = "compressed-tensors"
    telltales = (".weight_packed", ".weight_global_scale")
    spelling = Spelling("weight_packed", "weight_global_scale", "input_global_scale", True, (1,))
    cache_scale = "{0}.{1}_scale"

    def __init__(self, statement: Section) -> None:
        super().__init__(statement)
        self.transforms = transforms.Transforms(statement)
        self.groups: list[Group] = []
        if not statement:
            return
        packing = statement.one_of("format", (*PACKINGS, *_OTHER_PACKINGS), MIXED)
        statement.child("sparsity_config").one_of("format", ["dense"], "dense")
        for group in statement.children("config_groups").values():
            self._add(group, group.one_of("format", (*PACKINGS, *_OTHER_PACKINGS), packing))
        if not self.groups and packing in PACKINGS:
            self.formats.add(PACKINGS[packing])
        cache = statement.child("kv_cache_scheme").values
        is_fp8 = (cache.get("num_bits"), cache.get("type"), cache.get("strategy", "tensor")) == (
            8,
            "float",
            "tensor",
        )
        # Scales that were measured on rotated keys do not suit keys that are not.
        self.has_fp8_cache = is_fp8 and not self.transforms.attention_holders

    def _add(self, group: Section, packing: str) -> None:
        if not (weights := group.child("weights")):
            return
        weights.one_of("type", ["float"], "float")
        weights.one_of("symmetric", [True], True)
        if weights.one_of("num_bits", (4, 8), 4) == 8:
            if block := weights.get("block_structure", list):
                if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
                    raise weights.refusal("block_structure", "must be two positive sizes")
                self.fp8_blocks.append((block[0], block[1]))
            elif (size := weights.get("group_size", int, 0)) > 0:
                self.fp8_blocks.append((1, size))
            return
        formats = {PACKINGS[packing]} if packing in PACKINGS else set(FORMATS)
        sizes = [size for size, name in FORMATS_BY_BLOCK_SIZE.items() if name in formats]
        if size := weights.one_of("group_size", (*sizes, None)):
            formats = {FORMATS_BY_BLOCK_SIZE[size]}
        self.formats |= formats
        inputs, outputs = group.child("input_activations"), group.child("output_activations")
        self.groups.append(Group(formats, inputs, bool(outputs), Targets(group, "targets")))

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        groups = [group for group in self.groups if format in group.formats]
        # A layer's name outranks its class.
        named = [group for group in groups if group.targets.name(layer)]
        groups = named or [group for group in groups if group.targets.include(layer)] or groups
        kinds = {_activations(group, format) for group in groups} or {None}
        activations = kinds.pop() if len(kinds) == 1 else "ambiguously stated"
        return Scheme(
            format, activations, *(self.transforms.size(side, layer, shape) for side in ("input", "output"))
        )

    def take_weights(self, pool: Pool) -> list[Entry]:
        return self.transforms.settle(pool, super().take_weights(pool))

    @classmethod
    def describe(cls, contents: Contents) -> Description:
        groups: dict[str, Any] = {}
        grouped = contents.grouped()
        for (format, activations), layers in grouped.items():
            if activations not in _ACTIVATIONS:
                raise cls.inexpressible(f"{activations} activations", layers[0])
            groups[f"group_{len(groups)}"] = {
                "format": f"{format}-pack-quantized",
                "targets": ["Linear"] if len(grouped) == 1 else _targets(contents, layers),
                "weights": {**_WEIGHTS[format], "dynamic": False},
                "input_activations": _ACTIVATIONS[activations],
                "output_activations": None,
            }
        packings = {group["format"] for group in groups.values()}
        cache = {**_FLOAT8, "strategy": "tensor", "dynamic": False}
        transform_config, matrices = transforms.describe(contents)
        config = {
            "quant_method": cls.name,
            "format": packings.pop() if len(packings) == 1 else MIXED,
            "quantization_status": "compressed",
            "config_groups": groups,
            # vLLM looks dense experts up one by one, however the file holds them.
            "ignore": contents.spelt(contents.left_alone)
            + [rf"re:{re.escape(name)}\..*" for name in contents.spelt(contents.dense_experts)],
            "kv_cache_scheme": cache if contents.has_fp8_cache else None,
            "sparsity_config": {},
            "transform_config": transform_config,
        }
        return Description(config, {}, matrices)

    @classmethod
    def stop(cls, quantization_config: dict[str, Any], misreadings: Mapping[str, str]) -> Mapping[str, str]:
        """Adds a key where only that reader forbids unknown ones. Its error quotes the key."""
        config = quantization_config
        sections = {TRANSFORMERS: config["config_groups"]["group_0"], VLLM: config["transform_config"]}
        for reader, mistake in misreadings.items():
            sections[reader][f"{reader} would {mistake}; use fp4kit.load_model"] = True
        return {}


def _targets(contents: Contents, layers: list[str]) -> list[str]:
    """A group's layers by name. transformers finds the experts' group by a regex that mentions them."""
    first_expert = itertools.islice(filter(is_expert, layers), 1)
    return [*contents.spelt(layers), *(f"re:{re.escape(layer)}$" for layer in first_expert)]


def _activations(group: Group, weight_format: str) -> str | None:
    if group.has_output_activations:
        return "quantised output"
    if not (stated := group.activations):
        return None
    bits, kind = stated.get("num_bits", int, 8), stated.get("type", str, "int")
    is_dynamic, strategy = stated.values.get("dynamic") is True, stated.get("strategy", str, "tensor")
    if (bits, kind) == (4, "float"):
        format = FORMATS_BY_BLOCK_SIZE.get(stated.get("group_size", int, FORMATS[weight_format].block_size))
        if format == "mxfp4" or (format == "nvfp4" and not is_dynamic):
            return format
    if (bits, kind, is_dynamic, strategy) == (8, "float", True, "token"):
        return "fp8"
    return f"{'dynamic' if is_dynamic else 'static'} {kind}{bits} ({strategy})"
