"""After `warm_up`, no number of tokens compiles, self-tests or plans."""

import contextlib
import itertools

import pytest
import torch

import fp4kit
from fp4kit.dispatch import gemm, get_backend, self_test
from fp4kit.kernels.fragment.heuristics import tiles_for
from tests import tiny
from tests.conftest import CPU, untested
from tests.kernels.compiler import GPUS
from tests.oracles import assert_gemm, values_of

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16 = torch.bfloat16


@pytest.fixture(params=["cpu", "gpu-general", "gpu-fragment"])
def unchecked(request, monkeypatch):
    """A device on which every new variant of a kernel runs a self-test."""
    return untested(request.param, monkeypatch)


@contextlib.contextmanager
def nothing_new(device, monkeypatch):
    """Any kernel that had not run before would be self-tested, so this covers compiling too."""
    found = []
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "run_self_test", lambda status, test: found.append(status.name))
        if device.type == "cuda":
            patch.setattr(gemm, "_with_reason", lambda plan, reason: found.append("a plan") or plan)
        yield
    assert found == []


def experts(device, activations=None):
    weights = (fp4kit.quantize(torch.randn(4, n, 256, device=device, dtype=BF16)) for n in (512, 256))
    return fp4kit.nn.Experts(*weights, activations=activations)


def test_ranges_cover_every_m_and_are_narrow():
    ends = [get_backend(CPU).range_end(m) for m in range(1, 70_000)]
    assert ends == sorted(ends)
    assert all(m <= end <= m * 17 / 16 for m, end in enumerate(ends, 1))
    assert all(ends[end - 1] == end for end in set(ends[:60_000]))
    assert len(set(ends[:8192])) == 160
    for tile, m in itertools.product(tiles_for(GPUS["sm_90"]), range(1, 513)):
        assert tile.block_m < 16 or tile.num_tiles(m, 1) == tile.num_tiles(ends[m - 1], 1)


def test_a_range_shares_one_plan(device):
    w, x = (
        fp4kit.quantize(torch.randn(64, 64, device=device)),
        torch.empty(1024, 64, dtype=BF16, device=device),
    )
    plans = {id(gemm.plan_for(x[:m], w._packed, None, BF16)) for m in range(513, 1025)}
    assert len(plans) == 16


@pytest.mark.parametrize(("activations", "rotation"), [(None, None), ("auto", None), ("mxfp4", 32)])
def test_a_linear_is_ready_for_every_m(unchecked, monkeypatch, activations, rotation):
    options = {"format": "mxfp4", "rotation": rotation, "activations": activations}
    layer = fp4kit.nn.Linear(1024, 528, device=unchecked, dtype=BF16, **options)
    x = torch.randn(1100, 1024, device=unchecked, dtype=BF16)
    fp4kit.warm_up(torch.nn.Sequential(layer), len(x))
    with nothing_new(unchecked, monkeypatch), torch.no_grad():
        outputs = {m: layer(x[:m]) for m in range(1, 1101, 1 if unchecked.type == "cuda" else 61)}
    for m in () if activations else list(outputs)[::13]:
        assert_gemm(outputs[m], x[:m], values_of(layer.weight), layer.bias)


@pytest.mark.parametrize("activations", [None, "auto"])
def test_experts_are_ready_for_every_m(unchecked, monkeypatch, activations):
    layer, x = experts(unchecked, activations), torch.randn(700, 256, device=unchecked, dtype=BF16)
    weights, chosen = torch.rand(len(x), 4, device=unchecked).topk(3)
    fp4kit.warm_up(layer, len(x), top_k=3)
    with nothing_new(unchecked, monkeypatch), torch.no_grad():
        for m in range(1, 701, 1 if unchecked.type == "cuda" else 53):
            layer(x[:m], chosen[:m], weights[:m].to(BF16))
            layer(x[:m], chosen[:m].int(), weights[:m])
            layer(x[:m], chosen[:m], weights[:m])


@pytest.mark.parametrize("kind", ["llama", *tiny.MIXTURES])
def test_a_model_is_ready_and_unchanged(unchecked, monkeypatch, kind):
    model = fp4kit.quantize_model(tiny.mixture(kind).to(unchecked), "mxfp4")
    seed = torch.get_rng_state()
    fp4kit.warm_up(model, 24)
    assert torch.equal(seed, torch.get_rng_state())
    with nothing_new(unchecked, monkeypatch):
        assert tiny.logits(model).isfinite().all()


def test_layers_of_one_kind_are_run_once(fragment_gpu, monkeypatch):
    layers = torch.nn.ModuleList(fp4kit.nn.Linear(64, 64, device=fragment_gpu, dtype=BF16) for _ in range(5))
    calls, forward = [], fp4kit.nn.Linear.forward
    monkeypatch.setattr(fp4kit.nn.Linear, "forward", lambda self, x: calls.append(len(x)) or forward(self, x))
    fp4kit.warm_up(layers, 35)
    assert calls == [*range(1, 33), 34, 35]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": "model"}, TypeError, "model must be a torch.nn.Module, got str"),
        ({"model": torch.nn.ReLU()}, ValueError, "the ReLU has no FP4 layers"),
        ({"max_tokens": 0}, ValueError, r"max_tokens must be from 1 to 2\^30, got 0"),
        ({"max_tokens": 8.0}, TypeError, "max_tokens must be a whole number, got 8.0"),
        ({"top_k": True}, TypeError, "top_k must be a whole number, got True"),
        (
            {"top_k": None},
            ValueError,
            "no router says how many experts of the layer a token takes; pass top_k",
        ),
        ({"dtype": torch.int8}, TypeError, "dtype.*torch.int8"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fp4kit.warm_up(**{"model": experts(CPU), "max_tokens": 8, "top_k": 2, **arguments})
