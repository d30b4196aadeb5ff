"""`fp4kit chat`."""

import os
import re
import signal
import sys

import pytest
import torch

import fp4kit
from fp4kit.cli import app, generate
from tests import tiny
from tests.models.test_commands import IN, in_a_scratch_folder, run  # noqa: F401


def saved(kind="llama", template=tiny.TEMPLATE, **changes):
    """A model that writes only letters, which a tokenizer reads back as the same tokens."""
    model, tokenizer = fp4kit.quantize_model(tiny.model(kind, torch.float32, **changes)), tiny.tokenizer()
    letters = tokenizer("abcdefghijklmnopqrstuvwxyz")["input_ids"]
    model.generation_config.suppress_tokens = sorted(set(range(288)) - set(letters))
    tokenizer.chat_template = template
    fp4kit.save_model(model, IN, tokenizer=tokenizer)
    return model, tokenizer


def replies(model, tokenizer, questions, messages=(), count=7):
    """By transformers' own loop, on the whole conversation each time."""
    messages = list(messages)
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=count, disable_compile=True)[0, -count:]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens)})
        yield messages[-1]["content"]


def chat(lines, *flags, status=0):
    return run("chat", IN, "--max-new-tokens", 7, *flags, input=lines, status=status)


def cached(result):
    return [
        tuple(map(int, pair))
        for pair in re.findall(r"(\d+) of the prompt's (\d+) were cached", result.stderr)
    ]


# It starts a reply as it later writes one, as real templates do.
TEMPLATE = tiny.TEMPLATE.replace("<s>{% endif %}", "<s>assistant:{% endif %}")


@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
@pytest.mark.parametrize(
    ("kind", "changes", "reuses"),
    [
        ("llama", {}, True),
        ("gemma2", {"sliding_window": 8}, True),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_each_turn_is_answered_from_the_whole_conversation(device, kind, changes, reuses):
    model, tokenizer = saved(kind, TEMPLATE, **changes)
    result = chat("Héllo\n\nAnd?\n/reset\nAnd?\n/exit\nnever\n", "--system", "Be brief", "--device", device)
    system = [{"role": "system", "content": "Be brief"}]
    expected = [
        *replies(model, tokenizer, ["Héllo", "And?"], system),
        *replies(model, tokenizer, ["And?"], system),
    ]
    assert result.stdout.splitlines() == expected
    first, second, third = cached(result)
    assert (first[0], second[0], third[0] > 0) == (0, (first[1] + 6) * reuses, reuses)


@pytest.mark.parametrize("lines", ["\ufeffOne\r\nTwo\r\n", "One\rTwo\r", "One  \n\nTwo \n"])
def test_lines_give_the_same_replies_however_they_were_saved(lines):
    saved()
    ours, clean = chat(lines.encode()), chat("One\nTwo")
    assert (ours.stdout, cached(ours)) == (clean.stdout, cached(clean))


def test_the_oldest_messages_go_when_the_context_is_full():
    model, tokenizer = saved(template=TEMPLATE)
    questions = [letter * 40 for letter in "abcde"]
    result = chat("\n".join(questions))
    assert result.stderr.count("the 4 oldest messages are forgotten") == 1
    answers = result.stdout.splitlines()
    pairs = zip(questions[2:4], answers[2:4], strict=True)
    rest = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    assert answers[4:] == list(replies(model, tokenizer, questions[4:], rest))


def test_it_refuses_in_a_line():
    saved()
    assert "the model takes from 1 to 255" in chat("x" * 300, status=2).stderr
    assert "--temperature" in chat("Hi", "--temperature", -1, status=2).stderr
    (IN / "chat_template.jinja").unlink()
    assert "no chat template" in chat("Hi", status=2).stderr


def test_in_a_terminal_it_outlives_an_interrupt_and_a_bad_message(monkeypatch, capsys):
    saved(template=TEMPLATE)
    typed, puts = iter(["Hi", KeyboardInterrupt, "x" * 300, "More", EOFError]), []

    def read(prompt):
        if not isinstance(line := next(typed), str):
            raise line
        return line

    def show(text):
        puts.append(text)
        if len(puts) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("builtins.input", read)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(generate, "show", show)
    usual = signal.getsignal(signal.SIGINT)
    app(["chat", str(IN), "--max-new-tokens", "20", "--device", "cpu"], standalone_mode=False)
    errors = capsys.readouterr().err
    assert re.findall(r"(\d+) tokens: ", errors) == ["4", "20"]
    assert "Error: the prompt has" in errors
    assert re.findall(r"(\d+) of the prompt", errors) == ["0", str(len("<user:Hi><assistant:") + 3)]
    assert signal.getsignal(signal.SIGINT) is usual
