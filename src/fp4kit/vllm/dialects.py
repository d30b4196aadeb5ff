"""The configs for ModelOpt's, Quark's and gpt-oss's checkpoints."""

from __future__ import annotations

import copy
from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import modelopt, mxfp4
from vllm.model_executor.layers.quantization.quark import quark
from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from fp4kit.checkpoints import Scheme
from fp4kit.checkpoints.config import Section
from fp4kit.checkpoints.dialects.compressed_tensors import EMBEDDING
from fp4kit.checkpoints.dialects.modelopt import FP4_ALGORITHMS, ModelOpt
from fp4kit.checkpoints.dialects.quark import Quark, check_settings, scheme_of_rule
from fp4kit.core.formats import MXFP4
from fp4kit.vllm.config import Fp4kitConfig, section_of

# ModelOpt's older configs do not list these, though they are dense. vLLM makes the same exception.
VISION_LAYERS = ("vision_tower", "vision_model", "vit_large_projector")


def modelopt_body(quant_config: dict[str, Any]) -> Section:
    return section_of(quant_config).child("quantization") or section_of(quant_config)


class ModelOptConfig(Fp4kitConfig, modelopt.ModelOptNvFp4Config):
    names = ModelOpt.names
    scheme: Scheme

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ModelOptConfig:
        """vLLM knows only NVFP4, but reads the rest of the config the same way for any algorithm."""
        body = modelopt_body(config := copy.deepcopy(config)).values
        format, activations = FP4_ALGORITHMS[body["quant_algo"].upper()]
        body["quant_algo"] = "NVFP4"
        self = super().from_config(config)
        # It renames the algorithm if no group has quantised activations.
        self.scheme = Scheme(format, activations if self.quant_method == "NVFP4" else None)
        return self

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        is_dense = self.is_layer_excluded(prefix) or any(name in prefix for name in VISION_LAYERS)
        return None if is_dense else self.scheme


class MixedModelOptConfig(Fp4kitConfig, modelopt.ModelOptMixedPrecisionConfig):
    names = ModelOpt.names

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MixedModelOptConfig:
        self = super().from_config(config)
        self.has_packed_embedding = any(map(EMBEDDING.fullmatch, self.quantized_layers))
        return self

    def stated_algorithm(self, prefix: str) -> str | None:
        return None if self.is_layer_excluded(prefix) else self._resolve_quant_algo(prefix)

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        algorithm = self.stated_algorithm(prefix)
        return Scheme(*FP4_ALGORITHMS[algorithm]) if algorithm in FP4_ALGORITHMS else None

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """vLLM leaves a layer dense if it does not know the algorithm, and then loads codes as values."""
        method = super().get_quant_method(layer, prefix)
        is_dense = self.is_gemm(layer) and isinstance(method, UnquantizedLinearMethod | None)
        if is_dense and (algorithm := self.stated_algorithm(prefix)):
            kind = "experts" if isinstance(layer, RoutedExperts) else "Linears"
            raise ValueError(
                f"vLLM would take {prefix} for dense, as it has no {algorithm} {kind}; "
                "run `fp4kit convert --dialect compressed-tensors`"
            )
        return method


class QuarkConfig(Fp4kitConfig, quark.QuarkConfig):
    names = Quark.names

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuarkConfig:
        check_settings(section_of(config))
        return super().from_config(config)

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        excluded, is_experts = self.quant_config.get("exclude") or [], isinstance(layer, RoutedExperts)
        is_dense = should_ignore_layer(
            prefix, excluded, self.packed_modules_mapping, check_children=is_experts
        )
        if is_dense or isinstance(layer, ParallelLMHead):
            return None
        return scheme_of_rule(section_of(self._find_matched_config(prefix, layer)))


class GptOssConfig(Fp4kitConfig, mxfp4.GptOssMxfp4Config):
    # vLLM's loader renames the stacks to ModelOpt's names.
    names = ModelOpt.names

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        return Scheme(MXFP4.name) if isinstance(layer, RoutedExperts) else None
