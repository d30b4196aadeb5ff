"""Which layers are quantised, judged by what the model does with them, and the less usual kinds of layer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.models.evaluation import evaluate
from tests import architectures, tiny
from tests.drafts import Draft
from tests.models.test_architectures import dense_twin, packed
from tests.models.test_calibration import text
from tests.models.test_commands import IN, OUT, in_a_scratch_folder  # noqa: F401
from tests.models.test_load import FloatShapes
from tests.models.test_readers import miniature
from tests.models.test_save import assert_same_weights
from tests.oracles import relative_error

pytestmark = pytest.mark.filterwarnings("error:fp4kit. expanded", "ignore:fp4kit. (left|experts quantised)")


def layers_of(model):
    return {name.rpartition(".")[0] for name in packed(model)}


class Inheriting(nn.Linear):
    def width(self):
        return self.in_features


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1.001


class Clipping(nn.Linear):
    def forward(self, x):
        return F.linear(x.clamp(-1, 1), self.weight, self.bias)


class Masking(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.tril(), self.bias)


class Extended(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.more = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize("kind", [Inheriting, Transposing, Scaling, Clipping])
def test_a_subclass_keeps_its_class_and_its_behaviour(device, kind):
    original, x = nn.Sequential(kind(64, 24)).to(device), torch.randn(5, 64, device=device)
    state = torch.get_rng_state()
    model = fp4kit.quantize_model(copy.deepcopy(original))
    assert torch.equal(state, torch.get_rng_state())
    expected = dense_twin(model, original).double()(x.double())
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(each[0], kind)
        assert isinstance(each[0].weight, FP4Tensor)
        assert relative_error(each(x), expected) < 1e-5


@pytest.mark.parametrize("kind", [Masking, Extended])
def test_a_subclass_that_needs_more_stays_dense(kind):
    with pytest.warns(UserWarning, match=f"0 .{kind.__name__} does more"):
        assert not packed(fp4kit.quantize_model(nn.Sequential(kind(64, 24))))


def test_a_subclass_that_may_change_its_input_is_not_calibrated():
    with pytest.warns(UserWarning, match="its own forward may change its input"):
        model = fp4kit.quantize_model(nn.Sequential(Clipping(64, 24)), calibration=[torch.randn(99, 64)])
    assert packed(model)


USES = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.blocks = nn.ModuleList([nn.ModuleDict({"inner": nn.Linear(32, 32)})])
        self.is_on, self.is_off = True, False

    def helper(self):
        return self.second.weight.T

    def unused(self):
        return self.first.weight.T

    def forward(self, x):
        %s
"""


@pytest.mark.parametrize(
    ("line", "dense"),
    [
        ("return x @ self.first.weight", {"first"}),
        ("return x @ self.helper()", {"second"}),
        ("return [block.inner.weight.div_(2) for block in self.blocks]", {"blocks.0.inner"}),
        ("return self.blocks[0].inner.weight", {"blocks.0.inner"}),
        ("layer = self.first; return layer.weight.T", {"first", "second"}),
        ("return x.to(self.first.weight.dtype).view(self.second.weight.shape[0])", set()),
        ("return isinstance(self.first.weight, torch.Tensor)", set()),
        ("return self.first.weight.T if self.training else self.second.weight.T", {"second"}),
        ("return self.first.weight.T if x.any() and self.is_off else x", set()),
        ("return self.first.weight.T if x.any() or self.is_off else x", {"first"}),
        ("return self.first.weight.T if not self.is_on else self.second.weight.T", {"second"}),
    ],
)
def test_a_weight_that_a_parent_computes_with_stays_dense(line, dense):
    """The class has no source file, as in an interactive session."""
    exec(USES % line, scope := {"nn": nn, "torch": torch})
    assert layers_of(fp4kit.quantize_model(scope["Model"]())) == {"first", "second", "blocks.0.inner"} - dense


def test_such_a_weight_is_expanded_if_a_checkpoint_has_it_as_fp4():
    draft = Draft.of(model=tiny.model("mamba", time_step_rank=16))
    with pytest.warns(UserWarning, match=r"dt_proj.weight \(MambaMixer computes with its weight"):
        model = fp4kit.load_model(draft.write(IN), dtype=torch.float32)
    assert relative_error(tiny.logits(model), tiny.logits(draft.reference()).double()) < 1e-5


def test_a_router_is_found_whatever_its_name():
    def mlp(width):
        return nn.Sequential(nn.Linear(64, width), nn.Linear(width, 64))

    block = {
        "specialists": nn.ModuleList(mlp(32) for _ in range(16)),
        "chooser": nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16)),
        # As wide as there are experts.
        "generalist": mlp(16),
        "blend": nn.Linear(64, 1),
    }
    found = {name.split(".")[0] for name in layers_of(fp4kit.quantize_model(nn.ModuleDict(block)))}
    assert found == {"specialists", "generalist"}


class OwnExperts(nn.Module):
    """They state no layout, as in a checkpoint's own code."""

    def __init__(self, weighs_input):
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            nn.Parameter(torch.randn(3, k, n) / 8) for k, n in ((64, 64), (32, 64))
        )
        self.act_fn, self.weighs_input = nn.GELU(), weighs_input

    def forward(self, x, chosen, shares):
        before, after = (shares[..., None], 1) if self.weighs_input else (1, shares[..., None])
        gate, up = ((x[:, None] * before)[..., None, :] @ self.gate_up_proj[chosen]).chunk(2, -1)
        return (((self.act_fn(gate) * up) @ self.down_proj[chosen])[..., 0, :] * after).sum(1)


@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
def test_experts_that_state_no_layout_are_judged_by_what_they_compute(device):
    original = OwnExperts(False).to(device)
    model = fp4kit.quantize_model(copy.deepcopy(original))
    for name, weight in packed(model).items():
        original.get_parameter(name).data = weight.dequantize().mT
    x, (shares, chosen) = torch.randn(5, 64, device=device), torch.rand(5, 3, device=device).topk(2)
    assert len(packed(model)) == 2
    assert relative_error(model(x, chosen, shares), original(x, chosen, shares).double()) < 1e-5
    with pytest.warns(UserWarning, match="does not compute a gated MLP"):
        assert not packed(fp4kit.quantize_model(OwnExperts(True)))


def test_hunyuans_router_stays_dense():
    assert not [
        name for name in layers_of(fp4kit.quantize_model(miniature("hunyuan_v1_moe"))) if "wg" in name
    ]


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "llama4", "phi4_multimodal", "git"])
@pytest.mark.slow
def test_towers_stay_dense_unless_they_are_asked_for(kind):
    def in_towers(model):
        return [
            name
            for name in layers_of(model)
            if any(word in name for word in ("vision", "audio", "image_enc"))
        ]

    if kind == "llama4":
        model = tiny.transformers.Llama4ForConditionalGeneration(
            (config := tiny.transformers.Llama4Config)(**architectures._shrunk(config()))
        )
    else:
        model = miniature(kind)
    fp4kit.quantize_model(model)
    assert layers_of(model)
    assert not in_towers(model)
    if kind != "gemma4":
        assert in_towers(fp4kit.quantize_model(model, towers=True))
        fp4kit.save_model(model, OUT)
        assert_same_weights(model, fp4kit.load_model(OUT))


UNUSUAL = ["gpt2", "falcon", "llama4_text", "nemotron_h", "ergo"]


@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
def test_unusual_layers_run_on_the_kernels(device, format, kind, dtype):
    """Layer by layer, on the dense twin's inputs, since a random router magnifies rounding."""
    original = miniature(kind).to(dtype)
    model = fp4kit.quantize_model(copy.deepcopy(original).to(device), format)
    twin, errors = dense_twin(model, original), []
    for name in layers_of(model):

        def compare(_, inputs, output, layer=model.get_submodule(name)):  # noqa: B008
            moved = [each.to(device, dtype if each.is_floating_point() else None) for each in inputs]
            errors.append(relative_error(layer(*moved).cpu(), output.double()))

        twin.get_submodule(name).register_forward_hook(compare)
    architectures.logits(twin)
    assert len(errors) == len(layers_of(model))
    assert max(errors) < (1e-4 if dtype is torch.float32 else 0.02)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert fp4kit.generate(model, architectures.TOKENS.to(device), **options).shape == (2, 16)


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_layers_load_without_a_dense_weight(kind, clean_memory):
    fp4kit.save_model(model := fp4kit.quantize_model(miniature(kind)), OUT)
    with FloatShapes() as shapes:
        fp4kit.load_model(OUT)
    weights = [each.shape for each in packed(model).values() if each.shape[-1] != each.shape[-2]]
    assert not shapes.seen & {shape for each in weights for shape in (each, (*each[:-2], *each[:-3:-1]))} - {
        (4, 128)
    }


def test_llama_4_reads_only_the_chosen_experts(monkeypatch):
    model, rows = fp4kit.quantize_model(miniature("llama4_text")), []
    grouped = fp4kit.nn.experts.grouped_linear
    monkeypatch.setattr(
        fp4kit.nn.experts,
        "grouped_linear",
        lambda x, w, ends, *a, **k: (rows.append(int(ends[-1])), grouped(x, w, ends, *a, **k))[1],
    )
    architectures.logits(model)
    assert set(rows) == {architectures.TOKENS.numel() * model.config.num_experts_per_tok}


@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.slow
def test_unusual_layers_calibrate(device, kind):
    original = miniature(kind).float().to(device)
    batch = {"input_ids": (tokens := text(2).to(device)), "attention_mask": torch.ones_like(tokens)}
    plain, calibrated = (
        evaluate(fp4kit.quantize_model(copy.deepcopy(original), calibration=data), original, [batch]).layers
        for data in (None, [text(0), text(1)])
    )
    assert len(plain) == len(layers_of(fp4kit.quantize_model(original)))
    for is_experts in {"experts" in each.name.split(".") for each in plain}:
        before, after = (
            sum(e.error for e in losses if ("experts" in e.name.split(".")) == is_experts)
            for losses in (plain, calibrated)
        )
        assert after < 0.95 * before


def test_calibration_turns_off_a_cache_that_only_keyword_arguments_reach():
    assert packed(fp4kit.quantize_model(miniature("granitemoehybrid"), calibration=[text(0)]))


def test_gradients_reach_the_input_of_unusual_experts():
    for kind in ("llama4_text", "nemotron_h"):
        original = miniature(kind).float()
        model, gradients = fp4kit.quantize_model(copy.deepcopy(original)), []
        for each in (model, dense_twin(model, original)):
            each(input_ids=architectures.TOKENS, use_cache=False).logits.square().sum().backward()
            gradients.append(each.get_input_embeddings().weight.grad)
        assert relative_error(gradients[0], gradients[1].double()) < 1e-3


def test_a_fused_fp4_weight_that_transformers_splits_stays_packed():
    original = miniature("hrm_text")
    draft = Draft.of(model=original)
    assert any("gqkv_proj.weight_packed" in name for name in draft.tensors)
    model = fp4kit.load_model(draft.write(IN), dtype=torch.float32)
    assert any(name.endswith("q_proj") for name in layers_of(model))
    assert relative_error(architectures.logits(model), architectures.logits(draft.reference())) < 1e-4
