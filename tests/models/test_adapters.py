"""PEFT over packed layers. The oracle is PEFT itself, over a dense model that holds the same values."""

import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp4kit
from fp4kit.nn.state import FP4Module
from tests import tiny
from tests.drafts import Draft, golden_folder
from tests.graphs import compiled
from tests.oracles import assert_same, relative_error

peft = pytest.importorskip("peft")
from peft import prepare_model_for_kbit_training  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning", "ignore:fan_in_fan_out")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ON_STACKS = {"target_modules": [], "target_parameters": STACKS}
ALL = {"target_modules": "all-linear"}
# The model, how it is quantised, and the adapter.
CASES = {
    "lora": ("llama", {}, ALL),
    "lora with dropout and biases": (
        "qwen2",
        {},
        ALL | {"lora_dropout": 0.3, "lora_alpha": 5, "bias": "all"},
    ),
    "rotated": ("llama", {"format": "mxfp4", "rotation": 32}, ALL),
    "dora": ("qwen2", {}, ALL | {"use_dora": True}),
    "dora with dropout": ("qwen2", {}, ALL | {"use_dora": True, "lora_dropout": 0.3}),
    "pissa": ("llama", {}, ALL | {"init_lora_weights": "pissa", "lora_alpha": 5}),
    "pissa and dora": ("llama", {}, ALL | {"init_lora_weights": "pissa", "use_dora": True}),
    "olora": ("llama", {}, ALL | {"init_lora_weights": "olora"}),
    "conv1d": ("gpt2", {}, ALL),
    "conv1d dora": ("gpt2", {}, ALL | {"use_dora": True}),
    "conv1d parameter": ("gpt2", {}, {"target_modules": [], "target_parameters": ["c_fc.weight"]}),
    "linear parameter": ("llama", {}, {"target_modules": [], "target_parameters": ["k_proj.weight"]}),
    "embedding": (
        "llama",
        {"embeddings": "fp8"},
        {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    ),
    "saved head": ("llama", {"embeddings": "nvfp4"}, ALL | {"modules_to_save": ["lm_head"]}),
    "all-linear on a mixture": ("qwen3_moe", {}, ALL),
    "experts by name": ("mixtral", {"format": "mxfp4"}, {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "fp8 experts": ("qwen3_moe", {"calibration": [tiny.TOKENS], "bits": 16}, ON_STACKS),
    "gpt-oss": ("gpt_oss", {"format": "mxfp4"}, ALL | {"target_parameters": STACKS}),
    "one stack and a bias": (
        "gpt_oss",
        {},
        ON_STACKS | {"target_parameters": [STACKS[1], "gate_up_proj_bias"]},
    ),
    "llama 4": ("llama4_text", {}, ON_STACKS),
}
LLAMA_4 = {"num_local_experts": 4, "intermediate_size_mlp": 64}
each_case = pytest.mark.parametrize("case", CASES)


def pair(kind, options, device, dtype=torch.float32):
    """A packed model, and a dense one with its values that fp4kit has never touched."""
    dense = tiny.mixture(kind, dtype, **LLAMA_4 if kind == "llama4_text" else {}).to(device)
    packed = fp4kit.quantize_model(copy.deepcopy(dense), **options)
    for name, weight in packed.named_parameters():
        if hasattr(weight, "codes"):
            is_transposed = kind == "gpt2" or (kind in ("gpt_oss", "llama4_text") and weight.dim() == 3)
            dense.get_parameter(name).data.copy_(
                weight.dequantize().mT if is_transposed else weight.dequantize()
            )
    return packed, dense


def trainable(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def adapted(model, options=ALL):
    """Its adapter has been moved from where it starts, as training would."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, **copy.deepcopy(options)))
    for each in trainable(model).values():
        each.data += torch.randn(each.shape).to(each) / 20
    return model.eval()


def adapted_pair(case, device, folder, dtype=torch.float32):
    """The adapter is made on the dense model, and loaded onto the packed one."""
    kind, quantisation, options = CASES[case]
    packed, dense = pair(kind, quantisation, device, dtype)
    (dense := adapted(dense, options)).save_pretrained(folder, save_embedding_layers=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(packed, folder, is_trainable=True).eval(), dense


def gradients(model, with_dropout=True):
    torch.manual_seed(2)
    tokens = tiny.TOKENS.to(model.device)
    model.train(with_dropout)(input_ids=tokens, labels=tokens).loss.backward()
    return {name: each.grad for name, each in sorted(trainable(model).items())}


def packed_layers(model):
    return {
        name.replace(".base_layer", "") for name, each in model.named_modules() if isinstance(each, FP4Module)
    }


def assert_close(model, other, bound=2e-5):
    assert relative_error(tiny.logits(model), tiny.logits(other).double()) < bound


@each_case
def test_an_adapter_acts_and_trains_as_over_dense_weights(device, tmp_path, case):
    model, dense = adapted_pair(case, device, tmp_path)
    assert packed_layers(model)
    assert_close(model, dense)
    ours, theirs = gradients(model), gradients(dense)
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[name], theirs[name].double()) for name in ours) < 2e-4


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("case", ["lora", "dora with dropout", "gpt-oss"])
def test_gradients_in_bf16(device, tmp_path, case, checkpointing):
    found = []
    for model in adapted_pair(case, device, tmp_path, torch.bfloat16):
        if checkpointing:
            model.gradient_checkpointing_enable()
        found.append(torch.cat([each.flatten() for each in gradients(model).values()]))
    assert relative_error(found[0], found[1].double()) < 0.05


def test_hooks_and_second_derivatives_through_an_adapter(device):
    found, calls = [], []
    for base in pair("llama", {}, device):
        mlp = adapted(base, ALL | {"lora_alpha": 5}).get_decoder().layers[0].mlp
        mlp.up_proj.lora_B.default.register_forward_hook(lambda *_: calls.append("forward"))
        mlp.down_proj.lora_A.default.register_full_backward_hook(lambda *_: calls.append("backward"))
        leaves = [torch.linspace(-2, 2, 64, device=device, requires_grad=True), *trainable(mlp).values()]
        slopes = torch.autograd.grad(mlp(leaves[0]).square().sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(each.square().sum() for each in slopes), leaves))
    assert max(relative_error(ours, theirs.double()) for ours, theirs in zip(*found, strict=True)) < 1e-4
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]


def test_an_adapted_block_compiles(device, clean_memory):
    mlp = adapted(pair("llama", {}, device)[0]).get_decoder().layers[0].mlp
    x, leaves = torch.randn(2, 5, 64, device=device), list(trainable(mlp).values())
    fast, eager = (
        torch.autograd.grad(each(x).square().sum(), leaves) for each in (compiled(mlp, device), mlp)
    )
    assert max(relative_error(ours, theirs.double()) for ours, theirs in zip(fast, eager, strict=True)) < 1e-4


@pytest.mark.parametrize("active", [["default"], ["default", "second"]], ids=str)
def test_autocast_with_dropout(device, active):
    found = []
    for base in pair("llama", {}, device, torch.bfloat16):
        model = adapted(base, ALL | {"lora_dropout": 0.2, "lora_alpha": 5})
        model.add_adapter("second", peft.LoraConfig(init_lora_weights=False, target_modules=["o_proj"]))
        model.base_model.set_adapter(active)
        with torch.autocast(device.type, torch.bfloat16):
            # On a GPU, a dropout mask depends on the dtype.
            found.append(
                torch.cat([each.flatten() for each in gradients(model, device.type == "cpu").values()])
            )
            with model.disable_adapter():
                found.append(tiny.logits(model))
    assert all(relative_error(found[at], found[at + 2].double()) < 0.05 for at in (0, 1))


@each_case
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_what_was_learnt(device, tmp_path, case, safe_merge):
    model, dense = adapted_pair(case, device, tmp_path / "adapter")
    merged, expected = (each.merge_and_unload(safe_merge=safe_merge) for each in (model, dense))
    assert_close(merged, expected)
    state, wanted = fp4kit.dequantize_model(merged).state_dict(), expected.state_dict()
    assert list(map(type, merged.modules())) == list(map(type, expected.modules()))
    assert state.keys() == wanted.keys()
    assert all(torch.allclose(state[name], wanted[name], atol=1e-5) for name in state)


@each_case
def test_unmerging_gives_back_the_packed_weights(device, tmp_path, case):
    model, dense = adapted_pair(case, device, tmp_path)
    before, weights = (
        tiny.logits(model),
        {name: each for name, each in model.named_parameters() if hasattr(each, "codes")},
    )
    model.merge_adapter()
    assert_close(model, dense)
    model.unmerge_adapter()
    assert all(model.get_parameter(name) is each for name, each in weights.items())
    assert relative_error(tiny.logits(model), before.double()) < 1e-6


def test_two_dora_adapters_merge_in_turn(device):
    options = ALL | {"use_dora": True, "init_lora_weights": False}
    models = [adapted(each, options) for each in pair("llama", {}, device)]
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("second", peft.LoraConfig(**options))
        model.merge_adapter(["default", "second"])
    assert_close(*models)


def test_another_kind_of_adapter_merges(device):
    merged = []
    for base in pair("gpt2", {}, device):
        torch.manual_seed(1)
        merged.append(peft.get_peft_model(base, peft.IA3Config(init_ia3_weights=False)).merge_and_unload())
    assert_close(*merged)


def test_a_merged_model_saves_dense_and_quantises_again(device, tmp_path):
    folder = Draft.of().write(tmp_path / "base")
    merged = adapted(fp4kit.load_model(folder, device=device), ALL).merge_and_unload()
    assert not packed_layers(merged)
    merged.save_pretrained(tmp_path / "dense")
    dense = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense").to(device)
    fp4kit.save_model(fp4kit.quantize_model(merged), tmp_path / "packed")
    again = fp4kit.load_model(tmp_path / "packed", device=device)
    assert_same(tiny.logits(again), tiny.logits(fp4kit.quantize_model(dense)))


def test_layers_without_an_adapter_stay_packed_and_share_their_sets_scale(device, tmp_path):
    base = fp4kit.quantize_model(tiny.model().to(device))
    attention, layers = base.model.layers[0].self_attn, packed_layers(base)
    keys = attention.k_proj.weight.dequantize()
    merged = adapted(base, {"target_modules": ["q_proj", "v_proj"]}).merge_and_unload()
    assert packed_layers(merged) == {name for name in layers if not name.endswith(("q_proj", "v_proj"))}
    assert packed_layers(fp4kit.quantize_model(merged)) == layers
    assert_same(attention.k_proj.weight.dequantize(), keys)
    assert attention.k_proj.weight.global_scale == attention.q_proj.weight.global_scale


def test_pissa_starts_at_the_packed_model_and_unloads_to_the_residual(device):
    packed, dense = pair("llama", {}, device)
    before, config = tiny.logits(packed), lambda: peft.LoraConfig(init_lora_weights="pissa", **ALL)
    layers, model = packed_layers(packed), peft.get_peft_model(packed, config())
    assert packed_layers(packed) == layers
    assert relative_error(tiny.logits(model), before.double()) < 1e-5
    assert_same(tiny.logits(copy.deepcopy(model)), tiny.logits(model))
    assert_close(model.unload(), peft.get_peft_model(dense, config()).unload())
    assert not packed_layers(packed)


def test_two_adapters_on_experts_and_none(device):
    models = [adapted(each, ON_STACKS) for each in pair("gpt_oss", {}, device)]
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("second", peft.LoraConfig(init_lora_weights=False, **ON_STACKS))
        model.base_model.set_adapter(["default", "second"])
    assert_close(*models)
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert_close(*models)


@pytest.mark.parametrize("case", ["pissa", "gpt-oss"])
def test_generate_uses_the_adapter(device, tmp_path, case):
    model, _ = adapted_pair(case, device, tmp_path)
    prompt, options = tiny.TOKENS.to(device), {"max_new_tokens": 6, "do_sample": False}
    expected = model.generate(input_ids=prompt, disable_compile=True, **options)
    assert torch.equal(model.generate(input_ids=prompt, **options), expected)
    assert torch.equal(fp4kit.generate(model, prompt, **options), expected)


class Expansions(TorchDispatchMode):
    """Notes the most dense tensors of a weight's shape that are alive at once."""

    def __init__(self, model):
        super().__init__()
        shapes = [each.shape for each in model.parameters() if hasattr(each, "codes")]
        self.shapes = {tuple(sorted(each)) for each in shapes}
        self.alive, self.most = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if type(each) is torch.Tensor and tuple(sorted(each.shape)) in self.shapes and any(each.stride()):
                self.alive.add(StorageWeakRef(each.untyped_storage()))
        self.alive = {each for each in self.alive if not each.expired()}
        self.most = max(self.most, len(self.alive))
        return result


@pytest.mark.parametrize("case", ["lora", "dora with dropout", "pissa", "gpt-oss", "fp8 experts"])
def test_no_expanded_weight_is_kept_for_the_backward_pass(device, tmp_path, case, clean_memory):
    model, _ = adapted_pair(case, device, tmp_path)
    tokens = tiny.TOKENS.to(device)
    with Expansions(model) as seen:
        loss = model.train()(input_ids=tokens, labels=tokens).loss
        assert all(each.expired() for each in seen.alive)
        seen.most = 0
        loss.backward()
    assert seen.most <= 1


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_prepare_model_for_kbit_training(device, monkeypatch, kind):
    base = fp4kit.quantize_model(tiny.mixture(kind).to(device), embeddings="fp8")
    layers = packed_layers(base)
    assert prepare_model_for_kbit_training(base) is base
    assert base.is_gradient_checkpointing
    assert base.model.norm.weight.dtype == torch.float32
    assert not trainable(base)
    assert packed_layers(base) == layers
    assert base.num_parameters()

    dtypes, plan = set(), fp4kit.dispatch.gemm.plan
    monkeypatch.setattr(fp4kit.dispatch.gemm, "plan", lambda *fields: dtypes.add(fields[2]) or plan(*fields))
    model = adapted(base)
    assert all(each.isfinite().all() and each.any() for each in gradients(model).values())
    monkeypatch.setattr(fp4kit.dispatch.gemm, "plan", plan)
    assert dtypes == {torch.bfloat16}
    before = tiny.logits(model.eval())
    assert relative_error(tiny.logits(model.merge_and_unload()), before.double()) < 0.05


def test_a_dense_model_is_prepared_as_before():
    fp4kit.nn.Linear(32, 8)
    assert not prepare_model_for_kbit_training(tiny.model()).is_gradient_checkpointing


@pytest.mark.slow
def test_peft_may_be_imported_after_the_model_is_made():
    program = """
import importlib.util, sys, torch, fp4kit
model = fp4kit.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8)))
assert importlib.util.find_spec("peft") and "peft" not in sys.modules
import peft
merged = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], use_dora=True)).merge_and_unload()
assert type(merged[0]) is torch.nn.Linear
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_experts_of_ones_own(device):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            weights = (fp4kit.quantize(torch.randn(3, *shape) / 6) for shape in ((64, 32), (32, 32)))
            self.experts = fp4kit.nn.Experts(
                *weights, torch.randn(3, 64), torch.randn(3, 32), gating="gpt-oss"
            )

        def forward(self, x):
            return self.experts(x, torch.arange(20, device=x.device).view(10, 2) % 4, x[:, :2])

    model, x = adapted(Block().to(device), ON_STACKS), torch.randn(10, 32, device=device)
    expected, merged = model(x).double(), model.merge_and_unload()
    assert relative_error(merged(x), expected) < 1e-5
    torch.save(merged.experts, io.BytesIO())
    assert relative_error(fp4kit.quantize_model(merged)(x), expected) < 0.3
    assert packed_layers(merged) == {"experts"}


def test_refusals():
    base = fp4kit.quantize_model(tiny.model(), embeddings="fp8")
    with pytest.raises(ValueError, match="name a packed embedding in target_modules"):
        adapted(base, {"target_modules": [], "target_parameters": ["embed_tokens.weight"]})
    with pytest.raises(ValueError, match=r'"loftq" is for bitsandbytes'):
        adapted(
            base, ALL | {"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4, "loftq_iter": 1}}
        )


def test_trainer_trains_an_adapter_that_loads_again(tmp_path, device):
    folder = Draft.of().write(tmp_path / "base")
    model = adapted(fp4kit.load_model(folder, device=device))
    before = tiny.logits(model)
    arguments = tiny.transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=0.01, use_cpu=device.type == "cpu", report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in tiny.TOKENS]
    tiny.transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert not torch.equal(tiny.logits(model.eval()), before)
    again = peft.PeftModel.from_pretrained(
        fp4kit.load_model(folder, device=device), tmp_path / "run/checkpoint-2"
    )
    assert_same(tiny.logits(again), tiny.logits(model))
    with pytest.raises(ValueError, match="PEFT adapters"):
        fp4kit.save_model(model, tmp_path / "out")
    fp4kit.save_model(model.unload(), tmp_path / "out")


def test_transformers_own_adapter_calls_on_gpt_oss_as_released(tmp_path):
    folder, config = (
        golden_folder("gpt_oss_mxfp4"),
        peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"], target_parameters=STACKS),
    )
    dense, model = (fp4kit.load_model(folder, dtype="float32") for _ in range(2))
    fp4kit.dequantize_model(dense).add_adapter(config)
    dense.save_pretrained(tmp_path)
    model.load_adapter(tmp_path)
    assert packed_layers(model)
    tokens = tiny.TOKENS % model.config.vocab_size
    assert relative_error(tiny.logits(model, tokens), tiny.logits(dense, tokens).double()) < 2e-5


def test_an_adapter_on_a_packed_embedding_saves_and_loads(tmp_path):
    base, _ = pair("llama", {"embeddings": "nvfp4"}, "cpu")
    model = adapted(copy.deepcopy(base), {"target_modules": ["embed_tokens"]})
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        model.save_pretrained(tmp_path)
    assert_same(tiny.logits(peft.PeftModel.from_pretrained(base, tmp_path)), tiny.logits(model))
