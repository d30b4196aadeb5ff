"""`fp4kit chat`."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

from fp4kit.cli import generate, options
from fp4kit.cli.common import note

EXAMPLES = """\b
Examples:
  fp4kit chat smollm2-nvfp4
  fp4kit chat smollm2-nvfp4 --system "Answer in one sentence." --temperature 0.7
"""
HELP = "Ctrl-C stops a reply, /reset starts afresh, and /exit or Ctrl-D ends the chat."


def chat(
    model: options.Model,
    max_new_tokens: generate.MaxNewTokens = 1024,
    system: generate.System = None,
    temperature: generate.Temperature = None,
    seed: generate.Seed = None,
    activations: options.Activations = None,
    dtype: generate.Dtype = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Hold a conversation, with one message on each line. Only what is new in a turn is computed."""
    opened = generate.OpenedModel(model, temperature, activations, dtype, device, revision, trust_remote_code)

    from fp4kit.models.hf.chat import Dialogue

    dialogue = Dialogue(opened.tokenizer, opened.skeleton, system, max_new_tokens)
    loaded = opened.load(seed)
    if sys.stdin.isatty():
        note(HELP)
    for line in _lines():
        if (text := line.strip()) == "/exit":
            return
        if text == "/reset":
            dialogue.reset()
        elif text:
            try:
                forgotten = dialogue.ask(generate.clean_prompt(line).strip())
            except ValueError as error:
                # A script must not take the next reply for this one's.
                if not sys.stdin.isatty():
                    raise
                note(f"Error: {error}")
                continue
            if forgotten:
                note(f"The context is full, so the {forgotten} oldest messages are forgotten.")
            with _interrupts() as interrupted:
                reply = dialogue.answer(loaded, temperature, generate.show, interrupted)
            print(flush=True)
            cached = f"{dialogue.reused} of the prompt's {reply.prompt_tokens} were cached"
            note(f"{generate.speed_of(reply)}; {cached}")


def _lines() -> Iterator[str]:
    """Yields what is typed, or a file's lines. An overlong one is cut where `clean_prompt` will refuse it."""
    if not sys.stdin.isatty():
        sys.stdin.reconfigure(newline=None)  # type: ignore[union-attr]
        lines = iter(lambda: sys.stdin.readline(generate.MAX_PROMPT_CHARACTERS + 1), "")
        yield from (line.removeprefix("\ufeff") for line in lines)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


@contextlib.contextmanager
def _interrupts() -> Iterator[threading.Event]:
    """In a terminal, makes Ctrl-C set an event. The reply then ends between tokens, and keeps its cache."""
    event, usual = threading.Event(), signal.getsignal(signal.SIGINT)
    if sys.stdin.isatty():
        signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, usual)
