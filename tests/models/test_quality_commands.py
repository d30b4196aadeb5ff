"""`fp4kit quantize --calibration`, `fp4kit eval` and `fp4kit bench --suite model`."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.bench import model as model_suite
from fp4kit.bench.measure import Options
from fp4kit.cli import eval as eval_command
from fp4kit.models.decoding.cpu import CpuOps
from tests import tiny
from tests.drafts import Draft
from tests.models.test_commands import IN, OUT, error_of, in_a_scratch_folder, run, source  # noqa: F401
from tests.models.test_save import assert_same_weights

pytest.importorskip("datasets")
TEXT = Path("text.txt")
WORDS = " ".join(f"the {number} of {number**2}" for number in range(80))
EVAL = "eval", OUT, "--reference", IN, "--text", TEXT


@pytest.fixture
def model():
    built = tiny.model(attention_bias=True)
    source(Draft.dense(built))
    TEXT.write_text(WORDS)
    return built


def tokens_of(text):
    return torch.tensor(tiny.tokenizer()(text)["input_ids"])


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_quantize_calibrates_as_quantize_model_does(on_the_default_device, model, activations):
    flags = (
        "--calibration",
        TEXT,
        "--tokens",
        768,
        "--json",
        *(("--activations", activations) if activations else ()),
    )
    result = run("quantize", IN, OUT, *flags)
    assert json.loads(result.stdout)["calibration_tokens"] == 768
    assert "14/14" in result.stderr
    fp4kit.quantize_model(model, activations=activations, calibration=[tokens_of(WORDS)[:768].view(3, 256)])
    loaded = fp4kit.load_model(OUT, activations="checkpoint")
    assert_same_weights(model, loaded)
    ours, theirs = (each.model.layers[1].mlp.down_proj for each in (model, loaded))
    assert theirs.activations == activations
    assert theirs.input_scale is None or theirs.input_scale.item() == pytest.approx(ours.input_scale.item())


@pytest.fixture(params=["cpu", "gpu"])
def on_the_default_device(request):
    """Calibration takes the GPU if there is one, so each machine can test only one of these."""
    if torch.cuda.is_available() != (request.param == "gpu"):
        pytest.skip(f"calibration would not run on the {request.param}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--calibration", "absent.txt"), "absent.txt does not exist"),
        (("--calibration", TEXT, "--split", "test"), "is one file, which has no splits"),
        (("--bits", 5.5), "go with --calibration"),
        (("--calibration", TEXT, "--bits", 4), "bits must be from 4.5 to 16 with nvfp4, got 4"),
        (("--calibration", TEXT, "--bits", 4.5, "--embeddings", "fp8"), "bits must be at least 6"),
        (("--embeddings", "int8"), "embeddings must be 'mxfp4', 'nvfp4' or 'fp8', got 'int8'"),
        (("--calibration", "short.txt"), "too short: it ends after 9 of 512 tokens"),
        (
            ("--calibration", "odd.jsonl"),
            r"record 1: has no 'text', 'prompt' or 'messages', only '[red]\x1b'",
        ),
        (("--calibration", TEXT, "--window", 257), "at most the model's 256 positions, got 257"),
        (("--window", 64), "go with --calibration"),
        (("--activations", "nvfp4"), "only --calibration can give"),
    ],
)
def test_quantize_refuses_before_it_loads(model, flags, message):
    Path("short.txt").write_text("too\nshort")
    Path("odd.jsonl").write_text(json.dumps({"[red]\x1b": "a"}))
    assert message in error_of("quantize", IN, OUT, *flags)
    assert not OUT.exists()


@torch.no_grad()
def test_eval_against_fp64(device, model):
    texts = WORDS[:70], WORDS[100:130], "a"
    Path("texts.json").write_text(json.dumps(texts))
    run("quantize", IN, OUT, "--device", "cpu", "--skip", "*.o_proj")
    result = run(*EVAL[:-1], "texts.json", "--window", 50, "--dtype", "fp32", "--device", device, "--json")
    report = json.loads(result.stdout)
    assert "gives only 101 of the 4096 tokens" in result.stderr

    original, rounded = model.double(), copy.deepcopy(model).double()
    errors = {each["name"]: [] for each in report["layers"]}
    weights = fp4kit.load_tensors(OUT)

    def compare(name, layer, args):
        (x,), miss = args[0], rounded.get_submodule(name).weight - layer.weight
        errors[name].extend((x @ miss.T).norm(dim=1) / (x @ layer.weight.T).norm(dim=1))

    for name in errors:
        rounded.get_submodule(name).weight.copy_(weights[f"{name}.weight"].dequantize(torch.float32))
        original.get_submodule(name).register_forward_pre_hook(functools.partial(compare, name))
    windows = [window for text in texts for window in tokens_of(text).split(50)]
    p, q = (
        [each(window[None]).logits[0].log_softmax(-1) for window in windows] for each in (original, rounded)
    )
    for key, logs in (("reference_perplexity", p), ("perplexity", q)):
        loss = F.nll_loss(torch.cat([each[:-1] for each in logs]), torch.cat([each[1:] for each in windows]))
        assert report[key] == pytest.approx(loss.exp().item(), rel=1e-4)
    p, q = torch.cat(p), torch.cat(q)
    assert report["kl"] == pytest.approx(
        F.kl_div(q, p, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    assert report["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean().item())
    expected = sorted(
        (torch.stack(each).square().mean().sqrt().item() for each in errors.values()), reverse=True
    )
    assert [each["error"] for each in report["layers"]] == pytest.approx(expected, rel=1e-3)
    assert (report["tokens"], len(expected)) == (101, 12)
    assert report["reference_bytes"] == 4 * model.num_parameters() > report["bytes"]


def test_eval_shows_a_table_and_a_chart(model):
    run("quantize", IN, OUT, "--device", "cpu")
    text = run(*EVAL, "--tokens", 100, "--worst", 3, "--plot").stdout
    for part in ("over 100 tokens", "perplexity", "KL", "likeliest", "size", "the 3 of 14 layers"):
        assert part in text
    assert text.count("model.layers.") == 3
    assert Path("fp4kit-eval.png").read_bytes().startswith(b"\x89PNG")
    assert "pass --overwrite" in error_of(*EVAL, "--plot")
    same = json.loads(run("eval", IN, *EVAL[2:], "--tokens", 100, "--json", "--plot", "same.svg").stdout)
    assert (same["kl"], same["top1_agreement"], same["layers"]) == (0, 1, [])


def test_eval_with_a_reference_that_does_not_fit(fragment_gpu, model, monkeypatch):
    run("quantize", IN, OUT)
    expected = json.loads(run(*EVAL, "--json").stdout)
    monkeypatch.setattr(eval_command, "REFERENCE_SHARE", 150_000 / torch.cuda.mem_get_info()[0])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_, free=torch.cuda.mem_get_info(): free)  # noqa: B008
    assert json.loads(run(*EVAL, "--json").stdout) == expected


def test_eval_refuses_what_cannot_be_compared(model):
    Draft.dense(tiny.model(vocab_size=320)).write(OUT)
    assert "knows 320 tokens and the reference 288" in error_of(*EVAL)
    Path("texts.json").write_text(json.dumps(["a", "b"]))
    assert "nothing to predict" in error_of("eval", IN, *EVAL[2:-1], "texts.json", "--tokens", 2)
    tiny.transformers.BertModel(tiny.transformers.BertConfig(**tiny.SIZES)).save_pretrained("bert")
    assert "predict the next token of a text, got BertModel" in error_of("eval", "bert", *EVAL[2:])


def test_the_model_suite_tells_other_rounding_from_a_fault(monkeypatch):
    """Large weights magnify rounding. transformers' loop hides that where it rounds as its one pass does."""

    def is_correct(deviation):
        config = tiny.model(initializer_range=deviation, num_hidden_layers=8).config
        subject = model_suite.Subject("", tiny.transformers.LlamaForCausalLM, config)
        return model_suite.measure(subject, [], Options(torch.device("cpu")), lambda: None)[0].correct

    monkeypatch.setattr(model_suite, "ROUNDS", 1)
    with monkeypatch.context() as patch:
        patch.setattr(model_suite, "_error", lambda model, run, *_: 0.0 if run.keywords else 0.07)
        assert (is_correct(0.5), is_correct(0.02)) == (True, False)
    project = CpuOps.project
    monkeypatch.setattr(CpuOps, "project", lambda *given: 1.1 * project(*given))
    assert not is_correct(0.02)


def test_the_model_suite(device, model, monkeypatch):
    monkeypatch.setitem(model_suite.LENGTHS, device.type, model_suite.Lengths(4, 4, 3, 2, 300))
    flags = "--suite", "model", "--model", IN, "--format", "nvfp4", "--device", device
    assert "over bf16" in run("bench", *flags, "--json", "out.json").stdout
    dense, packed = json.loads(Path("out.json").read_text())["results"]
    assert (dense["format"], packed["format"], packed["lengths"]["long_prompt"]) == (None, "nvfp4", 255)
    assert packed["weight_bytes"] < dense["weight_bytes"] == 2 * model.num_parameters()
    assert packed["correct"]
    assert packed["tokens_per_second"] > 0
    assert packed["reply_ms"] > 0
    monkeypatch.setattr(model_suite, "TOLERANCE", -1)
    assert "2 of 2 results are wrong" in run("bench", *flags, status=1).stderr
