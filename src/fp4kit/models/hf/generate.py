"""The stand-in for transformers' `_sample`: it picks a decoder, runs the loop, and keeps the decoder."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from fp4kit.core.environment import warn_once
from fp4kit.dispatch import cuda_graphs, fused_ops, get_backend
from fp4kit.models.decoding import loop
from fp4kit.models.decoding.blocks import FusedModel, Mixture, Mlp
from fp4kit.models.decoding.decoder import CpuDecoder, Decoder, GpuDecoder, Prompt
from fp4kit.models.decoding.kept import kept_for
from fp4kit.models.decoding.loop import Conversation, Sampler, Unsupported
from fp4kit.models.decoding.survey import Survey
from fp4kit.models.hf import fallbacks, fused, plain
from fp4kit.models.sharding import is_sharded


def _describe(model: Any, survey: Survey) -> FusedModel | None:
    """Describes a model that has changed. On a GPU, it joins q, k and v into one GEMM, and gate and up."""
    if len(survey.devices) > 1 or is_sharded(model) or (described := fused.describe(model)) is None:
        return None
    backend, mlps = get_backend(described.device), [block.mlp for block in described.blocks]
    if backend.gpu is None:
        has_experts = any(isinstance(mlp, Mixture) for mlp in mlps)
        return described if fused_ops.has_cpu_decode_kernels(backend, described.dtype, has_experts) else None
    projections = [block.qkv for block in described.blocks]
    projections += [mlp.gate_up for mlp in mlps if isinstance(mlp, Mlp)]
    # The user's own CUDA graphs may hold the weights' addresses.
    may_move = functools.cache(lambda: not cuda_graphs.any_alive())
    with backend.current():
        for projection in projections:
            projection.join(may_move)
    return described


def _choose_decoder(
    model: Any, described: FusedModel | None, prompt: Prompt, is_asked: bool, is_chat: bool
) -> tuple[Callable[[int], Decoder], Hashable]:
    """Returns a function from the batch size to a decoder, and what the keys in its cache depend on."""
    device, has_triton = model.device, get_backend(model.device).gpu is not None
    if described and prompt.max_slots <= fused.MAX_SLOTS and not torch.is_autocast_enabled(device.type):
        at_first, at_last = fused.uses_long_rope(model, prompt)
        if at_first == at_last:
            return functools.partial(GpuDecoder if has_triton else CpuDecoder, described), at_first
    if device.type == "cpu" and not (has_triton or is_chat):
        raise Unsupported("on a CPU, the model's own code gains nothing from a static cache")
    if reason := plain.unsupported_reason(model, is_asked):
        raise Unsupported(reason)
    return functools.partial(plain.PlainDecoder, model), "plain"


def sample(
    model: Any,
    is_asked: bool,
    conversation: Conversation | None,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Tensor:
    """Does what `_sample` does, or raises `Unsupported` before it has any effect on the call.

    `is_asked` is for `fp4kit.generate`, whose caller knows that a step's Python does not run each time.
    """
    if synced_gpus or (generation_config.disable_compile and not is_asked):
        raise Unsupported(f"{'synced_gpus' if synced_gpus else 'disable_compile'} was given")
    # This comes first, so that the weights never move under a call that has fallen back on another thread.
    kept = kept_for(model, _describe)
    fallbacks.check_options(generation_config)
    fallbacks.check_inputs(model, input_ids, inputs)
    fallbacks.check_model(model, kept, is_asked)

    # A criterion of the user's own takes the place of the config's length.
    device, max_length = model.device, stopping_criteria.max_length or generation_config.max_length
    prompt = Prompt.of(input_ids, inputs.get("attention_mask"), inputs["position_ids"], max_length, device)
    new_decoder, kind = _choose_decoder(model, kept.fused, prompt, is_asked, conversation is not None)
    backend, (sequences, length) = get_backend(device), input_ids.shape
    # Tensors from inference mode cannot be updated outside it, and a CPU's graph has scratch for its threads.
    context = kind, backend, sequences, torch.is_inference_mode_enabled(), torch.get_num_threads()
    capacity = loop.capacity_for(length, sequences, prompt.max_slots)
    if conversation is None:
        decoder, start = kept.take((context, capacity)), 0
    else:
        decoder, start = conversation.resume(input_ids[0], (kept, context)), conversation.reused

    sampler = Sampler(input_ids, generation_config, logits_processor, stopping_criteria)
    with backend.current():
        try:
            decoder = decoder or new_decoder(sequences)
            logits = decoder.prefill(prompt, start, capacity)
        except torch.OutOfMemoryError:
            # transformers' cache is smaller at first, and keeps only a sliding layer's window.
            kept.clear()
            raise Unsupported("its static KV cache does not fit in memory") from None
        loop.run(decoder, logits, sampler, max_length, streamer)
    if streamer is not None:
        streamer.end()
    if is_asked and decoder.failure:
        warn_once(f"generate is running without a graph, as a step cannot be captured: {decoder.failure}")

    if conversation is not None:
        conversation.hold(decoder, sampler.sequences[0, :-1])
    elif kept.survey.is_known and not (decoder.failure or torch.is_autocast_enabled(device.type)):
        # A failed capture is worth another try. Under autocast a graph reads casts that will be freed.
        kept.put((context, decoder.capacity), decoder, device)
    # The loop may have made it on another stream.
    return sampler.sequences.clone()
