"""The entry point that gives vLLM `--quantization fp4kit`. The plugin itself is `fp4kit.vllm`.

vLLM runs this in each of its processes, for anyone who has fp4kit installed. It lies outside the package so
that nothing of fp4kit is imported until a user asks for that quantisation.
"""

from __future__ import annotations

from typing import Any

NAME = "fp4kit"


def register() -> None:
    from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

    @register_quantization_config(NAME)
    class Fp4kitConfig(QuantizationConfig):
        """Stands for a subclass of whichever of vLLM's configs reads the checkpoint."""

        def __new__(cls) -> Fp4kitConfig:
            # vLLM comes here if the checkpoint has no quantisation config.
            raise ValueError(
                f"--quantization {NAME} serves FP4 checkpoints, and this model is not quantised; "
                "make one with `fp4kit quantize`"
            )

        @classmethod
        def override_quantization_method(
            cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
        ) -> str | None:
            if user_quant != NAME:
                return None
            from fp4kit.vllm import select

            select.claim(hf_quant_cfg, hf_config)
            return NAME

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
            from fp4kit.vllm import select

            return select.config_class(config).from_config(config)

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []
