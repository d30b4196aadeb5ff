"""Mixtures of experts: loading, quantising, calibrating, saving, and the commands."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4kit
from fp4kit import CheckpointError, FP4Tensor
from fp4kit.models.evaluation import evaluate
from fp4kit.models.layers import stacks
from fp4kit.nn import Experts
from tests import tiny
from tests.drafts import CT, MO, golden_answers, golden_folder
from tests.models.test_calibration import text
from tests.models.test_commands import IN, OUT, error_of, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_load import FloatShapes
from tests.models.test_quality_commands import WORDS, tokens_of
from tests.models.test_save import assert_same_weights, by_compressed_tensors, stated_in
from tests.oracles import assert_same, mixture, relative_error, rotated, values_of
from tests.tiny import MIXTURES, transformers

pytestmark = pytest.mark.filterwarnings("error:fp4kit. (expanded|left unq|.* has no use)")
GPT_OSS, QWEN, MIXTRAL = GOLDEN = "gpt_oss_mxfp4", "moe_qwen3_ct_nvfp4", "moe_mixtral_ct_mxfp4"
LAYER = "model.layers.0.mlp.experts"


def experts_in(model):
    return [module for module in model.modules() if isinstance(module, Experts)]


def dense_twin(model, original):
    """`original` in fp32, with the model's values in place of its own."""
    twin = copy.deepcopy(original).float()
    twin.config._experts_implementation = "eager"
    for name, weight in model.named_parameters():
        if isinstance(weight, FP4Tensor):
            values = rotated(values_of(weight), weight.rotation) if weight.rotation else values_of(weight)
            is_transposed = getattr(twin.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
            twin.get_parameter(name).data = (values.mT if is_transposed else values).to(twin.device).float()
    return twin


def changed(name, change):
    """A golden checkpoint, once `change` has had its tensors and its config."""
    shutil.copytree(golden_folder(name), IN, copy_function=shutil.copyfile)
    IN.chmod(0o755)
    tensors, config = load_file(golden_folder(name) / "model.safetensors"), stated_in(IN)
    change(tensors, config)
    save_file(tensors, IN / "model.safetensors")
    (IN / "config.json").write_text(json.dumps(config))
    return IN


def rename(tensors, pattern, replacement):
    for key in list(tensors):
        tensors[re.sub(pattern, replacement, key)] = tensors.pop(key)


def assert_golden(model, name):
    answers = golden_answers(name)
    assert len(experts_in(model)) == 2
    assert (
        relative_error(tiny.logits(model, answers["input_ids"]), answers["logits_weight_only"].double())
        < 0.015
    )


@pytest.mark.parametrize("name", GOLDEN)
@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_golden_logits(name, device, dtype):
    model = fp4kit.load_model(golden_folder(name), device=device, dtype=dtype)
    assert {each.device for each in model.parameters()} == {device}
    assert_golden(model, name)


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_weights_stay_packed(name, clean_memory):
    with FloatShapes() as shapes:
        model = fp4kit.load_model(golden_folder(name))
    module, answers = experts_in(model)[0], golden_answers(name)
    stacks = module.gate_up_proj, module.down_proj
    assert not shapes.seen & {shape for each in stacks for shape in (each.shape, (4, *each.shape[:0:-1]))}
    if name == GPT_OSS:
        expected = [answers[f"{LAYER}.{each}"].mT for each in ("gate_up_proj", "down_proj")]
    else:
        layer = LAYER if name == QWEN else LAYER.replace("mlp", "block_sparse_moe")
        names = ("gate_proj", "up_proj", "down_proj") if name == QWEN else ("w1", "w3", "w2")
        gate, up, down = (
            torch.stack([answers[f"{layer}.{e}.{each}.weight"] for e in range(4)]) for each in names
        )
        expected = torch.cat((gate, up), 1), down
    for stack, values in zip(stacks, expected, strict=True):
        torch.testing.assert_close(stack.dequantize(), values, rtol=2**-7, atol=0)


def test_mixtrals_own_spelling():
    def respell(tensors, _):
        for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            rename(tensors, old, new)

    assert_golden(fp4kit.load_model(changed(MIXTRAL, respell)), MIXTRAL)


def test_each_projection_keeps_its_own_global_and_input_scales():
    def change(tensors, config):
        group = config["quantization_config"]["config_groups"]["group_0"]
        group["input_activations"] = {**group["weights"], "dynamic": "local"}
        for key in [key for key in tensors if key.endswith("weight_global_scale")]:
            tensors[key.replace("weight_", "input_")] = torch.tensor([512.0])
        tensors[f"{LAYER}.1.up_proj.weight_global_scale"] *= 2
        tensors[f"{LAYER}.1.down_proj.input_global_scale"] /= 2
        # No token reached this one.
        tensors[f"{LAYER}.3.down_proj.input_global_scale"] *= torch.inf

    module = experts_in(model := fp4kit.load_model(changed(QWEN, change), activations="checkpoint"))[0]
    expected = experts_in(fp4kit.load_model(golden_folder(QWEN)))[0].gate_up_proj.dequantize()
    expected[1, 32:] /= 2
    assert_same(module.gate_up_proj.dequantize(), expected)
    assert (module.activations, module.gate_up_proj_input_scale.tolist()) == ("nvfp4", 2**-9)
    assert module.down_proj_input_scale.tolist() == [2**-9, 2**-8, 2**-9, 2**-8]
    fp4kit.save_model(model, OUT, dialect=MO)
    assert_same(tiny.logits(fp4kit.load_model(OUT, activations="checkpoint")), tiny.logits(model))


def without(*prefixes):
    def change(tensors, _):
        for key in [key for key in tensors if key.startswith(prefixes)]:
            del tensors[key]

    return change


def twice_spelt(tensors, _):
    for key in [key for key in tensors if key.startswith(f"{LAYER}.0.up_proj")]:
        tensors[key.replace("up_proj", "w3")] = tensors[key].clone()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (QWEN, without(f"{LAYER}.2.up_proj"), rf"{LAYER}.2.up_proj.weight.* is missing"),
        (QWEN, without(f"{LAYER}.3."), rf"{LAYER}.3.gate_proj.weight.* is missing"),
        (QWEN, without(LAYER), rf"{LAYER}.gate_up_proj.* is missing"),
        (QWEN, lambda tensors, _: rename(tensors, r"experts\.3", "experts.999999999"), "calls for 4 experts"),
        (QWEN, lambda _, config: config.update(moe_intermediate_size=64), r"calls for \[64, 64\]"),
        (QWEN, twice_spelt, "two names"),
        (GPT_OSS, without(f"{LAYER}.down_proj_bias"), "down_proj_bias.* is missing"),
        (
            GPT_OSS,
            without(f"{LAYER}.down_proj_blocks", f"{LAYER}.down_proj_scales"),
            "down_proj.* is missing",
        ),
        (
            GPT_OSS,
            lambda _, config: config.update(intermediate_size=64),
            r"\[4, 64, 96\], but .* \[4, 64, 64\]",
        ),
    ],
)
def test_broken_experts_are_refused(name, change, message):
    with pytest.raises(CheckpointError, match=message):
        fp4kit.load_model(changed(name, change))


@pytest.mark.parametrize("name", [QWEN, GPT_OSS])
def test_a_layer_that_is_partly_dense_is_expanded_with_a_warning(name):
    stem = f"{LAYER}.1.down_proj" if name == QWEN else f"{LAYER}.down_proj"

    def change(tensors, config):
        without(f"{stem}.weight", f"{stem}_blocks", f"{stem}_scales")(tensors, config)
        key = stem + ".weight" * (name == QWEN)
        tensors[key] = golden_answers(name)[key]

    with pytest.warns(UserWarning, match=f"not all quantised alike: {LAYER}"):
        model = fp4kit.load_model(changed(name, change))
    answers = golden_answers(name)
    assert len(experts_in(model)) == 1
    assert (
        relative_error(tiny.logits(model, answers["input_ids"]), answers["logits_weight_only"].double())
        < 0.015
    )


def test_offloaded_experts(fragment_gpu):
    places = {"model.layers.0": "cpu", "model.layers.1": 0, "lm_head": 0}
    places |= {f"model.{name}": 0 for name in ("embed_tokens", "norm", "rotary_emb")}
    assert_golden(fp4kit.load_model(golden_folder(GPT_OSS), device_map=places), GPT_OSS)


OTHERS = {
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "hidden_act": "gelu"},
}


@pytest.mark.parametrize("kind", [*MIXTURES, *OTHERS])
@pytest.mark.parametrize(("format", "rotation"), [("nvfp4", None), ("mxfp4", 32)])
@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
def test_quantised_models_match_their_dense_twins(device, kind, format, rotation):
    original = tiny.mixture(kind, torch.float32, **OTHERS.get(kind, {})).to(device)
    model = fp4kit.quantize_model(copy.deepcopy(original), format, rotation=rotation)
    assert len(experts_in(model)) == 2
    assert callable(experts_in(model)[0]._gating) == (kind == "olmoe")
    is_attention_dense = (kind, format) == ("gpt_oss", "mxfp4")
    assert isinstance(model.model.layers[0].self_attn.q_proj, fp4kit.nn.Linear) != is_attention_dense
    assert relative_error(tiny.logits(model), tiny.logits(dense_twin(model, original)).double()) < 1e-4
    fp4kit.save_model(model, OUT, dialect=CT)
    assert_same_weights(model, fp4kit.load_model(OUT))


def test_experts_that_cannot_be_quantised_are_named_or_refused():
    with pytest.warns(UserWarning, match=rf"{LAYER}.*\(K = 48 is not a multiple of 32\)"):
        assert not experts_in(fp4kit.quantize_model(tiny.mixture("mixtral", intermediate_size=48), "mxfp4"))
    model = tiny.mixture("mixtral")
    model.model.layers[1].mlp.experts.down_proj.data[2, 3, 4] = torch.nan
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.experts\.down_proj.* holds NaN"):
        fp4kit.quantize_model(model)
    assert not experts_in(model)
    with pytest.raises(CheckpointError, match="already quantised"):
        fp4kit.quantize_model(fp4kit.load_model(golden_folder(GPT_OSS)), "mxfp4")


def test_gpt_oss_is_written_as_it_was_released():
    fp4kit.save_model(fp4kit.load_model(golden := golden_folder(GPT_OSS)), OUT)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (OUT, golden))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert stated_in(OUT)["quantization_config"] == stated_in(golden)["quantization_config"]


@pytest.mark.parametrize("skip", [(), (LAYER,)])
def test_transformers_loads_our_gpt_oss(skip):
    original = tiny.mixture("gpt_oss")
    model = fp4kit.quantize_model(copy.deepcopy(original), "mxfp4", skip=skip)
    fp4kit.save_model(model, OUT)
    assert (LAYER in stated_in(OUT)["quantization_config"]["modules_to_not_convert"]) == bool(skip)
    theirs, report = type(model).from_pretrained(
        OUT, quantization_config=transformers.Mxfp4Config(dequantize=True), output_loading_info=True
    )
    assert not report["missing_keys"] | report["unexpected_keys"]
    assert_same_weights(dense_twin(model, original).bfloat16(), theirs.cpu())
    assert_same_weights(model, fp4kit.load_model(OUT))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_transformers_loads_our_separate_experts(kind):
    """In MXFP4. It drops the global scales of anybody's NVFP4 experts."""
    model = fp4kit.quantize_model(tiny.mixture(kind), "mxfp4")
    fp4kit.save_model(model, OUT)
    theirs = by_compressed_tensors(OUT, type(model)).get_submodule(LAYER)
    for name, stack in model.get_submodule(LAYER).named_parameters():
        assert_same(getattr(theirs, name), stack.dequantize())


@pytest.mark.parametrize("name", [QWEN, MIXTRAL])
def test_separate_experts_are_written_under_their_original_names(name):
    fp4kit.save_model(fp4kit.load_model(golden_folder(name)), OUT)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (OUT, golden_folder(name)))
    for old, new in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")) * (name == MIXTRAL):
        rename(theirs, old, new)
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        torch.testing.assert_close(tensor.float(), theirs[key].float(), rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt_oss", {"skip": "*.self_attn"}, "nvfp4 weights, which the gpt-oss dialect cannot"),
        ("gpt_oss", {}, "outside the experts, .* use compressed-tensors"),
        ("gpt_oss", {"format": "mxfp4", "rotation": 32}, "a Hadamard rotation"),
        ("gpt_oss", {"format": "mxfp4", "activations": "fp8"}, "fp8 activations"),
        ("mixtral", {"format": "mxfp4"}, "for that architecture alone, got 'mixtral'"),
    ],
)
def test_what_the_gpt_oss_dialect_refuses(kind, options, message):
    with pytest.raises(CheckpointError, match=message):
        fp4kit.save_model(fp4kit.quantize_model(tiny.mixture(kind), **options), OUT, dialect="gpt-oss")
    assert not OUT.exists()


def test_convert_takes_gpt_oss_through_the_other_dialects():
    run("convert", golden := golden_folder(GPT_OSS), CT, "--dialect", CT)
    run("convert", CT, MO, "--dialect", MO)
    assert json.loads(run("convert", MO, OUT, "--json").stdout)["dialect"] == "gpt-oss"
    assert_golden(fp4kit.load_model(CT), GPT_OSS)
    separate, stacked = fp4kit.load_tensors(CT), fp4kit.load_tensors(golden)
    assert_same(separate[f"{LAYER}.2.up_proj.weight"].codes, stacked[f"{LAYER}.gate_up_proj"].codes[2, 1::2])
    assert_same(separate[f"{LAYER}.2.gate_proj.bias"], stacked[f"{LAYER}.gate_up_proj_bias"][2, ::2])
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (OUT, golden))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(("kind", "is_stacked"), [*((kind, False) for kind in MIXTURES), ("qwen3_moe", True)])
@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.filterwarnings("ignore:fp4kit. experts quantised without")
def test_the_commands_do_as_quantize_model_does(kind, is_stacked, calibrates):
    model = tiny.mixture(kind)
    model.save_pretrained(IN, max_shard_size="60KB", save_original_format=not is_stacked)
    tiny.tokenizer().save_pretrained(IN)
    Path("text.txt").write_text(WORDS)
    flags = ("--calibration", "text.txt", "--tokens", 512, "--window", 256) * calibrates
    summary = json.loads(run("quantize", IN, OUT, "--json", *flags).stdout)
    format, dialect = ("mxfp4", "gpt-oss") if kind == "gpt_oss" else ("nvfp4", CT)
    assert (summary["formats"], summary["dialect"], summary["not_quantisable"]) == ([format], dialect, {})
    data = [tokens_of(WORDS)[:512].view(2, 256)] if calibrates else None
    assert_same_weights(fp4kit.quantize_model(model, format, calibration=data), fp4kit.load_model(OUT))
    if not calibrates:
        assert run("generate", OUT, "Hello", "--max-new-tokens", 3).exit_code == 0
        report = json.loads(
            run("eval", OUT, "--reference", IN, "--text", "text.txt", "--tokens", 64, "--json").stdout
        )
        assert 0.02 < {layer["name"]: layer["error"] for layer in report["layers"]}[LAYER] < 0.3


def test_quantize_refuses_what_the_dialect_cannot_hold():
    tiny.mixture("gpt_oss").save_pretrained(IN)
    assert "nvfp4 weights" in error_of("quantize", IN, OUT, "--format", "nvfp4", "--dialect", "gpt-oss")
    assert not OUT.exists()


def test_gpt_oss_is_saved_in_a_dialect_that_holds_it():
    fp4kit.save_model(model := fp4kit.quantize_model(tiny.mixture("gpt_oss")), OUT)
    assert stated_in(OUT)["quantization_config"]["quant_method"] == CT
    assert_same_weights(model, fp4kit.load_model(OUT))


def errors_of_experts(model, original, tokens):
    """Of the first layer's, in fp64, on what the original's get."""
    dense, seen = original.get_submodule(LAYER), []
    with dense.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        tiny.logits(original, tokens)
    biases = [getattr(dense, f"{name}_bias", None) for name in ("gate_up_proj", "down_proj")]
    outputs = []
    for module in (dense_twin(model, original).get_submodule(LAYER), dense):
        weights = [
            each.mT if dense.is_transposed else each for each in (module.gate_up_proj, module.down_proj)
        ]
        outputs.append(mixture(*seen, *weights, *biases, "gpt-oss" if dense.has_bias else "silu"))
    return relative_error(*outputs)


@pytest.mark.parametrize(
    ("kind", "format", "rotation"), [("mixtral", "nvfp4", 16), ("gpt_oss", "mxfp4", None)]
)
@pytest.mark.filterwarnings("ignore:fp4kit. experts quantised without")
def test_calibration_lowers_the_experts_error_on_other_text(device, kind, format, rotation):
    original = tiny.mixture(kind, torch.float32).to(device)
    options = {"rotation": rotation, "skip": "*.self_attn"}
    plain, calibrated = (
        fp4kit.quantize_model(copy.deepcopy(original), format, calibration=data, **options)
        for data in (None, [text(0), text(1)])
    )
    assert errors_of_experts(calibrated, original, text(2)) < 0.8 * errors_of_experts(
        plain, original, text(2)
    )


@pytest.mark.filterwarnings("ignore:fp4kit. experts quantised without")
def test_more_experts_than_torchs_grouped_gemm_takes(device, monkeypatch):
    if device.type == "cpu":
        # Only a GPU's has a limit.
        monkeypatch.setattr(stacks, "TORCH_MAX_GROUPS", 3)
        monkeypatch.setattr(
            torch.nn.functional, "grouped_mm", lambda *_, **__: pytest.fail("too many groups")
        )
    original = tiny.mixture("qwen3_moe", num_experts=stacks.TORCH_MAX_GROUPS + 1, num_hidden_layers=1)
    original.config._experts_implementation, tokens = "grouped_mm", tiny.TOKENS.to(device)
    model = fp4kit.quantize_model(copy.deepcopy(original.to(device)), calibration=[tokens])
    report = evaluate(model, original, [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}])
    assert 0.01 < {layer.name: layer.error for layer in report.layers}[LAYER] < 0.3
    assert original.get_submodule(LAYER).config is original.config
    assert original.config._experts_implementation == "grouped_mm"


def test_a_handful_of_tokens_does_no_harm():
    """With nothing to learn from them, GPTQ must not do much worse than `search`."""
    original = tiny.mixture("mixtral", torch.float32)
    with pytest.warns(UserWarning, match="no token reached it"):
        few = fp4kit.quantize_model(copy.deepcopy(original), calibration=[text(0, 1, 1)], skip="*.self_attn")
    plain = fp4kit.quantize_model(copy.deepcopy(original), skip="*.self_attn")
    tokens = torch.arange(288).view(6, 48)
    assert errors_of_experts(few, original, tokens) < 1.02 * errors_of_experts(plain, original, tokens)


def test_an_expert_that_no_token_reaches_falls_back_to_search(device):
    original = tiny.mixture("gpt_oss").to(device)
    original.model.layers[0].mlp.router.bias.data[2] = -100
    with pytest.warns(UserWarning, match=rf"{LAYER}\.2\b.*no token reached it"):
        model = fp4kit.quantize_model(copy.deepcopy(original), activations="nvfp4", calibration=[text(0)])
    module, dense = experts_in(model)[0], original.get_submodule(LAYER)
    for name in ("gate_up_proj", "down_proj"):
        searched, ours = values_of(fp4kit.quantize(getattr(dense, name).mT)), values_of(getattr(module, name))
        assert [torch.equal(*pair) for pair in zip(ours, searched, strict=True)] == [
            False,
            False,
            True,
            False,
        ]
        assert getattr(module, f"{name}_input_scale") > 0
    fp4kit.save_model(model, OUT, dialect=MO)
    assert_same(
        tiny.logits(fp4kit.load_model(OUT, device=device, activations="checkpoint")), tiny.logits(model)
    )


@pytest.mark.filterwarnings("ignore:fp4kit. experts quantised without")
def test_padding_does_not_reach_the_experts():
    original, tokens, mask = (
        tiny.mixture("qwen3_moe", torch.float32),
        text(0),
        torch.arange(48).expand(8, 48) < 30,
    )
    batches = (
        {"input_ids": tokens.where(mask, filler), "attention_mask": mask.long()} for filler in (0, 200)
    )
    assert_same_weights(
        *(fp4kit.quantize_model(copy.deepcopy(original), calibration=[each]) for each in batches)
    )
