"""AMD's Quark."""

from __future__ import annotations

import fnmatch
import glob

from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import LayeredDialect, PartNames
from fp4kit.checkpoints.weights import Scheme
from fp4kit.core.formats import FORMATS, FORMATS_BY_BLOCK_SIZE

_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")


class Quark(LayeredDialect):
    name = "quark"
    marker_suffixes = (".input_scale_2",)
    names = PartNames("weight", "weight_scale_2", "input_scale_2")

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        check_settings(quant_config)
        # A layer takes the rule with its own name, or else the first whose glob it matches.
        self.named = quant_config.children("layer_quant_config")
        self.globs = [(name, rule) for name, rule in self.named.items() if glob.has_magic(name)]
        for_linears = quant_config.child("layer_type_quant_config").child("Linear")
        self.globs += [
            ("*", rule) for rule in (for_linears, quant_config.child("global_quant_config")) if rule
        ]
        for _, rule in (*self.named.items(), *self.globs):
            for weight in _stages(rule, "weight")[:1]:
                self._add(weight)
        outputs = [
            each
            for rule in quant_config.children("kv_cache_quant_config").values()
            for each in _stages(rule, "output_tensors")
        ]
        self.has_fp8_cache = bool(outputs) and all(
            _kind(each) == ("fp8_e4m3", "per_tensor") for each in outputs
        )

    def _add(self, weight: Section) -> None:
        if weight.one_of("dtype", ("fp4", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16")) == "fp4":
            size = weight.one_of("group_size", (*FORMATS_BY_BLOCK_SIZE, None))
            self.formats |= {FORMATS_BY_BLOCK_SIZE[size]} if size else set(FORMATS)

    def _rule_of(self, layer: str) -> Section:
        matching = (rule for pattern, rule in self.globs if fnmatch.fnmatchcase(layer, pattern))
        return self.named[layer] if layer in self.named else next(matching, self.quant_config)

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        return _scheme(self._rule_of(layer), format)

    def quantises_fp8_inputs(self, layer: str) -> bool:
        return any(_kind(each)[0] == "fp8_e4m3" for each in _stages(self._rule_of(layer), "input_tensors"))


def check_settings(quant_config: Section) -> None:
    """Raises on weights that are only fake-quantised, and on rotations that must be run."""
    quant_config.child("export").one_of("weight_format", ["real_quantized"], "real_quantized")
    for algorithm in _stages(quant_config, "algo_config"):
        for key in _ONLINE_ROTATIONS:
            if algorithm.values.get(key):
                raise algorithm.invalid(key, "must be off, as fp4kit does not run Quark's rotations")


def scheme_of_rule(rule: Section) -> Scheme | None:
    """Returns the scheme that a rule gives its layers, if their weights are FP4."""
    if not (weights := _stages(rule, "weight")) or _kind(weights[0])[0] != "fp4":
        return None
    return _scheme(rule, FORMATS_BY_BLOCK_SIZE[weights[0].one_of("group_size", FORMATS_BY_BLOCK_SIZE)])


def _scheme(rule: Section, format: str) -> Scheme:
    inputs = _stages(rule, "input_tensors")
    return Scheme(format, _activations(inputs[0], format) if inputs else None)


def _stages(section: Section, key: str) -> list[Section]:
    """Returns a quantiser's stages. Quark describes NVFP4 as two: the elements, and then their scales."""
    if isinstance(section.values.get(key), list):
        return list(section.children(key).values())
    return [stage] if (stage := section.child(key)) else []


def _kind(stage: Section) -> tuple[str, str]:
    return stage.get("dtype", str, "unknown"), stage.get("qscheme", str, "per_tensor")


def _activations(stage: Section, weight_format: str) -> str | None:
    dtype, granularity = _kind(stage)
    is_dynamic = stage.get("is_dynamic", bool, False)
    size = stage.get("group_size", int, FORMATS[weight_format].block_size)
    if dtype == "fp4" and size in FORMATS_BY_BLOCK_SIZE:
        return FORMATS_BY_BLOCK_SIZE[size]
    if (dtype, granularity, is_dynamic) == ("fp8_e4m3", "per_channel", True):
        return "fp8"
    return f"{'dynamic' if is_dynamic else 'static'} {dtype} ({granularity})"
