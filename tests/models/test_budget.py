"""`bits`, and the command's calibration, which streams from disk and resumes."""

import copy
import gc
import json
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.core.formats import FP8
from fp4kit.models import texts
from fp4kit.models.calibration import Calibrated, Workspace, batches, block, gptq, sensitivity
from fp4kit.models.recipe import Recipe
from tests import tiny
from tests.drafts import Draft
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run, source  # noqa: F401
from tests.models.test_fp8 import formats_of, stored_in, vendors
from tests.models.test_save import assert_same_weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:fp4kit. .*without calibration", "ignore::fp4kit.SlowPathWarning"
)
TOKENS = torch.randint(3, 288, (8, 64), generator=torch.Generator().manual_seed(0))
WORDS = " ".join(f"the {number} of {number**2}" for number in range(80))


@torch.no_grad()
def kl(model, reference):
    ours, theirs = (
        tiny.logits(each, TOKENS).double().log_softmax(-1).flatten(0, 1) for each in (model, reference)
    )
    return F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()


def mean_bits(model):
    weights = [each.cpu() for each in model.parameters() if hasattr(each, "format")]
    return (
        8 * sum(each.codes.nbytes + each.scales.nbytes for each in weights) / sum(map(torch.numel, weights))
    )


def test_gptq_in_fp8_against_the_textbook(monkeypatch):
    monkeypatch.setattr(gptq, "BAND_ELEMENTS", 7 * 70)
    weight, x = torch.randn(20, 70), torch.randn(300, 70) @ torch.randn(70, 70)
    hessian = x.T @ x / 300 + torch.eye(70)
    codes, scales = gptq.quantize(weight, hessian, torch.zeros(70, 20), FP8, "search", torch.ones(20))
    order = hessian.diagonal().argsort(descending=True)
    rest, inverse = (weight / scales).double()[:, order], hessian.double()[order][:, order].inverse()
    for column in range(70):
        rounded = rest[:, column].float().clamp(-448, 448).to(torch.float8_e4m3fn).double()
        rest -= torch.outer((rest[:, column] - rounded) / inverse[column, column], inverse[column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    expected = rest.float().to(torch.float8_e4m3fn).float()[:, order.argsort()]
    assert (codes.view(torch.float8_e4m3fn).float() == expected).float().mean() > 0.99


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_estimate_is_the_kl_of_quantising_that_layer_alone(device, kind):
    model, recipe = tiny.mixture(kind, torch.float32).to(device), Recipe("nvfp4", "search", None, None)
    last = "model.layers.1.mlp." + ("experts" if kind == "qwen3_moe" else "up_proj")
    names = ["model.layers.1.self_attn.o_proj", last][kind == "qwen3_moe" :]

    def trial(layer):
        return recipe, Calibrated([fp4kit.quantize(each.detach()) for each in layer.parameters()], [None], {})

    layers, data = list(map(model.get_submodule, names)), batches.read([TOKENS] * 4, model)
    shares = sensitivity.measure(model, layers, trial, data, Workspace())
    assert all(each.grad is None for each in model.parameters())
    for name, share in zip(names, shares, strict=True):
        other = copy.deepcopy(model)
        for weight in other.get_submodule(name).parameters():
            weight.data = fp4kit.quantize(weight.data).dequantize()
        assert share / (4 * TOKENS.numel()) == pytest.approx(kl(other, model), rel=0.25)


def test_the_budget_goes_where_it_gains_most_and_sets_stay_whole(device, caplog, monkeypatch):
    reference = tiny.model(dtype=torch.float32, num_hidden_layers=3).to(device)
    with torch.no_grad():
        reference.model.layers[0].self_attn.o_proj.weight.zero_()
    losses = []
    for bits in (4.5, 5, 6.5, 9):
        with caplog.at_level(logging.INFO, "fp4kit"), torch.inference_mode(bits == 6.5):
            model = fp4kit.quantize_model(copy.deepcopy(reference), calibration=[TOKENS], bits=bits)
        assert bits - 0.6 < mean_bits(model) <= bits
        in_fp8 = [name[:-7] for name, format in formats_of(model).items() if format == "fp8"]
        (report,) = (each for each in caplog.messages if each.startswith("in FP8"))
        assert set(report.removeprefix("in FP8: ").split(", ")) == (set(in_fp8) or {"no layer"})
        assert ("model.layers.0.self_attn.q_proj" in in_fp8) == (bits == 9)
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for members in (
                (attention.q_proj, attention.k_proj, attention.v_proj),
                (mlp.gate_proj, mlp.up_proj),
            ):
                assert len({each.weight.format for each in members}) == 1
        losses.append(kl(model, reference))
        caplog.clear()
    assert losses == sorted(losses, reverse=True)
    measure = sensitivity.measure
    monkeypatch.setattr(sensitivity, "measure", lambda *args: [-each for each in measure(*args)])
    worst = fp4kit.quantize_model(copy.deepcopy(reference), calibration=[TOKENS], bits=6.5)
    assert losses[2] < 0.6 * kl(worst, reference)


def test_a_module_without_logits_and_other_recipes():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    options = {"rotation": 32, "activations": "mxfp4", "bits": 5.4}
    fp4kit.quantize_model(model, "mxfp4", calibration=[torch.randn(200, 64)], **options)
    kinds = sorted((each.weight.format, each.weight.rotation, each.activations) for each in model)
    assert kinds == [("fp8", None, "fp8"), *[("mxfp4", 32, "mxfp4")] * 3]


def test_calibration_helps_a_tied_head():
    reference = tiny.model(dtype=torch.float32, tie_word_embeddings=True)
    with torch.no_grad():
        reference.model.norm.weight[:4] = 8
        x, losses = reference.model(TOKENS).last_hidden_state, []
        for data in (None, [TOKENS]):
            model = copy.deepcopy(reference)
            fp4kit.quantize_model(model, embeddings="nvfp4", skip=["model.layers"], calibration=data)
            losses.append(F.mse_loss(model.lm_head(x), reference.lm_head(x)))
    assert losses[1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5, "calibration": None}, "bits=5 needs calibration"),
        ({"bits": "5"}, "bits must be a number, got '5'"),
        ({"bits": float("nan")}, "from 4.5 to 16 with nvfp4, got nan"),
        ({"bits": 4.2, "format": "mxfp4"}, "from 4.25 to 16 with mxfp4, got 4.2"),
        ({"bits": 5, "embeddings": "fp8"}, r"at least 6\.\d+ for this model with these embeddings, got 5"),
        ({"embeddings": True}, "embeddings must be 'mxfp4', 'nvfp4' or 'fp8', got True"),
        ({"format": "fp8"}, "format must be 'mxfp4' or 'nvfp4', got 'fp8'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4kit.quantize_model(model := tiny.model(), **{"calibration": [TOKENS], **options})
    assert not formats_of(model)


# --- The command


@pytest.fixture
def calibrating(monkeypatch):
    """`test_texts.py` covers the reading, so these tests also run where `datasets` is absent."""

    def plain(name, *options):
        return SimpleNamespace(name=name, records=lambda field, size: [Path(name).read_text()])

    monkeypatch.setattr(texts, "Source", plain)
    Path("text.txt").write_text(WORDS)
    return "--calibration", "text.txt", "--tokens", 512, "--window", 64, "--json"


def as_the_command(model, **options):
    tokens = torch.tensor(tiny.tokenizer()(WORDS)["input_ids"][:512]).view(8, 64)
    return fp4kit.quantize_model(model, calibration=[tokens], **options)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt_oss", "llava", "gpt2"])
@pytest.mark.filterwarnings("ignore:fp4kit. left unq")
def test_streaming_gives_what_quantize_model_does(calibrating, kind):
    built = tiny.mixture(kind, **({"tie_word_embeddings": True} if kind in ("llama", "gpt2") else {}))
    built.save_pretrained(source())
    result = run("quantize", IN, OUT, *calibrating, "--format", "nvfp4", "--bits", 7.5, "--embeddings", "fp8")
    model = as_the_command(fp4kit.load_model(IN), bits=7.5, embeddings="fp8")
    assert_same_weights(model, fp4kit.load_model(OUT))
    chosen = {name.rpartition(".")[0] for name, each in formats_of(model).items() if each == "fp8"}
    assert set() < set(json.loads(result.stdout)["chosen_for_fp8"]) < chosen
    assert "left" in result.stderr


def test_streaming_from_fp8_keeps_skipped_layers(calibrating):
    source(vendors("block", "qwen3_moe", in_fp4=None))
    run("quantize", IN, OUT, *calibrating, "--skip", "*.o_proj")
    model = fp4kit.load_model(
        IN,
        quantization_config=fp4kit.FP4Config(
            skip=["*.o_proj"],
            calibration=[torch.tensor(tiny.tokenizer()(WORDS)["input_ids"][:512]).view(8, 64)],
        ),
    )
    assert_same_weights(model, fp4kit.load_model(OUT))
    assert {each for name, each in formats_of(model).items() if "o_proj" in name} == {"fp8"}


@pytest.fixture
def solves(monkeypatch):
    """Counts GPTQ's problems, and interrupts the run at `stop_at`."""

    def counted(*args):
        if counted.count == counted.stop_at:
            raise KeyboardInterrupt
        counted.count += 1
        return stock(*args)

    stock, counted.count, counted.stop_at = gptq.quantize, 0, None
    monkeypatch.setattr(gptq, "quantize", counted)
    return counted


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_interrupted_run_resumes_with_the_same_result(calibrating, solves, kind):
    source(Draft.dense(tiny.mixture(kind)))
    flags = *calibrating, "--bits", 6, "--activations", "nvfp4"
    run("quantize", IN, "whole", *flags)
    total, solves.count = solves.count, 0
    for solves.stop_at in (total // 4, total // 2 + 2, total - 1):
        assert "The same command resumes" in run("quantize", IN, OUT, *flags, status=130).stderr
        assert not OUT.exists()
    solves.stop_at = None
    assert "Resuming" in run("quantize", IN, OUT, *flags).stderr
    # A layer's experts are one result, so those that were under way are solved again.
    assert total <= solves.count <= total + 3 * 8 * (kind != "llama")
    whole, resumed = stored_in(Path("whole")), stored_in(OUT)
    assert whole.keys() == resumed.keys()
    assert all(
        torch.equal(each.view(torch.uint8), resumed[name].view(torch.uint8)) for name, each in whole.items()
    )
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("change", ["text", "option", "weights"])
def test_another_job_does_not_resume(calibrating, solves, change):
    source()
    solves.stop_at = 5
    run("quantize", IN, OUT, *calibrating, status=130)
    solves.count, solves.stop_at = 0, None
    if change == "text":
        Path("text.txt").write_text(WORDS[1:])
    if change == "weights":
        source()
    result = run("quantize", IN, OUT, *calibrating, *["--scale-rule", "absmax"] * (change == "option"))
    assert (solves.count, "Resuming" in result.stderr) == (8, False)


def test_memory_does_not_grow_with_depth(calibrating, monkeypatch):
    """Counts the bytes of all live tensors as each block starts."""

    def live_bytes():
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        storages = (each.untyped_storage() for each in tensors if not each.is_meta)
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    def sampling(self, *args):
        stock(self, *args)
        samples.append(live_bytes())

    stock, peaks = block.Block.__init__, []
    monkeypatch.setattr(block.Block, "__init__", sampling)
    for depth in (3, 9):
        source(Draft.dense(tiny.model(num_hidden_layers=depth)))
        samples = []
        # Only objects that are made from here on are listed.
        gc.freeze()
        try:
            run("quantize", IN, OUT, *calibrating, "--bits", 5.5, "--overwrite")
        finally:
            gc.unfreeze()
        peaks.append(max(samples))
    one_packed_block = 30720 * 4.5 / 8
    assert peaks[1] - peaks[0] < one_packed_block
