"""Whatever is wrong with its input, a command ends in one line and status 2."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp4kit.cli import generate as command
from fp4kit.models import texts
from tests import tiny
from tests.drafts import Draft
from tests.models.test_commands import IN, OUT, error_of, in_a_scratch_folder, run, source  # noqa: F401


def with_generation_config(**values):
    draft = Draft.of()
    draft.files["generation_config.json"] = values
    return source(draft)


def answer(*flags):
    return json.loads(run("generate", IN, "Hi", "--max-new-tokens", 9, "--json", *flags).stdout)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("quantise",), "quantise"),
        (("--nothing",), "--nothing"),
        (("quantize", "in"), "OUT"),
        (("generate", "in", "Hi", "--max-new-tokens", "0"), "--max-new-tokens"),
        (("inspect", "in", "--\x1b[2J"), "\\x1b[2J"),
    ],
)
def test_usage_errors(arguments, words):
    assert words in error_of(*arguments)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: torch.empty(1 << 50), "the host is out of memory"),
        (lambda: bytes(1 << 50), "the host is out of memory"),
        (lambda: {}["a\nb"], "KeyError: 'a\\nb' (FP4KIT_TRACEBACK=1 shows where)"),
    ],
)
def test_any_exception(monkeypatch, fail, words):
    monkeypatch.setattr(command, "find_device", lambda name: fail())
    assert words in error_of("generate", IN, "Hi")
    monkeypatch.setenv("FP4KIT_TRACEBACK", "1")
    with pytest.raises((RuntimeError, MemoryError, KeyError)):
        run("generate", IN, "Hi")


@pytest.mark.parametrize("value", ["2", [2, "3"], 2.5])
def test_a_token_that_is_no_number(value):
    line = error_of("generate", with_generation_config(eos_token_id=value), "Hi")
    assert "generation_config.json: eos_token_id must be a whole number" in line


def test_a_vanishing_temperature_takes_the_likeliest_token():
    with_generation_config(do_sample=True, temperature=1e-45, num_return_sequences=2)
    assert answer()["text"] == answer("--temperature", "1e-45")["text"] == answer("--temperature", 0)["text"]


def test_stop_strings_in_the_generation_config_stop_it():
    with_generation_config(
        stop_strings=list("abcdefghijklmnopqrstuvwxyz"), suppress_tokens=[*range(67), *range(93, 288)]
    )
    assert answer()["new_tokens"] == 1


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gptj", {"n_layer": 10**6}, "n_layer must be at most 10000"),
        ("llava", {"vision_config": {"num_hidden_layers": 10**9}}, "vision_config.num_hidden_layers must be"),
        ("llama", {"model_type": "switch_transformers", "num_experts": 10**8}, "asks for over 20210 modules"),
    ],
)
def test_a_config_that_asks_for_too_much(kind, changes, words):
    draft = Draft.dense(tiny.model(kind))
    draft.config |= changes
    assert words in error_of("quantize", source(draft), OUT)


def test_transformers_logs_no_escape_sequence():
    seen, handler = [], logging.Handler()
    handler.emit = lambda record: seen.append(record.getMessage())
    tiny.transformers.logging.add_handler(handler)
    try:
        draft = Draft.dense()
        draft.config["rope_parameters"]["\x1b[2J"] = 1
        run("quantize", source(draft), OUT)
        assert any("\\x1b[2J" in each for each in seen)
        draft.config["rope_parameters"]["rope_type"], count = "\x1b[2J", len(seen)
        assert "\\x1b[2J" in error_of("quantize", draft.write(IN), "other")
    finally:
        tiny.transformers.logging.remove_handler(handler)
    assert len(seen) == count
    assert not any("\x1b" in each for each in seen)


def test_a_skip_pattern_that_was_meant_otherwise():
    assert "did you mean '*.down_proj'?" in error_of("quantize", source(), OUT, "--skip", "down_proj")
    assert "'*.vision*' matches no module" in run("quantize", IN, OUT, "--skip", "*.vision*").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's data")
@pytest.mark.slow
def test_a_huge_prompt_is_refused_under_a_cap_on_memory():
    cap = "resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)"
    program = f"import resource, fp4kit.cli; {cap}; fp4kit.cli.main()"
    arguments = [sys.executable, "-c", program, "generate", source(Draft.of()), "-", "--device", "cpu"]
    few_threads = {**os.environ, "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONUTF8": "1"}
    result = subprocess.run(
        arguments, input=("\u6f22" * 9_900_000).encode(), capture_output=True, env=few_threads
    )
    assert result.returncode == 2
    assert result.stderr.decode().splitlines()[-1].startswith("Error: the prompt has over")


def test_a_text_is_tokenised_in_bounded_pieces():
    pytest.importorskip("datasets")
    Path("text.txt").write_text("\u6f22" * 3_000_000, encoding="utf-8")
    tokenizer, lengths = tiny.tokenizer(), []

    class Watched:
        bos_token_id = cls_token_id = None

        def __call__(self, text, **options):
            lengths.append(len(text))
            return tokenizer(text[:100_000], **options)

    assert sum(map(len, texts.read_windows(texts.Source("text.txt"), Watched(), 1 << 18, 512))) == 1 << 18
    assert max(lengths) <= 1 << 19


def test_eval_says_which_activations_it_measured():
    pytest.importorskip("datasets")
    Draft.dense().write(Path("dense"))
    Path("text.txt").write_text("Some words to measure on. " * 3)
    arguments = (
        "eval",
        source(Draft.of(w4a4=True)),
        "--reference",
        "dense",
        "--text",
        "text.txt",
        "--dtype",
        "fp32",
    )
    result = run(*arguments)
    assert ["activations", "float32", "float32"] in [line.split() for line in result.stdout.splitlines()]
    assert "the checkpoint asks for nvfp4" in result.stderr
    for flags, measured in (((), "float32"), (("--activations", "checkpoint"), "nvfp4")):
        report = json.loads(run(*arguments, "--json", *flags).stdout)
        assert (report["measured_activations"], report["checkpoint_activations"]) == ([measured], ["nvfp4"])
