"""`prepare_qat` and `convert_qat`."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import fp4kit
from tests import tiny
from tests.graphs import compiled
from tests.models.test_adapters import ON_STACKS, adapted, packed_layers, pair
from tests.oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
CASES = [
    ("llama", {}),
    ("qwen2", {"format": "mxfp4", "scale_rule": "even", "skip": ["*.down_proj"]}),
    ("gpt2", {"rotation": 32, "scale_rule": "four_over_six"}),
    ("qwen3_moe", {}),
    ("gpt_oss", {"format": "mxfp4"}),
    ("gpt_oss", {}),
    ("llama4_text", {}),
]


def train(model, steps=3):
    optimizer, tokens, losses = torch.optim.Adam(model.parameters(), 3e-3), tiny.TOKENS.to(model.device), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_export_is_what_was_trained(device, kind, options, dtype):
    _, model = pair(kind, options, device, dtype)
    plain, parameters = copy.deepcopy(model), dict(model.named_parameters())
    assert fp4kit.prepare_qat(model, **options) is model
    assert all(model.get_parameter(name) is each for name, each in parameters.items())
    first, *_, last = train(model)
    assert last < first
    assert all(each.grad.any() for each in parameters.values())

    plain.load_state_dict(model.state_dict())
    trained = tiny.logits(model)
    assert fp4kit.convert_qat(model) is model
    assert packed_layers(model) == packed_layers(fp4kit.quantize_model(plain, **options))
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))
    assert relative_error(tiny.logits(model), trained.double()) < (1e-5 if dtype == torch.float32 else 0.05)
    # A dense model with the packed values runs the same GEMMs as training did, unless the strides differ.
    again = tiny.logits(fp4kit.dequantize_model(model))
    assert torch.equal(again, trained) or (
        kind.startswith(("gpt", "llama4")) and torch.allclose(again, trained, 0.05, 0.05)
    )


@pytest.mark.parametrize("spread", [3, 1000])
def test_each_weight_of_a_fused_set_bit_for_bit(device, spread):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 48, False, device) for name in "qkv"})
    fp4kit.prepare_qat(model)
    # The set's largest value moves after the model was prepared.
    model.k.weight.data *= spread
    used = {name: layer(torch.eye(64, device=device)).T for name, layer in model.items()}
    fp4kit.convert_qat(model)
    assert all(torch.equal(model[name].weight.dequantize(), each) for name, each in used.items())
    assert (model.q.weight.global_scale == model.k.weight.global_scale) == (spread < 256)


def test_it_compiles_copies_and_pickles(device, clean_memory):
    model = fp4kit.prepare_qat(tiny.model(dtype=torch.float32).model.layers[0].mlp.to(device))
    x, file = torch.randn(5, 64, device=device), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    expected, weight = model(x), model.up_proj.weight
    fast = compiled(model, device)(x)
    assert relative_error(fast, expected.double()) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.sum(), weight)[0] for y in (fast, expected))) < 1e-5
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    model.gate_proj.weight.data *= 5
    assert all(torch.equal(each(x), expected) for each in copies)


def test_generate_and_checkpoints(device, tmp_path):
    model = fp4kit.prepare_qat(tiny.mixture("qwen3_moe", torch.float32).to(device))
    prompt, options = tiny.TOKENS.to(device), {"max_new_tokens": 4, "do_sample": False}
    model.gradient_checkpointing_enable()
    train(model.train())
    tokens = fp4kit.generate(model.eval(), prompt, **options)
    model.save_pretrained(tmp_path / "dense")
    fp4kit.convert_qat(model).save_pretrained(tmp_path / "packed")
    assert torch.equal(model.generate(prompt, **options), tokens)
    again = fp4kit.load_model(tmp_path / "dense", device=device, quantization_config=fp4kit.FP4Config())
    assert_same(tiny.logits(again), tiny.logits(model))
    # This dialect stores the reciprocal of a global scale.
    again = fp4kit.load_model(tmp_path / "packed", device=device)
    assert relative_error(tiny.logits(again), tiny.logits(model).double()) < 1e-5


def test_a_merged_model_exports_what_was_trained():
    model = adapted(pair("llama", {}, "cpu")[0], {"target_modules": "all-linear", "lora_alpha": 0.1})
    trained = tiny.logits(model := fp4kit.prepare_qat(model.merge_and_unload()))
    assert relative_error(tiny.logits(fp4kit.convert_qat(model)), trained.double()) < 1e-5


def test_tied_linears_stay_tied():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    model[1].weight = model[0].weight
    fp4kit.convert_qat(fp4kit.prepare_qat(model))
    assert model[1].weight is model[0].weight
    assert_same(model[0](x := torch.randn(2, 32)), F.linear(x, model[0].weight, model[0].bias))


def test_refusals():
    with pytest.raises(ValueError, match=r"q_proj is already quantised; call fp4kit\.dequantize_model"):
        fp4kit.prepare_qat(fp4kit.quantize_model(tiny.model()))
    with pytest.raises(ValueError, match="no layer from prepare_qat"):
        fp4kit.convert_qat(tiny.model())
    with pytest.raises(ValueError, match="int4"):
        fp4kit.prepare_qat(tiny.model(), "int4")
    for call in (fp4kit.prepare_qat, fp4kit.convert_qat):
        with pytest.raises(TypeError, match="got str"):
            call("model")
    model = fp4kit.prepare_qat(tiny.mixture("qwen3_moe"))
    for call in (fp4kit.prepare_qat, fp4kit.quantize_model):
        with pytest.raises(ValueError, match="convert_qat packs it"):
            call(model)
    with pytest.raises(ValueError, match="merge the adapter first"):
        fp4kit.convert_qat(adapted(copy.deepcopy(model), ON_STACKS))
    model.model.layers[1].mlp.experts.down_proj.data[0, 0, 0] = torch.nan
    with pytest.raises(fp4kit.CheckpointError, match=r"layers\.1\.mlp\.experts\.down_proj"):
        fp4kit.convert_qat(model)
    assert not packed_layers(model)
