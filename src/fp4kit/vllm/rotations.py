"""Finds a compressed-tensors checkpoint's Hadamard rotations for vLLM's layers, and runs the unfused ones.

The config names the checkpoint's layers, and vLLM has names of its own. A rotation that was missed would give
wrong results silently, so any doubt about a name is an error.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from fp4kit import reference
from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.compressed_tensors import AROUND_LAYERS, Transforms
from fp4kit.vllm.engine import USE_LOAD_MODEL, refusal


class Sides(NamedTuple):
    """The sizes of the rotations around a layer. A fused layer has an output for each of its matrices."""

    input: int | None
    outputs: tuple[int | None, ...]

    def __bool__(self) -> bool:
        return bool(self.input) or any(self.outputs)


class Rotations:
    """A checkpoint's online transforms, and the layers that they have been looked up for."""

    def __init__(self, quant_config: Section) -> None:
        self.transforms, self.dense_layers = Transforms(quant_config), quant_config.strings("ignore")
        lists = [targets.names for rule in self.transforms.rules for targets in (rule.targets, rule.ignore)]
        # From vLLM's name to the checkpoint's, for each layer that the config lists.
        self._original_names = {name: name for names in (self.dense_layers, *lists) for name in names}
        self._seen: set[str] = set()
        if self.transforms.attention_holders and quant_config.child("kv_cache_scheme"):
            raise refusal("KV cache scales for rotated keys", USE_LOAD_MODEL)

    @property
    def stored_matrices(self) -> list[re.Pattern[str]]:
        """Patterns for the rotations' own tensors, which the config already determines."""
        holders = {*self.transforms.attention_holders, *(rule.holder for rule in self.transforms.rules)}
        return [re.compile(rf"\.{re.escape(holder)}\.weight$") for holder in sorted(holders)]

    def rename(self, mapper: Any) -> None:
        pairs = self._original_names.items()
        self._original_names |= {new: original for old, original in pairs for new in mapper.apply_list([old])}

    def around(self, label: str, shapes: Mapping[str, tuple[int, int]]) -> Sides:
        """Returns the rotations of a layer that is fused from matrices of these names and shapes."""
        shapes = {self._original_names.get(name, name): shape for name, shape in shapes.items()}
        self._seen.update(shapes)
        inputs, outputs = (
            [self.transforms.size(side, name, shape) for name, shape in shapes.items()]
            for side in AROUND_LAYERS
        )
        if len(set(inputs)) > 1:
            raise refusal(f"unlike rotations of one input, as in {label}", USE_LOAD_MODEL)
        return Sides(inputs[0], tuple(outputs))

    def of_linear(self, layer: Any, prefix: str, fused: Mapping[str, Sequence[str]]) -> Sides:
        if is_head := isinstance(layer, ParallelLMHead):
            # Some models give their head half a name, or none.
            prefix = prefix.lstrip(".") or "lm_head"
        parent, dot, leaf = prefix.rpartition(".")
        n = layer.num_embeddings if is_head else layer.output_size
        k = layer.embedding_dim if is_head else layer.input_size
        names, heights = fused.get(leaf, [leaf]), getattr(layer, "output_sizes", [n])
        if len(names) != len(heights):
            heights = [n // len(names)] * len(names)
        shapes = {parent + dot + name: (height, k) for name, height in zip(names, heights, strict=True)}
        sides, is_unnamed = self.around(prefix, shapes), leaf not in fused and hasattr(layer, "output_sizes")
        if is_unnamed and not all(rule.applies(prefix) for rule in self.transforms.rules):
            what = f"rotations of only some layers, as vLLM does not say what {prefix} is made of"
            raise refusal(what, USE_LOAD_MODEL)
        return sides

    def check_all_found(self, is_whole_model: bool) -> None:
        """Raises on a rotated layer that vLLM built without asking, as it does routers."""
        built = {_decoder_layer(name) for name in self._seen} - {None}
        for rule in self.transforms.rules:
            if is_whole_model and not rule.sizes:
                what = f"{rule.section.path}, which matches no layer under vLLM's names"
                raise refusal(what, USE_LOAD_MODEL)
            for name in self.dense_layers:
                if name not in self._seen and _decoder_layer(name) in built and rule.applies(name):
                    raise refusal(f"a rotation of {name}, which vLLM runs itself", USE_LOAD_MODEL)


def _decoder_layer(name: str) -> str | None:
    """Returns a name up to its first number, such as "model.layers.7."."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else None


@register_weight_loader_v2_supported_method
class Fp4kitRotatedMethod(LinearMethodBase):
    """Rotates in torch around another method: one of vLLM's, or ours for sizes that no kernel fuses."""

    def __init__(self, inner: LinearMethodBase, prefix: str, sides: Sides) -> None:
        self.inner, self.prefix, self.sides = inner, prefix, sides

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *rest: Any,
        **named: Any,
    ) -> None:
        widths, (before, after) = list(output_partition_sizes), self.sides
        self.widths = widths if len(widths) == len(after) else [sum(widths) // len(after)] * len(after)
        for width, size in zip((input_size_per_partition, *self.widths), (before, *after), strict=True):
            if width % (size or 1):
                what = f"a rotation of {size} in {self.prefix}, of which each rank has {width} values"
                raise refusal(what, "choose a smaller --tensor-parallel-size")
        if any(after) and getattr(layer, "has_bias", False) and getattr(layer, "skip_bias_add", False):
            raise refusal(
                f"a rotation of the output of {self.prefix}, whose bias vLLM adds later", USE_LOAD_MODEL
            )
        # vLLM must not quantise x for the inner method before it is rotated.
        layer.requires_unquantized_input = True
        self.inner.create_weights(layer, input_size_per_partition, output_partition_sizes, *rest, **named)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.inner.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.inner.apply(layer, reference.rotate(x, self.sides.input).to(x.dtype), bias)
        if not any(self.sides.outputs):
            return y
        outputs = zip(y.split(self.widths, -1), self.sides.outputs, strict=True)
        return torch.cat([reference.rotate(each, size).to(y.dtype) for each, size in outputs], -1)
