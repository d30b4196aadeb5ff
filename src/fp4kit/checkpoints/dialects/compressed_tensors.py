"""compressed-tensors, which llm-compressor writes, and vLLM and transformers read.

Its config picks layers with targets, and may put Hadamard transforms around them. A transform is either
folded into the weights already, or must be run online.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit import reference
from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.base import (
    Contents,
    Description,
    PartNames,
    Pool,
    WritableLayeredDialect,
    block_size,
)
from fp4kit.checkpoints.errors import CheckpointError
from fp4kit.checkpoints.experts import is_expert
from fp4kit.checkpoints.headers import Stored
from fp4kit.checkpoints.readers import TRANSFORMERS, VLLM, remedy
from fp4kit.checkpoints.weights import FP8, STATIC_FP8, Entry, Scheme
from fp4kit.core.formats import FORMATS, FORMATS_BY_BLOCK_SIZE, MXFP8, Format, Fp8Format, stored_format

# --- Targets


def _aliases(layer: str) -> set[str]:
    """Returns the names that a config may use for `layer`. A multimodal model's files name it differently."""
    inner = layer.removeprefix("language_model.")
    moved = "model.language_model." + inner.removeprefix("model.")
    return {layer, f"model.{layer}"} | ({inner, moved} if inner != layer else set())


class Targets:
    """A list of layers, each given by name, by `re:` and a regular expression, or by class."""

    def __init__(self, section: Section, key: str) -> None:
        patterns = section.strings(key)
        self.names = {pattern for pattern in patterns if not pattern.startswith("re:")}
        try:
            self.expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
        except re.error as error:
            raise section.invalid(key, f"must hold valid regular expressions ({error})") from error

    def name(self, layer: str) -> bool:
        """Returns whether a name or a regular expression matches `layer`. Classes do not count."""
        spellings = _aliases(layer)
        return bool(spellings & self.names) or any(
            expression.match(each) for expression in self.expressions for each in spellings
        )

    def include(self, layer: str, is_linear: bool = True) -> bool:
        return (is_linear and "Linear" in self.names) or self.name(layer)


# --- Transforms


IN_THE_WEIGHTS = ("weight_input", "weight_output")
# The online locations, each with the axis of the weight that it rotates.
AROUND_LAYERS = {"input": -1, "output": -2}
# One orthogonal matrix on both queries and keys cancels in their product, unless the cache is quantised.
IN_ATTENTION = ("q_attn", "k_cache")
# A transform's matrix is stored in the file, at 8 bytes an element.
MAX_HADAMARD_SIZE = 1 << 14
EMBEDDING = re.compile(r"(.*\.)?(embed_(tokens|in|positions)\w*|\w*embeddings?|pos_embed|wte|wpe|shared)")


def sylvester(size: int) -> Tensor:
    """Returns Sylvester's Hadamard matrix, of ones and minus ones."""
    return reference.rotate(torch.eye(size), size).sign()


def _is_sylvester(matrix: Tensor) -> bool:
    size = len(matrix)
    return size & (size - 1) == 0 and torch.equal(matrix.float(), sylvester(size))


@dataclasses.dataclass(eq=False)
class TransformRule:
    """One online application of a transform, around the layers that it targets."""

    section: Section
    # The submodule of those layers that holds its matrix.
    holder: str
    location: str
    # None means the whole width of the layer.
    size: int | None
    targets: Targets
    ignore: Targets
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    def applies(self, layer: str, is_linear: bool = True) -> bool:
        return self.targets.include(layer, is_linear) and not self.ignore.include(layer, is_linear)


class Transforms:
    """The online transforms of a `transform_config`."""

    def __init__(self, quant_config: Section) -> None:
        self.quant_config = quant_config
        self.rules: list[TransformRule] = []
        self.attention_holders: list[str] = []
        for name, group in quant_config.child("transform_config").children("config_groups").items():
            steps = list(group.children("apply").values())
            for step in steps:
                step.one_of("location", (*IN_THE_WEIGHTS, *AROUND_LAYERS, *IN_ATTENTION))
            if online := [step for step in steps if step.values["location"] not in IN_THE_WEIGHTS]:
                self._add(name, group, online)

    def _add(self, name: str, group: Section, steps: list[Section]) -> None:
        group.one_of("type", ["hadamard"])
        for key in ("randomize", "requires_grad"):
            group.one_of(key, [False], False)
        size = group.get("head_dim", int)
        if size is not None and (not 0 < size <= MAX_HADAMARD_SIZE or size & (size - 1)):
            raise group.invalid("head_dim", f"must be a power of two up to {MAX_HADAMARD_SIZE}")
        in_attention: dict[str, list[object]] = {location: [] for location in IN_ATTENTION}
        for step in steps:
            location = step.values["location"]
            if location in IN_ATTENTION:
                in_attention[location].append((step.strings("targets"), step.strings("ignore")))
                self.attention_holders.append(f"{name}_{location}")
            else:
                layers = Targets(step, "targets"), Targets(step, "ignore")
                self.rules.append(TransformRule(step, f"{name}_{location}", location, size, *layers))
        if in_attention["q_attn"] != in_attention["k_cache"]:
            raise group.invalid("apply", "must transform q_attn and k_cache together or not at all")

    def size(self, location: str, layer: str, shape: tuple[int, ...], is_linear: bool = True) -> int | None:
        """Returns the size of the rotation at this side of the layer, or None if there is none."""
        rules = [rule for rule in self.rules if rule.location == location and rule.applies(layer, is_linear)]
        if not rules:
            return None
        if len(rules) > 1:
            raise self._error(layer, f"has {len(rules)} transforms on its {location}, and fp4kit runs one")
        width = shape[AROUND_LAYERS[location]]
        size = rules[0].sizes[layer] = rules[0].size or width
        if not 0 < size <= MAX_HADAMARD_SIZE or width % size or size & (size - 1):
            raise self._error(layer, f"has an {location} of {width}, which no Hadamard blocks of {size} fit")
        return size

    def resolve(self, pool: Pool, weights: list[Entry]) -> list[Entry]:
        """Folds the rotations of non-FP4 layers into their weights, and checks the stored matrices."""
        matrices = self._take_matrices(pool)
        if not self.rules:
            return weights
        unquantised = Targets(self.quant_config, "ignore")
        dense = [entry for stored in pool.tensors.values() if (entry := Entry.of(stored)).is_layer_weight]
        for entry in dense:
            # Nothing in a file gives a layer's class, but its writer lists the Linears that it left alone.
            is_linear = not EMBEDDING.fullmatch(entry.layer)
            if (folded := self._folded(entry, pool, is_linear)) is entry:
                continue
            if not is_linear or not unquantised.name(entry.layer):
                raise entry.error(
                    "may be meant to have a transform run on it, but is not known to be a Linear"
                )
            pool.tensors[entry.name] = dataclasses.replace(pool.tensors[entry.name], read=folded.read)
        weights = [entry if entry.is_fp4 else self._folded(entry, pool, True) for entry in weights]

        has_head = any(entry.layer.endswith("lm_head") for entry in (*weights, *dense))
        for rule in self.rules:
            if not rule.sizes:
                raise rule.section.invalid("targets", "must match a Linear layer of the checkpoint")
            if pool.config.values.get("tie_word_embeddings") and not has_head and rule.applies("lm_head"):
                raise self._error(
                    "lm_head", "is tied to the embedding, so it cannot have a transform of its own"
                )
        for layer, holder, stored in matrices:
            sizes = [rule.sizes.get(layer) for rule in self.rules if rule.holder == holder]
            if sizes and stored.shape[0] not in sizes:
                raise stored.error(
                    f"has shape {list(stored.shape)}, which transform_config does not give this layer"
                )
        return weights

    def _take_matrices(self, pool: Pool) -> list[tuple[str, str, Stored]]:
        holders = {*self.attention_holders, *(rule.holder for rule in self.rules)}
        matrices = []
        for name in [name for name in pool.tensors if name.endswith(".weight")]:
            layer, _, holder = name.removesuffix(".weight").rpartition(".")
            if holder in holders:
                stored = pool.tensors.pop(name)
                if len(stored.shape) != 2 or not 0 < stored.shape[0] == stored.shape[1] <= MAX_HADAMARD_SIZE:
                    raise stored.error(f"must be a square matrix, got shape {list(stored.shape)}")
                pool.conditions.append((stored, _is_sylvester, "is not Sylvester's Hadamard matrix"))
                matrices.append((layer, holder, stored))
        return matrices

    def _folded(self, entry: Entry, pool: Pool, is_linear: bool) -> Entry:
        """Returns the entry with its rotations folded in. H is symmetric, so `(x H) Wᵀ H = x (H W H)ᵀ`."""
        before, after = (self.size(side, entry.layer, entry.shape, is_linear) for side in AROUND_LAYERS)
        if not before and not after:
            return entry
        if bias := pool.tensors.get(f"{entry.layer}.bias"):
            pool.tensors[bias.name] = dataclasses.replace(
                bias, read=functools.partial(_rotated, bias.read, pool.dtype, after)
            )
        entry = entry.expanded()
        return dataclasses.replace(
            entry, read=functools.partial(_rotated, entry.read, pool.dtype, before, after)
        )

    def _error(self, layer: str, cause: str) -> CheckpointError:
        return CheckpointError(cause, self.quant_config.file, layer)


def _rotated(
    read: Callable[[], Tensor], dtype: torch.dtype, last: int | None, first: int | None = None
) -> Tensor:
    rotated = reference.rotate(reference.rotate(read(), last).movedim(0, -1), first)
    return rotated.movedim(-1, 0).to(dtype).contiguous()


def _describe_transforms(contents: Contents) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the `transform_config` and its matrices. Each is stored once, under its first layer."""
    users: dict[tuple[str, int], list[str]] = {}
    for layer, scheme in contents.schemes.items():
        for location, size in zip(
            AROUND_LAYERS, (scheme.input_rotation, scheme.output_rotation), strict=True
        ):
            if size:
                users.setdefault((location, size), []).append(layer)
    # A file does not say what is an embedding or a tied head, so those with unusual names are listed too.
    unrotated = [
        *contents.unquantized,
        *(each for each in contents.embeddings if not EMBEDDING.fullmatch(each)),
    ]
    unrotated += ["lm_head"] * ("lm_head" not in contents.schemes)
    groups, matrices = {}, {}
    for (location, size), layers in users.items():
        # QuIP's names for the two sides.
        name = {"input": "v", "output": "u"}[location]
        name += str(size) if name in groups else ""
        is_all = len(layers) == len(contents.schemes)
        where = {
            "targets": ["Linear"] if is_all else contents.with_aliases(layers),
            "ignore": contents.with_aliases(unrotated) if is_all else [],
        }
        steps = (location, f"weight_{location}")[:: 1 if location == "input" else -1]
        groups[name] = {
            "type": "hadamard",
            "apply": [{**where, "location": step, "inverse": step == steps[1]} for step in steps],
            "head_dim": size,
            "precision": "torch.float32",
            "randomize": False,
            "requires_grad": False,
        }
        matrices[f"{layers[0]}.{name}_{location}.weight"] = sylvester(size)
    return {"config_groups": groups} if groups else {}, matrices


# --- The dialect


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
    marker_suffixes = (".weight_packed", ".weight_global_scale")
    names = PartNames("weight_packed", "weight_global_scale", "input_global_scale", True, (1,))
    cache_scale = "{0}.{1}_scale"

    def __init__(self, quant_config: Section) -> None:
        super().__init__(quant_config)
        self.transforms = Transforms(quant_config)
        self.groups: list[Group] = []
        self.fp8_groups: list[Group] = []
        if not quant_config:
            return
        packing = quant_config.one_of("format", (*PACKINGS, *_OTHER_PACKINGS), MIXED)
        quant_config.child("sparsity_config").one_of("format", ["dense"], "dense")
        for group in quant_config.children("config_groups").values():
            self._add(group, group.one_of("format", (*PACKINGS, *_OTHER_PACKINGS), packing))
        if not self.groups and packing in PACKINGS:
            self.formats.add(PACKINGS[packing])
        cache = quant_config.child("kv_cache_scheme").values
        is_fp8 = _is_float8(cache) and cache.get("strategy", "tensor") == "tensor"
        # Scales that were measured on rotated keys do not suit keys that are not.
        self.has_fp8_cache = is_fp8 and not self.transforms.attention_holders

    def _add(self, group: Section, packing: str) -> None:
        if not (weights := group.child("weights")):
            return
        weights.one_of("type", ["float"], "float")
        weights.one_of("symmetric", [True], True)
        inputs, outputs = group.child("input_activations"), group.child("output_activations")
        if weights.one_of("num_bits", (4, 8), 4) == 8:
            self.fp8_groups.append(Group({FP8}, inputs, bool(outputs), Targets(group, "targets")))
            if blocks := block_size(weights, "block_structure"):
                self.fp8_blocks += blocks
            elif (size := weights.get("group_size", int, 0)) > 0:
                self.fp8_blocks.append((1, size))
            return
        formats = {PACKINGS[packing]} if packing in PACKINGS else set(FORMATS)
        sizes = [size for size, name in FORMATS_BY_BLOCK_SIZE.items() if name in formats]
        if size := weights.one_of("group_size", (*sizes, None)):
            formats = {FORMATS_BY_BLOCK_SIZE[size]}
        self.formats |= formats
        self.groups.append(Group(formats, inputs, bool(outputs), Targets(group, "targets")))

    def scheme(self, layer: str, format: str, shape: tuple[int, ...]) -> Scheme:
        groups = _groups_of(layer, [group for group in self.groups if format in group.formats])
        kinds = {_activations(group, format) for group in groups} or {None}
        activations = kinds.pop() if len(kinds) == 1 else "ambiguously stated"
        return Scheme(
            format, activations, *(self.transforms.size(side, layer, shape) for side in AROUND_LAYERS)
        )

    def quantises_fp8_inputs(self, layer: str) -> bool:
        return any(_is_float8(group.activations.values) for group in _groups_of(layer, self.fp8_groups))

    def take_weights(self, pool: Pool) -> list[Entry]:
        return self.transforms.resolve(pool, super().take_weights(pool))

    @classmethod
    def fp8_scales(cls, format: Fp8Format, grid: Tensor, dtype: torch.dtype) -> Tensor:
        """Narrows them to the weight's dtype if that is exact, as transformers may dequantise to theirs."""
        is_exact = grid.is_floating_point() and torch.equal(grid.to(dtype).float(), grid)
        return super().fp8_scales(format, grid.to(dtype) if is_exact else grid, dtype)

    @classmethod
    def describe(cls, contents: Contents) -> Description:
        groups: dict[str, Any] = {}
        grouped = _with_fp8_inputs_for_experts(contents).grouped()
        is_one_class = len(grouped) == 1 and not contents.has_packed_embedding
        for (format, activations), layers in grouped.items():
            packing, weights, known = _spelling(stored_format(format))
            if activations not in known:
                raise cls.inexpressible(f"{activations} activations", layers[0])
            groups[f"group_{len(groups)}"] = {
                "format": packing,
                "targets": ["Linear"] if is_one_class else _targets(contents, layers),
                "weights": {**weights, "dynamic": False},
                "input_activations": known[activations],
                "output_activations": None,
            }
        packings = {group["format"] for group in groups.values()}
        cache = {**_FLOAT8, "strategy": "tensor", "dynamic": False}
        transform_config, matrices = _describe_transforms(contents)
        config = {
            "quant_method": cls.name,
            "format": packings.pop() if len(packings) == 1 else MIXED,
            "quantization_status": "compressed",
            "config_groups": groups,
            # vLLM looks dense experts up one by one, however the file holds them.
            "ignore": contents.with_aliases(contents.unquantized)
            + [rf"re:{re.escape(name)}\..*" for name in contents.with_aliases(contents.dense_experts)],
            "kv_cache_scheme": cache if contents.has_fp8_cache else None,
            "sparsity_config": {},
            "transform_config": transform_config,
        }
        return Description(config, {}, matrices)

    @classmethod
    def stop(cls, quantization_config: dict[str, Any], misreadings: Mapping[str, str]) -> Mapping[str, str]:
        """Adds a key to a section where only that reader forbids unknown keys. Its error quotes the key."""
        config = quantization_config
        sections = {TRANSFORMERS: config["config_groups"]["group_0"], VLLM: config["transform_config"]}
        for reader, mistake in misreadings.items():
            sections[reader][f"{reader} would {mistake}; {remedy(mistake)}"] = True
        return {}


def _is_float8(stated: Mapping[str, Any]) -> bool:
    return (stated.get("num_bits"), stated.get("type")) == (8, "float")


def _groups_of(layer: str, groups: list[Group]) -> list[Group]:
    """Returns the groups that may be the layer's. Its name outranks its class."""
    named = [group for group in groups if group.targets.name(layer)]
    return named or [group for group in groups if group.targets.include(layer)] or groups


def _spelling(format: Format) -> tuple[str, Mapping[str, Any], Mapping[str | None, Any]]:
    """Returns a weight format's packing, its description, and that of each kind of activation it may have."""
    if not isinstance(format, Fp8Format):
        return f"{format.name}-pack-quantized", _WEIGHTS[format.name], _ACTIVATIONS
    rows, columns = format.block_rows, format.block_size
    weights = {**_FLOAT8, "strategy": "channel" if rows else "tensor"}
    dynamic = {**_FLOAT8, "strategy": "token" if rows else "tensor"}
    if columns:
        dynamic = {**_FLOAT8, "strategy": "group", "group_size": columns}
        dynamic |= {"scale_dtype": "torch.uint8"} if format is MXFP8 else {}
        weights = (
            dynamic if rows == 1 else {**_FLOAT8, "strategy": "block", "block_structure": [rows, columns]}
        )
    static = {**_FLOAT8, "strategy": "tensor", "dynamic": False}
    activations = {None: None, FP8: {**dynamic, "dynamic": True}, STATIC_FP8: static}
    return "mxfp8-quantized" if format is MXFP8 else "float-quantized", weights, activations


def _with_fp8_inputs_for_experts(contents: Contents) -> Contents:
    """Declares FP8 activations for FP8 experts, since vLLM has no kernel for them with 16-bit ones."""
    schemes = {
        layer: scheme
        if scheme.is_fp4 or scheme.activations or not is_expert(layer)
        else dataclasses.replace(scheme, activations=FP8)
        for layer, scheme in contents.schemes.items()
    }
    return dataclasses.replace(contents, schemes=schemes)


def _targets(contents: Contents, layers: list[str]) -> list[str]:
    """Lists a group's layers by name, with one regex: transformers needs it to find the experts' group."""
    first_expert = itertools.islice(filter(is_expert, layers), 1)
    return [*contents.with_aliases(layers), *(f"re:{re.escape(layer)}$" for layer in first_expert)]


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
