"""Measures a whole model of random weights: tokens per second, time to the first token, and memory."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4kit.bench.measure import Options
from fp4kit.checkpoints import open_checkpoint
from fp4kit.models import generate, quantize_model
from fp4kit.models.structure import size_of
from fp4kit.reference import relative_error

LLAMA_3_1_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
# All else is as transformers' default, which is gpt-oss-120b.
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
SMALL_LLAMA = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
LARGE_BATCH = 16
ROUNDS = 5
STAGES = 5
# Rounding errors grow through random layers. A step's error may be this much more than twice theirs.
TOLERANCE = 0.02


class Lengths(NamedTuple):
    """Prompt and reply lengths, in tokens."""

    prompt: int
    answer: int
    eager_answer: int
    short_answer: int
    long_prompt: int

    def within(self, positions: int | None) -> Lengths:
        if not positions:
            return self
        halves = Lengths(*(min(length, positions // 2) for length in self))
        return halves._replace(long_prompt=min(self.long_prompt, positions - 1))


LENGTHS = {"cuda": Lengths(128, 256, 24, 16, 2048), "cpu": Lengths(8, 16, 8, 4, 64)}


@dataclass(frozen=True)
class ModelResult:
    model: str
    # None for the dense model.
    format: str | None
    weight_bytes: int
    lengths: dict[str, int]
    # Over all sequences and all tokens after the first.
    tokens_per_second: float
    batch_tokens_per_second: float
    # At batch 1, on transformers' own loop.
    eager_tokens_per_second: float
    # A whole call that gives the short answer.
    reply_ms: float
    first_token_ms: float
    # Of the steps' logits, against one pass of the model's own code over the whole text.
    error: float
    eager_error: float
    correct: bool


class Subject(NamedTuple):
    name: str
    kind: Any
    config: Any


def subject(source: str | None, device: torch.device) -> Subject:
    """Returns a checkpoint's architecture, without reading its weights, or else the suite's default."""
    import transformers

    from fp4kit.models.hf import architecture, prompts

    if source == "gpt-oss-20b" and not os.path.exists(source):
        return Subject(source, transformers.GptOssForCausalLM, transformers.GptOssConfig(**GPT_OSS_20B))
    if source is not None:
        skeleton = architecture.skeleton(open_checkpoint(source, headers_only=True), False)
        prompts.check_takes_text(skeleton)
        if skeleton.config.is_encoder_decoder:
            raise ValueError(f"--model must be a decoder alone, and {source} has an encoder")
        return Subject(source, type(skeleton), skeleton.config)
    if device.type == "cuda":
        return Subject(
            "Llama-3.1-8B", transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA_3_1_8B)
        )
    config = transformers.LlamaConfig(**SMALL_LLAMA, num_attention_heads=4)
    return Subject("a small Llama", transformers.LlamaForCausalLM, config)


class _Clock:
    """A streamer that records when the prompt, and then each step's tokens, reach the host."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.arrivals: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.arrivals.append(time.perf_counter() - self.start)

    def end(self) -> None:
        del self.arrivals[0]


def _times(runs: Sequence[Callable[..., Tensor]], prompt: Tensor, count: int) -> list[tuple[float, float]]:
    """Returns each model's median seconds to the first token, and from there to the last. They alternate."""

    def timed(run: Callable[..., Tensor], tokens: int) -> tuple[float, float]:
        clock = _Clock()
        run(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, streamer=clock)
        return clock.arrivals[0], clock.arrivals[-1] - clock.arrivals[0]

    for run in runs:
        timed(run, count)
    rounds = [[timed(run, count) for run in runs] for _ in range(ROUNDS)]
    return [
        (statistics.median(first for first, _ in own), statistics.median(rest for _, rest in own))
        for own in zip(*rounds, strict=True)
    ]


def _error(model: Any, run: Callable[..., Tensor], prompt: Tensor, count: int) -> float:
    steps: list[Tensor] = []

    def note(tokens: Tensor, logits: Tensor) -> Tensor:
        steps.append(logits.clone())
        return logits

    tokens = run(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, logits_processor=[note]
    )
    expected = model(input_ids=tokens[:, :-1], use_cache=False).logits[:, -count:].float()
    return relative_error(torch.stack(steps, 1), expected)


def _rounding_noise(model: Any, prompt: Tensor) -> float:
    """Returns how far the last bit of half of each embedding moves the logits.

    transformers' loop may round exactly as its one pass does, and its error then says nothing about this.
    """

    def nudge(embedding: Any, tokens: object, rows: Tensor) -> None:
        rows[..., ::2] *= 1 + torch.finfo(rows.dtype).eps

    expected = model(input_ids=prompt, use_cache=False).logits.float()
    with model.get_input_embeddings().register_forward_hook(nudge):
        return relative_error(model(input_ids=prompt, use_cache=False).logits.float(), expected)


def _built(subject: Subject, format: str | None, options: Options) -> Any:
    device = options.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        model = subject.kind._from_config(subject.config, dtype=options.dtype).eval()
    # So that every answer runs to its full length.
    model.generation_config = type(model.generation_config)(pad_token_id=0)
    if format is None:
        return model
    return quantize_model(model, format, rotation=options.rotation, activations=options.activations)


@torch.no_grad()
def measure(
    subject: Subject, formats: Sequence[str], options: Options, advance: Callable[[], None]
) -> list[ModelResult]:
    """Returns the dense model's result, then each format's. It calls `advance` after each of the `STAGES`."""
    config, kinds = subject.config.get_text_config(), [None, *formats]
    lengths = LENGTHS[options.device.type].within(getattr(config, "max_position_embeddings", None))
    generator = torch.Generator("cpu").manual_seed(0)
    prompts = torch.randint(config.vocab_size, (LARGE_BATCH, max(lengths)), generator=generator).to(
        options.device
    )
    # The dense model is built last, since each of the others starts out just as large.
    models = [_built(subject, kind, options) for kind in reversed(kinds)][::-1]
    graphed = [functools.partial(generate, models[0]), *(each.generate for each in models[1:])]
    eager = [functools.partial(each.generate, disable_compile=True) for each in models]
    advance()

    def rates(runs: Sequence[Callable[..., Tensor]], batch: int, count: int) -> list[float]:
        times = _times(runs, prompts[:batch, : lengths.prompt], count)
        advance()
        return [batch * (count - 1) / rest for _, rest in times]

    def errors(runs: Sequence[Callable[..., Tensor]]) -> list[float]:
        prompt = prompts[:1, : lengths.prompt]
        return [_error(*pair, prompt, lengths.eager_answer) for pair in zip(models, runs, strict=True)]

    figures = {
        "tokens_per_second": rates(graphed, 1, lengths.answer),
        "batch_tokens_per_second": rates(graphed, LARGE_BATCH, lengths.answer),
        "eager_tokens_per_second": rates(eager, 1, lengths.eager_answer),
        "reply_ms": [
            1e3 * sum(pair) for pair in _times(graphed, prompts[:1, : lengths.prompt], lengths.short_answer)
        ],
        "first_token_ms": [
            1e3 * first for first, _ in _times(graphed, prompts[:1, : lengths.long_prompt], 1)
        ],
        "error": errors(graphed),
        "eager_error": errors(eager),
    }
    advance()
    results = []
    for index, (kind, model) in enumerate(zip(kinds, models, strict=True)):
        own = {name: values[index] for name, values in figures.items()}
        rounding = max(own["eager_error"], _rounding_noise(model, prompts[:1, : lengths.prompt]))
        correct = own["error"] < 2 * rounding + TOLERANCE
        results.append(
            ModelResult(subject.name, kind, size_of(model), lengths._asdict(), **own, correct=correct)
        )
    return results
