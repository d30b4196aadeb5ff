"""Miniatures of real releases. Their configs and tensor names are the published ones, with smaller sizes."""

import json
import re

import pytest
import torch

import fp4kit
from fp4kit import FP4Config
from tests import architectures, tiny
from tests.drafts import MO, Draft, Q, amds_gpt_oss, nvidias_llama_4
from tests.models.test_architectures import packed
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_native import from_pretrained, may_register, registered  # noqa: F401
from tests.models.test_readers import miniature
from tests.models.test_save import assert_same_weights, stated_in
from tests.oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings(
    "error:fp4kit. (expanded|.* has no use)",
    "ignore:fp4kit. (left|FP8|expanded.*wo_a.weight .DeepseekV4GroupedLinear)",
)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def layers_like(draft, pattern):
    return [
        name.removesuffix(".weight")
        for name in list(draft.values)
        if re.search(rf"({pattern})\.weight$", name)
    ]


def assert_opens(draft, reference, experts):
    """By `load_model` and by its path, and again once it has been saved."""
    draft.write(IN, 2)
    fp4kit.load_model(IN, dtype=torch.float32).save_pretrained(OUT)
    for model in (
        load(folder, dtype=torch.float32)
        for load, folder in ((fp4kit.load_model, IN), (from_pretrained, IN), (fp4kit.load_model, OUT))
    ):
        assert sum(isinstance(each, fp4kit.nn.Experts) for each in model.modules()) == experts
        assert relative_error(architectures.logits(model), architectures.logits(reference)) < 1e-4


@pytest.mark.parametrize("label", [None, "FP8", "W8A16_FP8", "FP8_BLOCK_SCALES"])
def test_nvidias_nemotron_3(registered, label):  # noqa: F811
    """Nano states plain NVFP4, in hf_quant_config.json alone. Its larger kin mix in FP8."""
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "n_groups": 1}
    sizes |= {
        "moe_shared_expert_intermediate_size": 96,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
    }
    sizes |= {
        "mlp_hidden_act": "relu2",
        "routed_scaling_factor": 2.5,
        "chunk_size": 16,
        "num_hidden_layers": 4,
    }
    draft = Draft.dense(tiny.model("nemotron_h", hybrid_override_pattern="ME*E", **sizes), MO)
    for key in ("layers_block_type", "time_step_limit"):
        draft.config.pop(key, None)
    draft.config |= {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4}
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in draft.tensors
    layers = {}
    for layer in layers_like(draft, "(up|down|in|out)_proj"):
        if label and layer.endswith(("in_proj", "out_proj")):
            is_blocked = "BLOCK" in label
            grid = [-(-side // 128) for side in draft.values[f"{layer}.weight"].shape]
            draft.make_fp8(layer, *(((128, 128), grid) if is_blocked else ((0, 0), ())))
            layers[layer] = {"quant_algo": label}
        else:
            draft.make_fp4(layer, w4a4=True)
            layers[layer] = {"quant_algo": "NVFP4", "group_size": 16}
    body = (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        if label
        else {"quant_algo": "NVFP4", "group_size": 16}
    )
    body |= {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "backbone.layers.0.mixer.conv1d"]}
    draft.files["hf_quant_config.json"] = {
        "producer": {"name": "modelopt", "version": "0.29.0"},
        "quantization": body,
    }
    draft.tensors |= {f"backbone.layers.2.mixer.{each}_proj.{each}_scale": torch.tensor(1.0) for each in "kv"}
    assert_opens(draft, draft.reference(), 2)


def as_deepseek_stores_it(draft, layer, is_fp4=False):
    """With E8M0 block scales that are called `scale`, and FP4 codes as signed bytes."""
    if is_fp4:
        draft.make_fp4(layer, "mxfp4")
        draft.tensors[f"{layer}.weight"] = draft.tensors[f"{layer}.weight"].view(torch.int8)
        scales = draft.tensors.pop(f"{layer}.weight_scale").view(torch.float8_e8m0fnu)
    else:
        draft.make_fp8(layer, (128, 128), [-(-side // 128) for side in draft.values[f"{layer}.weight"].shape])
        scales = draft.tensors.pop(f"{layer}.weight_scale").to(torch.float8_e8m0fnu)
    draft.tensors[f"{layer}.scale"] = scales


@pytest.mark.parametrize("is_nvidias", [False, True])
def test_deepseek_v4(registered, is_nvidias):  # noqa: F811
    draft = Draft.dense(miniature("deepseek_v4"), MO)
    for layer in layers_like(draft, r"attn\.w(q_a|q_b|kv|o_a|o_b)|shared_experts\.w\d"):
        as_deepseek_stores_it(draft, layer)
    experts = layers_like(draft, r"\.experts\.\d+\.w\d")
    for layer in experts:
        draft.make_fp4(layer, w4a4=True) if is_nvidias else as_deepseek_stores_it(draft, layer, True)
    reference = draft.reference()
    for name in ("w1", "w2", "w3"):
        draft.values[f"mtp.0.ffn.experts.0.{name}.weight"] = torch.empty(64, 64)
        as_deepseek_stores_it(draft, f"mtp.0.ffn.experts.0.{name}", True)
    stated = {**FP8, "scale_fmt": "ue8m0"}
    if is_nvidias:
        layers = {layer.rsplit(".", 2)[0]: {"group_size": 16, "quant_algo": "NVFP4"} for layer in experts}
        stated |= {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
        stated |= {
            "quantized_layers": layers,
            "kv_cache_quant_algo": None,
            "ignore": ["*.attn.*", "head", "mtp.*"],
        }
    draft.config |= {"quantization_config": stated, "expert_dtype": "fp4", "num_nextn_predict_layers": 1}
    assert_opens(draft, reference, 4)
    key = "mtp.0.ffn.experts.0.w2.weight"
    assert_same(fp4kit.load_tensors(OUT)[key].dequantize(torch.float32), draft.values[key])


def test_amds_gpt_oss(registered):  # noqa: F811
    draft = amds_gpt_oss()
    with pytest.warns(UserWarning, match="activations become 16-bit"):
        assert_opens(draft, draft.reference(), 2)
    assert stated_in(OUT)["quantization_config"]["quant_method"] == "mxfp4"


def test_nvidias_llama_4(registered):  # noqa: F811
    draft = nvidias_llama_4(miniature("llama4_text"))
    assert_opens(draft, draft.reference(), 4)


def test_an_fp8_source_is_quantised(registered, device):  # noqa: F811
    draft = Draft.dense(miniature("deepseek_v3"), MO)
    for layer in layers_like(draft, "_proj|_mqa"):
        grid = [-(-side // 128) for side in draft.values[f"{layer}.weight"].shape]
        draft.make_fp8(layer, (128, 128), grid, "weight_scale_inv")
    reference = draft.reference()
    reference.save_pretrained("dense")
    draft.config["quantization_config"] = FP8
    # All on one device, since the search for a scale may break a tie differently on another.
    expected = fp4kit.quantize_model(from_pretrained("dense", dtype=torch.bfloat16, device_map=device))
    result = run("quantize", draft.write(IN, 3), OUT, "--device", device, "--json")
    assert "FP8" not in result.stderr
    assert json.loads(result.stdout)["formats"] == ["nvfp4"]
    assert_same_weights(expected, fp4kit.load_model(OUT))
    assert_same_weights(expected, from_pretrained(IN, quantization_config=FP4Config(), device_map=device))


def with_a_quantised_draft(draft, layer):
    draft.values[f"{layer}.weight"] = torch.empty(64, 64)
    draft.make_fp4(layer)


def with_an_unknown_draft(draft, layer):
    draft.tensors |= {
        f"{layer}.qweight": torch.ones(8, 64, dtype=torch.int32),
        f"{layer}.qzeros": torch.ones(8),
    }


@pytest.mark.parametrize("change", [with_a_quantised_draft, with_an_unknown_draft])
@pytest.mark.parametrize(
    "layer", ["mtp.fc", "model.layers.2.self_attn.q_proj", "model.mtp_layers.0.mlp.experts.0.up_proj"]
)
def test_draft_layers_never_block_a_load(layer, change):
    draft = Draft.of(MO)
    reference = draft.reference()
    draft.config["num_nextn_predict_layers"] = 1
    change(draft, layer)
    model = fp4kit.load_model(draft.write(IN), dtype=torch.float32)
    assert Q + ".weight" in packed(model)
    assert relative_error(tiny.logits(model), tiny.logits(reference).double()) < 1e-5
    model.save_pretrained(OUT, dialect=MO)
    assert fp4kit.load_tensors(OUT).keys() == fp4kit.load_tensors(IN).keys()
