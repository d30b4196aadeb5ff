"""`dequantize_model`, and the errors that lead to it."""

import io
import weakref

import pytest
import torch

import fp4kit
from fp4kit.nn.rotated import RotatedLinear
from tests import releases, tiny
from tests.drafts import Draft
from tests.models.test_adapters import pair
from tests.oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rotation": 32, "activations": "nvfp4", "calibration": [tiny.TOKENS]}),
        ("gemma3_text", {"embeddings": "fp8"}),
        ("gpt2", {}),
        ("gpt_oss", {"format": "mxfp4"}),
        ("llama4_text", {}),
        ("mixtral", {"calibration": [tiny.TOKENS], "bits": 6}),
    ],
    ids=str,
)
def test_the_result_is_an_ordinary_model(device, kind, options):
    model, dense = pair(kind, options, device, torch.bfloat16)
    assert fp4kit.dequantize_model(model) is model
    assert repr(model) == repr(dense)
    assert list(map(type, model.modules())) == list(map(type, dense.modules()))
    assert list(model.state_dict()) == list(dense.state_dict())
    assert all(each.requires_grad and each.is_contiguous() for each in model.parameters())
    assert_same(tiny.logits(model), tiny.logits(dense))
    torch.save(model, file := io.BytesIO())
    assert b"fp4kit" not in file.getvalue()


def test_a_loaded_model_frees_its_packed_weights_and_saves_for_transformers(device, tmp_path):
    draft = Draft.of()
    model = fp4kit.load_model(draft.write(tmp_path / "packed"), device=device, dtype="float32")
    model.generate(tiny.TOKENS.to(device), max_new_tokens=2)
    codes = weakref.ref(model.model.layers[0].mlp.down_proj.weight._codes)
    fp4kit.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert codes() is None
    again = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert relative_error(tiny.logits(again), tiny.logits(draft.reference()).double()) < 1e-5


def test_ties_and_a_frozen_model():
    model = fp4kit.quantize_model(tiny.model(tie_word_embeddings=True), embeddings="nvfp4")
    fp4kit.dequantize_model(model.requires_grad_(False))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(each.requires_grad for each in model.parameters())


def test_rotations_around_a_layer_are_folded_in():
    layer = fp4kit.nn.Linear(256, 64)
    RotatedLinear._adopt(layer, layer.weight, None)
    layer.input_rotation, layer.output_rotation = 256, 32
    expected = layer(x := torch.randn(5, 256))
    assert type(fp4kit.dequantize_model(layer)) is torch.nn.Linear
    assert relative_error(layer(x), expected.double()) < 1e-6


def test_refusals():
    with pytest.raises(TypeError, match="got FP4Tensor"):
        fp4kit.dequantize_model(fp4kit.quantize(torch.randn(4, 32)))
    model = pytest.importorskip("accelerate").cpu_offload(fp4kit.quantize_model(tiny.model()), "cpu")
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn\.q_proj is offloaded"):
        fp4kit.dequantize_model(model)


def test_a_missing_operation_names_the_weight_and_remedies_that_work():
    def made(**options):
        model = fp4kit.quantize_model(tiny.model(), **options)
        model.model.layers[1].mlp.register_forward_hook(
            lambda mlp, _, y: y * mlp.down_proj.weight.abs().mean()
        )
        return model

    with pytest.raises(
        NotImplementedError,
        match=r"abs.* model\.layers\.1\.mlp\.down_proj\.weight\. .*`skip`.*dequantize_model",
    ):
        tiny.logits(made())
    for model in (made(skip=["model.layers.1.mlp.down_proj"]), fp4kit.dequantize_model(made())):
        assert tiny.logits(model).isfinite().all()


def test_the_first_releases_layers():
    objects = torch.load(releases.FOLDER / "0.1.0" / "objects.pt", weights_only=False)
    objects["linear"].activations = objects["linear"].input_scale = None
    for layer, inputs in ((objects["linear"], ()), (objects["experts"], releases.ROUTING)):
        expected = layer(releases.X, *inputs).double()
        assert relative_error(fp4kit.dequantize_model(layer)(releases.X, *inputs), expected) < 1e-5
