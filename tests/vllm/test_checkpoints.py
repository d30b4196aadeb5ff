"""vLLM's engine serves each dialect as `load_model` runs it, or refuses by name."""

import importlib.metadata
import json

import pytest
import torch
from packaging.version import Version

import fp4kit
from tests import tiny
from tests.architectures import miniature
from tests.conftest import HAS_GPU
from tests.drafts import (
    CT,
    DOWN,
    MO,
    NAMES,
    QUARK,
    Draft,
    K,
    amds_gpt_oss,
    golden_folder,
    hadamard,
    nvidias_llama_4,
)
from tests.vllm.answers import DTYPE, PROMPTS, SIXTEEN_BITS, assert_answers, assert_refuses, assert_serves

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
IS_OLD = Version(importlib.metadata.version("vllm")) < Version("0.36")
GOLDEN = [
    "ct_nvfp4_w4a4",
    "ct_mxfp4_w4a16_hadamard",
    "modelopt_nvfp4_w4a4",
    "modelopt_mxfp4_mlp",
    "quark_mxfp4_w4a16",
    "quark_nvfp4_w4a4",
    pytest.param(
        "gpt_oss_mxfp4", marks=pytest.mark.skipif(HAS_GPU, reason="its heads are too small for a GPU")
    ),
    "moe_qwen3_ct_nvfp4",
    pytest.param("moe_mixtral_ct_mxfp4", marks=pytest.mark.skipif(IS_OLD, reason="vLLM lacks its spelling")),
]
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def mixture_draft(dialect=CT, format="nvfp4", **options):
    draft = Draft.of(dialect, format, tiny.mixture("qwen3_moe"), **options)
    routers = [f"model.layers.{number}.mlp.gate" for number in range(2)]
    draft.quant_config["exclude" if dialect == QUARK else "ignore"] += routers
    return draft


@pytest.mark.parametrize("name", GOLDEN)
def test_what_other_libraries_wrote(engine, name):
    [rank] = assert_serves(engine, golden_folder(name)).ranks
    assert rank["activations"] == ["auto" if "w4a4" in name else "None"]


@pytest.mark.parametrize(
    ("dialect", "format"), [(CT, "nvfp4"), (MO, "nvfp4"), (MO, "mxfp4"), (QUARK, "nvfp4")]
)
def test_each_matrix_of_a_fused_layer_or_an_expert_keeps_its_global_scale(engine, tmp_path, dialect, format):
    draft = mixture_draft(dialect, format, w4a4=True)
    [rank] = assert_serves(engine, draft.write(tmp_path, 2), draft.reference(), **SIXTEEN_BITS).ranks
    assert rank["activations"] == ["None"]


def test_modelopts_mixture_with_its_layers_in_a_file_of_their_own(engine, tmp_path):
    draft, layers = Draft.of(MO), {}
    for name in [name.removesuffix(".weight") for name in draft.values if name.endswith("proj.weight")]:
        if name == DOWN:
            draft.make_dense(name)
        else:
            draft.make_fp4(name, format := "mxfp4" if "attn" in name else "nvfp4")
            layers[name] = {"quant_algo": "W4A16_MXFP4" if format == "mxfp4" else "NVFP4"}
    draft.config["quantization_config"] = {"quant_method": MO}
    body = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    draft.files["hf_quant_config.json"] = {"producer": {"name": MO}, "quantization": body}
    [rank] = assert_serves(engine, draft.write(tmp_path), draft.reference()).ranks
    assert rank["activations"] == ["None", "auto"]


@pytest.mark.skipif(not HAS_GPU, reason="vLLM has FP8 kernels only for GPUs")
def test_fp8_layers_and_the_kv_cache_stay_with_vllm(engine, tmp_path):
    draft = Draft.of()
    draft.make_fp8(DOWN, (1, 0), (64, 1))
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights, inputs = {**fp8, "strategy": "channel"}, {**fp8, "strategy": "token", "dynamic": True}
    group = {"format": "float-quantized", "targets": [DOWN], "weights": weights, "input_activations": inputs}
    draft.quant_config["config_groups"]["fp8"] = group
    draft.quant_config.update(format="mixed-precision", kv_cache_scheme={**fp8, "strategy": "tensor"})
    for number, side in ((number, side) for number in range(2) for side in "kv"):
        draft.tensors[f"model.layers.{number}.self_attn.{side}_scale"] = torch.tensor([0.02])
    run = engine("run", draft.write(tmp_path), PROMPTS, dtype="bfloat16", kv_cache_dtype="fp8")
    assert_answers(run, draft.reference(), "bfloat16")
    methods = run.ranks[0]["methods"]
    counts = [methods[name] for name in ("CompressedTensorsLinearMethod", "CompressedTensorsKVCacheMethod")]
    assert (counts, methods["Fp4kitLinearMethod"]) == ([1, 2], 7)


@pytest.mark.parametrize(
    ("dialect", "embeddings", "is_tied"),
    [(CT, "fp8", True), (CT, "nvfp4", False), (MO, "fp8", True), (MO, "mxfp4", True)],
)
def test_a_packed_embedding_is_dequantised(engine, tmp_path, dialect, embeddings, is_tied):
    model = fp4kit.quantize_model(tiny.model(tie_word_embeddings=is_tied), embeddings=embeddings)
    fp4kit.save_model(model, tmp_path, dialect=dialect)
    assert_answers(engine("run", tmp_path, PROMPTS, dtype=DTYPE), model.float())


def test_modelopts_fp8_experts_with_row_scales_are_refused(engine, tmp_path):
    options = {"calibration": [tiny.TOKENS], "bits": 7, "skip": ["*.self_attn"]}
    with pytest.warns(UserWarning, match="take FP8 experts with row scales for dense ones"):
        fp4kit.save_model(fp4kit.quantize_model(tiny.mixture("qwen3_moe"), **options), tmp_path, dialect=MO)
    assert_refuses(engine, tmp_path, "has no FP8_PER_CHANNEL_PER_TOKEN experts")


@pytest.mark.parametrize("name", [DOWN, "lm_head"])
def test_a_linear_whose_algorithm_vllm_lacks_is_refused(engine, tmp_path, name):
    draft = Draft.of(MO)
    layers = {name.removesuffix(".weight"): "NVFP4" for name in draft.values if name.endswith("proj.weight")}
    listed = {each: {"quant_algo": algorithm} for each, algorithm in (layers | {name: "FP6"}).items()}
    body = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    draft.config["quantization_config"] = {"quant_method": MO, **body}
    assert_refuses(engine, draft.write(tmp_path), f"{name} for dense, as it has no FP6 Linears")


@pytest.mark.parametrize(("dialect", "kind"), [(CT, "llama"), (MO, "llama"), (CT, "qwen3_moe")])
def test_a_budgets_fp8_layers(engine, tmp_path, dialect, kind):
    if kind != "llama" and not HAS_GPU:
        pytest.skip("vLLM has no kernel for FP8 experts on this CPU")
    model = fp4kit.quantize_model(tiny.mixture(kind), calibration=[tiny.TOKENS], bits=7.5)
    fp4kit.save_model(model, tmp_path, dialect=dialect)
    if dialect == MO and IS_OLD:
        assert_refuses(engine, tmp_path, "has no FP8_PER_CHANNEL_PER_TOKEN Linears")
    else:
        assert_answers(engine("run", tmp_path, PROMPTS, dtype="bfloat16"), model.float(), "bfloat16")


def test_amds_gpt_oss(engine, tmp_path):
    draft = amds_gpt_oss()
    draft.quant_config["exclude"] += ["re:.*attn.*", "re:.*router"]
    assert_serves(engine, draft.write(tmp_path), draft.reference(), **SIXTEEN_BITS)


def test_nvidias_llama_4(engine, tmp_path):
    """Its router weights each expert's input."""
    text = {**miniature("llama4_text").config.to_dict(), "num_experts_per_tok": 1}
    vision = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
    config = tiny.transformers.Llama4Config(text_config=text, vision_config=vision)
    model = tiny.transformers.Llama4ForConditionalGeneration(config)
    for matrix in (each.data for each in model.parameters() if each.dim() > 1):
        matrix.normal_(std=0.06)
    draft = nvidias_llama_4(model.bfloat16())
    draft.quant_config["ignore"] += ["*vision*", "*projector*", "*self_attn*", "*router", "*shared_expert*"]
    assert_serves(engine, draft.write(tmp_path), draft.reference(), language_model_only=True, **SIXTEEN_BITS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("phi3", {"skip": ()}),
        ("gpt2", {"format": "mxfp4", "rotation": 16}),
        ("qwen2_moe", {"rotation": 32}),
        pytest.param(
            "gemma4_text", {}, marks=pytest.mark.skipif(IS_OLD, reason="vLLM cannot read its config")
        ),
    ],
    ids=[
        "fused on disk, with an FP4 head",
        "Conv1D",
        "rotated and shared experts",
        "GELU experts",
    ],
)
def test_what_fp4kit_wrote(engine, tmp_path, kind, options):
    model = fp4kit.quantize_model(miniature(kind), **options)
    fp4kit.save_model(model, tmp_path)
    assert_serves(engine, tmp_path)


@pytest.mark.skipif(IS_OLD and not HAS_GPU, reason="vLLM refuses them on a CPU")
def test_experts_with_no_gate(engine, tmp_path):
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 96}
    model = tiny.model("nemotron_h", hybrid_override_pattern="*E", num_experts_per_tok=2, **sizes)
    fp4kit.save_model(fp4kit.quantize_model(model), tmp_path, dialect=MO)
    assert_serves(engine, tmp_path)


@pytest.mark.skipif(HAS_GPU or IS_OLD, reason="the other tests' attention backend has no latent attention")
def test_deepseeks_latent_attention(engine, tmp_path):
    """vLLM fuses two projections there, and recovers a third's weight by multiplying an identity."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes |= {"head_dim": 64, "q_lora_rank": 64, "num_key_value_heads": 2, "first_k_dense_replace": 1}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
    model = tiny.model(
        "deepseek_v3", **sizes, **experts, topk_group=1, topk_method="noaux_tc", scoring_func="sigmoid"
    )
    draft = Draft.of(MO, model=model)
    draft.make_fp4("model.layers.0.self_attn.kv_a_proj_with_mqa")
    draft.make_fp4("model.layers.1.self_attn.kv_a_proj_with_mqa")
    assert_serves(engine, draft.write(tmp_path), draft.reference())


def test_rotations_that_no_kernel_fuses(engine, tmp_path):
    draft = Draft.of(model=tiny.model(attention_bias=True))
    draft.make_dense(DOWN)
    draft.quant_config["ignore"].append(DOWN)
    groups = {
        "v": hadamard(8),
        "u": hadamard(None, ("weight_output", "output"), targets=["re:.*attn"]),
        "r3": hadamard(locations=["q_attn", "k_cache"], targets=["LlamaAttention"]),
    }
    draft.quant_config["transform_config"] = {"config_groups": groups}
    draft.tensors["model.layers.0.self_attn.r3_q_attn.weight"] = fp4kit.reference.rotate(
        torch.eye(32), 32
    ).sign()
    assert_serves(engine, draft.write(tmp_path))


# --- Refusals


def with_tensor(name, tensor):
    def change(draft):
        draft.tensors[name] = tensor(draft.tensors.get(name))

    return change


def with_rotation(group):
    return lambda draft: draft.quant_config.update(transform_config={"config_groups": {"v": group}})


@pytest.mark.parametrize(
    ("dialect", "change", "message"),
    [
        (
            CT,
            lambda draft: draft.tensors.pop(f"{K}.weight_packed"),
            "0.self_attn.qkv_proj.weight_packed is missing",
        ),
        (
            CT,
            lambda draft: draft.tensors.pop(f"{K}.{NAMES[CT][1]}"),
            "qkv_proj.weight_global_scale is missing",
        ),
        (
            MO,
            lambda draft: draft.tensors.pop(f"{EXPERT}.weight_scale"),
            "1.mlp.experts.w13_weight_scale is missing",
        ),
        (MO, with_tensor(f"{K}.weight", lambda codes: codes.float()), "qkv_proj.weight must be torch.uint8"),
        (
            MO,
            with_tensor(f"{K}.weight_scale", lambda scales: scales[:, :2]),
            r"weight_scale does not fit nvfp4",
        ),
        (
            MO,
            with_tensor(f"{K}.pre_quant_scale", lambda _: torch.ones(64)),
            "pre_quant_scale would change the",
        ),
        (
            CT,
            with_rotation(hadamard(8, targets=["re:.*experts"])),
            "the rotations of model.layers.0.mlp.experts",
        ),
        (CT, with_rotation(hadamard(targets=["decoder.0.query"])), "matches no layer under vLLM's names"),
        (CT, with_rotation(hadamard(type="random-hadamard")), 'type must be "hadamard"'),
        (QUARK, lambda draft: draft.quant_config.update(algo_config=[{"r4": True}]), "r4 must be off"),
        (
            MO,
            lambda draft: draft.quant_config.update(quant_algo="FP8"),
            "quant_algo must be MIXED_PRECISION or",
        ),
        (
            MO,
            lambda draft: draft.quant_config.update(quant_method="awq"),
            'quant_method must be .*, got "awq"',
        ),
        (
            MO,
            lambda draft: draft.config.pop("quantization_config"),
            "this model is not quantised; make one with",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_served_is_refused(engine, tmp_path, dialect, change, message):
    change(draft := mixture_draft(dialect))
    assert_refuses(engine, draft.write(tmp_path), message)


def test_gpt_oss_in_a_dialect_that_vllm_cannot_load(engine, tmp_path):
    fp4kit.save_model(fp4kit.quantize_model(tiny.mixture("gpt_oss")), tmp_path)
    assert_refuses(engine, tmp_path, "gpt-oss in the compressed-tensors dialect; vLLM loads only MXFP4")


def test_a_rotated_router_that_vllm_builds_without_asking(engine, tmp_path):
    fp4kit.save_model(fp4kit.quantize_model(tiny.mixture("mixtral"), rotation=32), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["transform_config"] = {"config_groups": {"v": hadamard()}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refuses(engine, tmp_path, r"a rotation of model.layers.0.\w+.gate, which vLLM runs itself")
