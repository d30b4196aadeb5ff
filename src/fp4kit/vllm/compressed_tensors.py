"""The config for compressed-tensors checkpoints, the one dialect that has rotations."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from fp4kit.checkpoints import Scheme
from fp4kit.checkpoints.dialects.compressed_tensors import EMBEDDING, PACKINGS, CompressedTensors
from fp4kit.core.activations import ROTATIONS
from fp4kit.core.formats import FORMATS_BY_BLOCK_SIZE
from fp4kit.vllm.config import GEMM_LAYERS, Fp4kitConfig, section_of
from fp4kit.vllm.engine import USE_LOAD_MODEL, refusal
from fp4kit.vllm.experts import Fp4kitExpertsMethod
from fp4kit.vllm.linear import Fp4kitLinearMethod
from fp4kit.vllm.rotations import Fp4kitRotatedMethod, Rotations

HEAD = "lm_head"


class CompressedTensorsConfig(Fp4kitConfig, compressed_tensors.CompressedTensorsConfig):
    names = CompressedTensors.names
    rotations: Rotations

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        # All rotations are run here. That also drops the key with which fp4kit stops vLLM's own kernels.
        self = super().from_config({**config, "transform_config": None})
        self.rotations = Rotations(section_of(config))
        self.has_packed_embedding = any(
            EMBEDDING.fullmatch(target) and group["weights"] and group["weights"].type == "float"
            for target, group in self.target_scheme_map.items()
        )
        return self

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.rotations.rename(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> WeightsMapper:
        """vLLM renames all of the checkpoint's tensors by this, and drops those that it maps to None."""
        dropped = WeightsMapper(orig_to_new_regex=dict.fromkeys(self.rotations.stored_matrices))
        return super().get_cache_scale_mapper() | dropped

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            return self._scheme_of_experts(layer, prefix)
        # To vLLM a head is no Linear. A config that leaves it dense lists it, in one spelling or another.
        if prefix == HEAD and not any(HEAD in each for each in self.ignore):
            layer = torch.nn.Linear(1, 1, device="meta")
        return _scheme_of_group(self.get_scheme_dict(layer, prefix))

    def _scheme_of_experts(self, layer: Any, prefix: str) -> Scheme | None:
        self._add_fused_moe_to_target_scheme_map()
        gate_up, down = _expert_names(layer, prefix)
        if not any(groups := [self.get_scheme_dict(layer, name) for name in gate_up + down]):
            # Stacks may be targeted by their own names, though never by class.
            stacks = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
            groups = [self.get_scheme_dict(torch.nn.Module(), name) for name in stacks]
        if len(schemes := set(map(_scheme_of_group, groups))) > 1:
            raise refusal(f"unlike schemes within the experts of {prefix}", USE_LOAD_MODEL)
        return schemes.pop()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not (self.rotations.transforms.rules and isinstance(layer, GEMM_LAYERS)):
            return super().get_quant_method(layer, prefix)
        self.engine.check_model = self.rotations.check_all_found
        rotated = self._rotated_experts if isinstance(layer, RoutedExperts) else self._rotated_linear
        return rotated(layer, prefix, self.scheme_of(layer, prefix)) or super().get_quant_method(
            layer, prefix
        )

    def _rotated_linear(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        if not (sides := self.rotations.of_linear(layer, prefix, self.packed_modules_mapping)):
            return None
        if scheme is not None:
            scheme = replace(scheme, input_rotation=sides.input)
            method = Fp4kitLinearMethod(self.engine, prefix, self.names, scheme)
            sides = sides._replace(input=None) if scheme.fused_rotation else sides
        elif isinstance(layer, ParallelLMHead):
            raise refusal(f"a rotation of {prefix}, which is not FP4", USE_LOAD_MODEL)
        else:
            method = super().get_quant_method(layer, prefix)
        return Fp4kitRotatedMethod(method, prefix, sides) if sides else method

    def _rotated_experts(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        (gate_up, down) = _expert_names(layer, prefix)
        shape = (layer.moe_config.intermediate_size, layer.hidden_size)
        stacks = (
            self.rotations.around(prefix, dict.fromkeys(gate_up, shape)),
            self.rotations.around(prefix, dict.fromkeys(down, shape[::-1])),
        )
        if not any(stacks):
            return None
        if scheme is None or any(
            any(each.outputs) or each.input not in (None, *ROTATIONS) for each in stacks
        ):
            advice = "only FP4 experts take one, on their inputs and in blocks of 16 to 128"
            raise refusal(f"the rotations of {prefix}", advice)
        schemes = [replace(scheme, input_rotation=each.input) for each in stacks]
        return Fp4kitExpertsMethod(self.engine, layer, self.names, schemes)


def _expert_names(layer: Any, prefix: str) -> list[list[str]]:
    """Returns the checkpoint's names for the first expert's matrices, stack by stack."""
    stacks = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name), (layer.ckpt_down_proj_name,)
    return [[f"{prefix}.0.{name}" for name in names if name] for names in stacks]


def _scheme_of_group(group: dict[str, Any] | None) -> Scheme | None:
    if not (group and (weights := group["weights"]) and (weights.num_bits, weights.type) == (4, "float")):
        return None
    size = weights.group_size
    if (format := FORMATS_BY_BLOCK_SIZE.get(size) if size else PACKINGS.get(group["format"])) is None:
        raise refusal(f"FP4 weights in blocks of {size}", "NVFP4 has 16 and MXFP4 has 32")
    return Scheme(format, "quantised" if group["input_activations"] else None)
