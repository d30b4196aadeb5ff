"""transformers' usual calls: `FP4Config`, `register`, `save_pretrained`, the footprint and offloading."""

import copy
import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import fp4kit
from fp4kit import CheckpointError, FP4Config, FP4Tensor
from fp4kit.checkpoints import headers
from fp4kit.models.hf import register
from tests import tiny
from tests.drafts import CT, DOWN, MO, QUARK, Draft, K, Q, golden_folder
from tests.models.test_calibration import text
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, poisoned, run, source  # noqa: F401
from tests.models.test_hub import NAME, served  # noqa: F401
from tests.models.test_load import own_file_alone, packed
from tests.models.test_save import assert_same_weights, contents, stated_in
from tests.oracles import assert_same, relative_error
from tests.tiny import transformers

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:fp4kit. (expanded|.* has no use)")


def from_pretrained(*args, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(*args, **options)


@pytest.fixture
def may_register(monkeypatch):
    """Undoes any `register()` after the test."""
    kinds = [
        (transformers.PreTrainedModel, "from_pretrained"),
        (transformers.quantizers.AutoQuantizationConfig, "from_dict"),
    ]
    for kind, name in [*kinds, *[(each.ModelMixin, "from_pretrained") for each in _diffusers()]]:
        monkeypatch.setattr(kind, name, vars(kind)[name])
    yield
    register.install.cache_clear()


@pytest.fixture
def registered(may_register):
    fp4kit.register()
    fp4kit.register()


def _diffusers():
    try:
        import diffusers
    except ImportError:
        return []
    return [diffusers]


# --- Quantising on loading


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "mxfp4", "rotation": 32, "activations": "fp8", "scale_rule": "floor"},
        {"skip": ["*.down_proj", "model.layers.1"], "activations": "auto"},
        {"activations": "nvfp4", "calibration": [text(0)]},
    ],
    ids=["default", "rotated", "skipping", "calibrated"],
)
@pytest.mark.filterwarnings("ignore:fp4kit. (skip|experts quantised)", "ignore::fp4kit.SlowPathWarning")
def test_quantising_on_loading_is_quantize_model(device, kind, options):
    tiny.mixture(kind, tie_word_embeddings=True).save_pretrained(IN, max_shard_size="60KB")
    expected = fp4kit.quantize_model(from_pretrained(IN, device_map=device), **options)
    for load in (from_pretrained, fp4kit.load_model):
        # A generator cannot be copied, and gives its batches once.
        once = {key: (each for each in value) for key, value in options.items() if isinstance(value, list)}
        model = load(IN, quantization_config=FP4Config(**options | once), device_map=device)
        assert_same_weights(expected, model)
        assert_same(tiny.logits(model), tiny.logits(expected))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_same_weights(expected, pickle.loads(pickle.dumps(model)))


def test_a_dense_weight_is_dropped_once_its_set_is_quantised(monkeypatch):
    alive, counts, quantize = weakref.WeakValueDictionary(), [], fp4kit.models.recipe.Recipe.quantize
    tiny.model(num_hidden_layers=6).save_pretrained(IN)

    def counting(recipe, weight, scale):
        counts.append(len(alive))
        return quantize(recipe, weight, scale)

    def note(module, name, weight):
        if (
            name == "weight"
            and type(weight) is torch.nn.Parameter
            and weight.shape[0] < 288
            and weight.dim() == 2
            and not weight.is_meta
        ):
            alive[id(weight)] = weight

    monkeypatch.setattr(fp4kit.models.recipe.Recipe, "quantize", counting)
    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        from_pretrained(IN, quantization_config=FP4Config())
    assert (len(counts), max(counts)) == (42, 3)


def test_a_new_head_and_a_missing_layer_are_initialised_and_then_quantised():
    (draft := Draft.dense()).clear(K)
    kind = transformers.AutoModelForSequenceClassification
    model, report = kind.from_pretrained(
        source(draft), quantization_config=FP4Config(), output_loading_info=True
    )
    assert set(report["missing_keys"]) == {"score.weight", f"{K}.weight"}
    assert (len(packed(model)), type(model.score)) == (14, torch.nn.Linear)
    assert (
        relative_error(model.get_submodule(Q).weight.dequantize(), draft.values[f"{Q}.weight"].double()) < 0.1
    )


def misshapen():
    draft = Draft.dense()
    draft.tensors[f"{K}.weight"] = torch.ones(16, 64)
    return draft


@pytest.mark.parametrize(
    ("draft", "message"), [(poisoned, "holds NaN"), (misshapen, r"has shape \[16, 64\]")]
)
@pytest.mark.parametrize("load", [from_pretrained, fp4kit.load_model])
def test_a_bad_weight_stops_the_load_by_name(load, draft, message):
    with pytest.raises(CheckpointError, match=f"{K}.weight {message}"):
        load(source(draft()), quantization_config=FP4Config())


def test_fp8_that_transformers_would_read_without_its_scales_is_refused():
    draft = Draft.dense(dialect=MO)
    draft.make_fp8(Q, (0, 0), ())
    draft.config["quantization_config"] = {"quant_method": MO, "quant_algo": "FP8"}
    with pytest.raises(CheckpointError, match=r"q_proj\.weight is F8_E4M3"):
        from_pretrained(source(draft), quantization_config=FP4Config())
    model = fp4kit.load_model(IN, quantization_config=FP4Config())
    assert (
        relative_error(model.get_submodule(Q).weight.dequantize(), draft.values[f"{Q}.weight"].double()) < 0.1
    )


@pytest.mark.parametrize("options", [{"format": "int4"}, {"rotation": 8}, {"skip": [3]}, {"towers": "yes"}])
def test_a_bad_config_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=r"int4|8|3|yes"):
        FP4Config(**options)


def test_load_model_passes_on_transformers_arguments():
    options = {
        "attn_implementation": "eager",
        "use_cache": False,
        "output_loading_info": True,
        "torch_dtype": "float16",
    }
    Draft.of().write(IN / "inner")
    model, report = fp4kit.load_model(IN, subfolder="inner", local_files_only=True, **options)
    assert (model.config._attn_implementation, model.config.use_cache, model.dtype) == (
        "eager",
        False,
        torch.float16,
    )
    assert not report["missing_keys"]
    with pytest.raises(TypeError, match="no_such_option"):
        fp4kit.load_model(IN / "inner", no_such_option=1)
    with pytest.raises(TypeError, match="subfolder must be a path, got 1"):
        fp4kit.load_model(IN, subfolder=1)
    with pytest.raises(CheckpointError, match="already quantised"):
        fp4kit.load_model(IN / "inner", quantization_config=FP4Config())


def test_numpy_numbers_are_taken_as_plain_ones():
    tiny.model().save_pretrained(IN)
    config = FP4Config(rotation=np.int64(16))
    assert json.loads(json.dumps(config.to_dict()))["rotation"] == 16
    from_pretrained(IN, quantization_config=config).save_pretrained(OUT)
    assert fp4kit.load_model(OUT).model.layers[0].mlp.up_proj.weight.rotation == 16


# --- Opening by path


def without_a_statement_in_the_config():
    own_file_alone(draft := Draft.of(MO))
    return draft


@pytest.mark.parametrize(
    "draft",
    [
        lambda: Draft.of(CT),
        lambda: Draft.of(MO, "mxfp4"),
        lambda: Draft.of(QUARK),
        without_a_statement_in_the_config,
    ],
)
def test_every_tool_opens_a_checkpoint_by_its_path(registered, device, draft):
    folder = str(source(draft()))
    expected = fp4kit.load_model(folder, device=device)
    pipe = transformers.pipeline("text-generation", folder, device=device)
    for model in (
        from_pretrained(folder, device_map=device),
        transformers.LlamaForCausalLM.from_pretrained(
            pretrained_model_name_or_path=folder, revision="main"
        ).to(device),
        pipe.model,
    ):
        assert len(packed(model)) == 14
        assert_same(tiny.logits(model), tiny.logits(expected))
    assert pipe("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")
    assert from_pretrained(folder, activations="auto").get_submodule(Q).activations == "auto"


@pytest.mark.parametrize(
    "name",
    ["gpt_oss_mxfp4", "moe_qwen3_ct_nvfp4", "quark_nvfp4_w4a4", "torchao_mixed", "ct_mxfp4_w4a16_hadamard"],
)
def test_other_libraries_checkpoints_open_by_their_paths(registered, name):
    assert_same_weights(fp4kit.load_model(golden_folder(name)), from_pretrained(golden_folder(name)))


def test_a_checkpoint_that_stops_transformers_opens(registered):
    (model := fp4kit.quantize_model(tiny.mixture("qwen3_moe"), rotation=32)).save_pretrained(OUT)
    assert_same_weights(model, from_pretrained(OUT))


def test_a_hub_name_opens(registered, served):  # noqa: F811
    Draft.of(MO).write(served[0])
    assert len(packed(transformers.LlamaForCausalLM.from_pretrained(NAME, revision="v1"))) == 14


def test_other_classes_open_it(registered):
    draft = Draft.of(MO)
    draft.make_fp4("lm_head")
    base = transformers.AutoModel.from_pretrained(source(draft))
    assert_same_weights(fp4kit.load_model(IN).model, base)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(IN, num_labels=3)
    assert classifier(tiny.TOKENS).logits.shape == (2, 3)
    classifier.save_pretrained(OUT)
    resized = type(classifier).from_pretrained(OUT, num_labels=5, ignore_mismatched_sizes=True)
    assert (resized.score.weight.shape, len(packed(resized))) == ((5, 64), 14)
    draft.clear(DOWN)
    with pytest.raises(CheckpointError, match=r"down_proj\.weight is missing"):
        transformers.AutoModel.from_pretrained(source(draft))


def test_other_checkpoints_load_as_before(registered):
    pytest.importorskip("compressed_tensors")
    assert_same_weights(model := tiny.model(), from_pretrained(source(Draft.dense(model))))
    draft = Draft.dense()
    draft.make_fp8(Q, (1, 0), (64, 1))
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    draft.config["quantization_config"] = {
        "quant_method": CT,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [Q], "weights": weights}},
    }
    assert "CompressedTensors" in type(from_pretrained(source(draft)).hf_quantizer).__name__
    with pytest.raises(OSError, match="not/a/model"):
        from_pretrained("not/a/model")


def test_another_librarys_config_asks_for_that_library(registered):
    fp4kit.quantize_model(tiny.mixture("gpt_oss"), "mxfp4").save_pretrained(OUT)
    model = from_pretrained(OUT, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert not any(isinstance(each, FP4Tensor) for each in model.parameters())


def test_an_adapter_opens_with_its_packed_base(registered):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(
        from_pretrained(str(source(Draft.of(MO))), dtype=torch.float32), config
    ).eval()
    for folder in ("adapter", IN):
        model.save_pretrained(folder)
        loads = from_pretrained, transformers.LlamaForCausalLM.from_pretrained
        for load in (*loads, *[peft.AutoPeftModelForCausalLM.from_pretrained] * (folder != IN)):
            loaded = load(str(folder), dtype=torch.float32)
            assert len(packed(loaded)) == 14
            assert_same(tiny.logits(loaded), tiny.logits(model))
    loaded.save_pretrained("again")
    assert Path("again/adapter_model.safetensors").exists()


def test_lm_eval_opens_it(registered):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = str(source(Draft.of(MO)))
    ours, given = (
        harness.HFLM(each, tokenizer=folder, device="cpu") for each in (folder, fp4kit.load_model(folder))
    )
    assert len(packed(ours.model)) == 14
    requests = [Instance("loglikelihood", {}, ("The capital of France is", " Paris"), 0)]
    assert ours.loglikelihood(requests) == given.loglikelihood(requests)


# --- Saving


def test_save_pretrained_writes_what_save_model_does():
    model = from_pretrained(source(), quantization_config=FP4Config())
    fp4kit.save_model(model, "by_fp4kit")
    for _ in range(2):
        model.save_pretrained(OUT)
    ours, theirs = contents(OUT), contents(Path("by_fp4kit"))
    assert ours.keys() == theirs.keys()
    assert {name for name in ours if ours[name] != theirs[name]} <= {"model.safetensors"}
    assert_same_weights(model, fp4kit.load_model(OUT))
    model.save_pretrained(OUT, max_shard_size="20KB", dialect=MO)
    assert len(list(OUT.glob("model-*"))) > 3
    model.save_pretrained("elsewhere", is_main_process=False)
    for options in (
        {"variant": "fp16"},
        {"safe_serialization": False},
        {"push_to_hub": True},
        {"state_dict": {}},
        {"state_dict": True},
        {"max_shard_size": 0},
    ):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            model.save_pretrained("elsewhere", **options)
    assert not Path("elsewhere").exists()


def test_a_source_in_a_subfolder_is_not_written_over_or_copied():
    tiny.model().save_pretrained(IN / "encoder")
    before, model = contents(IN), from_pretrained(IN, subfolder="encoder", quantization_config=FP4Config())
    with pytest.raises(CheckpointError, match="holds the source"):
        model.save_pretrained(IN / "encoder")
    assert contents(IN) == before
    model.save_pretrained(OUT)
    assert not (OUT / "encoder").exists()


def test_a_tokenizer_that_was_saved_first_stays():
    model, tokenizer = from_pretrained(source(), quantization_config=FP4Config()), tiny.tokenizer()
    tokenizer.add_tokens(["<mine>"])
    tokenizer.save_pretrained(OUT)
    for _ in range(2):
        model.save_pretrained(OUT)
        assert "<mine>" in transformers.AutoTokenizer.from_pretrained(OUT).get_vocab()


def test_the_config_keeps_the_sources_spelling_until_it_is_changed():
    draft = Draft.dense()
    draft.config["rope_theta"] = draft.config.pop("rope_parameters")["rope_theta"]
    run("quantize", source(draft), OUT)
    assert {**stated_in(OUT), "quantization_config": None} == {**draft.config, "quantization_config": None}
    model = fp4kit.load_model(OUT)
    model.config.rms_norm_eps = 0.5
    model.save_pretrained("changed")
    assert stated_in(Path("changed"))["rms_norm_eps"] == 0.5


def test_the_command_keeps_a_dense_tensors_dtype():
    draft = Draft.dense()
    draft.tensors["model.norm.weight"] = torch.rand(64)
    run("quantize", source(draft), OUT)
    assert_same(fp4kit.load_tensors(OUT)["model.norm.weight"], draft.tensors["model.norm.weight"])


def test_the_command_reads_one_expert_at_a_time(monkeypatch):
    alive, peaks, listed = weakref.WeakValueDictionary(), [], headers.Stored.listed

    def watched(name, *facts):
        def read():
            tensor = facts[3]()
            alive.update({id(tensor): tensor} if "experts" in name else {})
            peaks.append(len(alive))
            return tensor

        return listed(name, *facts[:3], read)

    tiny.mixture("qwen3_moe", num_experts=16).save_pretrained(IN)
    monkeypatch.setattr(headers.Stored, "listed", watched)
    run("quantize", IN, OUT, "--device", "cpu")
    assert max(peaks) == 2


@pytest.mark.parametrize("flags", [(), ("--towers",)])
def test_the_summary_says_what_stays_dense(flags):
    source(Draft.dense(tiny.model("llava")))
    summary = json.loads(run("quantize", IN, "a", "--json", "--skip", "*.down_proj", *flags).stdout)
    dense = summary["left_dense"]
    assert dense["lm_head"] == "it is an output head"
    assert dense["model.language_model.layers.0.mlp.down_proj"] == "it is skipped"
    assert ("tower" in dense.get("model.multi_modal_projector.linear_1", "")) == (not flags)
    assert "lm_head (it is an output head)" in run("quantize", IN, "b", *flags).stdout


# --- Memory


def test_the_footprint_is_the_packed_size():
    dense = tiny.model()
    model = fp4kit.quantize_model(copy.deepcopy(dense), "mxfp4")
    count = sum(layer.weight.numel() for layer in packed(model).values())
    assert model.get_memory_footprint() == dense.get_memory_footprint() - 2 * count + count * 17 // 32


def on_disk(load, **options):
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    return lambda model, device: load(
        OUT if not options else IN,
        device_map={key: str(device) if to == "cpu" else to for key, to in places.items()},
        offload_folder="offload",
        **options,
    )


OFFLOADS = {
    "cpu_offload": lambda model, device: accelerate.cpu_offload(model, device),
    "with_buffers": lambda model, device: accelerate.cpu_offload(model, device, offload_buffers=True),
    "disk_offload": lambda model, device: accelerate.disk_offload(model, "offload", device),
    "dispatch_model": lambda model, device: accelerate.dispatch_model(
        model, {"model": "disk", "lm_head": device}, offload_dir="offload"
    ),
    "load_model": on_disk(fp4kit.load_model),
    "load_model_quantising": on_disk(fp4kit.load_model, quantization_config=FP4Config()),
    "from_pretrained": on_disk(from_pretrained, quantization_config=FP4Config()),
}


@pytest.mark.parametrize("how", OFFLOADS)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "mixtral"])
@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
def test_an_offloaded_model_runs_and_saves(device, kind, how):
    (model := tiny.mixture(kind)).save_pretrained(IN)
    fp4kit.quantize_model(model).save_pretrained(OUT, dialect=MO)
    expected = tiny.logits(copy.deepcopy(model).to(device))
    offloaded = OFFLOADS[how](copy.deepcopy(model), device)
    for _ in range(2):
        assert offloaded.model.layers[1].self_attn.q_proj.weight.is_meta
        with torch.no_grad():
            assert_same(offloaded(tiny.TOKENS.to(device)).logits.cpu(), expected)
    offloaded.save_pretrained("saved")
    assert_same_weights(model, fp4kit.load_model("saved"))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_tied_head_is_offloaded_and_saved_once(is_packed):
    (model := tiny.model(tie_word_embeddings=True)).save_pretrained(IN)
    fp4kit.quantize_model(model).save_pretrained(OUT)
    names = ("lm_head", "model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb")
    options = {
        "device_map": {name: "disk" if name in names[:2] else "cpu" for name in names},
        "offload_folder": "offload",
    }
    loaded = (
        fp4kit.load_model(OUT, **options)
        if is_packed
        else from_pretrained(IN, quantization_config=FP4Config(), **options)
    )
    with torch.no_grad():
        assert_same(loaded(tiny.TOKENS).logits, tiny.logits(fp4kit.load_model(OUT) if is_packed else model))
    loaded.save_pretrained("saved")
    assert stated_in(Path("saved"))["tie_word_embeddings"]
    assert_same_weights(model, fp4kit.load_model("saved"))


def test_an_automatic_map_counts_weights_that_are_yet_to_be_packed():
    tiny.model(intermediate_size=2048).save_pretrained(IN)
    room = {"cpu": (IN / "model.safetensors").stat().st_size * 2 // 3}
    model = from_pretrained(IN, quantization_config=FP4Config(), device_map="sequential", max_memory=room)
    assert not any(each.is_meta for each in model.parameters())
