"""A broken checkpoint is refused by its file and its tensor, however it is opened."""

import json
import os
import pickle
import random

import pytest
import torch

import fp4kit
from fp4kit import CheckpointError
from fp4kit.checkpoints import config
from tests.drafts import CT, DOWN, INDEX, MO, NAMES, QUARK, Draft, Q, hadamard

SINGLE = "model.safetensors"
SECOND = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def assert_refused(folder, *words):
    for load in (fp4kit.load_tensors, fp4kit.load_model):
        with pytest.raises(CheckpointError) as caught:
            load(folder)
        message = str(caught.value)
        assert all(word in message for word in words), message
        assert "\n" not in message
    return caught.value


@pytest.mark.parametrize(
    ("length", "words"), [(0, "header"), (5, "header"), (200, "header"), (-1, "model.layers")]
)
def test_a_truncated_shard(tmp_path, length, words):
    file = Draft.of().write(tmp_path, 3) / SECOND
    file.write_bytes(file.read_bytes()[:length])
    assert_refused(tmp_path, SECOND, "truncated", words)


@pytest.mark.parametrize("name", [SECOND, INDEX, "config.json"])
@pytest.mark.parametrize(
    ("content", "words"), [(POINTER, "Git LFS pointer"), (b"<html>Sign in</html>", "is not")]
)
def test_something_else_in_a_files_place(tmp_path, name, content, words):
    (Draft.of().write(tmp_path, 3) / name).write_bytes(content)
    assert_refused(tmp_path, name, words)


@pytest.mark.parametrize("how", ["deleted", "deleted with the index", "dangling", "a pipe"])
def test_a_missing_shard(tmp_path, how):
    (file := Draft.of().write(tmp_path, 3) / SECOND).unlink()
    if how == "deleted with the index":
        (tmp_path / INDEX).unlink()
    elif how == "dangling":
        file.symlink_to(tmp_path / "blob")
    elif how == "a pipe":
        os.mkfifo(file)
    error = assert_refused(tmp_path, SECOND)
    assert error.file == file
    assert (
        how != "deleted" or json.loads((tmp_path / INDEX).read_text())["weight_map"][error.tensor] == SECOND
    )


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "sub/../../outside.safetensors", "..\\x", "ABSOLUTE", "C:x"]
)
def test_an_index_that_points_outside(tmp_path, name):
    draft = Draft.of()
    (draft.write(tmp_path) / SINGLE).rename(tmp_path / "outside.safetensors")
    name = name.replace("ABSOLUTE", str(tmp_path / "outside.safetensors"))
    draft.files[INDEX] = {"weight_map": dict.fromkeys(draft.tensors, name)}
    assert_refused(
        draft.write(tmp_path / "inside"), INDEX, "outside the checkpoint's folder", next(iter(draft.tensors))
    )


def test_a_tensor_that_only_the_index_has(tmp_path):
    draft = Draft.of()
    draft.files[INDEX] = {"weight_map": dict.fromkeys([*draft.tensors, "lost.weight"], SINGLE)}
    assert_refused(draft.write(tmp_path), SINGLE, "lost.weight is missing")


@pytest.mark.parametrize("dialect", [CT, MO, QUARK])
@pytest.mark.parametrize("part", range(3))
def test_a_missing_part(tmp_path, dialect, part):
    draft = Draft.of(dialect)
    name = f"{Q}.{(*NAMES[dialect][:2], 'weight_scale')[part]}"
    del draft.tensors[name]
    assert assert_refused(draft.write(tmp_path), SINGLE, "is missing").tensor == name


def with_byte(byte):
    return lambda scales: scales.view(torch.uint8).index_fill(0, torch.tensor([5]), byte).view(scales.dtype)


@pytest.mark.parametrize(
    ("format", "part", "change", "words"),
    [
        ("nvfp4", "weight_packed", lambda codes: codes.view(torch.int8), "got I8"),
        ("nvfp4", "weight_packed", lambda codes: codes.flatten(), "[2048]"),
        ("nvfp4", "weight_packed", lambda codes: codes[:-1], "[63, 32]"),
        ("nvfp4", "weight_packed", lambda codes: codes[:, :-1], "K = 62"),
        ("nvfp4", "weight_scale", lambda scales: scales.float(), "got F32"),
        ("nvfp4", "weight_scale", lambda scales: scales.T, "[4, 64]"),
        ("nvfp4", "weight_scale", lambda scales: scales[:, :2].view(torch.uint8), "[64, 2]"),
        ("mxfp4", "weight_scale", lambda scales: scales.view(torch.float8_e4m3fn), "got F8_E4M3"),
        ("nvfp4", "weight_scale", with_byte(0x7F), "NaN scale, at [5, 0]"),
        ("nvfp4", "weight_scale", with_byte(0xFF), "NaN"),
        ("mxfp4", "weight_scale", with_byte(0xFF), "NaN"),
        ("nvfp4", "weight_global_scale", lambda scale: scale * torch.nan, "got NaN"),
        ("nvfp4", "weight_global_scale", lambda scale: scale * 0, "got 0.0"),
        ("nvfp4", "weight_global_scale", lambda scale: scale * torch.inf, "got inf"),
        ("nvfp4", "weight_global_scale", lambda scale: -scale, "got -"),
        ("nvfp4", "weight_global_scale", lambda scale: scale.repeat(3), "[3]"),
        ("nvfp4", "weight_global_scale", lambda scale: scale.int(), "got I32"),
    ],
)
def test_a_wrong_part(tmp_path, format, part, change, words):
    draft = Draft.of(CT, format)
    draft.tensors[f"{Q}.{part}"] = change(draft.tensors[f"{Q}.{part}"])
    assert_refused(draft.write(tmp_path), SINGLE, f"{Q}.{part}", words)


@pytest.mark.parametrize(
    ("dialect", "part"),
    [
        (MO, "pre_quant_scale"),
        (MO, "svdquant_lora_a"),
        (MO, "input_quantizer._pre_quant_scale"),
        (QUARK, "input_rotation"),
        (CT, "weight_g_idx"),
        (CT, "weight_zero_point"),
        (CT, "weight"),
        (CT, "v_input.weight"),
        (CT, "output_scale"),
        (CT, "bias"),
    ],
)
def test_nothing_under_a_quantised_layer_is_ignored(tmp_path, dialect, part):
    draft = Draft.of(dialect)
    draft.tensors[f"{DOWN}.{part}"] = torch.ones(96)
    assert assert_refused(draft.write(tmp_path), SINGLE).tensor == f"{DOWN}.{part}"


def weights_of(quant_config):
    return quant_config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("dialect", "change", "words"),
    [
        (CT, lambda stated: stated.update(quant_method="gptq"), '"gptq"'),
        (CT, lambda stated: stated.pop("quant_method"), "quant_method"),
        (CT, lambda stated: stated.update(format="pack-quantized"), '"pack-quantized"'),
        (CT, lambda stated: stated.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (CT, lambda stated: stated.update(config_groups="all"), '"all"'),
        (CT, lambda stated: weights_of(stated).update(type="int"), 'type must be "float", got "int"'),
        (CT, lambda stated: weights_of(stated).update(num_bits=6), "got 6"),
        (CT, lambda stated: weights_of(stated).update(group_size=32), "got 32"),
        (CT, lambda stated: weights_of(stated).update(symmetric=False), "got false"),
        (MO, lambda stated: stated.update(quant_algo="W4A16_AWQ"), '"W4A16_AWQ"'),
        (MO, lambda stated: stated.update(quant_algo="FP8"), "describes no FP4"),
        (MO, lambda stated: stated.update(group_size=64), "got 64"),
        (QUARK, lambda stated: stated["global_quant_config"]["weight"].update(dtype="uint4"), '"uint4"'),
        (QUARK, lambda stated: stated.update(export={"weight_format": "fake_quantized"}), "fake_quantized"),
        (QUARK, lambda stated: stated.update(algo_config=[{"name": "rotation", "r4": True}]), "r4"),
    ],
)
def test_an_unknown_scheme(tmp_path, dialect, change, words):
    draft = Draft.of(dialect)
    change(draft.quant_config)
    assert_refused(draft.write(tmp_path), "config.json", words)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([hadamard(type="random-hadamard")], '"random-hadamard"'),
        ([hadamard(randomize=True)], "randomize"),
        ([hadamard(requires_grad=True)], "requires_grad"),
        ([hadamard(24)], "power of two"),
        ([hadamard(64)], "input of 96"),
        ([hadamard(None)], "input of 96"),
        ([hadamard(locations=["q_attn"])], "q_attn and k_cache together"),
        ([hadamard(locations=["sideways"])], '"sideways"'),
        ([hadamard(targets=["LlamaMLP"])], '["LlamaMLP"]'),
        ([hadamard(targets=["re:("])], "regular expressions"),
        ([hadamard(targets=["model.embed_tokens"])], "not known to be a Linear"),
        ([hadamard(), hadamard()], "2 transforms"),
    ],
)
def test_a_transform_that_cannot_be_run(tmp_path, groups, words):
    draft = Draft.of()
    draft.quant_config["transform_config"] = {"config_groups": dict(zip("vw", groups, strict=False))}
    assert_refused(draft.write(tmp_path), words)


@pytest.mark.parametrize(
    ("matrix", "words"), [(torch.eye(32), "Sylvester"), (torch.ones(16, 16), "[16, 16]")]
)
def test_a_stored_matrix_that_is_not_the_stated_one(tmp_path, matrix, words):
    draft = Draft.of()
    draft.quant_config["transform_config"] = {"config_groups": {"v": hadamard()}}
    draft.tensors[f"{Q}.v_input.weight"] = matrix
    assert_refused(draft.write(tmp_path), SINGLE, f"{Q}.v_input.weight", words)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_opened(tmp_path):
    (Draft.of().write(tmp_path) / SINGLE).unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    assert_refused(tmp_path, "no safetensors", "pytorch_model.bin")
    assert_refused(tmp_path / "pytorch_model.bin", "pytorch_model.bin", "not a safetensors file")
    assert not (tmp_path / "sprung").exists()


def test_places_that_hold_no_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent", "absent", "does not exist")
    assert_refused(tmp_path, str(tmp_path), "no safetensors")
    assert_refused("", "empty")
    for name in "ab":
        (tmp_path / f"{name}.safetensors").touch()
    assert_refused(tmp_path, "a.safetensors, b.safetensors")


def test_json_past_the_limit_is_not_read(tmp_path):
    os.truncate(Draft.of().write(tmp_path) / "config.json", config.MAX_JSON_BYTES + 1)
    assert_refused(tmp_path, "config.json", "at most 100000000")


def test_the_error_is_a_value_error_that_pickles():
    error = pickle.loads(pickle.dumps(CheckpointError("is missing", "a.safetensors", "w")))
    assert isinstance(error, ValueError)
    assert (str(error), error.file, error.tensor) == ("a.safetensors: w is missing", "a.safetensors", "w")


def slots(value):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize("dialect", [CT, MO, QUARK])
def test_any_wrong_value_in_a_config_is_harmless_or_refused(tmp_path, dialect):
    draft = Draft.of(dialect, w4a4=True)
    if dialect == CT:
        draft.quant_config["transform_config"] = {"config_groups": {"v": hadamard()}}
    expected = fp4kit.load_tensors(draft.write(tmp_path))[f"{Q}.weight"]
    choices = random.Random(0)
    for holder, key in list(slots(draft.quant_config)):
        kept = holder[key]
        for holder[key] in choices.sample([None, 0, -1, 1.5, True, "x", [], [3], {}, {"a": 1}], 6):
            (tmp_path / "config.json").write_text(json.dumps(draft.config))
            try:
                weight = fp4kit.load_tensors(tmp_path)[f"{Q}.weight"]
            except CheckpointError:
                continue
            assert torch.equal(weight.scales, expected.scales)
        holder[key] = kept
