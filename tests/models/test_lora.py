"""PEFT over FP4 layers, and the example that shows it."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fp4kit
from tests import tiny
from tests.drafts import Draft
from tests.oracles import assert_same, relative_error

peft = pytest.importorskip("peft")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "lora.py")


def adapted(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_are_those_over_the_dense_weights(tmp_path, device, checkpointing):
    draft, gradients = Draft.of(), []
    for base in (fp4kit.load_model(draft.write(tmp_path), device=device), draft.reference().to(device)):
        if checkpointing:
            base.gradient_checkpointing_enable()
        model, tokens = adapted(base).train(), tiny.TOKENS.to(device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])
        )
    assert relative_error(gradients[0], gradients[1].double()) < 0.05


def test_trainer_trains_an_adapter_that_loads_again(tmp_path, device):
    folder = Draft.of().write(tmp_path / "base")
    model = adapted(fp4kit.load_model(folder, device=device))
    before = tiny.logits(model)
    arguments = tiny.transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=0.01, use_cpu=device.type == "cpu", report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in tiny.TOKENS]
    tiny.transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not torch.equal(tiny.logits(model.eval()), before)
    again = peft.PeftModel.from_pretrained(
        fp4kit.load_model(folder, device=device), tmp_path / "run/checkpoint-2"
    )
    assert_same(tiny.logits(again), tiny.logits(model))
    with pytest.raises(ValueError, match="PEFT adapters"):
        fp4kit.save_model(model, tmp_path / "out")
    fp4kit.save_model(model.unload(), tmp_path / "out")


def test_the_example_learns(tmp_path, monkeypatch, capsys):
    fp4kit.save_model(fp4kit.quantize_model(tiny.model()), tmp_path / "base", tokenizer=tiny.tokenizer())
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "base"), "--save", str(tmp_path / "adapter")])
    runpy.run_path(EXAMPLE, run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.5
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
