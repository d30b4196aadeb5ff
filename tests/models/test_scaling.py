"""Work grows in proportion to a model's size. It is counted in calls, which no busy machine can disturb."""

import cProfile
import json
import pstats
import runpy
import sys
from pathlib import Path

import pytest
import torch

import fp4kit
from tests import tiny
from tests.drafts import MO, QUARK, Draft
from tests.models.test_commands import run

pytestmark = pytest.mark.usefixtures("clean_memory")
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "scaling.py"


@pytest.fixture(autouse=True)
def without_redrawing(monkeypatch):
    """The progress bar goes by the clock."""
    monkeypatch.setattr("fp4kit.cli.common.REDRAW_SECONDS", float("inf"))


def assert_proportional(job_of_size, step):
    """Each `step` more adds as many calls as the last. The first run takes the imports."""
    calls = []
    for size in (1, step, 2 * step, 3 * step):
        job = job_of_size(size)
        with cProfile.Profile() as profile:
            job()
        calls.append(pstats.Stats(profile).total_calls)
    _, small, medium, large = calls
    assert 0 < large - medium < 1.03 * (medium - small)


def from_dense_and_back(model, folder, shards):
    Draft.dense(model).write(folder / "dense", shards)

    def job():
        run("quantize", folder / "dense", folder / "packed", "--format", "mxfp4", "--device", "cpu", "--json")
        run("convert", folder / "packed", folder / "converted", "--dialect", MO, "--json")
        fp4kit.save_model(fp4kit.load_model(folder / "converted"), folder / "saved")

    return job


@pytest.mark.slow
def test_layers_and_shards(tmp_path):
    def job_of_size(count):
        return from_dense_and_back(tiny.model(num_hidden_layers=count), tmp_path / str(count), 4 * count)

    assert_proportional(job_of_size, 5)


@pytest.mark.slow
def test_experts(tmp_path):
    def job_of_size(count):
        model = tiny.mixture("qwen3_moe", num_experts=1 + count, num_hidden_layers=1)
        return from_dense_and_back(model, tmp_path / str(count), 1)

    assert_proportional(job_of_size, 12)


def test_training_and_packing_again():
    def job_of_size(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 1) for _ in range(count)))
        return lambda: fp4kit.dequantize_model(fp4kit.convert_qat(fp4kit.prepare_qat(model, "mxfp4")))

    assert_proportional(job_of_size, 30)


def test_a_rule_for_each_layer(tmp_path):
    def job_of_size(count):
        draft = Draft.of(QUARK, "mxfp4", tiny.model(num_hidden_layers=count))
        layers = [name.removesuffix(".weight_scale") for name in draft.tensors if name.endswith("_scale")]
        draft.quant_config["layer_quant_config"] = dict.fromkeys(
            layers[::2], draft.quant_config["global_quant_config"]
        )
        folder = draft.write(tmp_path / str(count))
        return lambda: fp4kit.load_tensors(folder)

    assert_proportional(job_of_size, 5)


def test_a_name_to_skip_for_each_layer():
    def job_of_size(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 1) for _ in range(1 + count)))
        return lambda: fp4kit.quantize_model(model, "mxfp4", skip=list(map(str, range(count))))

    assert_proportional(job_of_size, 50)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_the_benchmark_runs(device, monkeypatch, capsys):
    pytest.importorskip("peft")
    main = runpy.run_path(str(SCRIPT))["main"]
    script = main.__globals__
    monkeypatch.setitem(script, "USUAL", dict.fromkeys(script["USUAL"], 1) | {script["rows"]: 32})
    monkeypatch.setitem(script, "FACTOR", 2)
    monkeypatch.setitem(script, "in_a_new_process", script["measure"])
    monkeypatch.setattr(tiny.transformers.logging, "disable_progress_bar", lambda: None)
    monkeypatch.setattr(sys, "argv", ["scaling.py", "--of", "layers", "rows", "--device", str(device)])
    main()
    figures = json.loads(capsys.readouterr().out)
    assert figures["layers"]["2"]["load_model"]["seconds"] > 0
    assert ("GPU MB" in figures["rows"]["64"]["linear"]) == (device.type == "cuda")
