"""`quantize_model`."""

import copy

import pytest
import torch
from torch import nn

import fp4kit
from fp4kit import CheckpointError
from tests import tiny
from tests.drafts import DOWN, Q
from tests.graphs import compiled
from tests.oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("error:fp4kit. (left|skip|the model)")


def quantised(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, fp4kit.nn.Linear)}


def expanded(model, original):
    """The original in fp32, with the values that `model` holds."""
    twin = copy.deepcopy(original).float().cpu()
    for name, layer in quantised(model).items():
        twin.get_submodule(name).weight.data = layer.weight.dequantize(torch.float32).cpu()
    return twin


@pytest.mark.parametrize("rotation", [None, 32])
def test_a_model_runs_and_generates(device, format, rotation):
    original = tiny.model(attention_bias=True)
    model = copy.deepcopy(original).to(device)
    assert fp4kit.quantize_model(model, format, rotation=rotation) is model
    assert len(quantised(model)) == 14
    assert type(model.lm_head) is nn.Linear
    for name, layer in quantised(model).items():
        weight = original.get_submodule(name).weight.detach().double()
        assert relative_error(layer.weight.dequantize().cpu(), weight) < 0.13

    reference = expanded(model, original)
    assert relative_error(tiny.logits(model), tiny.logits(reference).double()) < 0.02
    options = {"max_new_tokens": 5, "do_sample": False}
    assert model.generate(tiny.TOKENS.to(device), **options).shape == (2, 17)
    on_cpu = copy.deepcopy(model).to("cpu", torch.float32)
    assert_same(on_cpu.generate(tiny.TOKENS, **options), reference.generate(tiny.TOKENS, **options))


@pytest.mark.parametrize("rotation", [None, 16])
def test_fused_siblings_are_quantised_as_one_matrix(device, rotation):
    original = tiny.model().to(device)
    model = fp4kit.quantize_model(copy.deepcopy(original), rotation=rotation)
    for parent, names in (("self_attn", ("q", "k", "v")), ("mlp", ("gate", "up")), ("self_attn", ("o",))):
        names = [f"model.layers.1.{parent}.{name}_proj.weight" for name in names]
        joined = fp4kit.quantize(
            torch.cat([original.get_parameter(name) for name in names]), rotation=rotation
        )
        weights = [model.get_parameter(name) for name in names]
        assert all(weight.global_scale == joined.global_scale for weight in weights)
        assert_same(torch.cat([weight.dequantize() for weight in weights]), joined.dequantize())


def test_tied_weights_stay_tied():
    model = fp4kit.quantize_model(tiny.model(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight

    names = ("q_proj", "k_proj", "twin", "decoder", "kept", "skipped")
    model = nn.ModuleDict({"embed": nn.Embedding(32, 32), **{name: nn.Linear(32, 32) for name in names}})
    model.twin.weight, model.decoder.weight = model.k_proj.weight, model.embed.weight
    model.skipped.weight, model["again"] = model.kept.weight, model.q_proj
    with pytest.warns(UserWarning, match=r"decoder \(tied to embed.weight.*kept \(tied to skipped.weight"):
        fp4kit.quantize_model(model, skip="skipped")
    for each in (model, copy.deepcopy(model).half()):
        assert quantised(each).keys() == {"q_proj", "k_proj", "twin"}
        assert each.twin.weight is each.k_proj.weight
        assert each.decoder.weight is each.embed.weight
        assert each.again is each.q_proj
        assert each.twin.weight.global_scale == each.q_proj.weight.global_scale


def test_layers_that_cannot_be_quantised_are_reported():
    model = nn.ModuleDict(
        {
            "fine": nn.Linear(64, 8),
            "odd": nn.Linear(48, 8),
            "wide": nn.Linear(64, 8).double(),
            "attention": nn.MultiheadAttention(64, 2),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
        }
    )
    with pytest.warns(UserWarning, match="left unquantised") as caught:
        fp4kit.quantize_model(model, rotation=32)
    assert quantised(model).keys() == {"fine"}
    assert caught[0].filename == __file__
    for words in (
        "odd (K = 48 is not a multiple of 32)",
        "wide (",
        "attention.out_proj (",
        "normed (",
    ):
        assert words in str(caught[0].message)


def test_routers_and_heads_are_spared():
    def block(*names):
        return nn.ModuleDict({name: nn.Linear(32, 32) for name in names})

    model = nn.ModuleDict({"moe": block("gate", "router", "shared_expert_gate"), "mlp": block("gate", "up")})
    assert quantised(fp4kit.quantize_model(model)).keys() == {"mlp.gate", "mlp.up"}
    classifier = tiny.transformers.LlamaForSequenceClassification(tiny.model().config)
    assert type(fp4kit.quantize_model(classifier).score) is nn.Linear


def test_skipping_and_a_second_pass():
    model = fp4kit.quantize_model(tiny.model(), skip=iter(["*.down_proj", "model.layers.1"]))
    assert len(quantised(model)) == 6
    with pytest.warns(UserWarning, match="'down_proj' matches no module"):
        fp4kit.quantize_model(model, "mxfp4", skip=["down_proj"])
    assert [model.get_submodule(name).weight.format for name in (Q, DOWN)] == ["nvfp4", "mxfp4"]
    with pytest.raises(CheckpointError, match="already quantised"):
        fp4kit.quantize_model(model)


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "-inf")])
def test_a_weight_that_is_not_finite_changes_nothing(device, value, word):
    model = tiny.model().to(device)
    model.model.layers[1].mlp.down_proj.weight.data[3, 4] = value
    with pytest.raises(CheckpointError, match=f"model.layers.1.mlp.down_proj.weight holds {word}"):
        fp4kit.quantize_model(model)
    assert not quantised(model)


@pytest.mark.parametrize(
    "options", [{"format": "int4"}, {"scale_rule": "even"}, {"rotation": 8}, {"activations": "a"}]
)
def test_bad_options_change_nothing(options):
    model = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises(ValueError, match=repr(*options.values())):
        fp4kit.quantize_model(model, **options)
    assert not quantised(model)


def test_hooks_and_references_survive():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, calls, x = nn.Linear(32, 8), [], torch.randn(3, 32)
    layer.register_forward_hook(lambda *_: calls.append(1))
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    assert fp4kit.quantize_model(layer, activations="fp8") is layer
    assert_same(layer(x), fp4kit.linear(x, layer.weight, layer.bias, activations="fp8"))
    assert calls == [1]


def test_torchs_own_transformer_layer():
    original, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with pytest.warns(UserWarning, match="out_proj"):
        model = fp4kit.quantize_model(copy.deepcopy(original))
    with torch.no_grad():
        assert relative_error(model(x), expanded(model, original)(x).double()) < 1e-5


def test_a_state_dict_fills_an_empty_model(device):
    model = fp4kit.quantize_model(tiny.model().to(device))
    other = fp4kit.quantize_model(tiny.model().to(device))
    other.load_state_dict(model.state_dict())
    assert_same(tiny.logits(other), tiny.logits(model))

    def network():
        return fp4kit.quantize_model(nn.ModuleDict({name: nn.Linear(32, 8) for name in ("q_proj", "k_proj")}))

    with torch.device("meta"):
        empty = network()
    empty.load_state_dict((full := network()).state_dict(), assign=True)
    assert_same(empty.k_proj.weight.dequantize(), full.k_proj.weight.dequantize())


@pytest.mark.usefixtures("clean_memory")
def test_a_model_compiles_whole(device):
    model = fp4kit.quantize_model(tiny.model(num_hidden_layers=1).to(device))
    assert relative_error(tiny.logits(compiled(model, device)), tiny.logits(model).double()) < 0.02


@pytest.mark.usefixtures("clean_memory")
def test_a_static_cache_generates_the_same(device):
    """On a GPU, transformers then compiles the model and replays it as a CUDA graph."""
    model = fp4kit.quantize_model(tiny.model(num_hidden_layers=1).to(device))
    options = {
        "max_new_tokens": 5,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [len(tokens)]
    static, dynamic = (
        torch.stack(model.generate(tiny.TOKENS.to(device), **options, cache_implementation=kind).logits)
        for kind in ("static", "dynamic")
    )
    assert relative_error(static, dynamic.double()) < 0.02
