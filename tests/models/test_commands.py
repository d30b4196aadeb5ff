"""`fp4kit quantize`, `inspect`, `convert` and `generate`."""

import io
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.checkpoints import headers, write
from fp4kit.cli import app
from fp4kit.cli.generate import _prompt
from tests import tiny
from tests.checkpoints.test_bad_input import POINTER
from tests.checkpoints.test_reading import DENSE_GOLDEN
from tests.drafts import CT, DOWN, MO, QUARK, Draft, K, Q, golden_folder
from tests.models.test_save import assert_same_weights, by_compressed_tensors, contents, stated_in
from tests.oracles import assert_same, relative_error

IN, OUT = Path("in"), Path("out")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*args, status=0, input=None):
    result = CliRunner().invoke(app, list(map(str, args)), input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def error_of(*args):
    result = run(*args, status=2)
    assert not result.stdout
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


def source(draft=None, shards=1):
    tiny.tokenizer().save_pretrained((draft or Draft.dense()).write(IN, shards))
    return IN


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ((), {}),
        (
            ("--dialect", MO, "--scale-rule", "absmax", "--skip", "*.v_proj"),
            {"scale_rule": "absmax", "skip": "*.v_proj"},
        ),
        (("--format", "mxfp4", "--rotation", 32), {"format": "mxfp4", "rotation": 32}),
    ],
)
def test_quantize_gives_what_quantize_model_does(device, flags, options):
    model = tiny.model(tie_word_embeddings=True, attention_bias=True)
    before = contents(source(Draft.dense(model), shards=3))
    result = run("quantize", IN, OUT, "--device", device, *flags)
    assert "29/29" in result.stderr or "28/28" in result.stderr
    assert_same_weights(fp4kit.quantize_model(model.to(device), **options), fp4kit.load_model(OUT))
    assert contents(IN) == before
    assert contents(OUT)["tokenizer.json"] == before["tokenizer.json"]
    assert sorted(os.listdir()) == ["in", "out"]


@pytest.mark.parametrize("kind", ["llava", "gpt_neox"])
def test_transformers_reads_what_quantize_writes(kind):
    model = tiny.model(kind)
    result = run(
        "quantize", source(Draft.dense(model)), OUT, "--shard-size", "20kB", "--device", "cpu", "--json"
    )
    summary = json.loads(result.stdout)
    assert len(summary["files"]) > 3
    assert (
        bool(summary["not_quantisable"])
        == ("Warning: left unquantised" in result.stderr)
        == (kind != "gpt_neox")
    )
    ours, theirs = fp4kit.load_model(OUT), by_compressed_tensors(OUT, type(model))
    assert relative_error(tiny.logits(theirs), tiny.logits(ours).double()) < 0.02


def poisoned():
    draft = Draft.dense()
    draft.tensors[f"{K}.weight"][1, 2] = torch.nan
    return draft


def incomplete():
    draft = Draft.dense()
    draft.clear(DOWN)
    return draft


def unlabelled():
    draft = Draft.of(MO)
    del draft.config["quantization_config"]
    return draft


@pytest.mark.parametrize(
    ("draft", "flags", "words"),
    [
        (poisoned, (), f"in/model.safetensors: {K}.weight holds NaN"),
        (incomplete, (), f"in/model.safetensors: {DOWN}.weight is missing"),
        (Draft.of, (), "in/config.json: says that the model is already quantised (compressed-tensors)"),
        (unlabelled, (), "weight is already quantised (nvfp4)"),
        (Draft.dense, ("--rotation", 128), "K = 64 is not a multiple of 128"),
        (Draft.dense, ("--skip", "*"), "no layer that can be quantised"),
        (Draft.dense, ("--dialect", MO, "--rotation", 32), "modelopt dialect cannot express"),
        (Draft.dense, ("--activations", "nvfp4"), "input scales"),
        (Draft.dense, ("--format", "int4"), "'int4'"),
        (Draft.dense, ("--shard-size", "0"), "'0'"),
    ],
)
def test_quantize_refuses_in_a_line(draft, flags, words):
    assert words in error_of("quantize", source(draft()), OUT, *flags)
    assert os.listdir() == ["in"]


@pytest.mark.parametrize(("command", "draft"), [("quantize", Draft.dense), ("convert", Draft.of)])
def test_nothing_is_overwritten_unasked_and_the_source_never(command, draft):
    before = contents(source(draft()))
    Path("link").symlink_to(IN)
    assert "holds the source" in error_of(command, IN, "link", "--overwrite")
    run(command, IN, OUT, "--shard-size", "20kB")
    assert "--overwrite" in error_of(command, IN, OUT)
    run(command, IN, OUT, "--overwrite")
    assert [file.name for file in OUT.glob("model*")] == ["model.safetensors"]
    (IN / "tokenizer.json").write_bytes(POINTER)
    assert "tokenizer.json: is a Git LFS pointer" in error_of(command, IN, OUT, "--overwrite")
    assert contents(IN) == {**before, "tokenizer.json": POINTER}


def in_a_process(setup, *args):
    imports = "import os, resource, sys, fp4kit.cli, fp4kit.checkpoints.write as writing"
    program = "\n".join((imports, setup, "fp4kit.cli.main()"))
    return subprocess.run([sys.executable, "-c", program, *map(str, args)], capture_output=True, text=True)


@pytest.mark.slow
def test_a_kill_leaves_nothing_that_loads():
    before = contents(source(Draft.dense(), shards=3))
    dying = "writing.save_file = lambda *a, save=writing.save_file: (save(*a), os.kill(os.getpid(), 9))"
    assert in_a_process(dying, "quantize", IN, OUT, "--device", "cpu").returncode == -signal.SIGKILL
    assert not OUT.exists()
    assert contents(IN) == before
    assert {
        file.parent for pattern in ("config.json", "*.safetensors") for file in Path().rglob(pattern)
    } == {IN}
    run("quantize", IN, OUT)
    assert sorted(os.listdir()) == ["in", "out"]


@pytest.mark.slow
def test_a_full_disk_keeps_the_old_checkpoint():
    run("convert", source(Draft.of()), OUT, "--dialect", MO)
    before = contents(Path())
    # The limit would also cut short the bytecode that imports cache, and break them for good.
    full = "sys.dont_write_bytecode = True; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    result = in_a_process(full, "convert", IN, OUT, "--overwrite")
    assert result.returncode == 2
    # torch may log a line of its own, when transformers imports torchao.
    (line,) = (line for line in result.stderr.splitlines() if "torch/utils/" not in line)
    assert line.startswith("Error: out: could not be written")
    assert contents(Path()) == before


def test_quantize_holds_one_shard_at_a_time(monkeypatch):
    """By the tensors that are alive, which unlike the process's size is exact."""
    alive, peaks = weakref.WeakValueDictionary(), []

    def noted(tensors):
        alive.update({id(tensor): tensor for tensor in tensors})
        peaks[-1] = max(peaks[-1], sum(tensor.nbytes for tensor in alive.values()))

    listed, save = headers.Stored.listed, write.save_file
    watched = lambda *facts: listed(*facts[:4], lambda: (tensor := facts[4](), noted([tensor]))[0])  # noqa: E731
    monkeypatch.setattr(headers.Stored, "listed", watched)
    monkeypatch.setattr(write, "save_file", lambda batch, *rest: (noted(batch.values()), save(batch, *rest)))
    for layers in (2, 12):
        tiny.model(num_hidden_layers=layers).save_pretrained(f"in{layers}", max_shard_size=60_000)
        peaks.append(0)
        run("quantize", f"in{layers}", f"out{layers}", "--device", "cpu")
    assert 0 < peaks[1] <= peaks[0] < 2 * 60_000


def test_inspect_reads_headers_alone(monkeypatch):
    draft = Draft.of(w4a4=True)
    draft.make_fp8(Q, (0, 0), ())
    draft.write(IN, 2)
    listed = headers.Stored.listed
    monkeypatch.setattr(headers.Stored, "listed", lambda *facts: listed(*facts[:4], pytest.fail))
    summary = json.loads(run("inspect", "--json", IN).stdout)
    assert (summary["dialect"], summary["formats"], summary["activations"]) == (CT, ["nvfp4"], ["nvfp4"])
    assert {kind: each["tensors"] for kind, each in summary["storage"].items()} == {
        "bf16": 7,
        "fp8": 1,
        "nvfp4": 13,
    }
    assert summary["total"]["bytes"] == sum(tensor.nbytes for tensor in draft.tensors.values())
    assert {each["name"]: tuple(each["shape"]) for each in summary["tensors"]} == {
        name: tensor.shape for name, tensor in draft.values.items()
    }


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("gguf_mxfp4", "gguf"),
        ("gpt_oss_mxfp4", "gpt-oss"),
        ("torchao_mixed", "torchao"),
        ("quark_mxfp4_w4a4", QUARK),
    ],
)
def test_inspect_names_the_dialect(name, dialect):
    pytest.importorskip("gguf")
    lines = [line.split() for line in run("inspect", golden_folder(name)).stdout.splitlines()]
    assert ["dialect", dialect] in lines
    assert any(line[:1] == ["mxfp4"] and 4.25 <= float(line[-1]) < 5 for line in lines)


def test_names_from_a_file_stay_text():
    draft, name = Draft.of(), "[red]\x1b[2J\n[/x]"
    draft.tensors[name] = torch.ones(1)
    assert "[red]\\x1b[2J" in run("inspect", draft.write(IN), "--tensors").stdout
    draft.tensors[f"{Q}.{name}"] = torch.ones(1)
    assert "[red]\\x1b[2J [/x]" in error_of("inspect", draft.write(IN))


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        if isinstance(tensor, FP4Tensor):
            assert_same(ours[name].codes, tensor.codes)
            assert_same(ours[name].scales, tensor.scales)
            torch.testing.assert_close(ours[name].global_scale, tensor.global_scale, rtol=2**-22, atol=0)
        else:
            torch.testing.assert_close(ours[name], tensor, rtol=2**-22, atol=0)


@pytest.mark.parametrize("name", [*DENSE_GOLDEN, "moe_qwen3_ct_nvfp4"])
def test_convert_keeps_every_code_and_scale(name):
    run("convert", golden_folder(name), MO, "--dialect", MO)
    summary = json.loads(run("convert", MO, CT, "--dialect", CT, "--json").stdout)
    assert summary["activations"] == ([name.split("_")[1]] if name.endswith("w4a4") else [])
    for folder in (MO, CT):
        assert_same_bytes(fp4kit.load_tensors(folder), fp4kit.load_tensors(golden_folder(name)))
    if name in DENSE_GOLDEN:
        ours = fp4kit.load_model(CT, activations="checkpoint")
        theirs = by_compressed_tensors(CT, type(ours))
        if not name.endswith("nvfp4_w4a4"):
            assert relative_error(tiny.logits(theirs), tiny.logits(ours).double()) < 0.02


def test_convert_carries_kv_scales_and_says_what_it_cannot():
    draft, attention = Draft.of(MO, w4a4=True), K.removesuffix(".k_proj")
    draft.quant_config["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    for layer in (attention, attention.replace("0", "1")):
        draft.tensors |= {f"{layer}.{of}_proj.{of}_scale": torch.tensor(0.25) for of in "kv"}
    draft.tensors[f"{K}.k_bias"] = torch.ones(32)
    draft.tensors[f"{DOWN}.input_scale"].zero_()
    draft.make_fp8(Q, (0, 0), ())
    notes = run("convert", draft.write(IN), OUT).stderr
    assert all(name in notes for name in (f"{K}.k_bias", f"{DOWN}.weight"))
    assert load_file(OUT / "model.safetensors")[f"{Q}.weight"].dtype == torch.float8_e4m3fn
    assert stated_in(OUT)["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
    run("convert", OUT, "back", "--dialect", MO)
    assert load_file("back/model.safetensors")[f"{K}.k_scale"] == 0.25
    assert by_compressed_tensors(OUT, draft.kind).get_submodule(attention).k_scale == 0.25


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("source", "no FP4 weights"),
        ("ct_mxfp4_w4a16_hadamard", "Hadamard rotation"),
        ("gguf_mxfp4", "gguf"),
    ],
)
def test_convert_refuses_in_a_line(name, words):
    assert words in error_of("convert", golden_folder(name), OUT, "--dialect", MO)
    assert not os.listdir()


@pytest.mark.parametrize("raw", [False, True])
def test_generate_answers_as_the_model_does(device, raw):
    folder, tokenizer = source(Draft.of()), tiny.tokenizer()
    flags = ("--raw",) if raw else ("--system", "Be brief")
    arguments = ("generate", folder, "Héllo", "--max-new-tokens", 9, "--device", device, *flags)
    reply = json.loads(run(*arguments, "--json").stdout)
    prompt = tokenizer("Héllo" if raw else "<s>system:Be brief</s><s>user:Héllo</s><s>", return_tensors="pt")
    length = prompt.input_ids.shape[1]
    tokens = fp4kit.load_model(folder, device=device).generate(**prompt.to(device), max_new_tokens=9)[
        0, length:
    ]
    assert (reply["prompt_tokens"], reply["new_tokens"]) == (length, len(tokens))
    assert reply["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert reply["tokens_per_second"] > 0
    result = run(*arguments)
    assert "tokens per second" in result.stderr
    assert "".join(filter(str.isalpha, reply["text"]))[:1] in result.stdout


def test_generate_streams_and_keeps_escapes_as_text(monkeypatch, capsys):
    tokenizer, shown = tiny.tokenizer(), []
    words = ["one ", "\x1b[2J ", "two\n"]

    def dictate(self, input_ids, streamer=None, **options):
        # The call that warms up has none.
        if streamer is None:
            return
        streamer.put(input_ids)
        for word in words:
            for token in tokenizer.encode(word):
                streamer.put(torch.tensor([token]))
            shown.append(capsys.readouterr().out)
        streamer.end()

    monkeypatch.setattr(tiny.transformers.LlamaForCausalLM, "generate", dictate)
    app(["generate", str(source(Draft.of())), "Hi", "--device", "cpu"], standalone_mode=False)
    assert shown == ["one ", "\\x1b[2J ", "two\n"]


def test_generate_samples_repeatably_from_standard_input():
    arguments = ("generate", source(Draft.of()), "-", "--temperature", 2, "--max-new-tokens", 8, "--seed")
    first, again, other = (run(*arguments, seed, input="Hi").stdout for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("saved", ["\ufeffa\nb\n", "a\r\nb\r\n", "a\rb\r"])
def test_a_prompt_is_the_same_however_it_was_saved(monkeypatch, saved):
    monkeypatch.setattr(sys, "stdin", io.StringIO(saved))
    assert _prompt("-") == _prompt(saved) == "a\nb\n"


def test_generate_refuses_in_a_line():
    folder = Draft.of().write(IN)
    assert "no tokenizer" in error_of("generate", folder, "Hi")
    tiny.tokenizer().save_pretrained(folder)
    assert "empty" in error_of("generate", folder, " ")
    assert "'int8'" in error_of("generate", folder, "Hi", "--activations", "int8")
    assert "the model takes from 1 to 255" in error_of("generate", folder, "x" * 300)
    (folder / "tokenizer.json").write_text("{")
    assert "cannot load its tokenizer" in error_of("generate", folder, "Hi")


def test_generate_refuses_a_model_that_takes_no_text():
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = tiny.transformers.WhisperConfig(d_model=16, encoder_layers=1, decoder_layers=1, **heads)
    tiny.transformers.WhisperForConditionalGeneration(config).save_pretrained(IN)
    tiny.tokenizer().save_pretrained(IN)
    assert "takes input_features, not a prompt" in error_of("generate", IN, "Hello")


def test_a_missing_extra_is_named(monkeypatch):
    folder = source()
    monkeypatch.setitem(sys.modules, "accelerate", None)
    assert "[transformers] extra" in error_of("quantize", folder, OUT)
