"""Both ways of calling `generate`, against transformers' own loop."""

import copy
import importlib
import inspect
import warnings

import pytest
import torch

import fp4kit
from fp4kit import SlowPathWarning
from fp4kit.dispatch import fused_ops
from fp4kit.models.decoding import loop
from tests import tiny
from tests.conftest import use_backend
from tests.models.generation import MASK, assert_as_transformers, decoders, fp4, lively, own, run, theirs
from tests.oracles import relative_error

transformers = tiny.transformers
from fp4kit.models.hf import fused, plain  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("error:fp4kit. generate"),
    pytest.mark.filterwarnings("ignore:fp4kit. using the slower general"),
]
WINDOW = {"sliding_window": 8}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.5] * 12,
    "long_factor": [4.0] * 12,
}
# Each uses all that its record describes.
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {**WINDOW, "head_dim": 24, "num_attention_heads": 6, "num_key_value_heads": 2},
    "qwen2": {
        **ALTERNATING,
        "use_sliding_window": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0},
    },
    "qwen3": {**ALTERNATING, "use_sliding_window": True},
    "gpt_oss": {**tiny.MIXTURES["gpt_oss"], "num_attention_heads": 4, "num_key_value_heads": 2},
    "mixtral": {**WINDOW, "num_local_experts": 3},
    "qwen3_moe": {**tiny.MIXTURES["qwen3_moe"], **WINDOW, "use_sliding_window": True, "mlp_only_layers": [0]},
    "gemma3_text": {**ALTERNATING, "query_pre_attn_scalar": 20, "final_logit_softcapping": 0.7},
    "gemma3": ALTERNATING,
    "phi3": {**WINDOW, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128},
    "granite": {
        "residual_multiplier": 0.5,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "logits_scaling": 2.0,
    },
}


@pytest.fixture(params=["cpu", "interpreter-portable", "gpu-fragment"])
def where(request, monkeypatch):
    """Each device that has fused kernels."""
    return use_backend(request.param, monkeypatch).device


@pytest.fixture(params=["interpreter-portable", "gpu-fragment"])
def graphed(request, monkeypatch):
    """A device on which a model's own code gets a static cache. The interpreter stands for a GPU."""
    return use_backend(request.param, monkeypatch).device


@pytest.fixture
def may_join(monkeypatch):
    """An earlier test may have left a CUDA graph alive, which would keep the weights from moving."""
    monkeypatch.setattr("fp4kit.dispatch.cuda_graphs.any_alive", lambda: False)


# --- The fused step


def test_every_record_is_tested():
    assert {type(tiny.model(kind, **changes)).__name__ for kind, changes in FUSED.items()} == set(
        fused.ARCHITECTURES
    )


@pytest.mark.parametrize("kind", FUSED)
def test_the_fused_step_is_the_models_own(where, kind):
    model = lively(kind, **FUSED[kind]).to(where)
    with warnings.catch_warnings():
        if kind in tiny.MIXTURES:
            # torch's grouped GEMM reads its offsets on the host in fp32.
            warnings.filterwarnings("ignore", "fp4kit. generate is running without a graph")
        assert_as_transformers(model, new=4)


@pytest.mark.parametrize("kind", FUSED)
def test_an_fp4_models_own_generate_is_fused(device, kind):
    model = fp4(device, kind, **FUSED[kind])
    assert_as_transformers(model, own, new=12)
    assert_as_transformers(model, own, new=12, input_ids=tiny.TOKENS.flip(0).to(device), attention_mask=None)


def step_errors(model, new, length=12):
    """Each step's distance from one pass of the model's own code over the text. A second run is the same."""
    before, prompt = copy.deepcopy(model), torch.randint(3, 280, (2, length), device=model.device)
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "new": new}
    with decoders() as seen:
        (tokens, logits), again = (run(model, own, **inputs) for _ in range(2))
    assert seen[0] is seen[1]
    assert torch.equal(again[1], logits)
    assert torch.equal(tokens[:, length:], logits.argmax(-1))
    assert torch.equal(tiny.logits(model), tiny.logits(before))
    expected = tiny.logits(before, tokens)[:, length - 1 : -1].double()
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"format": "nvfp4"},
        {"format": "mxfp4", "rotation": 32},
        {"format": "nvfp4", "skip": ["*.v_proj"]},
        {"format": "mxfp4", "activations": "fp8"},
    ],
    ids=str,
)
def test_fp4_steps_agree_with_one_pass_over_the_text(device, kind, options):
    if (kind, device.type) == ("gemma2", "cpu"):
        pytest.skip("that is transformers' own loop")
    model = fp4kit.quantize_model(tiny.model(kind, torch.float16, attention_bias=True).to(device), **options)
    errors = step_errors(model, 150 if device.type == "cuda" else 20)
    assert errors.square().mean().sqrt() < (0.05 if "activations" in options else 0.005)


@pytest.mark.parametrize("kind", tiny.MIXTURES)
def test_fp4_experts_decode_in_a_graph(device, kind):
    """A near tie in a router may go either way, so the typical step is judged."""
    model = fp4kit.quantize_model(tiny.mixture(kind, torch.float16).to(device), "mxfp4")
    assert step_errors(model, 60).quantile(0.8) < 0.005


@pytest.mark.parametrize("kind", ["llama", "granite", "phi3", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("length", [3, 300])
def test_bf16_steps_are_as_near_to_fp32_as_transformers(device, kind, length):
    """Only in bf16 do the GEMMs' epilogues take over the norms. A long prompt runs other kernels."""
    changes = {"hidden_size": 128, "intermediate_size": 1024, "max_position_embeddings": 131072}
    changes = FUSED[kind] | changes | ({"rope_parameters": None} if kind == "phi3" else {})
    model, prompt = (
        fp4(device, kind, torch.bfloat16, **changes),
        torch.randint(3, 280, (2, length), device=device),
    )
    exact, errors = copy.deepcopy(model).float(), []
    for generate in own, theirs:
        tokens, logits = run(model, generate, 20, input_ids=prompt, attention_mask=torch.ones_like(prompt))
        expected = tiny.logits(exact, tokens)[:, length - 1 : -1]
        errors.append(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.usefixtures("clean_memory")
def test_a_block_is_six_launches(fragment_gpu, may_join):
    counts = []
    for layers in 2, 3:
        model = fp4(
            fragment_gpu,
            dtype=torch.bfloat16,
            hidden_size=512,
            intermediate_size=2048,
            num_hidden_layers=layers,
        )
        with decoders() as seen:
            run(model, own)
        with (
            torch.no_grad(),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        ):
            seen[0].step(tiny.TOKENS[:, 0].to(fragment_gpu))
            torch.cuda.synchronize()
        counts.append(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()))
    assert counts[1] - counts[0] == 6


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_on_a_cpu_a_step_runs_no_python_after_the_embedding(kind):
    with decoders() as seen:
        run(fp4("cpu", kind, **FUSED[kind]), own)
    assert len(seen[0]._graph._steps) == 2


def test_joining_leaves_an_fp4_model_as_it_was(graphed, may_join):
    model = tiny.model(dtype=torch.float16, num_hidden_layers=1, attention_bias=True)
    model = fp4kit.quantize_model(model.to(graphed))
    state, attention = copy.deepcopy(model.state_dict()), model.model.layers[0].self_attn
    with torch.inference_mode():
        tokens, logits = run(model, new=2, attention_mask=torch.ones_like(MASK, device=graphed))
    assert relative_error(logits, tiny.logits(model, tokens)[:, 11:-1].double()) < 0.005
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    q, k = attention.q_proj.weight._packed.codes, attention.k_proj.weight._packed.codes
    assert q.data_ptr() + q.nbytes == k.data_ptr()
    assert not q.is_inference()
    assert torch.equal(run(model, new=2, attention_mask=torch.ones_like(MASK, device=graphed))[1], logits)


@pytest.mark.parametrize(
    ("start", "on"), [(8, "Fused"), (11, "Fused"), (12, None), (16, None), (17, "Fused")]
)
def test_long_rope_is_fused_unless_it_changes_over_midway(device, start, on):
    model = fp4(device, "phi3", rope_parameters=dict(LONG_ROPE), original_max_position_embeddings=start)
    assert_as_transformers(model, own, on)


def test_gemma_3_takes_its_processors_token_types(device):
    model = fp4(device, "gemma3", **FUSED["gemma3"])
    assert_as_transformers(model, own, token_type_ids=torch.zeros_like(MASK, device=device))
    assert_as_transformers(model, own, None, token_type_ids=MASK.to(device))


# --- The model's own code


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", WINDOW),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 20, "attn_implementation": "eager"}),
        ("gpt_neox", {}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
        ("llava", {}),
    ],
)
def test_other_models_run_their_own_code(graphed, kind, changes):
    model = tiny.model(kind, torch.float32, **changes).to(graphed)
    assert_as_transformers(model, on="Plain", new=12)
    # The kept cache then holds a longer text, with other padding.
    shorter = {"input_ids": tiny.TOKENS[:, 3:].to(graphed), "attention_mask": MASK.flip(0)[:, 3:].to(graphed)}
    assert_as_transformers(model, on="Plain", **shorter)


def test_other_fp4_models_get_a_graph_on_a_gpu_alone(device):
    assert_as_transformers(fp4(device, "gemma2", **WINDOW), own, "Plain" if device.type == "cuda" else None)


def test_a_step_that_syncs_runs_without_a_graph(fragment_gpu):
    model = tiny.model(dtype=torch.float32).to(fragment_gpu)
    model.model.layers[1].register_forward_hook(lambda module, x, y: y * (y.isfinite().all().item()))
    with pytest.warns(SlowPathWarning, match="without a graph"):
        assert_as_transformers(model, on="Plain", do_sample=True)
    torch.cuda.empty_cache()
    assert_as_transformers(tiny.model(dtype=torch.float32).to(fragment_gpu), do_sample=True)


def test_torch_captures_where_the_driver_cannot_be_reached(fragment_gpu, monkeypatch):
    monkeypatch.setattr("fp4kit.dispatch.capture.has_cuda_bindings", lambda: False)
    monkeypatch.setattr("fp4kit.dispatch.capture._pools", {})
    for _ in range(2):
        assert_as_transformers(fp4(fragment_gpu), own)


# --- transformers' arguments


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
        {"new": 1},
        {"new": 2, "cache_implementation": "static"},
        {"new": None, "max_length": 15},
        {"attention_mask": None},
        {"attention_mask": MASK.flip(1) | (torch.arange(12) == 9), "input_ids": tiny.TOKENS.int()},
        {"position_ids": 3 * torch.arange(12)[None] + 100, "attention_mask": MASK, "input_ids": tiny.TOKENS},
        {"input_ids": tiny.TOKENS, "attention_mask": MASK, "suppress_tokens": [5], "eos_token_id": 7},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_mean_what_they_do_in_transformers(device, options):
    """Tensors that are given here stay on the CPU, as transformers allows."""
    model = fp4(device)
    if "input_ids" in options and device.type == "cuda":
        moved = {
            key: each.to(device) if isinstance(each, torch.Tensor) else each for key, each in options.items()
        }
        assert torch.equal(run(model, own, **options)[0], assert_as_transformers(model, own, **moved))
    else:
        assert_as_transformers(model, own, **options)


@pytest.mark.parametrize(("kind", "on"), [("qwen3", "Fused"), ("gemma2", "Plain")])
def test_the_cache_grows_with_the_answer(where, kind, on, monkeypatch):
    if on == "Plain" and fp4kit.dispatch.get_backend(where).gpu is None:
        pytest.skip("that is transformers' own loop")
    monkeypatch.setattr(loop, "MIN_GROWTH", 1)
    model = tiny.model(kind, torch.float32, **{"num_hidden_layers": 1} if on == "Fused" else WINDOW).to(where)
    stop = [lambda sequences, scores: torch.full((2,), sequences.shape[1] == 12, device=where)]
    options = {
        "input_ids": tiny.TOKENS[:, :2].to(where),
        "attention_mask": MASK[:, 4:6].to(where),
        "stopping_criteria": stop,
    }
    assert assert_as_transformers(
        model, on=on, new=None, max_length=2**22 if on == "Fused" else 2**40, **options
    ).shape == (2, 12)


def test_each_sequence_stops_by_itself_and_is_streamed(device):
    class Streamer(list):
        put, end = list.append, lambda self: self.append(None)

    model, streamer = tiny.model(dtype=torch.float32).to(device), Streamer()
    free = run(model, theirs, new=8)[0]
    ends = [int(free[0, 13]), int(free[1, 16])]
    tokens = assert_as_transformers(model, new=8, eos_token_id=ends)
    assert tokens.shape[1] <= 17
    assert tokens[0, -1] == 0
    run(model, new=8, eos_token_id=ends, streamer=streamer)
    assert streamer.pop() is None
    assert torch.equal(torch.column_stack(streamer), tokens)


def test_a_length_criterion_outranks_the_configs(device):
    criteria = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(40)])
    assert assert_as_transformers(fp4(device), own, new=2, stopping_criteria=criteria).shape == (2, 40)


def test_a_large_vocabularys_argmax_is_torchs(device):
    scores = torch.randn(5, 128256, device=device).bfloat16().float()
    scores[1], scores[2, [70, 75, 9000]], scores[3, [99999, 100000]], scores[4, -1] = (
        -torch.inf,
        9,
        torch.nan,
        9,
    )
    assert torch.equal(loop.argmax(scores), scores.argmax(1))


def test_stop_strings(device):
    model, tokenizer = tiny.model(dtype=torch.float32).to(device), tiny.tokenizer()
    options = {"suppress_tokens": [*range(3), *range(90, 288)], "new": 8, "attention_mask": None}
    options["input_ids"] = tiny.TOKENS[:1].to(device)
    stop = tokenizer.decode(run(model, theirs, **options)[0][0, 14:16])
    assert assert_as_transformers(model, **options, stop_strings=[stop], tokenizer=tokenizer).shape[1] <= 16


def test_a_pipeline_takes_the_fast_loop(device):
    pipe = transformers.pipeline("text-generation", fp4(device), tokenizer=tiny.tokenizer(), device=device)
    with decoders() as seen:
        texts = [
            pipe("Hello", max_new_tokens=8, do_sample=False, disable_compile=each) for each in (False, True)
        ]
    assert len(seen) == 1
    assert texts[0] == texts[1]


# --- Falling back


def test_a_dense_models_own_generate_is_left_alone(device):
    fp4(device)
    assert_as_transformers(lively().to(device), own, None)


def test_hooks_run_in_every_step_unless_the_fast_loop_is_asked_for(device):
    model, calls = fp4(device), []
    model(tiny.TOKENS.to(device), output_hidden_states=True)
    model.enable_input_require_grads()
    assert_as_transformers(model, own)
    hook = model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda module, x, y: calls.append(None) or 2 * y
    )
    run(model, own, new=9)
    assert len(calls) >= 9
    assert_as_transformers(model)
    hook.remove()
    assert_as_transformers(model, own)
    model.model.layers[0].mlp.register_forward_hook(lambda module, x, y: -y)
    assert_as_transformers(model, own, None)
    assert_as_transformers(model, on="Plain" if device.type == "cuda" else None)


def test_code_that_has_been_patched_is_run(device, monkeypatch):
    model = fp4(device)
    assert_as_transformers(model, own)
    with monkeypatch.context() as patch:
        patch.setattr(type(model.model.norm), "forward", lambda norm, x: 2 * x)
        assert_as_transformers(model, own, None)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, x, y: None):
        assert_as_transformers(model, own, None)
    assert_as_transformers(model, own)


@pytest.mark.parametrize("name", ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_weight_of_the_wrong_shape_never_reaches_the_kernels(device, name):
    model = fp4(device)
    weight = fp4kit.quantize(torch.randn(48, 16, device=device))
    model.model.layers[1].get_submodule(name).weight = torch.nn.Parameter(weight, False)
    with pytest.raises(ValueError, match="16"):
        run(model, own)


def test_dropout_is_not_skipped(device):
    assert_as_transformers(fp4(device).train(), own)
    assert_as_transformers(fp4(device, attention_dropout=0.5).train(), own, None)


def test_a_prompt_that_peft_has_learnt_is_not_skipped(device):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        fp4(device), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    assert_as_transformers(model.eval(), own, None)


def test_the_users_cache_is_filled(device):
    model, cache = fp4(device), transformers.DynamicCache()
    name = next(each for each in plain.CACHE_ARGUMENTS if each in inspect.signature(model.forward).parameters)
    run(model, own, **{name: cache})
    assert cache.get_seq_length() == 17


def test_a_cache_that_does_not_fit_goes_to_transformers(device, monkeypatch):
    def refuse(decoder, capacity):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("fp4kit.models.decoding.decoder.FusedDecoder._reserve", refuse)
    assert_as_transformers(fp4(device), own, None)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "reason"),
    [
        ("llama", {}, {"num_beams": 2}, "no beams"),
        ("llama", {}, {"return_dict_in_generate": True}, "return_dict_in_generate"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {},
            "dynamic",
        ),
        ("bloom", {}, {}, "one position"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "static cache"),
    ],
)
def test_what_the_fast_loop_cannot_do_goes_to_transformers(device, kind, changes, options, reason):
    """Only `fp4kit.generate` says so, and only on a GPU."""
    model = fp4(device, kind, **changes)
    options = {"input_ids": tiny.TOKENS.to(device), "max_new_tokens": 3, **options}
    with decoders() as seen:
        expected = model.generate(**options)[0]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert torch.equal(fp4kit.generate(model, **options)[0], expected)
    assert not seen
    assert sum(reason in str(each.message) for each in caught) == (device.type == "cuda")


def test_only_a_model_that_generates_is_taken():
    with pytest.raises(TypeError, match="got Linear"):
        fp4kit.generate(torch.nn.Linear(2, 2), tiny.TOKENS)


@pytest.mark.parametrize("kernel", ["attention.decode_attention", "gemv.dense_linear", "decode.gate"])
def test_a_cpu_kernel_that_fails_its_self_test_is_not_used(monkeypatch, request, kernel):
    module, name = f"fp4kit.kernels.cpu.{kernel}".rsplit(".", 1)
    sound = getattr(importlib.import_module(module), name)
    monkeypatch.setattr(f"{module}.{name}", lambda *arguments: sound(*arguments) * 1.1)
    fused_ops.has_cpu_decode_kernels.cache_clear()
    request.addfinalizer(fused_ops.has_cpu_decode_kernels.cache_clear)
    with pytest.warns(fp4kit.SlowPathWarning, match="decode step failed its self-test"):
        assert_as_transformers(fp4("cpu"), own, on=None)
