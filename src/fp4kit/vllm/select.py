"""Chooses the config for a checkpoint, or refuses the checkpoint before any worker starts."""

from __future__ import annotations

from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from fp4kit.checkpoints import CheckpointError, aux_files, readers
from fp4kit.checkpoints.dialects import (
    CompressedTensors,
    Dialect,
    GptOss,
    ModelOpt,
    Quark,
    method_of,
    states_fp4,
)
from fp4kit.checkpoints.dialects.modelopt import FP4_ALGORITHMS, MIXED
from fp4kit.vllm.compressed_tensors import CompressedTensorsConfig
from fp4kit.vllm.config import section_of
from fp4kit.vllm.dialects import GptOssConfig, MixedModelOptConfig, ModelOptConfig, QuarkConfig, modelopt_body
from fp4kit.vllm.engine import USE_LOAD_MODEL, refusal

BY_METHOD: dict[str, tuple[type[Dialect], Any]] = {
    "compressed-tensors": (CompressedTensors, CompressedTensorsConfig),
    "modelopt": (ModelOpt, ModelOptConfig),
    "quark": (Quark, QuarkConfig),
    "mxfp4": (GptOss, GptOssConfig),
    # vLLM renames that method for gpt-oss.
    "gpt-oss-mxfp4": (GptOss, GptOssConfig),
}


def config_class(quant_config: dict[str, Any]) -> Any:
    dialect, kind = BY_METHOD[method_of(section_of(quant_config))]
    return MixedModelOptConfig if dialect is ModelOpt and _algorithm(quant_config) == MIXED else kind


def claim(quant_config: dict[str, Any], hf_config: Any) -> None:
    """Raises unless the plugin can serve the checkpoint. Completes ModelOpt's config from its own file."""
    section = section_of(quant_config)
    if (method := method_of(section)) not in BY_METHOD:
        raise section.invalid("quant_method", "must be compressed-tensors, modelopt, quark or mxfp4")
    dialect, _ = BY_METHOD[method]
    if dialect is ModelOpt:
        _complete_modelopt(quant_config, hf_config)
    if dialect is not GptOss and not states_fp4(section):
        raise CheckpointError("describes no FP4 weights; serve it without --quantization", section.file)

    is_gpt_oss = hf_config.model_type == GptOss.model_type
    if dialect is GptOss and not is_gpt_oss:
        raise refusal(f"the mxfp4 method for {hf_config.model_type}", "it is for gpt-oss alone")
    if is_gpt_oss and dialect not in (GptOss, Quark):
        advice = "vLLM loads only MXFP4 experts, as `fp4kit quantize` writes them by default"
        raise refusal(f"gpt-oss in the {dialect.name} dialect", advice)
    mistakes = readers.architecture_misreadings(hf_config.to_dict(), dialect.name, has_dense_experts=False)
    if mistake := mistakes.get(readers.VLLM):
        raise refusal(f"this checkpoint, as vLLM's loader would {mistake}", USE_LOAD_MODEL)


def _algorithm(quant_config: dict[str, Any]) -> str:
    return modelopt_body(quant_config).get("quant_algo", str, "").upper()


def _complete_modelopt(quant_config: dict[str, Any], hf_config: Any) -> None:
    """config.json may leave the algorithm, or a mixture's list of layers, to the file beside it."""
    if _algorithm(quant_config) in ("", MIXED) and not modelopt_body(quant_config).child("quantized_layers"):
        place = hf_config.name_or_path, getattr(hf_config, "_commit_hash", None)
        own = get_hf_file_to_dict(aux_files.MODELOPT_CONFIG, *place) or {}
        # vLLM asks about a copy, and builds the config from the original.
        holder = hf_config if hasattr(hf_config, "quantization_config") else hf_config.text_config
        for each in (quant_config, holder.quantization_config):
            each.update(own)
    if _algorithm(quant_config) not in (MIXED, *FP4_ALGORITHMS):
        rule = f"must be {MIXED} or an FP4 scheme ({', '.join(FP4_ALGORITHMS)})"
        raise modelopt_body(quant_config).invalid("quant_algo", rule)
