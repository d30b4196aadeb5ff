"""What the plugin needs from vLLM's own settings, and the settings that it refuses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vllm import envs

from fp4kit.checkpoints import Scheme
from fp4kit.core.activations import ACTIVATIONS, AUTO
from fp4kit.nn import Experts, Linear
from fp4kit.nn.warm_up import kind_of, warm_up

# The plugin's one setting is {"fp4kit": {"activations": ...}} in vLLM's `additional_config`.
SECTION, SETTING = "fp4kit", "activations"
UNQUANTISED = "none"
# These hold tensors as another kernel has laid them out.
PROCESSED_LOAD_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer")
USE_LOAD_MODEL = "run this checkpoint with fp4kit.load_model"


@dataclass
class Engine:
    """The engine that a worker builds its layers for."""

    config: Any
    # The setting, or None to go by what the checkpoint declares.
    activations: str | None = field(init=False)
    # Called once all layers are built, with whether this worker has built all of the checkpoint's.
    check_model: Callable[[bool], None] | None = None
    _warm: set[object] = field(init=False, default_factory=set)

    def __post_init__(self) -> None:
        self.activations = _read_setting(self.config.additional_config)
        _refuse_unsupported(self.config)

    @property
    def has_dummy_weights(self) -> bool:
        return bool(self.config.load_config.load_format == "dummy")

    @property
    def has_tied_head(self) -> bool:
        configs = self.config.model_config.hf_config, self.config.model_config.hf_text_config
        return any(getattr(each, "tie_word_embeddings", False) for each in configs)

    def activations_for(self, scheme: Scheme) -> str | None:
        """Any quantised activations become "auto", which on Hopper is faster than W4A4 and more accurate."""
        if self.activations is None:
            return AUTO if scheme.activations else None
        return None if self.activations == UNQUANTISED else self.activations

    def warm_up(self, layer: Linear | Experts, top_k: int | None = None, ranks: int = 1) -> None:
        """Warms up the first layer of each kind, for the largest batch of this many ranks together."""
        if self.check_model and not self._warm:
            is_pipelined = self.config.parallel_config.pipeline_parallel_size > 1
            self.check_model(not is_pipelined and self.config.speculative_config is None)
        if (kind := (kind_of(layer), top_k, ranks)) not in self._warm:
            scheduler = self.config.scheduler_config
            tokens = max(scheduler.max_num_batched_tokens, scheduler.max_num_encoder_input_tokens)
            warm_up(layer, tokens * ranks, top_k=top_k)
            self._warm.add(kind)


def refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"--quantization fp4kit does not support {what}; {advice}")


def _read_setting(additional_config: object) -> str | None:
    section = additional_config.get(SECTION, {}) if isinstance(additional_config, dict) else {}
    if not isinstance(section, dict) or section.keys() - {SETTING}:
        raise ValueError(f'additional_config["{SECTION}"] must be {{"{SETTING}": ...}}, got {section!r}')
    if SETTING not in section:
        return None
    # None means 16 bits here too, as it does for `fp4kit.linear`.
    value, known = section[SETTING], (UNQUANTISED, AUTO, *ACTIVATIONS)
    if value is not None and value not in known:
        raise ValueError(f"fp4kit's {SETTING} must be one of {', '.join(known)}, got {value!r}")
    return value or UNQUANTISED


def _refuse_unsupported(config: Any) -> None:
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise refusal("offloading weights", "leave out --cpu-offload-gb and --offload-group-size")
    if (load_format := config.load_config.load_format) in PROCESSED_LOAD_FORMATS:
        raise refusal(f"--load-format {load_format}", "load the checkpoint's own safetensors")
    if config.weight_transfer_config is not None:
        raise refusal("replacing weights while serving", "leave out --weight-transfer-config")
    if envs.VLLM_BATCH_INVARIANT:
        raise refusal("VLLM_BATCH_INVARIANT", "the order of its sums depends on the batch size")
