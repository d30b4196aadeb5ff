"""`generate`, against transformers' own loop. Without a GPU its steps run, but not as a graph."""

import copy
import gc
import threading
import warnings

import pytest
import torch

import fp4kit
from fp4kit import SlowPathWarning
from tests import tiny
from tests.conftest import use_backend
from tests.graphs import captured
from tests.oracles import relative_error

transformers = tiny.transformers
from fp4kit.models.hf import decode, generate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:fp4kit. generate")
MASK = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
WINDOW = {"sliding_window": 8}


@pytest.fixture(params=["interpreter-portable", "gpu-fragment"])
def where(request, monkeypatch):
    """A device on which the kernels between the GEMMs run."""
    return use_backend(request.param, monkeypatch).device


def ours(model, **options):
    return (
        fp4kit.generate(model, **options)
        if model.device.type == "cuda"
        else generate.generate_with_graph(model, None, options)
    )


def run(model, generate=ours, new=6, **options):
    """The tokens, and each step's logits."""
    logits = []
    note = lambda tokens, scores: logits.append(scores.cpu().clone()) or scores  # noqa: E731
    inputs = {"input_ids": tiny.TOKENS.to(model.device), "attention_mask": MASK.to(model.device)}
    options = {**inputs, "max_new_tokens": new, "eos_token_id": None, "logits_processor": [note], **options}
    torch.manual_seed(1)
    return generate(model, **options).cpu(), torch.stack(logits, 1)


def theirs(model, **options):
    return model.generate(**options)


def assert_as_transformers(model, **options):
    """For fp32, in which no two logits are near enough to swap."""
    (expected, exact), (tokens, logits) = run(model, theirs, **options), run(model, **options)
    assert torch.equal(tokens, expected)
    torch.testing.assert_close(logits, exact[:, : logits.shape[1]], rtol=0, atol=1e-4)
    return tokens


def with_lively_norms(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "sinks" in name:
                parameter.uniform_(0.5, 2)
    return model


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"head_dim": 24, "num_attention_heads": 6, "num_key_value_heads": 2}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
        ("qwen3", {}),
        ("gpt_oss", {**tiny.MIXTURES["gpt_oss"], "num_attention_heads": 4, "num_key_value_heads": 2}),
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {**tiny.MIXTURES["qwen3_moe"], "mlp_only_layers": [0]}),
    ],
)
def test_the_fused_step_is_the_models_own(where, kind, changes):
    model = with_lively_norms(tiny.model(kind, torch.float32, **changes)).to(where)
    assert decode.can_fuse_step(model, 16)
    with warnings.catch_warnings():
        if kind in tiny.MIXTURES:
            # torch's grouped GEMM reads its offsets on the host in fp32.
            warnings.filterwarnings("ignore", "fp4kit. generate is running without a graph")
        assert_as_transformers(model, new=4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", WINDOW),
        ("gemma2", WINDOW),
        ("gemma3_text", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
        ("llama", {"hidden_act": "gelu"}),
        ("granite", {"residual_multiplier": 0.5, "attn_implementation": "eager"}),
        ("phi3", {}),
        ("gpt_neox", {}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}),
        ("llava", {}),
    ],
)
def test_other_models_run_their_own_code(device, kind, changes):
    model = tiny.model(kind, torch.float32, **changes).to(device)
    assert not decode.can_fuse_step(model, 24)
    assert_as_transformers(model, new=12)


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
def test_fp4_steps_agree_with_one_pass_over_the_text(fragment_gpu, kind, options):
    model = tiny.model(kind, torch.float16, attention_bias=True).to(fragment_gpu)
    fp4kit.quantize_model(model, **options)
    before = copy.deepcopy(model)
    tokens, logits = run(model, new=150, attention_mask=torch.ones_like(MASK, device=fragment_gpu))
    expected = tiny.logits(before, tokens)[:, 11:-1].double()
    assert relative_error(logits, expected) < (0.05 if "activations" in options else 0.005)
    assert torch.equal(tokens[:, 12:], logits.argmax(-1))
    assert torch.equal(tiny.logits(model), tiny.logits(before))
    assert torch.equal(
        run(model, new=150, attention_mask=torch.ones_like(MASK, device=fragment_gpu))[1], logits
    )


@pytest.mark.parametrize("kind", tiny.MIXTURES)
def test_fp4_experts_decode_in_a_graph(fragment_gpu, kind):
    """A near tie in a router may go either way, so the typical step is judged."""
    model = fp4kit.quantize_model(tiny.mixture(kind, torch.float16).to(fragment_gpu), "mxfp4")
    assert decode.can_fuse_step(model, 80)
    tokens, logits = run(model, new=60, attention_mask=torch.ones_like(MASK, device=fragment_gpu))
    expected = tiny.logits(model, tokens)[:, 11:-1].double()
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.8) < 0.005


def test_joining_leaves_an_fp4_model_as_it_was(where):
    model = fp4kit.quantize_model(tiny.model(dtype=torch.float16, num_hidden_layers=1).to(where))
    state, attention = copy.deepcopy(model.state_dict()), model.model.layers[0].self_attn
    with torch.inference_mode():
        tokens, logits = run(model, new=2, attention_mask=torch.ones_like(MASK, device=where))
    assert relative_error(logits, tiny.logits(model, tokens)[:, 11:-1].double()) < 0.005
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    q, k = attention.q_proj.weight._packed.codes, attention.k_proj.weight._packed.codes
    assert q.data_ptr() + q.nbytes == k.data_ptr()
    assert not q.is_inference()


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1},
        {"new": 1},
        {"new": 2, "cache_implementation": "static", "disable_compile": True},
        {"new": None, "max_length": 15},
        {"attention_mask": None},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_transformers(device, options):
    assert_as_transformers(tiny.model(dtype=torch.float32).to(device), **options)


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {"num_hidden_layers": 1}), ("gemma2", WINDOW)])
def test_the_cache_grows_with_the_answer(where, kind, changes, monkeypatch):
    monkeypatch.setattr(generate, "MIN_GROWTH", 1)
    model, tokens = tiny.model(kind, torch.float32, **changes).to(where), tiny.TOKENS[:, :2].to(where)
    limit = 2**23 if kind == "qwen3" else 2**40
    stop = [lambda sequences, scores: torch.full((2,), sequences.shape[1] == 12, device=where)]
    options = {"input_ids": tokens, "attention_mask": MASK[:, 4:6].to(where), "stopping_criteria": stop}
    assert assert_as_transformers(model, new=None, max_length=limit, **options).shape == (2, 12)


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


def test_stop_strings(device):
    model, tokenizer = tiny.model(dtype=torch.float32).to(device), tiny.tokenizer()
    options = {"suppress_tokens": [*range(3), *range(90, 288)], "new": 8, "attention_mask": None}
    options["input_ids"] = tiny.TOKENS[:1].to(device)
    stop = tokenizer.decode(run(model, theirs, **options)[0][0, 14:16])
    assert assert_as_transformers(model, **options, stop_strings=[stop], tokenizer=tokenizer).shape[1] <= 16


def test_adapters_and_hooks_take_part(where):
    peft = pytest.importorskip("peft")
    model = tiny.model(dtype=torch.float32, num_hidden_layers=1).to(where)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, x, y: 2 * y)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert decode.can_fuse_step(model, 16)
    assert_as_transformers(adapted.eval(), new=3)
    model.model.layers[0].mlp.register_forward_hook(lambda module, x, y: -y)
    assert not decode.can_fuse_step(model, 16)
    assert_as_transformers(adapted, new=3)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "reason"),
    [
        ("llama", {}, {"num_beams": 2}, "beam search"),
        ("llama", {}, {"return_dict_in_generate": True}, "return_dict_in_generate"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            {},
            "dynamic",
        ),
        ("bloom", {}, {}, "static cache"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "static cache"),
    ],
)
def test_what_a_graph_cannot_do_goes_to_transformers(device, kind, changes, options, reason):
    model = tiny.model(kind, torch.float32, **changes).to(device)
    options = {"input_ids": tiny.TOKENS.to(device), "max_new_tokens": 3, **options}
    with pytest.raises(generate.Unsupported, match=reason):
        generate.generate_with_graph(model, None, options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(fp4kit.generate(model, **options)[0], model.generate(**options)[0])
    assert sum(reason in str(each.message) for each in caught) == (device.type == "cuda")


def test_a_step_that_syncs_runs_without_a_graph(fragment_gpu):
    model = tiny.model(dtype=torch.float32).to(fragment_gpu)
    model.model.layers[1].register_forward_hook(lambda module, x, y: y * (y.isfinite().all().item()))
    with pytest.warns(SlowPathWarning, match="without a graph"):
        assert_as_transformers(model, do_sample=True)
    torch.cuda.empty_cache()
    assert_as_transformers(tiny.model(dtype=torch.float32).to(fragment_gpu), do_sample=True)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_steps_are_replayed_and_leave_no_memory_behind(fragment_gpu, kind):
    model, calls = fp4kit.quantize_model(tiny.model(kind).to(fragment_gpu)), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    run(model, new=40)
    assert len(calls) == 4, "the prompt, one step, the rehearsal and the capture"
    run(model, new=40)
    gc.collect()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for _ in range(10):
        run(model, new=40)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


def test_threads_take_turns(fragment_gpu):
    model, results = fp4kit.quantize_model(tiny.model().to(fragment_gpu)), []
    prompt = tiny.TOKENS.to(fragment_gpu)
    expected = fp4kit.generate(model, prompt, max_new_tokens=30).cpu()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.extend([fp4kit.generate(model, prompt, max_new_tokens=30).cpu() for _ in range(5)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert [torch.equal(each.cpu(), expected) for each in results] == [True] * 20


def test_only_a_model_that_generates_is_taken():
    with pytest.raises(TypeError, match="got Linear"):
        fp4kit.generate(torch.nn.Linear(2, 2), tiny.TOKENS)


@pytest.mark.usefixtures("clean_memory")
def test_weights_that_a_graph_of_the_users_holds_are_not_moved(fragment_gpu):
    model = fp4kit.quantize_model(tiny.model().to(fragment_gpu))
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(2, 64, device=fragment_gpu).bfloat16()
    graph, _ = captured(lambda: layer(x))
    address, tokens = layer.weight.data_ptr(), run(model)[0]
    assert layer.weight.data_ptr() == address
    del graph
    gc.collect()
    assert run(model)[0].shape == tokens.shape
    assert layer.weight.data_ptr() != address
