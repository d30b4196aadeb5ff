"""Compares what the engine says with what a transformers model does."""

import pytest
import torch

import fp4kit
from tests.conftest import HAS_GPU

PROMPTS = [[(7 * i * i + n) % 250 + 3 for i in range(n)] for n in (3, 40, 140)]
# On a GPU, fp32 would not reach the fast kernels.
DTYPE = "float16" if HAS_GPU else "float32"
# Of a token's log-probability. A wrong scale or a missed rotation is off by a tenth or more.
TOLERANCES = {"float32": 2e-4, "float16": 1e-2, "bfloat16": 8e-2}


def errors_of(run, model):
    """Returns the error of each token of the prompts, and of each that was decoded."""
    prefill, decoding = [], []
    for prompt, tokens, scores in zip(PROMPTS, run.tokens, run.scores, strict=True):
        ids = torch.tensor([tokens], device=model.device)
        with torch.no_grad():
            expected = model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        errors = (expected.cpu() - torch.tensor(scores)).abs()
        prefill.append(errors[: len(prompt) - 1])
        decoding.append(errors[len(prompt) - 1 :])
    return torch.cat(prefill), torch.cat(decoding)


def assert_answers(run, model, dtype=DTYPE):
    """In 16 bits, a router that is near a tie may choose another expert, so a few tokens may be far off."""
    for errors in errors_of(run, model):
        worst = errors.max() if dtype == "float32" else errors.quantile(0.8)
        assert worst < TOLERANCES[dtype], f"the median is {errors.median()}, and the largest {errors.max()}"
    assert all(not rank["late"] for rank in run.ranks)


def fp4_values(model):
    return sum(each.numel() for each in model.parameters() if isinstance(each, fp4kit.FP4Tensor))


def assert_serves(engine, folder, model=None, dtype=DTYPE, **options):
    """Checks that vLLM gives `load_model`'s answers, or the model's, with all FP4 weights on fp4kit."""
    run = engine("run", folder, PROMPTS, dtype=dtype, **options)
    loaded = fp4kit.load_model(folder, device="cpu", dtype=torch.float32)
    assert_answers(run, model or loaded, dtype)
    assert sum(rank["fp4 values"] for rank in run.ranks) == fp4_values(loaded) > 0
    return run


def assert_refuses(engine, folder, message, **options):
    with pytest.raises(ValueError, match=message):
        engine("run", folder, PROMPTS, dtype=DTYPE, **options)


SIXTEEN_BITS = {"additional_config": {"fp4kit": {"activations": "none"}}}
