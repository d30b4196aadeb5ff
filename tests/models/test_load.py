"""`load_model`, on checkpoints as they really come."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fp4kit
from fp4kit import CheckpointError, FP4Tensor
from tests import tiny
from tests.checkpoints.test_reading import DENSE_GOLDEN
from tests.drafts import (
    CT,
    DOWN,
    INPUT_SCALE,
    MO,
    NAMES,
    QUARK,
    Draft,
    K,
    Q,
    golden_answers,
    golden_folder,
    hadamard,
)
from tests.oracles import assert_same, relative_error, rotated, rounded_activations

pytestmark = pytest.mark.filterwarnings("error:fp4kit. (expanded|.* has no use)")


def packed(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, fp4kit.nn.Linear)}


def assert_loads(folder, reference, count=14, **options):
    model = fp4kit.load_model(folder, dtype=torch.float32, **options)
    assert len(packed(model)) == count
    assert relative_error(tiny.logits(model), tiny.logits(reference).double()) < 1e-5
    return model


@pytest.mark.parametrize("name", DENSE_GOLDEN)
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_golden_logits(name, device, dtype):
    """The peers' own bf16 runs are 1% from these."""
    answers = golden_answers(name)
    model = fp4kit.load_model(golden_folder(name), device=device, dtype=dtype)
    assert {f"{layer}.weight" for layer in packed(model)} == {key for key in answers if "layers" in key}
    assert {(each.device, each.dtype) for each in model.parameters()} == {(device, dtype or torch.bfloat16)}
    assert not model.training
    assert (
        relative_error(tiny.logits(model, answers["input_ids"]), answers["logits_weight_only"].double())
        < 0.015
    )


def test_golden_hadamard_logits(device):
    answers = golden_answers(name := "ct_mxfp4_w4a16_hadamard")
    model = fp4kit.load_model(golden_folder(name), device=device)
    assert relative_error(tiny.logits(model, answers["input_ids"]), answers["logits"].double()) < 0.015


@pytest.mark.parametrize("name", [name for name in DENSE_GOLDEN if name.endswith("w4a4")])
def test_golden_activations_layer_by_layer(name, device):
    """One flipped rounding changes all that follows, so whole models agree only loosely."""
    model = fp4kit.load_model(golden_folder(name), device=device, activations="checkpoint")
    answers, tensors = golden_answers(name), fp4kit.load_tensors(golden_folder(name))
    errors = []

    def check(key):
        def hook(layer, inputs, output):
            scale = tensors.get(f"{key}.input_scale")
            x = rounded_activations(inputs[0].cpu(), name.split("_")[1], scale and scale.item())
            errors.append(relative_error(output.cpu(), x.double() @ answers[f"{key}.weight"].double().T))

        return hook

    for key, layer in packed(model).items():
        layer.register_forward_hook(check(key))
    logits = tiny.logits(model, answers["input_ids"])
    assert len(errors) == 14
    assert max(errors) < 4e-3
    assert 0.1 < relative_error(logits, answers["logits_weight_only"].double()) < 0.35


def test_only_load_tensors_reads_gguf():
    pytest.importorskip("gguf")
    with pytest.raises(CheckpointError, match="load_tensors reads it"):
        fp4kit.load_model(golden_folder("gguf_mxfp4"))


class FloatShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
            self.seen.add(tuple(result.shape))
        return result


def test_no_dense_weight_is_ever_held(tmp_path):
    folder = Draft.of().write(tmp_path)
    with FloatShapes() as shapes:
        fp4kit.load_model(folder, dtype=torch.float16)
    assert (288, 64) in shapes.seen
    assert not shapes.seen & {(96, 64), (64, 96), (64, 64), (32, 64)}


@pytest.mark.parametrize("dialect", [CT, MO, QUARK])
def test_a_hub_cache_with_shards_ties_and_biases(tmp_path, dialect, format):
    draft = Draft.of(
        dialect, format, tiny.model(tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    )
    draft.files["generation_config.json"] = {"eos_token_id": [2, 5], "temperature": 0.6, "do_sample": True}
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for number, file in enumerate(list(draft.write(tmp_path / "blobs", 3).iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    (snapshot / "consolidated.safetensors").write_bytes(b"junk")
    model = assert_loads(snapshot, draft.reference())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.generation_config.eos_token_id, model.name_or_path) == ([2, 5], str(snapshot))
    assert not any(layer.weight.requires_grad for layer in packed(model).values())


@pytest.mark.parametrize(("kind", "count"), [("phi3", 8), ("qwen2", 14), ("gemma2", 14), ("llava", 18)])
def test_other_architectures(tmp_path, kind, count):
    draft = Draft.of(model=tiny.model(kind))
    assert kind != "llava" or "language_model.model.layers.0.mlp.up_proj.weight_packed" in draft.tensors
    assert_loads(draft.write(tmp_path), draft.reference(), count)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_head(tmp_path, tied):
    draft = Draft.of(MO)
    draft.make_fp4("lm_head")
    reference = draft.reference()
    draft.config["tie_word_embeddings"] = tied
    model = assert_loads(draft.write(tmp_path), reference, 15)
    model.tie_weights()
    assert isinstance(model.lm_head.weight, FP4Tensor)


@pytest.mark.parametrize("stored", ["model.embed_tokens", "lm_head"])
def test_a_quantised_embedding_stays_packed_and_tied(tmp_path, stored):
    draft = Draft.of(MO, model=tiny.model(tie_word_embeddings=True))
    draft.clear("model.embed_tokens")
    draft.values[f"{stored}.weight"] = draft.values.pop("model.embed_tokens.weight")
    draft.make_fp4(stored)
    model = assert_loads(draft.write(tmp_path), draft.reference(), 15)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def own_file_alone(draft):
    stated = draft.config.pop("quantization_config")
    body = {"quant_algo": stated["quant_algo"], "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    draft.files["hf_quant_config.json"] = {"producer": {"name": "modelopt"}, "quantization": body}


def under_text_config(draft):
    draft.config["text_config"] = {"quantization_config": draft.config.pop("quantization_config")}


def older_compressed_tensors(draft):
    for key in ("weights", "input_activations"):
        del draft.quant_config["config_groups"]["group_0"][key]["group_size"]
    draft.config["compression_config"] = draft.config.pop("quantization_config")
    draft.config["torch_dtype"] = draft.config.pop("dtype")
    draft.tensors[f"{Q}.weight_zero_point"] = torch.zeros(64, 4, dtype=torch.float8_e4m3fn)


def cache_scales(draft):
    attention = K.removesuffix(".k_proj")
    for name in ("k_scale", "v_scale", "q_scale", "k_proj.k_scale", "v_proj.v_bias", "k_proj.output_scale"):
        draft.tensors[f"{attention}.{name}"] = torch.tensor(0.5)


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        (MO, own_file_alone),
        (MO, under_text_config),
        (CT, under_text_config),
        (CT, older_compressed_tensors),
        (MO, lambda draft: [draft.quant_config.pop(key) for key in ("group_size", "quant_method")]),
        (MO, lambda draft: draft.quant_config.update(quant_method="modelopt_fp4", quant_algo="NVFP4_AWQ")),
        (CT, lambda draft: draft.quant_config.update(ignore=["re:.*", "Linear", "*"])),
        (MO, lambda draft: draft.quant_config.update(ignore=None)),
        (QUARK, lambda draft: draft.quant_config.update(exclude=["*.q_proj"])),
        (CT, cache_scales),
        (MO, cache_scales),
        (CT, lambda draft: draft.rename(lambda name: f"language_model.{name}")),
        (MO, lambda draft: draft.rename(lambda name: name.replace("model.", "model.language_model."))),
        (CT, lambda draft: draft.config.pop("architectures")),
    ],
)
def test_configs_and_names_as_they_come(tmp_path, dialect, change):
    draft = Draft.of(dialect, w4a4=True)
    reference = draft.reference()
    change(draft)
    assert_loads(draft.write(tmp_path), reference)
    layers = packed(fp4kit.load_model(tmp_path, activations="checkpoint")).values()
    assert {(layer.activations, layer.input_scale.item()) for layer in layers} == {("nvfp4", INPUT_SCALE)}


def test_a_multimodal_config_under_text_config(tmp_path):
    draft = Draft.of(MO, model=tiny.model("llava"))
    reference = draft.reference()
    draft.config["text_config"]["quantization_config"] = draft.config.pop("quantization_config")
    assert_loads(draft.write(tmp_path), reference, 18)


@pytest.mark.parametrize("dialect", [CT, MO, QUARK])
@pytest.mark.parametrize("value", [None, 0.0, torch.nan])
def test_a_useless_input_scale_matters_only_if_it_is_asked_for(tmp_path, dialect, value):
    draft = Draft.of(dialect, w4a4=True)
    scale = draft.tensors.pop(name := f"{DOWN}.{NAMES[dialect][2]}")
    if value is not None:
        draft.tensors[name] = scale.fill_(value)
    assert_loads(draft.write(tmp_path), draft.reference())
    with pytest.raises(CheckpointError, match=f"model.safetensors: {DOWN}.*(input scale|NaN)"):
        fp4kit.load_model(tmp_path, activations="checkpoint")
    assert fp4kit.load_model(tmp_path, activations="nvfp4").get_submodule(DOWN).input_scale is None


def test_a_mixed_checkpoint(tmp_path):
    draft = Draft.of(w4a4=True)
    draft.make_fp8(Q, (1, 0), (64, 1))
    draft.make_dense(K)
    draft.make_fp4(DOWN, "mxfp4")
    fp8 = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    mx = {"format": "mxfp4-pack-quantized", "weights": {"num_bits": 4, "type": "float"}}
    draft.quant_config["format"] = "mixed-precision"
    draft.quant_config["config_groups"] |= {
        "fp8": {"format": "float-quantized", "targets": [Q], "weights": {**fp8, "strategy": "channel"}},
        "mx": {**mx, "targets": [r"re:.*0\.mlp\.down"], "input_activations": fp8},
    }
    assert_loads(draft.write(tmp_path), draft.reference(), 13)
    layers = packed(fp4kit.load_model(tmp_path, activations="checkpoint"))
    assert layers.pop(Q).activations is None
    assert (layers.pop(DOWN).activations, {each.activations for each in layers.values()}) == (
        "fp8",
        {"nvfp4"},
    )


def test_activations_that_cannot_be_obeyed(tmp_path):
    draft = Draft.of(MO)
    draft.quant_config["quant_algo"] = "W4A8_NVFP4_FP8"
    assert_loads(draft.write(tmp_path), draft.reference())
    with pytest.raises(CheckpointError, match="static float8"):
        fp4kit.load_model(tmp_path, activations="checkpoint")


def with_rotations(draft, sides):
    """The reference, with hooks that rotate by the matrix itself. `sides` gives a layer's two sizes."""
    reference = draft.reference()
    for name, layer in reference.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            before, after = sides(name, layer)
            layer.register_forward_pre_hook(lambda _, x, size=before: rotated(x[0], size).float())
            layer.register_forward_hook(lambda _, x, y, size=after: rotated(y, size).float())
    return reference


@pytest.mark.parametrize(
    ("groups", "sides"),
    [
        ([hadamard(16)], lambda name, layer: (16, 1)),
        ([hadamard(8)], lambda name, layer: (8, 1)),
        ([hadamard(), hadamard(16, ("weight_output", "output"))], lambda name, layer: (32, 16)),
        ([hadamard(None, targets=["re:.*attn"])], lambda name, layer: (64 if "attn" in name else 1, 1)),
        ([hadamard(ignore=["lm_head", "re:.*mlp"])], lambda name, layer: (1 if "mlp" in name else 32, 1)),
        ([hadamard(locations=["weight_input"], type="random-matrix")], lambda name, layer: (1, 1)),
        ([hadamard(locations=["q_attn", "k_cache"], targets=["LlamaAttention"])], lambda name, layer: (1, 1)),
    ],
)
def test_hadamard_transforms_are_run(tmp_path, groups, sides):
    draft = Draft.of(model=tiny.model(attention_bias=True))
    draft.make_dense(K)
    draft.make_fp8(Q, (0, 0), (1,))
    reference = with_rotations(draft, sides)
    draft.quant_config["ignore"].append(K)
    draft.quant_config["transform_config"] = {"config_groups": dict(zip("vu", groups, strict=False))}
    # An FP8 layer that has a transform is expanded.
    count = 12 + (sides(Q, None) == (1, 1))
    model = assert_loads(draft.write(tmp_path / "in"), reference, count)
    fp4kit.save_model(copy.deepcopy(model), tmp_path / "out")
    assert_loads(tmp_path / "out", reference, count)


def test_a_dense_linear_with_embed_in_its_name_keeps_its_rotation(tmp_path):
    draft, weight = Draft.of(), torch.randn(8, 64).bfloat16()
    draft.tensors |= {"visual.patch_embed.weight": weight, "visual.pos_embed.weight": weight.clone()}
    draft.quant_config["ignore"].append("visual.patch_embed")
    draft.quant_config["transform_config"] = {"config_groups": {"v": hadamard()}}
    tensors = fp4kit.load_tensors(draft.write(tmp_path))
    torch.testing.assert_close(tensors["visual.patch_embed.weight"], rotated(weight, 32).bfloat16())
    assert torch.equal(tensors["visual.pos_embed.weight"], weight)


def test_load_tensors_refuses_a_rotation_that_it_cannot_return(tmp_path):
    draft = Draft.of()
    draft.quant_config["transform_config"] = {"config_groups": {"u": hadamard(locations=["output"])}}
    with pytest.raises(CheckpointError, match="load_model runs it"):
        fp4kit.load_tensors(draft.write(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda draft: draft.clear(Q), f"model.safetensors: {Q}.weight is missing"),
        (
            lambda draft: draft.tensors.pop("model.norm.weight"),
            "model.safetensors: model.norm.weight is missing",
        ),
        (lambda draft: draft.tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (
            lambda draft: draft.config.update(intermediate_size=128),
            r"proj.weight has shape \[64, 96\].*\[64, 128\]",
        ),
        (lambda draft: draft.config.update(num_hidden_layers=1), "model.layers.1.* has no place"),
        (lambda draft: draft.config.update(num_hidden_layers=10**9), "at most 10000"),
        (lambda draft: draft.config.update(hidden_size="wide"), "config.json: transformers .* cannot build"),
        (lambda draft: draft.config.update(model_type="novel"), 'config.json: model_type .* got "novel"'),
        (lambda draft: draft.tensors.update({f"{Q}.bias": torch.ones(64)}), "q_proj.bias has no place"),
        (
            lambda draft: draft.tensors.update({"lm_head.smooth": torch.ones(64)}),
            "lm_head.smooth has no place",
        ),
        (
            lambda draft: draft.tensors.update({"model.norm.weight": torch.ones(64).int()}),
            "norm.weight .* got I32",
        ),
    ],
)
def test_tensors_that_do_not_fit_the_model(tmp_path, change, message):
    draft = Draft.of()
    change(draft)
    with pytest.raises(CheckpointError, match=message):
        fp4kit.load_model(draft.write(tmp_path))


def test_a_dense_checkpoint_loads_as_it_is(tmp_path):
    draft = Draft.dense(
        tiny.model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32)
    )
    draft.tensors["value_head.weight"] = torch.ones(3)
    with pytest.warns(UserWarning, match="has no use for value_head.weight"):
        assert_loads(draft.write(tmp_path), draft.reference(), 0)


OWN_CODE = """
import os, transformers
os.makedirs({flag!r}, exist_ok=True)

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    draft, flag = Draft.of(), tmp_path / "ran"
    reference = draft.reference()
    draft.config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    draft.config["attn_implementation"] = "somebody/kernel"
    (draft.write(tmp_path / "in") / "own.py").write_text(OWN_CODE.format(flag=str(flag)))
    assert type(assert_loads(tmp_path / "in", reference)).__name__ == "LlamaForCausalLM"

    del draft.config["attn_implementation"]
    draft.config.update(model_type="own", architectures=["OwnModel"])
    with pytest.raises(CheckpointError, match="trust_remote_code"):
        fp4kit.load_model(draft.write(tmp_path / "in"))
    assert not flag.exists()
    model = assert_loads(tmp_path / "in", reference, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    fp4kit.save_model(model, tmp_path / "out")
    assert_loads(tmp_path / "out", reference, trust_remote_code=True)


def test_device_map_counts_the_packed_size(tmp_path):
    folder = Draft.of(model=tiny.model(intermediate_size=2048)).write(tmp_path)
    size = (folder / "model.safetensors").stat().st_size
    assert len(packed(fp4kit.load_model(folder, device_map="sequential", max_memory={"cpu": 2 * size}))) == 14
    with pytest.raises(ValueError, match="offload_folder"):
        fp4kit.load_model(folder, device_map="sequential", max_memory={"cpu": size // 2})


def test_a_model_too_large_for_its_gpu_spills_to_the_cpu(tmp_path, fragment_gpu):
    folder = Draft.of(model=tiny.model(intermediate_size=2048, num_hidden_layers=6)).write(tmp_path)
    room = {0: (folder / "model.safetensors").stat().st_size * 3 // 4, "cpu": "1GB"}
    model = fp4kit.load_model(folder, device_map="auto", max_memory=room)
    assert set(model.hf_device_map.values()) == {0, "cpu"}
    assert_same(tiny.logits(model), tiny.logits(fp4kit.load_model(folder, device=fragment_gpu)))


@pytest.mark.parametrize(
    ("cast", "dtype"), [("half", torch.float16), ("float", torch.float32), ("bfloat16", torch.bfloat16)]
)
def test_a_model_is_cast_like_any_other(tmp_path, device, cast, dtype):
    loaded = fp4kit.load_model(Draft.of().write(tmp_path), device=device)
    for model in (loaded, fp4kit.quantize_model(tiny.model().to(device))):
        before = tiny.logits(model)
        after = tiny.logits(getattr(model, cast)())
        assert (after.dtype, len(packed(model))) == (dtype, 14)
        assert relative_error(after, before.double()) < 0.02
        model.save_pretrained(tmp_path / "out")
        assert fp4kit.load_model(tmp_path / "out").dtype == dtype


@pytest.mark.parametrize("offloaded", [False, True])
def test_device_map_on_a_gpu(tmp_path, fragment_gpu, offloaded):
    folder = Draft.of(model=tiny.model(tie_word_embeddings=True), w4a4=True).write(tmp_path)
    names = ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0")
    device_map = {**dict.fromkeys(names, 0), "model.layers.1": "cpu"} if offloaded else "auto"
    model = fp4kit.load_model(folder, device_map=device_map, activations="checkpoint")
    assert model.model.layers[1].mlp.up_proj.weight.is_meta == offloaded
    expected = tiny.logits(fp4kit.load_model(folder, device=fragment_gpu, activations="checkpoint"))
    for _ in range(2):
        assert_same(tiny.logits(model), expected)


def test_accelerate_can_move_a_layer():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = fp4kit.nn.Linear(32, 8), torch.randn(3, 32)
    expected = layer(x)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu", offload=True))
    assert layer.weight.is_meta
    assert_same(layer(x), expected)
    assert_same(hooks.remove_hook_from_module(layer)(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"max_memory": {"cpu": "1GB"}}, "needs a device_map"),
        ({"activations": "int8"}, "'int8'"),
        ({"dtype": torch.int8}, "torch.int8"),
        ({"revision": "main"}, "only a hub model"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4kit.load_model(tmp_path, **options)


@pytest.mark.slow
def test_transformers_is_left_as_it_was(tmp_path):
    program = f"""
import json, sys, fp4kit, fp4kit.cli
fp4kit.load_tensors({str(Draft.of(MO).write(tmp_path))!r})
assert "transformers" not in sys.modules
from transformers.quantizers import auto
tables = auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING
before = [dict(table) for table in tables]
fp4kit.load_model({str(tmp_path)!r})
print(json.dumps([key for old, new in zip(before, tables) for key in new if old.get(key) is not new[key]]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert json.loads(result.stdout) == ["fp4kit"]
