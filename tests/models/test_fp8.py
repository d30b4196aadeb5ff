"""FP8 layers and packed embeddings in whole models: loaded, run, saved and converted."""

import copy
import io
import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import fp4kit
from fp4kit import FP4Tensor, FP8Tensor
from fp4kit.models.structure import size_of
from tests import architectures, tiny
from tests.drafts import CT, MO, Draft
from tests.models import generation
from tests.models.test_commands import IN, OUT, error_of, in_a_scratch_folder, run, source  # noqa: F401
from tests.models.test_readers import EVERY, SAMPLE, assert_read_right, miniature
from tests.models.test_save import assert_same_weights
from tests.oracles import relative_error
from tests.tiny import transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore:fp4kit. (left unq|.*without calibration)", "ignore::fp4kit.SlowPathWarning"
)
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
SIZES = {"hidden_size": 128, "intermediate_size": 288, "head_dim": 128, "moe_intermediate_size": 160}
BLOCKS = {"tensor": (0, 0), "channel": (1, 0), "block": (128, 128), "group": (1, 32)}


def formats_of(model):
    return {name: each.format for name, each in model.named_parameters() if hasattr(each, "format")}


def vendors(strategy, kind="llama", in_fp4="o_proj"):
    """FP8 with these scales, beside NVFP4. A scale for the tensor comes with a static input scale."""
    draft, (rows, columns) = Draft.of(model=tiny.mixture(kind, **SIZES)), BLOCKS[strategy]
    layers = [
        name[:-7] for name in draft.values if name.endswith("proj.weight") and not (in_fp4 and in_fp4 in name)
    ]
    for layer in layers:
        n, k = draft.values[f"{layer}.weight"].shape
        draft.make_fp8(layer, (rows, columns), (-(-n // rows), -(-k // (columns or k))) if rows else (1,))
        if strategy == "tensor":
            draft.tensors[f"{layer}.input_scale"] = torch.rand(1) / 50 + 0.01
        if strategy == "group":
            scales = draft.tensors[f"{layer}.weight_scale"]
            draft.tensors[f"{layer}.weight_scale"] = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    sizes = {"block": {"block_structure": [rows, columns]}, "group": {"group_size": columns}}.get(
        strategy, {}
    )
    inputs = (
        {"strategy": "tensor", "dynamic": False}
        if strategy == "tensor"
        else {"strategy": "token", "dynamic": True}
    )
    weights = {**FLOAT8, "strategy": strategy, **sizes}
    group = {
        "format": "float-quantized",
        "targets": layers,
        "weights": weights,
        "input_activations": FLOAT8 | inputs,
    }
    groups = draft.quant_config["config_groups"] if in_fp4 else {}
    draft.quant_config.update(format="mixed-precision", config_groups={**groups, "fp8": group})
    return draft


def stored_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize("strategy", BLOCKS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_vendors_layers_stay_8_bit_through_every_dialect(device, strategy, kind, tmp_path):
    draft = vendors(strategy, kind)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp4kit: (expanded|FP8|activations)")
        model = fp4kit.load_model(source(draft, 2), device=device, dtype=torch.float32)
        fp4kit.save_model(model, tmp_path / "saved", dialect=MO)
    assert {each for name, each in formats_of(model).items() if "o_proj" not in name} == {"fp8"}
    assert relative_error(tiny.logits(model), tiny.logits(draft.reference()).double()) < 1e-5

    result = run("convert", tmp_path / "saved", OUT, "--dialect", CT, "--json")
    assert set(json.loads(result.stdout)["storage"]) == {"fp8", "nvfp4", "f32"}
    written = stored_in(OUT)
    for name, tensor in draft.tensors.items():
        if name.rpartition(".")[0] in draft.quant_config["config_groups"]["fp8"]["targets"]:
            assert written[name].dtype == tensor.dtype or name.endswith("weight_scale")
            # Gate and up read one input, and keep the larger of their scales.
            if not (name.endswith("input_scale") and ".experts." in name):
                assert torch.equal(written[name].float(), tensor.float()), name
    groups = json.loads((OUT / "config.json").read_text())["quantization_config"]["config_groups"].values()
    (group,) = (each for each in groups if each["weights"]["num_bits"] == 8)
    assert (group["weights"]["strategy"], group["input_activations"]["dynamic"]) == (
        strategy,
        strategy != "tensor",
    )
    pytest.importorskip("compressed_tensors.quantization").QuantizationScheme.model_validate(group)


@pytest.mark.parametrize(
    ("strategy", "algorithm", "shape"),
    [
        ("tensor", "FP8", []),
        ("channel", "FP8_PER_CHANNEL_PER_TOKEN", [288]),
        ("block", "FP8_PB_WO", [3, 1, 1, 1]),
        ("group", "MXFP8", [288, 4]),
    ],
)
def test_modelopts_spelling(strategy, algorithm, shape):
    run("convert", source(vendors(strategy)), OUT, "--dialect", MO)
    layer, stated = "model.layers.0.mlp.up_proj", json.loads((OUT / "hf_quant_config.json").read_text())
    assert stated["quantization"]["quantized_layers"][layer] == {"quant_algo": algorithm}
    assert list(stored_in(OUT)[f"{layer}.weight_scale"].shape) == shape


def test_what_cannot_stay_8_bit_is_expanded_or_refused():
    draft, name = vendors("channel"), "model.layers.0.mlp.down_proj.weight"
    draft.tensors[name] = draft.tensors[name].float().to(torch.float8_e5m2)
    model = fp4kit.load_model(source(draft), dtype=torch.float32)
    assert torch.equal(
        model.get_parameter(name), draft.tensors[name].float() * draft.tensors[f"{name}_scale"]
    )
    assert "E5M2" in run("convert", IN, OUT).stderr
    draft.tensors[name] = torch.full(draft.tensors[name].shape, torch.nan).to(torch.float8_e4m3fn)
    with pytest.raises(fp4kit.CheckpointError, match=f"{name} cannot be used: its codes must be finite"):
        fp4kit.load_model(source(draft))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_fp8_model_is_quantised_in_every_way_and_skipped_layers_stay_8_bit(kind):
    source(vendors("block", kind, in_fp4=None))
    model = fp4kit.quantize_model(fp4kit.load_model(IN), skip=["model.layers.0"])
    assert {(name[:14], each) for name, each in formats_of(model).items()} == {
        ("model.layers.0", "fp8"),
        ("model.layers.1", "nvfp4"),
    }
    run("quantize", IN, OUT, "--skip", "model.layers.0", "--device", "cpu")
    assert_same_weights(model, fp4kit.load_model(OUT))
    assert_same_weights(
        model, fp4kit.load_model(IN, quantization_config=fp4kit.FP4Config(skip=["model.layers.0"]))
    )
    with pytest.raises(fp4kit.CheckpointError, match="holds the source"):
        fp4kit.save_model(model, IN, overwrite=True)


def test_a_failed_call_leaves_an_fp8_model_as_it_was():
    model = fp4kit.load_model(source(vendors("channel", "qwen3_moe", in_fp4=None)))
    before, expected = formats_of(model), tiny.logits(model)
    with pytest.raises(ValueError, match="no tokens"):
        fp4kit.quantize_model(model, calibration=[])
    assert formats_of(model) == before
    assert torch.equal(tiny.logits(model), expected)


@pytest.mark.parametrize(
    ("asked", "expected"), [(None, None), ("auto", "auto"), ("mxfp4", "fp8"), ("checkpoint", "fp8")]
)
def test_an_fp8_layers_activations_are_never_4_bit(asked, expected):
    model = fp4kit.load_model(source(vendors("channel")), activations=asked)
    assert model.model.layers[0].mlp.down_proj.activations == expected


def mixed(model, **options):
    return fp4kit.quantize_model(model, calibration=[tiny.TOKENS], **{"bits": 7.5} | options)


@pytest.mark.parametrize(
    ("kind", "bits", "embeddings"),
    [("llama", 7, "nvfp4"), ("gemma3_text", 7.5, "fp8"), ("qwen3_moe", 16, "mxfp4"), ("gpt_oss", 16, None)],
)
def test_fused_decoding(device, kind, bits, embeddings):
    model = generation.lively(kind, **tiny.MIXTURES.get(kind, {}), tie_word_embeddings=kind == "gemma3_text")
    mixed(model.to(device), bits=bits, embeddings=embeddings)
    assert "fp8" in formats_of(model).values()
    generation.assert_as_transformers(model, generation.own)


@pytest.mark.parametrize("strategy", ["channel", "block"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fused_decoding_in_bf16(device, strategy, kind):
    model = fp4kit.load_model(source(vendors(strategy, kind)), device=device, activations="auto")
    fp4kit.warm_up(model, 8)
    with generation.decoders() as seen:
        tokens, logits = generation.run(model, generation.own)
    assert len(seen) == 1
    assert relative_error(logits[0], tiny.logits(model.float(), tokens[:1])[0, 11:-1].double()) < 0.1


@pytest.mark.parametrize("embeddings", ["fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dialect", [CT, MO])
@pytest.mark.filterwarnings("ignore:fp4kit. do not load")
def test_embeddings_and_heads(device, embeddings, is_tied, dialect):
    model = tiny.model(tie_word_embeddings=is_tied)
    model.save_pretrained(IN)
    dense, config = model.model.embed_tokens.weight.detach(), fp4kit.FP4Config(embeddings=embeddings)
    fp4kit.quantize_model(model, embeddings=embeddings)
    expected = fp4kit.quantize(dense, embeddings).dequantize()
    assert torch.equal(model.model.embed_tokens(tiny.TOKENS), expected[tiny.TOKENS])

    run("quantize", IN, OUT, "--embeddings", embeddings, "--dialect", dialect, "--device", "cpu")
    assert any(name.startswith("lm_head") for name in stored_in(OUT)) != is_tied
    torch.save(model, pickled := io.BytesIO())
    pickled.seek(0)
    others = [
        fp4kit.load_model(OUT),
        transformers.AutoModelForCausalLM.from_pretrained(IN, quantization_config=config),
        torch.load(pickled, weights_only=False),
        copy.deepcopy(model),
    ]
    for other in others:
        assert_same_weights(model, other.to(device))
        assert (other.lm_head.weight is other.model.embed_tokens.weight) == is_tied
        assert other.lm_head.weight.format == embeddings
        assert size_of(other.cpu()) == size_of(model)


def test_a_second_call_adds_the_embeddings_and_keeps_the_budgets_layers():
    model = mixed(tiny.model(tie_word_embeddings=True))
    before = formats_of(model)
    assert formats_of(fp4kit.quantize_model(model, embeddings="fp8")) == before | {
        "model.embed_tokens.weight": "fp8"
    }


def test_embeddings_that_cannot_be_packed():
    model = tiny.model(tie_word_embeddings=True)
    with pytest.warns(UserWarning, match=r"embed_tokens \(tied to lm_head.weight, which stays dense"):
        fp4kit.quantize_model(model, embeddings="fp8", skip=["lm_head"])
    plain = torch.nn.Sequential(torch.nn.Embedding(9, 32, max_norm=1), torch.nn.Embedding(9, 32))
    with pytest.warns(UserWarning, match=r"0 \(Embedding does more with its weight than look up rows"):
        assert formats_of(fp4kit.quantize_model(plain, embeddings="nvfp4")) == {"1.weight": "nvfp4"}
    with pytest.raises(ValueError, match="has no embedding or head, got embeddings='fp8'"):
        fp4kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), embeddings="fp8")


def test_state_dicts():
    ours, other = (mixed(tiny.mixture("qwen3_moe"), bits=16, embeddings="fp8") for _ in range(2))
    assert all(type(each) is torch.Tensor for each in ours.state_dict().values())
    other.load_state_dict(ours.state_dict())
    assert_same_weights(ours, other)
    fp4, fp8 = (fp4kit.nn.Linear(32, 4, format=each) for each in ("nvfp4", "fp8"))
    for layer, state, message in (fp4, fp8, "is nvfp4, got fp8"), (fp8, fp4, "is fp8, got nvfp4"):
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state.state_dict())


@pytest.mark.parametrize("on_disk", ["", "model.embed_tokens", "lm_head", "model.embed_tokens lm_head"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_offloading(tmp_path, on_disk, is_tied):
    model = mixed(tiny.model(tie_word_embeddings=is_tied), embeddings="fp8")
    fp4kit.save_model(model, IN)
    if on_disk:
        places = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
        places |= {"lm_head": "cpu"} | dict.fromkeys(("model.layers.1", *on_disk.split()), "disk")
        loaded = fp4kit.load_model(IN, device_map=places, offload_folder=tmp_path / "offload")
    else:
        loaded = pytest.importorskip("accelerate").cpu_offload(fp4kit.load_model(IN), "cpu")
    with torch.no_grad():
        assert relative_error(loaded(tiny.TOKENS).logits, tiny.logits(model).double()) < 1e-2
    fp4kit.save_model(loaded, OUT)
    assert_same_weights(model, fp4kit.load_model(OUT))


def test_lora_trains_over_fp8_and_a_packed_embedding():
    peft = pytest.importorskip("peft")
    model = mixed(tiny.model(dtype=torch.float32, tie_word_embeddings=True), bits=16, embeddings="nvfp4")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    model(input_ids=tiny.TOKENS, labels=tiny.TOKENS).loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("kind", architectures.KINDS if EVERY else SAMPLE)
@pytest.mark.parametrize("embeddings", [None, "fp8", "nvfp4"])
@pytest.mark.slow
def test_each_architecture_comes_back_and_transformers_is_right_or_raises(kind, embeddings, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = miniature(kind)
    tokens = tiny.TOKENS % model.get_input_embeddings().weight.shape[0]
    fp4kit.quantize_model(
        model, calibration=[tokens], bits=7 if embeddings == "nvfp4" else 16, embeddings=embeddings
    )
    if not any(isinstance(weight, (FP4Tensor, FP8Tensor)) for weight in model.parameters()):
        pytest.skip("it has no layer to quantise")
    architectures.logits(model)
    if embeddings and kind.startswith("inkling2") and kind.endswith("_text"):
        # transformers cuts this head to size on loading.
        with pytest.raises(fp4kit.CheckpointError, match=r"lm_head\.weight cannot be saved"):
            fp4kit.save_model(model, tmp_path)
        return
    fp4kit.save_model(model, tmp_path)
    assert_same_weights(copy.deepcopy(model).float(), fp4kit.load_model(tmp_path, dtype=torch.float32))
    try:
        architectures.logits(theirs := type(model).from_pretrained(tmp_path))
    except (ValueError, AttributeError, RuntimeError):
        assert embeddings or kind not in ("llama", "gpt_neox", "bert", "gemma3")
    else:
        assert_read_right(theirs, model)
