"""gpt-oss, which stores each projection of a layer's experts as one stack of MXFP4 blocks."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor

from fp4kit.checkpoints import experts
from fp4kit.checkpoints.dialects.base import Contents, Description, Pool, WritableDialect
from fp4kit.checkpoints.weights import Entry, Scheme, fp4_entry
from fp4kit.core.formats import MXFP4
from fp4kit.tensor import FP4Tensor

# transformers joins the two with an underscore, and OpenAI's own files with a dot.
_PART = re.compile(r"(?P<stem>.+[._])(blocks|scales)")
_NEVER_CONVERTED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
_ADVICE = "; it holds only plain MXFP4 experts, so use compressed-tensors"


class GptOss(WritableDialect):
    name = "gpt-oss"
    model_type = "gpt_oss"
    marker_suffixes = ("_proj_blocks", "_proj_scales", "_weight.blocks", "_weight.scales")

    def take_weights(self, pool: Pool) -> list[Entry]:
        found_parts = {
            match["stem"]: each for name, each in pool.tensors.items() if (match := _PART.fullmatch(name))
        }
        weights = []
        for stem, found_part in found_parts.items():
            blocks, scales = (pool.require(stem + part, found_part) for part in ("blocks", "scales"))
            if len(blocks.shape) < 3 or blocks.shape[-1] != MXFP4.block_size // 2:
                raise blocks.error(f"must have shape [E, N, K/32, 16], got {list(blocks.shape)}")
            shape = (*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])
            codes = blocks.viewed_as(shape, lambda tensor: tensor.flatten(-2))
            weights.append(fp4_entry(stem[:-1], Scheme(MXFP4.name), pool.dtype, codes, scales))
        return weights

    @classmethod
    def can_hold(cls, entry: Entry) -> bool:
        is_expert = experts.is_stack(entry) or experts.is_expert(entry.layer)
        return entry.scheme is None or (is_expert and entry.scheme == Scheme(MXFP4.name))

    @classmethod
    def arrange(cls, entries: Sequence[Entry], style: experts.Style) -> list[Entry]:
        layers = [each for each in experts.SeparateExperts.among(entries) if each.is_packed]
        stacks = [(each, each.stacked(style.is_interleaved)) for each in layers]
        for layer, made in stacks:
            if not all(entry.scheme for entry in made if experts.is_stack(entry)):
                raise cls.inexpressible("experts that are not all FP4 of one kind", layer.layer)
        arranged = experts.restacked(entries, stacks)
        for entry in arranged:
            if entry.scheme and not experts.is_stack(entry):
                raise cls.inexpressible(
                    f"{'FP4' if entry.is_fp4 else 'FP8'} weights outside the experts", entry.layer, _ADVICE
                )
        return arranged

    @classmethod
    def describe(cls, contents: Contents) -> Description:
        for layer, scheme in contents.schemes.items():
            if scheme.format != MXFP4.name:
                raise cls.inexpressible(f"{scheme.format} weights", layer, _ADVICE)
            if scheme != Scheme(MXFP4.name):
                what = f"{scheme.activations} activations" if scheme.activations else "a Hadamard rotation"
                raise cls.inexpressible(what, layer, _ADVICE)
        unconverted = [*_NEVER_CONVERTED, *contents.dense_experts]
        config = {"quant_method": MXFP4.name, "modules_to_not_convert": unconverted}
        return Description(config, {}, {})

    @classmethod
    def serialize(cls, entry: Entry, tensor: Tensor, has_fp8_cache: bool) -> dict[str, Tensor]:
        if not isinstance(tensor, FP4Tensor):
            return {entry.name: tensor.contiguous()}
        blocks = tensor.codes.unflatten(-1, (-1, MXFP4.block_size // 2))
        return {f"{entry.name}_blocks": blocks, f"{entry.name}_scales": tensor.scales}
