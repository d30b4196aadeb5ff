"""`benchmarks/fit_cost_model.py`, on timings that the cost model itself makes up."""

import dataclasses
import functools
import importlib
from pathlib import Path

import numpy as np
import pytest

from fp4kit.kernels.fragment import cost_model
from tests.kernels.compiler import GPUS

H100 = GPUS["sm_90"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    script = importlib.import_module("fit_cost_model")
    grid = {"weights": script.WEIGHTS[1:5], "rows": (1, 16, 64, 192, 1024)}
    monkeypatch.setattr(script, "contests", functools.partial(script.contests, **grid))
    return script


def timings(script, constants):
    contests, times = list(script.contests(H100)), {}
    with script.using(constants):
        for problem, configs in contests:
            own = times.setdefault(script.key_of(problem), {script.ACT_QUANT: 1.25})
            own |= {str(config): cost_model.estimate(config, problem, H100) for config in configs}
            own[script.UPCONVERT] = cost_model.upconvert_time(problem, H100)
    return {"environment": {}, "gpu": dataclasses.asdict(H100), "microseconds": times}


@pytest.mark.slow
def test_it_finds_the_constants_of_another_gpu(script):
    random = np.random.default_rng(0)
    truth = {key: value * random.uniform(1.1, 1.6) for key, value in script.current_constants().items()}
    report = script.report(timings(script, truth))
    assert report["current"]["RMS log error"] > 0.15
    assert report["fitted"]["RMS log error"] < 0.01
    assert report["fitted"]["chosen over fastest"] < 1.005
    fitted = {name: values[1] for name, values in report["constants, current and fitted"].items()}
    for name in (
        "WGMMA_LAUNCH",
        "CLUSTER_REDUCE_PER_MB",
        "IDLE_SM_REFUND",
        "UPCONVERT_COLUMN",
        "FP8_QUANT_PER_ELEMENT",
    ):
        assert fitted[name] == pytest.approx(truth[name], rel=0.05), name
    assert fitted["ACT_QUANT_LAUNCH"] == 1.25


def test_it_covers_every_fitted_constant(script):
    not_fitted = {"BYTES_PER_MICROSECOND", "L2_BYTES", "REDUCE_HOST_TIME"}
    numbers = {name for name, value in vars(cost_model).items() if isinstance(value, float)}
    assert numbers - not_fitted == {*script.SHARED_CONSTANTS, "ACT_QUANT_LAUNCH"}
