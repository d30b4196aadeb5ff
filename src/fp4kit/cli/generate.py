"""`fp4kit generate`, and what `fp4kit chat` shares with it."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import sys
import unicodedata
from typing import Annotated, Any

import torch
import typer

from fp4kit.checkpoints import open_checkpoint
from fp4kit.cli import options
from fp4kit.cli.common import counting
from fp4kit.core.environment import describe, find_device, require_transformers
from fp4kit.models.recipe import check_activations

EXAMPLES = """\b
Examples:
  fp4kit generate smollm2-nvfp4 "What is the capital of France?"
  fp4kit generate smollm2-nvfp4 "Once upon a time" --raw --temperature 0.7
  fp4kit generate smollm2-nvfp4 - --json < question.txt
"""
MAX_PROMPT_CHARACTERS = 10_000_000


MaxNewTokens = Annotated[int, typer.Option(min=1, metavar="N", help="The most tokens in a reply.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", help="0 takes the likeliest token. Default: the model's own.")
]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63, metavar="N", help="Makes sampling repeatable.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="NAME", help="bf16, fp16 or fp32. Default: the checkpoint's.")
]


class OpenedModel:
    """A checkpoint's tokenizer and empty model, with which a prompt is checked before any weight is read."""

    def __init__(
        self,
        name: str,
        temperature: float | None,
        activations: str | None,
        dtype: str | None,
        device: str | None,
        revision: str | None,
        trust_remote_code: bool,
    ) -> None:
        self.device = find_device(device)
        if temperature is not None and not 0 <= temperature < math.inf:
            raise ValueError(f"--temperature must be 0 or more, got {temperature}")
        check_activations(activations)
        require_transformers("generating text")
        checkpoint = open_checkpoint(
            name, revision, dtype=None if dtype is None else options.dtype_named(dtype)
        )

        from fp4kit.models.hf import architecture, prompts

        self.skeleton = architecture.skeleton(checkpoint, trust_remote_code)
        self.tokenizer = prompts.load_tokenizer(checkpoint, self.skeleton.config, trust_remote_code)
        prompts.check_special_tokens(checkpoint)
        self._checkpoint, self._arguments = checkpoint, (name, self.device, activations, trust_remote_code)

    def load(self, seed: int | None) -> Any:
        """Returns the model with its weights, and seeds the sampling."""
        from fp4kit.models.hf.load import load_checkpoint, without_progress_bars

        with without_progress_bars(), counting("Loading", len(self._checkpoint.entries)) as advance:
            loaded = load_checkpoint(self._checkpoint, *self._arguments, advance)
        torch.manual_seed(torch.seed() if seed is None else seed)
        return loaded


def generate(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read standard input.")],
    max_new_tokens: MaxNewTokens = 128,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    temperature: Temperature = None,
    seed: Seed = None,
    activations: options.Activations = None,
    dtype: Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, printing the text as it comes, and then the tokens per second."""
    prompt = _prompt(prompt)
    opened = OpenedModel(model, temperature, activations, dtype, device, revision, trust_remote_code)

    from fp4kit.models.hf import prompts, replies

    prompts.check_length(opened.tokenizer, prompt, opened.skeleton)
    tokens = prompts.encode(opened.tokenizer, prompt, system, not raw)
    limit = prompts.max_new_tokens(tokens, opened.skeleton, max_new_tokens)
    printer = (lambda text: None) if as_json else show
    reply = replies.answer(opened.load(seed), opened.tokenizer, tokens, limit, temperature, printer)

    name = describe(opened.device)["device"]
    if as_json:
        print(json.dumps({**dataclasses.asdict(reply), "device": name}, indent=2))
        return
    print(flush=True)
    print(f"{speed_of(reply)} ({name})", file=sys.stderr)


def speed_of(reply: Any) -> str:
    rate = (
        "" if reply.tokens_per_second is None else f", then {reply.tokens_per_second:.1f} tokens per second"
    )
    return f"{reply.new_tokens} tokens: the first after {reply.first_token_seconds:.2f} s{rate}"


def _prompt(argument: str) -> str:
    return clean_prompt(sys.stdin.read(MAX_PROMPT_CHARACTERS + 1) if argument == "-" else argument)


def clean_prompt(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"the prompt must have at most {MAX_PROMPT_CHARACTERS} characters")
    # A byte-order mark and CRLF line ends are not part of the text, and would become tokens.
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    if not text.strip():
        raise ValueError("the prompt is empty")
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise ValueError("the prompt holds bytes that are not text in this terminal's encoding")
    return text


def show(text: str) -> None:
    """Prints a model's text, with control characters escaped and unencodable ones replaced."""
    harmless = (c if c in "\n\t" or unicodedata.category(c) != "Cc" else repr(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print("".join(harmless).encode(encoding, "replace").decode(encoding), end="", flush=True)
