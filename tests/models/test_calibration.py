"""`quantize_model` with calibration."""

import copy
import functools
import itertools

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.core.formats import FORMATS
from fp4kit.dispatch import fused_ops, get_backend
from fp4kit.models.calibration import batches, block, gptq
from fp4kit.reference.gptq import best_block
from tests import tiny
from tests.conftest import use_backend
from tests.models.test_save import assert_same_weights
from tests.oracles import relative_error

transformers = tiny.transformers
pytestmark = pytest.mark.filterwarnings("error:fp4kit. quantised without")
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def text(seed, rows=8, length=48):
    """A few tokens are common, as in a language."""
    draws = torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))
    return 3 + (280 * draws**6).long()


def correlated(rows, k, seed=0):
    mixing = torch.randn(k // 8, k, generator=torch.Generator().manual_seed(k)) * torch.logspace(-1, 1, k)
    noise = torch.randn(rows, k + k // 8, generator=torch.Generator().manual_seed(seed))
    return noise[:, k:] @ mixing + 0.05 * noise[:, :k]


def textbook(weight, hessian, format, global_scale):
    """A row at a time in fp64, by the paper's inverse Hessian. Every candidate scale gets its own run."""
    size, rows = format.block_size, []
    order = sorted(
        range(len(hessian)),
        key=lambda j: (-hessian.diagonal().view(-1, size)[j // size].sum(), -hessian[j, j]),
    )
    inverse = torch.linalg.cholesky(hessian[order][:, order].inverse(), upper=True)
    every_scale = format.decode_scales(torch.arange(127 if size == 16 else 200, dtype=torch.uint8)).double()

    def attempt(row, first, scale):
        row, loss = row.clone(), 0
        for j in range(first, first + size):
            rounded = GRID[(GRID * scale - row[j].abs()).abs().argmin()] * scale * row[j].sign()
            miss = (row[j] - rounded) / inverse[j, j]
            row[j:] -= miss * inverse[j, j:]
            loss += miss**2
        return loss, row

    for row in weight[:, order] / global_scale:
        for first in range(0, len(row), size):
            peak = row[first : first + size].abs().max()
            plain = (
                int((every_scale - peak / 6).abs().argmin())
                if size == 16
                else 125 + int((peak / 0.875).log2().floor())
            )
            tried = every_scale[plain - 2 : plain + 8] if size == 16 else every_scale[plain - 1 : plain + 2]
            row = min((attempt(row, first, scale) for scale in tried), key=lambda pair: pair[0])[1]
        rows.append(row * global_scale)
    return torch.stack(rows)[:, torch.tensor(order).argsort()]


@pytest.mark.parametrize("where", ["cpu", "interpreter-portable", "gpu-fragment"])
def test_the_solver_against_the_textbook(where, format, monkeypatch):
    device = use_backend(where, monkeypatch).device
    assert (fused_ops._best_block_on(get_backend(device)) is best_block) == (where == "cpu")
    spec, x, weight = FORMATS[format], correlated(300, 96).double(), torch.randn(5, 96).double()
    hessian, correction = x.T @ x / 300 + 0.5 * torch.eye(96), 0.05 * torch.randn(96, 5).double()
    scale = 2.0**-8 if format == "nvfp4" else 1.0
    arguments = (each.float().to(device) for each in (weight, hessian, correction))
    codes, scales = gptq.quantize(*arguments, spec, "search", torch.full((5,), scale, device=device))
    ours = FP4Tensor.from_packed(codes, scales, format).dequantize(torch.float32).cpu() * scale
    expected = textbook(weight + torch.linalg.solve(hessian, correction).T, hessian, spec, scale)
    torch.testing.assert_close(ours.double(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "rule"), [(name, rule) for name, each in FORMATS.items() for rule in each.scale_rules]
)
def test_uncorrelated_inputs_give_the_plain_rule(device, format, rule):
    model = torch.nn.Sequential(torch.nn.Linear(64, 24, device=device))
    plain = fp4kit.quantize_model(copy.deepcopy(model), format, scale_rule=rule)[0].weight
    fp4kit.quantize_model(model, format, scale_rule=rule, calibration=[torch.eye(64)])
    assert (model[0].weight.dequantize() != plain.dequantize()).float().mean() < 0.005


@pytest.mark.parametrize(
    "options", [{}, {"rotation": 32}, {"activations": "mxfp4"}, {"scale_rule": None}], ids=str
)
def test_a_plain_module_loses_less_on_other_data(device, format, options):
    options = {"scale_rule": FORMATS[format].activation_rule} if "scale_rule" in options else options
    model = torch.nn.Sequential(torch.nn.Linear(128, 96), torch.nn.ReLU(), torch.nn.Linear(96, 40)).to(device)
    x = correlated(200, 128, seed=1).to(device)
    exact, plain = model(x).double(), fp4kit.quantize_model(copy.deepcopy(model), format, **options)
    fp4kit.quantize_model(model, format, calibration=correlated(600, 128).split(250), **options)
    assert relative_error(model(x), exact) < (0.9 if "activations" in options else 0.6) * relative_error(
        plain(x), exact
    )
    assert model.training


def small(kind, **changes):
    if kind == "t5":
        config = transformers.T5Config(
            vocab_size=288, d_model=64, d_ff=96, d_kv=32, num_layers=2, num_heads=2
        )
        return transformers.T5ForConditionalGeneration(config).eval()
    if kind == "bert":
        return transformers.BertForMaskedLM(transformers.BertConfig(**tiny.SIZES)).eval()
    return tiny.model(kind, torch.float32, **{"num_hidden_layers": 3, **changes})


ARCHITECTURES = {
    "llama": {},
    "gemma3_text": {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_hidden_layers": 4,
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 288,
        "hidden_size_per_layer_input": 32,
    },
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "bloom": {},
    "xlm": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "t5": {},
    "bert": {},
}


@pytest.mark.filterwarnings("ignore:fp4kit. (left unquantised|experts quantised without)")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_layer_sees_what_it_would_in_both_whole_models(device, kind, monkeypatch):
    """A layer's input depends only on those before it, so the finished model shows what it should be."""
    model, tokens, seen = small(kind, **ARCHITECTURES[kind]).to(device), text(0, 2, 20), {}
    original, input_of = copy.deepcopy(model), block._input_of
    names = {layer: name for name, layer in model.named_modules()}

    def spy(layer, run):
        seen.setdefault(names[layer], []).append(x := input_of(layer, run))
        return x

    monkeypatch.setattr(block, "_input_of", spy)
    fp4kit.quantize_model(model, calibration=[tokens])
    assert len(seen) >= 6
    inputs = dict.fromkeys(["input_ids", *["decoder_input_ids"] * (kind == "t5")], tokens.to(device))

    def check(x, layer, args):
        torch.testing.assert_close(args[0].cpu(), x.cpu(), rtol=1e-3, atol=1e-3)

    for side, whole in enumerate((model, original)):
        for name, pair in seen.items():
            whole.get_submodule(name).register_forward_pre_hook(functools.partial(check, pair[side]))
        with torch.no_grad():
            whole(**inputs)


@pytest.mark.parametrize("dialect", ["compressed-tensors", "modelopt"])
def test_the_result_is_an_ordinary_checkpoint_with_input_scales(device, dialect, tmp_path):
    model, peaks = tiny.model().to(device), {}
    exact = tiny.logits(model, text(1)).double()
    plain = fp4kit.quantize_model(copy.deepcopy(model), activations="nvfp4")
    for name, layer in model.named_modules():
        layer.register_forward_pre_hook(lambda _, args, name=name: peaks.update({name: args}))
    fp4kit.quantize_model(model, activations="nvfp4", calibration=(text(0, 32) for _ in range(1)))
    tiny.logits(model, text(0, 32))
    for name, layer in model.named_modules():
        if isinstance(layer, fp4kit.nn.Linear):
            assert layer.input_scale.item() == pytest.approx(
                peaks[name][0].abs().max().item() / 2688, rel=0.25
            )
    attention = model.model.layers[1].self_attn
    assert attention.q_proj.input_scale == attention.v_proj.input_scale
    assert attention.q_proj.weight.global_scale == attention.v_proj.weight.global_scale
    assert relative_error(tiny.logits(model, text(1)), exact) < relative_error(
        tiny.logits(plain, text(1)), exact
    )

    fp4kit.save_model(model, tmp_path / "out", dialect=dialect)
    loaded = fp4kit.load_model(tmp_path / "out", device=device, activations="checkpoint")
    assert_same_weights(model, loaded)
    assert loaded.model.layers[1].mlp.down_proj.input_scale.item() == pytest.approx(
        model.model.layers[1].mlp.down_proj.input_scale.item()
    )


def first_layer_after(calibration, model):
    fp4kit.quantize_model(model, calibration=calibration)
    return model.model.layers[0].self_attn.o_proj.weight.dequantize()


def test_padding_and_the_form_of_the_data_make_no_difference():
    model, tokens = tiny.model(dtype=torch.float32, num_hidden_layers=1), text(0, 3, 40)
    rows = [tokens[0], tokens[1, :9], tokens[2, 25:]]
    mask = torch.stack([torch.arange(40) >= 0, torch.arange(40) < 9, torch.arange(40) >= 25]).long()
    padded = {
        "input_ids": tokens.masked_fill(mask == 0, 287),
        "attention_mask": mask,
        "labels": tokens,
        "text": "a",
    }
    expected = first_layer_after(rows, copy.deepcopy(model))
    forms = (
        transformers.BatchEncoding(padded),
        iter([padded, {"input_ids": tokens, "attention_mask": 0 * mask}, tokens[:0]]),
        [{"input_ids": row.tolist()} for row in rows],
        [[row.int()] for row in rows],
    )
    for calibration in forms:
        assert (first_layer_after(calibration, copy.deepcopy(model)) != expected).float().mean() < 0.02
    assert (first_layer_after(padded["input_ids"], model) != expected).float().mean() > 0.1


@pytest.mark.parametrize("magnitude", [1e-15, 1.0, 1e15])
def test_dead_inputs_and_a_singular_hessian(device, format, magnitude):
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(96, 20, False, device)),
        torch.randn(1, 96, device=device).repeat(5, 1),
    )
    x[:, 32:70] = 0
    with torch.no_grad():
        model[0].weight.div_(magnitude)[3] = 0
    weight, plain = model[0].weight.double(), fp4kit.quantize(model[0].weight, format).dequantize()
    result = fp4kit.quantize_model(model, format, calibration=[x * magnitude])[0].weight.dequantize()
    assert relative_error(result[:, 32:64], weight[:, 32:64]) == pytest.approx(
        relative_error(plain[:, 32:64], weight[:, 32:64]), rel=1e-3
    )
    assert relative_error(result, weight) < 1.3 * relative_error(plain, weight)
    assert relative_error(x @ result.T, x.double() @ weight.T) < 0.5 * relative_error(
        x @ plain.T, x.double() @ weight.T
    )
    assert not result[3].any()


@pytest.mark.parametrize(("value", "reason"), [(0.0, "all zero"), (torch.inf, "not finite")])
def test_inputs_that_say_nothing_leave_the_plain_rule(value, reason):
    model = torch.nn.Sequential(torch.nn.Linear(32, 8))
    plain = fp4kit.quantize(model[0].weight)
    with pytest.warns(UserWarning, match=rf"without calibration: 0 \(its inputs were {reason}\)"):
        fp4kit.quantize_model(model, calibration=[torch.full((4, 32), value)])
    assert torch.equal(model[0].weight.codes, plain.codes)


@pytest.mark.filterwarnings("ignore:fp4kit. left unquantised")
def test_layers_that_text_never_reaches(tmp_path):
    model = tiny.model("llava")
    plain = fp4kit.quantize_model(copy.deepcopy(model), towers=True)
    with pytest.warns(
        UserWarning, match=r"16-bit activations: .*vision_tower.*projector.*\(no token reached it\)"
    ):
        fp4kit.quantize_model(model, activations="nvfp4", calibration=[text(0)], towers=True)
    assert_same_weights(model.model.vision_tower, plain.model.vision_tower)
    assert model.model.multi_modal_projector.linear_1.activations is None
    assert model.model.language_model.layers[1].mlp.up_proj.input_scale > 0
    fp4kit.save_model(model, tmp_path / "out")


def test_an_output_that_was_forgotten_is_not_calibrated_on():
    class Skipping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
            self.last = torch.nn.Linear(32, 32)

        def forward(self, x):
            _, first, *_, x = itertools.accumulate(self.layers, lambda x, layer: layer(x), initial=x)
            return self.last(first + x)

    with pytest.warns(UserWarning, match=r"without calibration: last \(its inputs were not finite\)$"):
        fp4kit.quantize_model(Skipping(), calibration=[torch.randn(9, 32)])


def test_tied_skipped_and_quantised_layers(device):
    model = tiny.model(num_hidden_layers=3).to(device)
    first, _, third = model.model.layers
    third.mlp.down_proj.weight = first.mlp.down_proj.weight
    exact = tiny.logits(model).double()
    fp4kit.quantize_model(model, calibration=[text(0)], skip=["model.layers.1", "*.k_proj"])
    assert third.mlp.down_proj.weight is first.mlp.down_proj.weight
    assert type(third.self_attn.k_proj) is type(model.model.layers[1].mlp.up_proj) is torch.nn.Linear
    fp4kit.quantize_model(model, calibration=[text(0)])
    assert type(third.self_attn.k_proj) is type(model.model.layers[1].mlp.up_proj) is fp4kit.nn.Linear
    assert relative_error(tiny.logits(model), exact) < 0.3


def test_a_compiled_model_is_calibrated_as_its_original():
    model = tiny.model(dtype=torch.float32, num_hidden_layers=1)
    expected = first_layer_after([text(0)], copy.deepcopy(model))
    assert torch.equal(first_layer_after([{"input_ids": text(0)}], torch.compile(model)), expected)


def test_an_interruption_leaves_the_model_as_it_was():
    model = tiny.model().train()
    before = tiny.logits(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        fp4kit.quantize_model(model, calibration=[text(0)])
    assert torch.equal(tiny.logits(model), before)
    assert all(
        each.training and "forward" not in vars(each) and not each._forward_pre_hooks
        for each in model.modules()
    )


def test_a_model_on_the_host_visits_the_gpu_a_block_at_a_time(fragment_gpu):
    peaks = []
    for depth in (1, 2, 8):
        model = tiny.model(num_hidden_layers=depth, hidden_size=256, intermediate_size=256)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fp4kit.quantize_model(model, calibration=[text(0)])
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert all(parameter.is_cpu for parameter in model.parameters())
    assert 0 < peaks[2] <= 1.02 * peaks[1]


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ([], ValueError, "holds no tokens"),
        ([[], {"input_ids": []}], ValueError, "holds no tokens"),
        ([{"input_ids": text(0), "attention_mask": 0 * text(0)}], ValueError, "holds no tokens"),
        ("some text", TypeError, "iterable of texts or token batches, got str"),
        (7, TypeError, "got int"),
        ([text(0), "some text"], TypeError, "batch 1 has text as its content; give either texts or tokens"),
        ([{"text": "a"}], TypeError, "holds text, so pass the model's tokenizer"),
        ([{"ids": text(0)}], ValueError, "batch 0 has none of the model's arguments, only 'ids'"),
        ([(text(0), text(0))], TypeError, "has 2 tensors"),
        ([[[1, 2], [3]]], TypeError, "must have a tensor"),
        ([None], TypeError, "must have a tensor"),
        ([text(0).float()], ValueError, "integer input_ids"),
        ([[5, 288]], ValueError, "has token 288, and the model knows 0 to 287"),
        ([[-100, 5]], ValueError, "has token -100"),
        ([text(0, 1, 257)], ValueError, "is 257 tokens long, and the model takes at most 256"),
        (
            [{"input_ids": text(0), "attention_mask": [1]}],
            ValueError,
            r"\[8, 48\], but attention_mask \[1, 1\]",
        ),
        (itertools.repeat(text(0)), ValueError, "at most 10000 tokens"),
    ],
)
def test_bad_data(calibration, error, message, monkeypatch):
    monkeypatch.setattr(batches, "MAX_TOKENS", 10000)
    model = tiny.model()
    with pytest.raises(error, match=message):
        fp4kit.quantize_model(model, calibration=calibration)
    assert not any(isinstance(module, fp4kit.nn.Linear) for module in model.modules())


def test_a_tokenised_datasets_blank_rows_are_passed_over():
    model, blank = tiny.model(), {"input_ids": [], "attention_mask": []}
    expected = fp4kit.quantize_model(copy.deepcopy(model), calibration=[text(0)])
    fp4kit.quantize_model(model, calibration=[blank, text(0), []])
    assert torch.equal(tiny.logits(model), tiny.logits(expected))
