"""A subclass of each of vLLM's configs, which hands its FP4 layers to fp4kit and leaves the rest as it is.

vLLM's models test their config's class and name, and its configs know how each model renames and fuses
layers. So a subclass asks its parent's own matching which scheme a layer has.
"""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.quark import quark
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4kit.checkpoints import CheckpointError, Scheme, aux_files, dialects, readers
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.dialects.base import PartNames
from fp4kit.checkpoints.dialects.compressed_tensors import PACKINGS
from fp4kit.checkpoints.dialects.modelopt import FP4_ALGORITHMS, MIXED
from fp4kit.checkpoints.dialects.quark import check_settings, scheme_of_rule
from fp4kit.core.formats import FORMATS_BY_BLOCK_SIZE, MXFP4
from fp4kit.vllm.engine import Engine, refusal
from fp4kit.vllm.experts import Fp4kitExpertsMethod
from fp4kit.vllm.linear import Fp4kitLinearMethod
from fp4kit.vllm.rotations import ADVICE, Fp4kitRotatedMethod, Rotations, Sides

HEAD = "lm_head"


class Fp4kitConfig:
    """Goes before one of vLLM's configs among a class's bases."""

    names: ClassVar[PartNames]
    _engine: Engine | None = None

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        """Returns the scheme of a linear layer, a head or routed experts, if its weights are FP4."""
        raise NotImplementedError

    @property
    def engine(self) -> Engine:
        """Only a worker that is building its model can say which engine it is for."""
        if self._engine is None:
            self._engine = Engine(get_current_vllm_config())
        return self._engine

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if (scheme := self._fp4_scheme(layer, prefix)) is None:
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if isinstance(layer, RoutedExperts):
            return Fp4kitExpertsMethod(self.engine, layer, self.names, (scheme, scheme))
        return Fp4kitLinearMethod(self.engine, prefix, self.names, scheme)

    def _fp4_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        is_own_head = isinstance(layer, ParallelLMHead) and not self._has_tied_head
        return (
            self.scheme_of(layer, prefix)
            if is_own_head or isinstance(layer, (LinearBase, RoutedExperts))
            else None
        )

    @property
    def _has_tied_head(self) -> bool:
        model = self.engine.config.model_config
        return any(
            getattr(each, "tie_word_embeddings", False) for each in (model.hf_config, model.hf_text_config)
        )


class CompressedTensorsConfig(Fp4kitConfig, compressed_tensors.CompressedTensorsConfig):
    names = dialects.CompressedTensors.names
    rotations: Rotations

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompressedTensorsConfig:
        # All rotations are run here. That also drops the key with which fp4kit stops vLLM's own kernels.
        self = super().from_config({**config, "transform_config": None})
        self.rotations = Rotations(_section(config))
        return self

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        self.rotations.rename(hf_to_vllm_mapper)

    def get_cache_scale_mapper(self) -> WeightsMapper:
        """Every loader renames the checkpoint's tensors by this."""
        dropped = WeightsMapper(orig_to_new_regex=dict.fromkeys(self.rotations.stored_matrices))
        return super().get_cache_scale_mapper() | dropped

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        if isinstance(layer, RoutedExperts):
            return self._scheme_of_experts(layer, prefix)
        # To vLLM a head is no Linear. A config that leaves it dense lists it, in one spelling or another.
        is_linear = prefix == HEAD and not any(HEAD in each for each in self.ignore)
        return _scheme_of_group(
            self.get_scheme_dict(torch.nn.Linear(1, 1, device="meta") if is_linear else layer, prefix)
        )

    def _scheme_of_experts(self, layer: Any, prefix: str) -> Scheme | None:
        self._add_fused_moe_to_target_scheme_map()
        found = [
            self.get_scheme_dict(layer, name) for stack in _expert_names(layer, prefix) for name in stack
        ]
        if not any(found):
            # Stacks may be targeted by their own names, though never by class.
            stacks = (f"{prefix}.{name}" for name in ("gate_up_proj", "down_proj"))
            found = [self.get_scheme_dict(torch.nn.Module(), name) for name in stacks]
        if len(schemes := set(map(_scheme_of_group, found))) > 1:
            raise refusal(f"experts whose projections are quantised differently, as in {prefix}", ADVICE)
        return schemes.pop()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not self.rotations.transforms.rules or not isinstance(
            layer, (LinearBase, ParallelLMHead, RoutedExperts)
        ):
            return super().get_quant_method(layer, prefix)
        self.engine.check_model = self._check_rotations
        scheme = self._fp4_scheme(layer, prefix)
        if isinstance(layer, RoutedExperts):
            return self._rotated_experts(layer, prefix, scheme)
        sides = self.rotations.of_linear(layer, prefix, self.packed_modules_mapping)
        if scheme is not None:
            scheme = dataclasses.replace(scheme, input_rotation=sides.input)
            method = Fp4kitLinearMethod(self.engine, prefix, self.names, scheme)
            sides = sides._replace(input=None) if scheme.fused_rotation else sides
        else:
            method = super().get_quant_method(layer, prefix)
        if not (sides.input or any(sides.outputs)):
            return method
        if scheme is None and isinstance(layer, ParallelLMHead):
            raise refusal(f"a rotation of {prefix}, which is not FP4", ADVICE)
        return Fp4kitRotatedMethod(method, prefix, sides)

    def _rotated_experts(self, layer: Any, prefix: str, scheme: Scheme | None) -> Any:
        shape = layer.moe_config.intermediate_size, layer.hidden_size
        stacks: list[Sides] = [
            self.rotations.around(prefix, dict.fromkeys(names, each))
            for names, each in zip(_expert_names(layer, prefix), (shape, shape[::-1]), strict=True)
        ]
        if not any(sides.input or any(sides.outputs) for sides in stacks):
            return super().get_quant_method(layer, prefix)
        schemes = [scheme and dataclasses.replace(scheme, input_rotation=sides.input) for sides in stacks]
        fused = [each for each in schemes if each and not each.has_unfused_rotations]
        if len(fused) < len(stacks) or any(any(sides.outputs) for sides in stacks):
            raise refusal(
                f"the rotations of {prefix}",
                "experts take only FP4 weights with blocks of 16 to 128 on the input",
            )
        return Fp4kitExpertsMethod(self.engine, layer, self.names, fused)

    def _check_rotations(self) -> None:
        config = self.engine.config
        is_whole_model = config.parallel_config.pipeline_parallel_size == 1 and not config.speculative_config
        self.rotations.check_all_found(is_whole_model)


def _expert_names(layer: Any, prefix: str) -> list[list[str]]:
    """Returns the checkpoint's names for the first expert's matrices, stack by stack."""
    stacks = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name), (layer.ckpt_down_proj_name,)
    return [[f"{prefix}.0.{name}" for name in names if name] for names in stacks]


def _scheme_of_group(group: dict[str, Any] | None) -> Scheme | None:
    if not (group and (weights := group["weights"]) and (weights.num_bits, weights.type) == (4, "float")):
        return None
    format = (
        FORMATS_BY_BLOCK_SIZE.get(weights.group_size) if weights.group_size else PACKINGS.get(group["format"])
    )
    if format is None:
        raise refusal(f"FP4 weights in blocks of {weights.group_size}", "NVFP4 has 16 and MXFP4 has 32")
    return Scheme(format, "quantised" if group["input_activations"] else None)


class ModelOptConfig(Fp4kitConfig, modelopt.ModelOptNvFp4Config):
    names = dialects.ModelOpt.names
    scheme: Scheme

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ModelOptConfig:
        """vLLM knows only NVFP4, but reads the rest of the config the same way for any algorithm."""
        body = _modelopt_body(config := copy.deepcopy(config)).values
        format, activations = FP4_ALGORITHMS[body["quant_algo"].upper()]
        body["quant_algo"] = "NVFP4"
        self = super().from_config(config)
        self.scheme = Scheme(format, activations if self.quant_method == "NVFP4" else None)
        return self

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        is_vision = any(name in prefix for name in ("vision_tower", "vision_model", "vit_large_projector"))
        return None if is_vision or self.is_layer_excluded(prefix) else self.scheme


class MixedModelOptConfig(Fp4kitConfig, modelopt.ModelOptMixedPrecisionConfig):
    names = dialects.ModelOpt.names

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        algorithm = None if self.is_layer_excluded(prefix) else self._resolve_quant_algo(prefix)
        return Scheme(*FP4_ALGORITHMS[algorithm]) if algorithm in FP4_ALGORITHMS else None


class QuarkConfig(Fp4kitConfig, quark.QuarkConfig):
    names = dialects.Quark.names

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuarkConfig:
        check_settings(_section(config))
        return super().from_config(config)

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        excluded, is_experts = self.quant_config.get("exclude") or [], isinstance(layer, RoutedExperts)
        if isinstance(layer, ParallelLMHead) or should_ignore_layer(
            prefix, excluded, self.packed_modules_mapping, check_children=is_experts
        ):
            return None
        return scheme_of_rule(_section(self._find_matched_config(prefix, layer)))


class GptOssConfig(Fp4kitConfig, mxfp4.GptOssMxfp4Config):
    # vLLM's loader renames the stacks to ModelOpt's names.
    names = dialects.ModelOpt.names

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        return Scheme(MXFP4.name) if isinstance(layer, RoutedExperts) else None


# --- Choosing among them

_BY_METHOD: dict[str, tuple[type[dialects.Dialect], Any]] = {
    "compressed-tensors": (dialects.CompressedTensors, CompressedTensorsConfig),
    "modelopt": (dialects.ModelOpt, ModelOptConfig),
    "quark": (dialects.Quark, QuarkConfig),
    "mxfp4": (dialects.GptOss, GptOssConfig),
    # vLLM renames that method for gpt-oss.
    "gpt-oss-mxfp4": (dialects.GptOss, GptOssConfig),
}


def _section(quant_config: dict[str, Any]) -> Section:
    return Section(quant_config, Path(CONFIG_FILE), "quantization_config")


def _modelopt_body(quant_config: dict[str, Any]) -> Section:
    return _section(quant_config).child("quantization") or _section(quant_config)


def config_class(quant_config: dict[str, Any]) -> Any:
    _, kind = _BY_METHOD[dialects.method_of(_section(quant_config))]
    is_mixed = (
        kind is ModelOptConfig and _modelopt_body(quant_config).get("quant_algo", str, "").upper() == MIXED
    )
    return MixedModelOptConfig if is_mixed else kind


def claim(quant_config: dict[str, Any], hf_config: Any) -> None:
    """Raises unless the plugin can serve the checkpoint. Completes ModelOpt's config from its own file."""
    section = _section(quant_config)
    if (method := dialects.method_of(section)) not in _BY_METHOD:
        raise section.invalid(
            "quant_method", "must be compressed-tensors, modelopt, quark or mxfp4 to be served"
        )
    dialect, _ = _BY_METHOD[method]
    if dialect is dialects.ModelOpt:
        _complete_modelopt(quant_config, hf_config)
    if dialect is not dialects.GptOss and not dialects.states_fp4(section):
        raise CheckpointError("describes no FP4 weights; serve it without --quantization", section.file)
    is_gpt_oss = hf_config.model_type == dialects.GptOss.model_type
    if dialect is dialects.GptOss and not is_gpt_oss:
        raise refusal(f"the mxfp4 method for {hf_config.model_type}", "it is for gpt-oss alone")
    if is_gpt_oss and dialect not in (dialects.GptOss, dialects.Quark):
        advice = "vLLM loads only MXFP4 experts, as `fp4kit quantize` writes them by default"
        raise refusal(f"gpt-oss in the {dialect.name} dialect", advice)
    if mistake := readers.architecture_misreadings(hf_config.to_dict(), dialect.name, False).get(
        readers.VLLM
    ):
        raise refusal(f"this checkpoint, as vLLM's loader would {mistake}", ADVICE)


def _complete_modelopt(quant_config: dict[str, Any], hf_config: Any) -> None:
    """config.json may leave the algorithm, or a mixture's list of layers, to the file beside it."""
    body = _modelopt_body(quant_config)
    if body.get("quant_algo", str, MIXED).upper() == MIXED and not body.child("quantized_layers"):
        place = hf_config.name_or_path, getattr(hf_config, "_commit_hash", None)
        own = get_hf_file_to_dict(aux_files.MODELOPT_CONFIG, *place) or {}
        # vLLM asks about a copy, and builds the config from the original.
        holder = hf_config if hasattr(hf_config, "quantization_config") else hf_config.text_config
        for each in (quant_config, holder.quantization_config):
            each.update(own)
    if (body := _modelopt_body(quant_config)).get("quant_algo", str, "").upper() not in (
        MIXED,
        *FP4_ALGORITHMS,
    ):
        raise body.invalid("quant_algo", f"must be {MIXED} or an FP4 scheme ({', '.join(FP4_ALGORITHMS)})")
