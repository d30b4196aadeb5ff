"""Runs `generate` on both loops, and says which decoder ran."""

import contextlib
from unittest import mock

import torch

import fp4kit
from fp4kit.models.decoding import loop
from tests import tiny

MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


@contextlib.contextmanager
def decoders():
    """Collects the decoder of each call that takes the fast loop."""
    seen, stock = [], loop.run
    with mock.patch.object(loop, "run", lambda decoder, *rest: (seen.append(decoder), stock(decoder, *rest))):
        yield seen


def own(model, **options):
    return model.generate(**options)


def theirs(model, **options):
    with decoders() as seen:
        tokens = model.generate(**options | {"disable_compile": True})
    assert not seen
    return tokens


def run(model, generate=fp4kit.generate, new=6, **options):
    """The tokens, and each step's logits."""
    logits = []
    note = lambda tokens, scores: logits.append(scores.cpu().clone()) or scores  # noqa: E731
    inputs = {"input_ids": tiny.TOKENS.to(model.device), "attention_mask": MASK.to(model.device)}
    options = {**inputs, "max_new_tokens": new, "eos_token_id": None, "logits_processor": [note], **options}
    torch.manual_seed(1)
    return generate(model, **options).cpu(), torch.stack(logits, 1)


def assert_as_transformers(model, generate=fp4kit.generate, on="Fused", **options):
    """For fp32, in which no two logits are near enough to swap. `on` is "Fused", "Plain" or None."""
    expected, exact = run(model, theirs, **options)
    with decoders() as seen:
        tokens, logits = run(model, generate, **options)
    assert [type(each).__name__.replace("Cpu", "Fused").replace("Gpu", "Fused") for each in seen] == [
        f"{on}Decoder"
    ] * bool(on)
    assert torch.equal(tokens, expected)
    # transformers may take a step beyond the end.
    steps = tokens.shape[1] - options.get("input_ids", tiny.TOKENS).shape[1]
    torch.testing.assert_close(logits[:, :steps], exact[:, :steps], rtol=0, atol=1e-4)
    return tokens


def lively(kind="llama", dtype=torch.float32, **changes):
    """A model whose norms and sinks count."""
    model = tiny.model(kind, dtype, **changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "sinks" in name:
                parameter.uniform_(0.5, 2)
    return model


def fp4(device, kind="llama", dtype=torch.float32, format="nvfp4", **changes):
    return fp4kit.quantize_model(lively(kind, dtype, **changes).to(device), format)
