"""Loading, saving and overwriting drop nothing of the user's."""

import copy
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4kit
from fp4kit import CheckpointError
from fp4kit.checkpoints import staging, write
from tests import tiny
from tests.checkpoints.test_bad_input import POINTER
from tests.drafts import CT, DOWN, INDEX, MO, Draft, K, Q
from tests.models.test_commands import IN, OUT, error_of, in_a_scratch_folder, run, source  # noqa: F401
from tests.models.test_hub import NAME, served  # noqa: F401
from tests.models.test_save import assert_same_weights, contents, stated_in
from tests.oracles import assert_same
from tests.tiny import transformers

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit.*(has no use|fused set|in vLLM)")


def put(folder, **files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def dense_from(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def by_command(origin, target):
    run("quantize", origin, target, "--overwrite", "--device", "cpu")


def by_python(origin, target):
    fp4kit.save_model(fp4kit.quantize_model(dense_from(origin)), target, overwrite=True)


def by_loading(origin, target):
    by_command(origin, "between")
    fp4kit.save_model(fp4kit.load_model("between"), target, overwrite=True)


def by_converting(origin, target):
    by_command(origin, "between")
    run("convert", "between", target, "--overwrite")


each_route = pytest.mark.parametrize("route", [by_command, by_python, by_loading, by_converting])


def one_layer(model):
    mlp = model.model.layers[1].mlp
    mlp.up_proj = fp4kit.nn.Linear.from_linear(mlp.up_proj)


def one_weight(model):
    fp4kit.nn.Linear(32, 8)
    model.lm_head.weight = torch.nn.Parameter(fp4kit.quantize(model.lm_head.weight), False)


@pytest.mark.parametrize(
    "quantise", [lambda model: fp4kit.quantize_model(model.model), one_layer, one_weight]
)
def test_save_pretrained_keeps_fp4_however_it_got_there_and_spares_the_source(quantise):
    before = contents(source())
    quantise(model := dense_from(IN))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for options in ({}, {"state_dict": each.state_dict()}):
            with pytest.raises(CheckpointError, match="holds the source"):
                each.save_pretrained(IN, **options)
            each.save_pretrained(OUT, **options)
            assert_same_weights(model, fp4kit.load_model(OUT))
    assert contents(IN) == before


def test_another_librarys_save_pretrained_is_refused_too():
    class Model(torch.nn.Sequential, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        pass

    with pytest.raises(ValueError, match="would reload as random"):
        fp4kit.quantize_model(Model(torch.nn.Linear(32, 8))).save_pretrained(OUT)
    assert not OUT.exists()


@pytest.mark.parametrize("dialect", [CT, MO])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("activations", [None, "nvfp4", "checkpoint"])
def test_a_calibrated_checkpoint_is_saved_as_it_was_loaded(dialect, kind, activations):
    model = fp4kit.quantize_model(tiny.mixture(kind), activations="nvfp4", calibration=[tiny.TOKENS])
    fp4kit.save_model(model, IN, dialect=dialect)
    fp4kit.save_model(copy.deepcopy(fp4kit.load_model(IN, activations=activations)), OUT, dialect=dialect)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (OUT, IN))
    assert ours.keys() == theirs.keys()
    assert any("input" in name and "scale" in name for name in ours)
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name].float(), tensor.float(), rtol=2**-22, atol=0)
    assert stated_in(OUT)["quantization_config"] == stated_in(IN)["quantization_config"]


def test_kv_cache_scales_are_kept():
    draft = Draft.of(MO)
    draft.quant_config["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    draft.tensors[f"{K}.k_scale"] = torch.tensor(0.25)
    fp4kit.save_model(fp4kit.load_model(draft.write(IN)), OUT, dialect=MO)
    assert load_file(OUT / "model.safetensors")[f"{K}.k_scale"] == 0.25
    assert stated_in(OUT, "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == "FP8"


def with_drafts(kind="llama"):
    draft = Draft.dense(tiny.mixture(kind))
    draft.config["num_nextn_predict_layers"] = 1
    drafts = {"mtp.fc.weight": torch.randn(64, 128), "model.layers.2.mlp.up_proj.weight": torch.randn(96, 64)}
    draft.tensors |= drafts
    return draft, drafts


@each_route
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_draft_tensors_are_kept(route, kind):
    draft, drafts = with_drafts(kind)
    route(source(draft, shards=2), OUT)
    written = fp4kit.load_tensors(OUT)
    assert written.keys() == draft.tensors.keys()
    for name, tensor in drafts.items():
        assert_same(written[name], tensor)
    assert stated_in(OUT)["num_nextn_predict_layers"] == 1
    assert "mtp.fc" in stated_in(OUT)["quantization_config"]["ignore"]


def test_layers_that_the_user_left_out_are_not_taken_for_drafts():
    fp4kit.save_model(fp4kit.quantize_model(dense_from(source(), num_hidden_layers=1)), OUT)
    assert not [name for name in fp4kit.load_tensors(OUT) if "layers.1" in name]


def test_a_config_does_not_claim_drafts_whose_source_is_gone():
    model = fp4kit.quantize_model(dense_from(source(with_drafts()[0]).absolute()))
    shutil.rmtree(IN)
    with pytest.warns(UserWarning, match="num_nextn_predict_layers is now 0|were not copied"):
        fp4kit.save_model(model, OUT)
    assert stated_in(OUT)["num_nextn_predict_layers"] == 0


NEEDED = {
    **dict.fromkeys(
        ("bpe.codes", "spk_dict.pt", "README.md", "utils.py", "voices/a/b.npy", "mtp.safetensors"), "x"
    ),
    "codec/config.json": '{"model_type": "codec"}',
    "codec/model.safetensors": "x",
}
COPIES = {
    **dict.fromkeys(
        ("pytorch_model.bin", "consolidated.safetensors", "q4.gguf", "optimizer.pt", ".env"), "x"
    ),
    **dict.fromkeys(("original/params.json", "checkpoint-5/rng.pth", ".git/HEAD", "fp8/notes.txt"), "x"),
    "fp8/config.json": '{"model_type": "llama"}',
}


@each_route
def test_every_file_is_copied_but_other_copies_of_the_model(route):
    route(put(source(), **NEEDED, **COPIES), OUT)
    written = contents(OUT)
    assert {name: written[name].decode() for name in NEEDED} == NEEDED
    assert not written.keys() & COPIES.keys()
    assert set(stated_in(OUT, INDEX)["weight_map"].values()) == {"model.safetensors"}
    fp4kit.load_model(OUT)


def test_a_hub_models_other_files_are_fetched_to_be_copied(served):  # noqa: F811
    put(Draft.of().write(served[0]), **{"bpe.codes": "x", "pytorch_model.bin": "x"})
    fp4kit.save_model(fp4kit.load_model(NAME), OUT)
    assert (OUT / "bpe.codes").exists()
    assert not (served[1] / "pytorch_model.bin").exists()


def test_a_picture_that_was_never_pulled_is_no_error():
    assert "not copied" in run("quantize", put(source(), **{"logo.png": POINTER}), OUT).stderr


USERS = {
    "vocab.py": "a",
    "spam_filter.model": "b",
    "README.md": "mine",
    "voices/mine.npy": "c",
    "LICENSE.txt": "d",
}


@each_route
def test_overwriting_deletes_only_what_the_old_checkpoint_wrote(route):
    by_command(put(source(), **{"bpe.codes": "old", "old/x.txt": "old", "README.md": "old"}), OUT)
    put(OUT, **USERS)
    shutil.rmtree(IN)
    route(put(Draft.dense().write(IN), **{"README.md": "new"}), OUT)
    written = contents(OUT)
    assert {name: written[name].decode() for name in USERS} == USERS
    assert written.keys() - USERS.keys() - {"generation_config.json"} == {"config.json", "model.safetensors"}
    assert not (OUT / "old").exists()


def test_what_would_mix_with_the_new_checkpoint_is_set_aside():
    stale = {
        "adapter_config.json": "{}",
        "adapter_model.safetensors": "a",
        "added_tokens.json": "{}",
        "a.txt": "b",
    }
    put(Draft.of().write(OUT), **stale)
    notes = run("quantize", put(source(), **{"a.txt": "new"}), OUT, "--overwrite").stderr
    assert "replaced-1" in notes
    assert {name: each.decode() for name, each in contents(OUT / "replaced-1").items()} == stale
    assert {file.name for file in OUT.iterdir()} & stale.keys() == {"a.txt"}
    fp4kit.load_model(OUT)


def test_a_tokenizer_that_was_put_there_for_the_new_checkpoint_stays():
    tiny.tokenizer().save_pretrained(OUT)
    fp4kit.save_model(fp4kit.quantize_model(tiny.model()), OUT, overwrite=True)
    assert (OUT / "tokenizer.json").exists()


def test_a_list_of_files_cannot_reach_outside_its_folder():
    victim = put(Path(), **{"victim.txt": "x"}) / "victim.txt"
    names = dict.fromkeys(
        ("../victim.txt", str(victim.absolute()), "link/victim.txt"), staging._sha256(victim)
    )
    (Draft.of().write(OUT) / "link").symlink_to("..")
    save_file(
        {"a": torch.ones(1)}, OUT / "model.safetensors", {staging.MANIFEST_KEY: str(names).replace("'", '"')}
    )
    by_command(source(), OUT)
    assert victim.exists()


def lossy():
    draft = Draft.of()
    draft.make_fp8(Q, (0, 0), ())
    draft.tensors[f"{Q}.weight"] = draft.tensors[f"{Q}.weight"].float().to(torch.float8_e5m2)
    return fp4kit.load_model(source(draft))


def partly_dense():
    draft = Draft.of()
    draft.make_dense(DOWN)
    return fp4kit.quantize_model(fp4kit.load_model(source(draft)))


@pytest.mark.filterwarnings("ignore:fp4kit. FP8")
@pytest.mark.parametrize("model", [lambda: fp4kit.quantize_model(dense_from(source())), lossy, partly_dense])
def test_a_source_that_holds_more_is_never_written_over(model):
    model, before = model(), contents(IN)
    for path in (IN, "runs/../in"):
        with pytest.raises(CheckpointError, match="holds the source"):
            fp4kit.save_model(model, path, overwrite=True)
    assert contents(IN) == before


def test_paths_are_resolved_first(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    assert "holds the source" in error_of("quantize", source(), "runs/../in", "--overwrite")
    run("quantize", IN, "~/out")
    run("convert", "~/out", "runs/../out")
    assert sorted(os.listdir()) == ["home", "in", "out"]


def test_a_kill_at_any_rename_and_then_a_full_disk_leave_one_checkpoint(monkeypatch):
    old, new = (fp4kit.quantize_model(tiny.model(num_hidden_layers=1), each) for each in ("nvfp4", "mxfp4"))
    fp4kit.save_model(old, IN, tokenizer=tiny.tokenizer())
    put(IN, **{"adapter_model.bin": "mine"})
    states, rename = [], Path.rename

    def photographed(self, target):
        result = rename(self, target)
        states.append(shutil.copytree(IN, Path(f"state-{len(states)}")))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", photographed)
        with pytest.warns(UserWarning, match="moved adapter_model.bin"):
            fp4kit.save_model(new, IN, overwrite=True)

    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(write, "save_file", full)
    formats = []
    for state in states:
        if not (state / "config.json").exists():
            with pytest.raises(CheckpointError, match="the next write to it restores"):
                fp4kit.load_model(state)
        with pytest.raises(OSError, match="No space"):
            fp4kit.save_model(new, state, overwrite=True)
        formats.append((loaded := fp4kit.load_model(state)).get_submodule(Q).weight.format)
        assert_same_weights(old if formats[-1] == "nvfp4" else new, loaded)
        assert (state / "tokenizer.json").exists() == (formats[-1] == "nvfp4")
        assert [file.read_text() for file in state.rglob("adapter_model.bin")] == ["mine"]
    assert formats == sorted(formats, reverse=True)
    assert len(set(formats)) == 2


def test_a_folder_with_an_adapter_is_refused():
    put(source(), **{"adapter_config.json": "{}"})
    assert "is a PEFT adapter's" in error_of("quantize", IN, OUT)
    with pytest.raises(CheckpointError, match="is a PEFT adapter's"):
        fp4kit.load_model(IN)
    assert fp4kit.load_tensors(IN)


def test_two_sets_of_weights_are_refused_and_a_named_file_is_read():
    first, second = Draft.dense(), Draft.dense(tiny.model(dtype=torch.float16))
    second.write(first.write(IN, shards=2))
    with pytest.raises(CheckpointError, match=r"holds both model\.safetensors, which transformers reads"):
        fp4kit.load_tensors(IN)
    save_file(first.tensors, IN / "other.safetensors")
    second.config["transformers_weights"] = "other.safetensors"
    assert_same(fp4kit.load_tensors(second.write(IN))[f"{Q}.weight"], first.tensors[f"{Q}.weight"])
    run("quantize", IN, OUT)
    assert "transformers_weights" not in stated_in(OUT)


def test_peft_adapters_stay_dense_and_trainable():
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q_proj", "o_proj", "lm_head"], "modules_to_save": ["down_proj"]}
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=32, init_lora_weights=False, **options))
    trained = {name: each.clone() for name, each in model.named_parameters() if each.requires_grad}
    fp4kit.quantize_model(model)
    model(input_ids=tiny.TOKENS, labels=tiny.TOKENS).loss.backward()
    for name, before in trained.items():
        assert_same(model.get_parameter(name), before)
        assert model.get_parameter(name).grad.any()
    attention = model.base_model.model.model.layers[0].self_attn
    assert attention.q_proj.base_layer.weight.global_scale == attention.k_proj.weight.global_scale
    assert type(model.base_model.model.lm_head.base_layer) is torch.nn.Linear
    model.save_pretrained(OUT, save_embedding_layers=False)
    (base := model.unload()).save_pretrained(IN)
    assert_same_weights(base, fp4kit.load_model(IN))
