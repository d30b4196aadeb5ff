"""`activations="auto"` in whole models. It is a way to run a layer, so no checkpoint records it."""

import copy
import json

import pytest
import torch

import fp4kit
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.problem import DeviceInfo
from fp4kit.nn.state import FP4Module
from tests import tiny
from tests.drafts import Draft
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run, source  # noqa: F401
from tests.models.test_save import assert_same_weights, stated_in
from tests.oracles import assert_same, relative_error


def modes(model):
    return {layer.activations for layer in model.modules() if isinstance(layer, FP4Module)}


def assert_same_checkpoint(first, second):
    assert stated_in(first) == stated_in(second)
    assert_same_weights(fp4kit.load_model(first), fp4kit.load_model(second))


@pytest.mark.parametrize("make", [tiny.model, lambda: tiny.mixture("qwen3_moe")], ids=["dense", "experts"])
@pytest.mark.parametrize("calibration", [None, [tiny.TOKENS]], ids=["plain", "calibrated"])
def test_it_quantises_and_saves_as_16_bit_activations_do(tmp_path, make, calibration):
    dense = make()
    auto, plain = (
        fp4kit.quantize_model(copy.deepcopy(dense), "mxfp4", activations=each, calibration=calibration)
        for each in ("auto", None)
    )
    assert modes(auto) == {"auto"}
    assert_same(tiny.logits(auto), tiny.logits(plain))
    fp4kit.save_model(auto, tmp_path / "auto")
    fp4kit.save_model(plain, tmp_path / "plain")
    assert_same_checkpoint(tmp_path / "auto", tmp_path / "plain")
    assert modes(fp4kit.load_model(tmp_path / "plain", activations="auto")) == {"auto"}


def test_saving_keeps_the_activations_that_the_checkpoint_stated(tmp_path):
    fp4kit.save_model(fp4kit.quantize_model(tiny.model(), "mxfp4", activations="mxfp4"), tmp_path / "first")
    fp4kit.save_model(fp4kit.load_model(tmp_path / "first", activations="auto"), tmp_path / "second")
    assert modes(fp4kit.load_model(tmp_path / "second", activations="checkpoint")) == {"mxfp4"}


def test_the_commands_take_it(tmp_path):
    source(Draft.dense())
    tiny.tokenizer().save_pretrained(IN)
    assert "written with 16-bit activations" in run("quantize", IN, OUT, "--activations", "auto").stderr
    run("quantize", IN, tmp_path / "plain")
    assert_same_checkpoint(OUT, tmp_path / "plain")

    generate = "generate", OUT, "Hi", "--max-new-tokens", 3, "--device", "cpu"
    assert run(*generate, "--activations", "auto").stdout == run(*generate).stdout
    pytest.importorskip("datasets")
    (tmp_path / "text.txt").write_text("the cat sat on the mat " * 50)
    options = "--reference", IN, "--text", "text.txt", "--window", 32, "--activations", "auto", "--json"
    assert json.loads(run("eval", OUT, *options).stdout)["measured_activations"] == ["auto"]


def test_prefill_takes_the_fp8_tensor_cores_and_decoding_does_not(fragment_gpu):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "max_position_embeddings": 1024}
    model = fp4kit.quantize_model(tiny.model(**sizes).to(fragment_gpu), activations="auto")
    tokens = torch.randint(model.config.vocab_size, (1, 1000), device=fragment_gpu)
    if not heuristics.fp8_tiles_for(DeviceInfo.of(fragment_gpu)):
        pytest.skip("needs FP8 tensor cores")
    long, short = tiny.logits(model, tokens), tiny.logits(model, tokens[:, :4])
    assert fp4kit.generate(model, tokens, max_new_tokens=3, do_sample=False).shape == (1, 1003)
    for layer in filter(lambda each: isinstance(each, FP4Module), model.modules()):
        layer.activations = None
    assert_same(tiny.logits(model, tokens[:, :4]), short)
    assert 0.005 < relative_error(long, tiny.logits(model, tokens).double()) < 0.15
