"""What fp4kit writes is right in transformers and vLLM, or makes them raise."""

import copy
import os
import re
import warnings

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.checkpoints import readers
from tests import architectures, tiny
from tests.drafts import CT, MO
from tests.models.test_commands import run
from tests.models.test_save import assert_same_weights, stated_in, without_stop
from tests.oracles import assert_same, relative_error
from tests.tiny import transformers

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. left unq", "error:fp4kit. (do not load|vLLM)")
# One of each way in which transformers holds or renames weights.
SAMPLE = (
    *("llama", "gpt_neox", "bert", "qwen3_moe", "mixtral", "deepseek_v3", "granitemoe", "gemma4_text"),
    *("llama4_text", "nemotron_h", "olmo_hybrid", "kimi_linear", "jetmoe", "qwen3_5_moe_text", "hrm_text"),
    *("gpt2", "falcon", "ergo", "gemma3"),
)
EVERY = bool(os.environ.get("FP4KIT_EVERY_ARCHITECTURE"))


def miniature(kind):
    if kind not in architectures.KINDS or (model := architectures.miniature(kind)) is None:
        pytest.skip("this transformers has no such model, or it does not shrink")
    return model


def assert_read_right(theirs, ours):
    """By the weights, since a random router magnifies rounding in the logits. The first call expands them."""
    architectures.logits(theirs)
    for name, weight in ours.named_parameters():
        if isinstance(weight, (FP4Tensor, fp4kit.FP8Tensor)):
            owner = theirs.get_submodule(name.rpartition(".")[0])
            weight = weight.dequantize().mT if getattr(owner, "is_transposed", False) else weight.dequantize()
        torch.testing.assert_close(theirs.get_parameter(name).float(), weight.float(), rtol=2**-7, atol=0)


def from_pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("kind", architectures.KINDS if EVERY else SAMPLE)
@pytest.mark.slow
def test_transformers_is_right_or_raises(tmp_path, kind, format):
    model = fp4kit.quantize_model(miniature(kind), "mxfp4" if kind == "gpt_oss" else format)
    if not any(isinstance(weight, FP4Tensor) for weight in model.parameters()):
        pytest.skip("it has no layer to quantise")
    fp4kit.save_model(model, tmp_path)
    try:
        architectures.logits(theirs := type(model).from_pretrained(tmp_path))
    except (ValueError, AttributeError, RuntimeError):
        assert kind not in ("llama", "gpt_neox", "bert", "jetmoe", "gemma3")
        assert (kind, format) not in (("qwen3_moe", "mxfp4"), ("mixtral", "mxfp4"), ("deepseek_v3", "mxfp4"))
    else:
        assert_read_right(theirs, model)


@pytest.mark.parametrize("by_command", [False, True])
def test_nvfp4_experts_stop_transformers_with_the_cause_and_lose_nothing(tmp_path, by_command):
    model = tiny.mixture("qwen3_moe")
    model.save_pretrained(tmp_path / "in")
    fp4kit.quantize_model(model)
    if by_command:
        run("quantize", tmp_path / "in", tmp_path / "out", "--device", "cpu")
    else:
        fp4kit.save_model(model, tmp_path / "out")
    run("convert", tmp_path / "out", tmp_path / "again")
    for folder in (tmp_path / "out", tmp_path / "again"):
        with pytest.raises(
            ValueError, match=r"would drop the experts' global scales; use fp4kit\.load_model"
        ):
            from_pretrained(folder)
        assert_same_weights(model, fp4kit.load_model(folder))
        assert not stop_for_vllm(folder)
    assert (
        relative_error(tiny.logits(from_pretrained(without_stop(folder))), tiny.logits(model).double()) > 0.2
    )


def test_nvfp4_attention_with_mxfp4_experts_loads(tmp_path):
    model = fp4kit.quantize_model(fp4kit.quantize_model(tiny.mixture("qwen3_moe"), skip="*.experts"), "mxfp4")
    fp4kit.save_model(model, tmp_path)
    assert_read_right(from_pretrained(tmp_path), model)


def test_the_text_of_a_multimodal_model_finds_its_dense_layers(tmp_path):
    model = fp4kit.quantize_model(tiny.model("llava"), skip="*.down_proj")
    fp4kit.save_model(model, tmp_path)
    assert "model.layers.0.mlp.down_proj" in stated_in(tmp_path)["quantization_config"]["ignore"]


def test_modelopt_warns_where_transformers_would_not_notice(tmp_path):
    model = fp4kit.quantize_model(miniature("granitemoe"), skip="*.self_attn")
    with pytest.warns(UserWarning, match="do not load this checkpoint in transformers"):
        fp4kit.save_model(model, tmp_path / "experts", dialect=MO)
    fp4kit.save_model(fp4kit.quantize_model(model), tmp_path / "all", dialect=MO)
    with pytest.raises(RuntimeError, match="mismatched"):
        from_pretrained(tmp_path / "all")


def stop_for_vllm(folder):
    """vLLM hands `transform_config` to this class, and the groups' `weights` to the other."""
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.transform import TransformConfig

    stated = stated_in(folder)["quantization_config"]
    for group in stated["config_groups"].values():
        QuantizationArgs.model_validate(group["weights"])
    try:
        TransformConfig.model_validate(stated["transform_config"] or {"config_groups": {}})
    except ValueError as error:
        return str(error)


def unshared():
    attention = (model := tiny.model()).model.layers[1].self_attn
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(attention, name, fp4kit.nn.Linear.from_linear(getattr(attention, name)))
    return model


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: fp4kit.quantize_model(tiny.model(), rotation=32), None),
        (
            lambda: fp4kit.quantize_model(tiny.mixture("mixtral"), rotation=32),
            "the experts' Hadamard rotation; use fp4kit.load_model or --quantization fp4kit",
        ),
        (unshared, "global scales of model.layers.1.self_attn.{k_proj, q_proj, v_proj}"),
        (lambda: fp4kit.quantize_model(tiny.mixture("gpt_oss"), "mxfp4"), "pass over gpt-oss's experts"),
    ],
)
def test_vllm_is_stopped_where_it_would_be_wrong(tmp_path, model, words):
    fp4kit.save_model(model := model(), tmp_path, dialect=CT)
    assert words in stop_for_vllm(tmp_path) if words else not stop_for_vllm(tmp_path)
    assert_same_weights(model, fp4kit.load_model(tmp_path))


def test_stopping_vllm_leaves_transformers_right(tmp_path):
    fp4kit.save_model(model := unshared(), tmp_path)
    assert_read_right(from_pretrained(tmp_path), model)


def test_a_dialect_that_cannot_stop_vllm_warns(tmp_path):
    with pytest.warns(UserWarning, match="do not load this checkpoint in vLLM, which would keep only one"):
        fp4kit.save_model(unshared(), tmp_path / "first", dialect=MO)
    model = fp4kit.quantize_model(tiny.mixture("gpt_oss"), "mxfp4", skip="model.layers.0")
    with pytest.warns(UserWarning, match="in vLLM, which would take the dense experts for MXFP4"):
        fp4kit.save_model(model, tmp_path / "second")


@pytest.mark.parametrize(
    ("kind", "expert"),
    [
        ("granitemoe", "block_sparse_moe.experts.0.w1"),
        ("gemma4_text", "experts.0.gate_proj"),
        ("llama4_text", "feed_forward.experts.3.down_proj"),
    ],
)
def test_dense_stacks_are_ignored_expert_by_expert(tmp_path, kind, expert):
    fp4kit.save_model(fp4kit.quantize_model(miniature(kind), skip="*.experts"), tmp_path)
    ignore = stated_in(tmp_path)["quantization_config"]["ignore"]
    patterns = [each.removeprefix("re:") for each in ignore if each.startswith("re:")]
    assert any(re.match(each, f"model.layers.0.{expert}") for each in patterns)
    assert not any(re.match(each, "model.layers.0.self_attn.q_proj") for each in patterns)


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        ("kimi_linear", r"0\.self_attn\..*\b(q|k|v|b|f_a)_proj"),
        ("deepseek_v4", r"0\.(self_)?attn\.(wq_a|wkv|q_a_proj|kv_proj)"),
        ("olmo_hybrid", r"0\.linear_attn\.[qkvg]_proj"),
        ("deepseek_v3", r"0\.self_attn\.(q_a_proj|kv_a_proj_with_mqa)"),
    ],
)
@pytest.mark.filterwarnings("ignore:fp4kit.*has no use")
def test_what_vllm_fuses_has_one_global_scale(tmp_path, kind, members):
    (model := miniature(kind)).save_pretrained(tmp_path / "in")
    run("quantize", tmp_path / "in", tmp_path / "out", "--device", "cpu")
    for weights in (
        dict(fp4kit.quantize_model(model).named_parameters()),
        fp4kit.load_tensors(tmp_path / "out"),
    ):
        found = [each for name, each in weights.items() if re.search(rf"layers\.{members}\.weight$", name)]
        assert len(found) > 1
        assert len({each.global_scale.item() for each in found}) == 1


def linears(**sizes):
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(64, 32) for name in sizes})
    for name, size in sizes.items():
        layers[name].weight.data *= size
    return layers


@pytest.mark.parametrize(
    "names", [*readers.FUSED_SETS, ("any", "names", "at_all")], ids=lambda names: names[0]
)
def test_siblings_share_whatever_their_names(names):
    model = fp4kit.quantize_model(linears(**{name: 1 + place for place, name in enumerate(names)}))
    assert len({layer.weight.global_scale.item() for layer in model.values()}) == 1


def test_sharing_never_costs_a_small_layer_its_accuracy():
    model = fp4kit.quantize_model(copy.deepcopy(original := linears(large=1, small=1e-6)))
    assert relative_error(model.small.weight.dequantize(), original.small.weight.detach().double()) < 0.1


@pytest.mark.parametrize("size", [0.3, 1.5, 20])
def test_a_second_call_joins_the_set_that_the_first_began(size):
    model = copy.deepcopy(original := linears(q_proj=1, k_proj=1, v_proj=size))
    with pytest.warns(UserWarning, match=r"part dense .* \{k_proj, q_proj, v_proj\}"):
        fp4kit.quantize_model(model, skip="v_proj")
    before = model.q_proj.weight.dequantize()
    fp4kit.quantize_model(model)
    assert len({layer.weight.global_scale.item() for layer in model.values()}) == 1
    assert_same(model.q_proj.weight.dequantize(), before)
    assert relative_error(model.v_proj.weight.dequantize(), original.v_proj.weight.detach().double()) < 0.1


def test_the_command_names_a_set_that_is_part_dense_once(tmp_path):
    warnings.simplefilter("always")
    tiny.model().save_pretrained(tmp_path / "in")
    notes = run("quantize", tmp_path / "in", tmp_path / "out", "--skip", "*.v_proj").stderr
    assert notes.count("model.layers.0.self_attn.{k_proj, q_proj, v_proj}") == 1


@pytest.mark.parametrize("kind", ["qwen3_vl", "modernbert-decoder", "ctrl"])
def test_a_rotated_model_opens_whatever_its_embeddings_and_head_are_called(tmp_path, kind):
    fp4kit.save_model(model := fp4kit.quantize_model(miniature(kind), rotation=16), tmp_path)
    assert_same_weights(model, fp4kit.load_model(tmp_path))
