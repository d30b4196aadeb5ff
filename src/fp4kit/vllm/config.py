"""What makes one of vLLM's quantisation configs hand its FP4 layers to fp4kit, and keep the rest.

vLLM's models test their config's class and name, and its configs know how each model renames and fuses
layers. So each dialect gets a subclass of vLLM's own config, which asks its parent which scheme a layer has.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from fp4kit.checkpoints import Scheme
from fp4kit.checkpoints.config import CONFIG_FILE, Section
from fp4kit.checkpoints.dialects.base import PartNames
from fp4kit.core.formats import DTYPES
from fp4kit.vllm.embedding import Fp4kitEmbeddingMethod
from fp4kit.vllm.engine import Engine
from fp4kit.vllm.experts import Fp4kitExpertsMethod
from fp4kit.vllm.linear import Fp4kitLinearMethod

GEMM_LAYERS = (LinearBase, ParallelLMHead, RoutedExperts)


def section_of(quant_config: dict[str, Any]) -> Section:
    return Section(quant_config, Path(CONFIG_FILE), "quantization_config")


class Fp4kitConfig:
    """Goes before vLLM's config among a class's bases."""

    names: ClassVar[PartNames]
    # vLLM's models do not tell the config an embedding's name, so this holds for all of a model's.
    has_packed_embedding = False
    _engine: Engine | None = None

    def stated_scheme(self, layer: Any, prefix: str) -> Scheme | None:
        """Returns the scheme that the config gives one of the `GEMM_LAYERS`, if that is FP4."""
        raise NotImplementedError

    @property
    def engine(self) -> Engine:
        """Only a worker that is building its model can say which engine it is for."""
        if self._engine is None:
            self._engine = Engine(get_current_vllm_config())
        return self._engine

    def is_gemm(self, layer: Any) -> bool:
        """A tied head does not count: it is the embedding, whatever the config says of it."""
        is_tied = isinstance(layer, ParallelLMHead) and self.engine.has_tied_head
        return isinstance(layer, GEMM_LAYERS) and not is_tied

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        return self.stated_scheme(layer, prefix) if self.is_gemm(layer) else None

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(DTYPES)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_head = isinstance(layer, ParallelLMHead)
        if self.has_packed_embedding and isinstance(layer, VocabParallelEmbedding) and not is_head:
            return Fp4kitEmbeddingMethod(self.names)
        if (scheme := self.scheme_of(layer, prefix)) is None:
            return super().get_quant_method(layer, prefix)  # type: ignore[misc]
        if isinstance(layer, RoutedExperts):
            return Fp4kitExpertsMethod(self.engine, layer, self.names, (scheme, scheme))
        return Fp4kitLinearMethod(self.engine, prefix, self.names, scheme)
