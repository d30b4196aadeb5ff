"""The training examples."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fp4kit
from tests import tiny

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "train.py")


def test_the_loss_falls_and_packing_keeps_the_accuracy(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--format", "mxfp4"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    text = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", text)]
    fake, packed = map(float, re.findall(r"(\S+)%", text))
    assert losses[-1] < losses[0] / 10
    assert fake > 95
    assert abs(fake - packed) < 0.5


def test_the_quantised_weights_alone_can_learn(device, format):
    """Every other parameter is frozen, so the loss can fall only by gradients through the quantiser."""
    example = runpy.run_path(EXAMPLE)
    model = example["network"](format).to(device).requires_grad_(False)
    for layer in model:
        if isinstance(layer, example["QuantisedLinear"]):
            layer.weight.requires_grad_()
    losses = torch.tensor(example["train"](model, 100, device))
    assert losses[-10:].mean() < losses[:10].mean() / 3


def test_fine_tuning_ends_in_a_checkpoint_that_has_learnt(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    for part in (tiny.model(), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    script = str(Path(EXAMPLE).with_name("finetune.py"))
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "base"), str(tmp_path / "tuned")])
    runpy.run_path(script, run_name="__main__")
    before, trained, merged, quantised = map(
        float, re.findall(r"^\S+ +loss (\S+)", capsys.readouterr().out, re.M)
    )
    assert trained < before - 0.5
    assert merged == pytest.approx(trained, abs=0.05)
    assert quantised - trained < (before - trained) / 5
    assert fp4kit.load_model(tmp_path / "tuned").model.layers[0].mlp.up_proj.weight.format == "nvfp4"
