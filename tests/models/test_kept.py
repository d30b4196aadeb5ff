"""What `generate` keeps between calls: it is reused, never stale, bounded, freed, and safe among threads."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp4kit
from fp4kit.dispatch import capture
from fp4kit.models.decoding import hook, kept, loop
from fp4kit.models.decoding.survey import KEPT
from tests import tiny
from tests.graphs import captured
from tests.models.generation import MASK, assert_as_transformers, decoders, fp4, lively, own, run, theirs

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit. using the slower general")
BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.fixture(params=["llama", "gemma2"])
def kind(request, device):
    """One architecture for each kind of decoder."""
    if (request.param, device.type) == ("gemma2", "cpu"):
        pytest.skip("that is transformers' own loop")
    return request.param


def check(model, kind="llama", **options):
    assert_as_transformers(model, own, "Fused" if kind == "llama" else "Plain", **options)


def decoder_of(model, **options):
    with decoders() as seen:
        run(model, own, **options)
    return seen[0]


def test_similar_calls_share_one_graph(device, kind):
    model = fp4(device, kind)
    graph = decoder_of(model)._graph
    assert decoder_of(model, new=30, do_sample=True)._graph is graph
    one = {"input_ids": tiny.TOKENS[:1, :5].to(device), "attention_mask": None}
    assert decoder_of(model, **one)._graph is not graph
    assert decoder_of(model)._graph is graph
    check(model, kind, **one)
    with torch.inference_mode():
        check(model, kind)
    check(model, kind)


@pytest.mark.parametrize("sequences", [1, 5, 16, 500])
def test_an_ordinary_answer_needs_one_cache_at_any_batch_size(sequences):
    """A cache that has grown does not serve the same call again, so each call would capture afresh."""
    for prompt in 1, 100, 3000:
        assert loop.capacity_for(prompt, sequences, prompt + 250) >= prompt + 250
        assert loop.capacity_for(prompt, sequences, 10**6) <= 1.5 * prompt + 1300


def test_a_short_prompts_graph_serves_other_lengths_and_padding(device):
    model = fp4(device, "mistral", sliding_window=8)
    for length in 12, 9, 11, 1, 12:
        inputs = {"input_ids": tiny.TOKENS[:, -length:], "attention_mask": MASK.roll(length, 0)[:, -length:]}
        check(model, **{name: each.to(device) for name, each in inputs.items()})
    if device.type == "cuda":
        assert [graph.is_captured for _, graph in decoder_of(model)._prompt_graphs.values()] == [True]


# --- Changes


def load_other_weights(model):
    torch.manual_seed(5)
    other = lively(model.config.model_type, attention_bias=True, mlp_bias=True)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter *= 1.3
    model.load_state_dict(fp4kit.quantize_model(other).state_dict())


def replace_a_weight(model):
    layer = model.model.layers[1].self_attn.k_proj
    layer.weight = torch.nn.Parameter(
        fp4kit.quantize(torch.randn(32, 64, device=model.device), "mxfp4"), False
    )


CHANGES = {
    "load_state_dict": load_other_weights,
    "weight": replace_a_weight,
    "global scale": lambda model: model.model.layers[0].mlp.up_proj.weight.global_scale.mul_(2),
    "bias data": lambda model: model.model.layers[0].self_attn.v_proj.bias.data.add_(1),
    "norm data": lambda model: model.model.norm.weight.data.mul_(2),
    "head": lambda model: setattr(model, "lm_head", torch.nn.Linear(64, 288, device=model.device)),
    "vocabulary": lambda model: model.resize_token_embeddings(300, mean_resizing=False),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "rope": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "moved and back": lambda model: model.half().float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(device, kind, change):
    model = fp4(device, kind, **BIASED)
    before = run(model, own)[1]
    CHANGES[change](model)
    check(model, kind)
    assert not torch.equal(run(model, own)[1], before)


def test_a_change_of_the_config_or_in_inference_mode_is_noticed(device):
    with torch.inference_mode():
        model = fp4(device, "mistral", sliding_window=None)
        check(model)
        model.config.sliding_window = 4
        check(model)
        load_other_weights(model)
        check(model)


def test_a_changed_adapter_is_noticed(device, kind):
    peft = pytest.importorskip("peft")
    model, results = fp4(device, kind), []

    def note(adapted):
        check(adapted.eval(), kind)
        results.append(run(adapted, own)[1])

    def config(*targets):
        return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)

    note(model)
    note(adapted := peft.get_peft_model(model, config("v_proj", "down_proj")))
    layer = model.model.layers[0].self_attn.v_proj
    layer.lora_B["default"].weight.data.mul_(3)
    note(adapted)
    layer.scaling["default"] *= 2
    note(adapted)
    adapted.add_adapter("second", config("up_proj", "v_proj"))
    adapted.set_adapter("second")
    note(adapted)
    assert len({each.sum().item() for each in results}) == 5
    with adapted.disable_adapter():
        note(adapted)
    note(adapted)
    torch.testing.assert_close(results[-2:], [results[0], results[-3]], rtol=0, atol=1e-4)
    assert_as_transformers(adapted, own, None, adapter_names=["default", "second"])


# --- Bounds, and freeing


def is_freed(make_decoder, act):
    """Without the collector, which a user would have to wait for."""
    gc.disable()
    try:
        decoder = weakref.ref(make_decoder())
        assert decoder() is not None
        act()
        return decoder() is None
    finally:
        gc.enable()


def test_decoders_are_freed_on_request_and_with_their_weights(device, kind):
    models = [fp4(device, kind)]
    for act in fp4kit.empty_cache, lambda: models[0].half(), models.clear:
        assert is_freed(lambda: decoder_of(models[0]), act)


def test_no_replaced_weight_is_kept_alive(device):
    model = lively().to(device)
    run(model)
    dense = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    fp4kit.quantize_model(model)
    assert dense() is None
    run(model)
    layer = model.model.layers[0].mlp
    packed = weakref.ref(layer.up_proj.weight._packed.codes.untyped_storage())
    layer.up_proj.weight = layer.gate_proj.weight = None
    assert packed() is None


def test_what_is_kept_is_bounded(device, monkeypatch):
    model = fp4(device)

    def alive(batches):
        calls = [
            {"input_ids": torch.ones(size, 2, dtype=torch.long, device=device), "attention_mask": None}
            for size in batches
        ]
        return [
            each() is not None for each in [weakref.ref(decoder_of(model, new=2, **call)) for call in calls]
        ]

    assert alive(range(1, kept.MAX_DECODERS + 2)) == [False] + [True] * kept.MAX_DECODERS
    limit = 1.5 * vars(model)[KEPT]._idle[-1][1].nbytes
    monkeypatch.setattr(kept, "_max_bytes", lambda device: limit)
    assert alive([10, 9, 200]) == [False, True, False]


def test_a_copy_or_a_pickle_takes_nothing_that_is_kept(device):
    model, file = fp4(device), io.BytesIO()
    expected = run(model, own)[1]
    torch.save(model, file)
    assert b"decoding" not in file.getvalue()
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(run(other, own)[1], expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_graphs_leave_no_memory_behind(fragment_gpu, kind):
    model = fp4(fragment_gpu, kind, torch.bfloat16)

    def memory_after(calls):
        for _ in range(calls):
            model.model.norm.weight.data = model.model.norm.weight.data.clone()
            run(model, own, new=5)
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    held = memory_after(3)
    assert memory_after(10) == held
    fp4kit.empty_cache()
    assert torch.cuda.memory_allocated() < held[0]


@pytest.mark.usefixtures("clean_memory")
def test_weights_that_a_graph_of_the_users_holds_are_not_moved(fragment_gpu):
    model = fp4kit.quantize_model(tiny.model().to(fragment_gpu))
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(2, 64, device=fragment_gpu).bfloat16()
    graph, _ = captured(lambda: layer(x))
    address, tokens = layer.weight.data_ptr(), run(model)[0]
    assert layer.weight.data_ptr() == address
    del graph
    # An earlier test's compiled functions may hold graphs too.
    torch.compiler.reset()
    gc.collect()
    fp4kit.empty_cache()
    assert run(model)[0].shape == tokens.shape
    assert layer.weight.data_ptr() != address


# --- Threads


def test_threads_generate_at_the_same_time(device, kind):
    """Every step waits for the other threads', so calls that took turns would never end."""
    model, meeting = fp4(device, kind), threading.Barrier(4, timeout=120)
    prompts = [torch.randint(3, 280, (1 + index % 2, 4 + index), device=device) for index in range(4)]
    options = {"max_new_tokens": 12, "eos_token_id": None}
    expected = [theirs(model, input_ids=prompt, **options).cpu() for prompt in prompts]

    def work(prompt):
        with torch.cuda.stream(torch.cuda.Stream() if prompt.is_cuda else None):
            meet = [lambda tokens, scores: (meeting.wait(), scores)[1]]
            return [model.generate(prompt, logits_processor=meet, **options).cpu() for _ in range(3)]

    with decoders() as seen, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, prompts))
    torch.testing.assert_close(results, [[each] * 3 for each in expected])
    assert len(seen) == 12


def test_a_capture_lets_other_threads_draw_random_numbers(fragment_gpu):
    model, draws = lively().to(fragment_gpu), []
    with ThreadPoolExecutor(1) as pool:
        model.lm_head.register_forward_hook(
            lambda *_: draws.append(pool.submit(lambda: torch.rand(1, device=fragment_gpu).item()).result())
        )
        with decoders() as seen:
            run(model, new=9)
    assert (len(set(draws)), seen[0].failure) == (3, None), "the prompt, the first step and the capture"


def test_a_capture_that_another_thread_spoils_is_tried_again_in_the_next_call(fragment_gpu, monkeypatch):
    model, allocating = fp4(fragment_gpu), capture._Pool.allocating
    with ThreadPoolExecutor(1) as other, monkeypatch.context() as patch, decoders() as seen:
        sync = lambda: other.submit(torch.cuda.synchronize).exception()  # noqa: E731
        patch.setattr(capture._Pool, "allocating", lambda pool, step: (sync(), allocating(pool, step))[1])
        tokens, _ = run(model, own)
        patch.undo()
        assert torch.equal(run(model, own)[0], tokens)
    assert [each.is_captured for each in seen] == [False, True]
    assert torch.equal(run(model, theirs)[0], tokens)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_the_cpus_step_is_the_same_on_any_number_of_threads(monkeypatch, has_openmp):
    model, threads, results = (
        fp4("cpu", "gpt_oss", torch.bfloat16, **tiny.MIXTURES["gpt_oss"]),
        torch.get_num_threads(),
        [],
    )
    if not has_openmp:
        monkeypatch.setattr("fp4kit.kernels.cpu.parallel._openmp", None)
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            results.append(run(model, own)[1])
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(each, results[0]) for each in results)


# --- Conversations


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gemma3_text", {"sliding_window": 8}), ("gemma2", {"sliding_window": 8})],
)
def test_a_conversation_reuses_the_start_of_its_prompt(device, kind, changes, monkeypatch):
    monkeypatch.setattr(loop, "MIN_GROWTH", 1)
    model, conversation = fp4(device, kind, **changes), loop.Conversation()

    def turn(*parts):
        prompt = {"input_ids": torch.cat(parts, 1).to(device), "attention_mask": None}
        generate = lambda model, **options: hook.generate(model, None, options, conversation)  # noqa: E731
        on = "Plain" if kind == "gemma2" else "Fused"
        return assert_as_transformers(model, generate, on, suppress_tokens=[0], **prompt), conversation.reused

    first, second = tiny.TOKENS.split(1)
    text, reused = turn(first)
    assert reused == 0
    text, reused = turn(text, second)
    assert reused == 17
    assert turn(text[:, :20], first)[1] == 20
    assert turn(text[:, :9])[1] == 8
    model.model.layers[0].self_attn.scaling = 1.0
    assert turn(text)[1] == 0
