"""`save_model`, proved by the libraries that read what it writes."""

import copy
import json
import os
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4kit
from fp4kit import CheckpointError, FP4Tensor
from fp4kit.checkpoints import staging
from tests import tiny
from tests.drafts import CT, DOWN, MO, Q, golden_folder
from tests.oracles import assert_same, relative_error, rotated, values_of, without_minus_zero
from tests.tiny import transformers


def stated_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def by_compressed_tensors(folder, kind):
    pytest.importorskip("compressed_tensors")
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if not key.endswith("v_input.weight")]
    return model


def without_stop(folder):
    """Takes out the key that makes transformers raise."""
    config = stated_in(folder)
    group = config["quantization_config"]["config_groups"]["group_0"]
    (key,) = (key for key in group if key.startswith("transformers would"))
    del group[key]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same_weights(model, other):
    ours, theirs = (dict(each.named_parameters()) for each in (model, other))
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        if not isinstance(weight, (FP4Tensor, fp4kit.FP8Tensor)):
            assert_same(theirs[name], weight)
            continue
        assert theirs[name].rotation == weight.rotation
        assert_same(theirs[name].codes, weight.codes)
        assert_same(theirs[name].scales, weight.scales)
        if weight.format == "nvfp4":
            torch.testing.assert_close(
                theirs[name].global_scale.cpu(), weight.global_scale.cpu(), rtol=2**-23, atol=0
            )


@pytest.mark.parametrize("dialect", [CT, MO])
def test_a_model_comes_back_whole(tmp_path, device, format, dialect):
    model = tiny.model(tie_word_embeddings=True, attention_bias=True).to(device)
    model.generation_config.temperature = 0.3
    fp4kit.quantize_model(model, format, skip=[DOWN])
    fp4kit.save_model(model, tmp_path / "a" / "b", dialect=dialect, tokenizer=tiny.tokenizer())
    loaded = fp4kit.load_model(folder := tmp_path / "a" / "b", device=device)
    assert_same_weights(model, loaded)
    assert relative_error(tiny.logits(loaded), tiny.logits(model).double()) < 1e-3
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.temperature == 0.3
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")
    assert sorted(stated_in(folder)["quantization_config"]["ignore"]) == ["lm_head", DOWN]
    assert len({stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}) == 1
    assert os.listdir(tmp_path / "a") == ["b"]


def plain(model):
    return fp4kit.quantize_model(model, skip=[DOWN])


def mixed(model):
    return fp4kit.quantize_model(fp4kit.quantize_model(model, skip=["*.mlp"]), "mxfp4")


def with_head(model):
    model.lm_head = fp4kit.nn.Linear.from_linear(model.lm_head)
    return fp4kit.quantize_model(model)


@pytest.mark.filterwarnings("ignore:fp4kit. (left|skip)")
@pytest.mark.parametrize(
    ("kind", "changes", "quantise"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}, plain),
        ("llama", {"intermediate_size": 80}, lambda model: fp4kit.quantize_model(model, "mxfp4")),
        ("llama", {"tie_word_embeddings": True}, with_head),
        ("qwen3", {}, mixed),
        ("phi3", {}, plain),
        ("llava", {}, plain),
        ("llava", {}, mixed),
    ],
)
def test_transformers_reads_it_with_compressed_tensors(tmp_path, kind, changes, quantise):
    model = quantise(tiny.model(kind, **changes))
    fp4kit.save_model(model, tmp_path)
    assert_same_weights(model, fp4kit.load_model(tmp_path))
    theirs = by_compressed_tensors(tmp_path, type(model))
    assert relative_error(tiny.logits(theirs), tiny.logits(model).double()) < 0.02
    # Its first call has expanded the weights. Each must be ours to within bf16's rounding.
    for name, weight in model.named_parameters():
        if isinstance(weight, FP4Tensor):
            torch.testing.assert_close(
                theirs.get_parameter(name).float(), values_of(weight), rtol=2**-8, atol=0
            )


@pytest.mark.parametrize(
    ("format", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp4", "fp8")]
)
def test_compressed_tensors_quantises_the_activations_alike(tmp_path, format, activations):
    model = fp4kit.quantize_model(tiny.model(), format, activations=activations)
    for layer in model.modules():
        if isinstance(layer, fp4kit.nn.Linear) and activations == "nvfp4":
            layer.input_scale = torch.tensor(0.0021)
    fp4kit.save_model(model, tmp_path)
    ours = fp4kit.load_model(tmp_path, activations="checkpoint").get_submodule(Q)
    assert ours.activations == activations
    theirs = by_compressed_tensors(tmp_path, type(model))
    tiny.logits(theirs)
    x = torch.randn(1, 64, 64)
    y = theirs.get_submodule(Q).float()(x).detach()
    effect = relative_error(fp4kit.linear(x, ours.weight), y.double())
    assert relative_error(ours(x), y.double()) < effect / 8


def test_a_rotation_is_stated_as_llm_compressor_states_it(tmp_path):
    model = fp4kit.quantize_model(tiny.model(), "mxfp4", rotation=32)
    fp4kit.save_model(model, tmp_path)
    assert_same_weights(model, fp4kit.load_model(tmp_path))
    with pytest.raises(ValueError, match="transformers would skip the Hadamard rotation"):
        by_compressed_tensors(tmp_path, type(model))
    theirs = by_compressed_tensors(without_stop(tmp_path), type(model))
    tiny.logits(theirs)

    # compressed-tensors is asked for the half of the transform that must be run.
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    stated = stated_in(tmp_path)["quantization_config"]["transform_config"]
    online = copy.deepcopy(stated)
    del online["config_groups"]["v"]["apply"][1]
    apply_transform_config(theirs, TransformConfig.model_validate(online))
    assert relative_error(tiny.logits(theirs), tiny.logits(model).double()) < 0.02
    matrix = load_file(tmp_path / "model.safetensors")[f"{Q}.v_input.weight"]
    assert_same(matrix, rotated(torch.eye(32), 32).sign().float())
    golden = stated_in(golden_folder("ct_mxfp4_w4a16_hadamard"))["quantization_config"]["transform_config"]
    assert stated["config_groups"]["v"] == {**golden["config_groups"]["v"], "precision": "torch.float32"}


def test_modelopt_would_have_written_the_same(tmp_path, device):
    model = fp4kit.load_model(golden_folder("source"), device=device)
    fp4kit.save_model(fp4kit.quantize_model(model, scale_rule="absmax"), tmp_path, dialect=MO)
    golden = golden_folder("modelopt_nvfp4_w4a16")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path, golden))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        comparable = without_minus_zero if tensor.dtype == torch.uint8 else torch.Tensor.float
        assert_same(comparable(ours[name]), comparable(tensor))
    for file, key, ignore in (
        ("config.json", "quantization_config", "ignore"),
        ("hf_quant_config.json", "quantization", "exclude_modules"),
    ):
        ours, theirs = (stated_in(folder, file)[key] for folder in (tmp_path, golden))
        assert {**ours, "producer": None} == {**theirs, "producer": None, ignore: ["lm_head"]}


def test_skipped_experts_stay_dense_under_their_original_names(tmp_path):
    model = fp4kit.quantize_model(tiny.model("mixtral", num_local_experts=2), skip=["*.experts"])
    fp4kit.save_model(model, tmp_path)
    assert (
        "model.layers.0.block_sparse_moe.experts.1.w3" in stated_in(tmp_path)["quantization_config"]["ignore"]
    )
    assert_same_weights(model, fp4kit.load_model(tmp_path))


def test_mixed_formats_in_modelopts_dialect(tmp_path):
    fp4kit.save_model(model := mixed(tiny.model()), tmp_path, dialect=MO)
    stated = stated_in(tmp_path, "hf_quant_config.json")["quantization"]
    assert stated["quant_algo"] == "MIXED_PRECISION"
    assert stated["quantized_layers"][DOWN] == {"quant_algo": "W4A16_MXFP4", "group_size": 32}
    assert_same_weights(model, fp4kit.load_model(tmp_path))


def test_the_tokenizer_follows_the_model(tmp_path):
    tiny.model().save_pretrained(tmp_path / "dense")
    tiny.tokenizer().save_pretrained(tmp_path / "dense")
    (tmp_path / "dense" / "LICENSE").write_text("terms")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    fp4kit.save_model(fp4kit.quantize_model(model), tmp_path / "first")
    fp4kit.save_model(fp4kit.load_model(tmp_path / "first"), tmp_path / "second", dialect=MO)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "LICENSE"):
        assert contents(tmp_path / "second")[name] == contents(tmp_path / "dense")[name]


def test_names_that_only_a_key_mapping_explained_are_not_written(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name.replace(".mlp.", ".ffn."): each.clone() for name, each in tensors.items()}, file)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, key_mapping={"ffn": "mlp"})
    fp4kit.save_model(fp4kit.quantize_model(model), tmp_path / "out")
    assert_same_weights(model, fp4kit.load_model(tmp_path / "out"))


@pytest.mark.skipif("exaone" not in transformers.CONFIG_MAPPING, reason="this transformers has no EXAONE")
def test_names_follow_the_model_type_that_is_written(tmp_path):
    tiny.model("exaone").save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    fp4kit.save_model(fp4kit.quantize_model(model), tmp_path / "out")
    assert_same_weights(model, fp4kit.load_model(tmp_path / "out"))


def with_row_scales(model):
    layer = model.get_submodule(Q)
    weight = fp4kit.quantize(layer.weight, global_scale=torch.rand(64, 1) + 1)
    layer.weight = torch.nn.Parameter(weight, False)
    return model


@pytest.mark.parametrize(
    ("prepare", "dialect", "message"),
    [
        (lambda model: fp4kit.quantize_model(model, rotation=32), MO, "q_proj has a Hadamard rotation"),
        (lambda model: fp4kit.quantize_model(model, activations="fp8"), MO, "fp8 activations"),
        (lambda model: fp4kit.quantize_model(model, activations="nvfp4"), CT, "no input_scale"),
        (with_row_scales, CT, "q_proj has several global scales"),
        (lambda model: model, CT, "no FP4 weights"),
        (lambda model: plain(model).to("meta"), CT, "has no values"),
        (plain, "gguf", "got 'gguf'"),
        (lambda model: plain(model).model.layers, CT, "got ModuleList"),
    ],
)
def test_what_cannot_be_written_leaves_nothing(tmp_path, prepare, dialect, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4kit.save_model(prepare(tiny.model()), tmp_path / "out", dialect=dialect)
    assert not os.listdir(tmp_path)


def test_overwriting_replaces_the_checkpoint_and_nothing_else(tmp_path):
    fp4kit.save_model(plain(tiny.model()), tmp_path, dialect=MO, tokenizer=tiny.tokenizer())
    for name in ("notes.txt", "model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        (tmp_path / name).write_text("{}")
    before, model = contents(tmp_path), mixed(tiny.model())
    with pytest.raises(CheckpointError, match="overwrite=True"):
        fp4kit.save_model(model, tmp_path)
    with pytest.raises(CheckpointError, match="not a folder"):
        fp4kit.save_model(model, tmp_path / "notes.txt", overwrite=True)
    assert contents(tmp_path) == before

    fp4kit.save_model(model, tmp_path, tokenizer=tiny.tokenizer(), overwrite=True)
    gone = {"hf_quant_config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"}
    assert contents(tmp_path).keys() == before.keys() - gone
    # Over the very files that it came from.
    fp4kit.save_model(fp4kit.load_model(tmp_path), tmp_path, dialect=MO, overwrite=True)
    assert_same_weights(model, fp4kit.load_model(tmp_path))
    assert contents(tmp_path)["tokenizer.json"] == before["tokenizer.json"]


def test_no_step_of_an_overwrite_shows_a_mixture(tmp_path, monkeypatch):
    fp4kit.save_model(plain(tiny.model()), tmp_path, dialect=MO)
    before, model, rename = contents(tmp_path), mixed(tiny.model()), Path.rename
    for failing in range(100):
        seen = []

        def watched(self, target, seen=seen, failing=failing):
            seen.append({file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()})
            if len(seen) == failing + 1:
                raise OSError("No space left on device")
            return rename(self, target)

        monkeypatch.setattr(Path, "rename", watched)
        try:
            fp4kit.save_model(model, tmp_path, overwrite=True)
            break
        except OSError:
            assert contents(tmp_path) == before
        finally:
            assert all(state == before or "config.json" not in state for state in seen)
    assert failing > 5
    assert_same_weights(model, fp4kit.load_model(tmp_path))


def test_two_writers_do_not_share_a_folder(tmp_path):
    with staging.staged(tmp_path / "out", False) as folder:
        (folder / "first").touch()
        with pytest.raises(CheckpointError, match="another process"):
            fp4kit.save_model(plain(tiny.model()), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["first"]
