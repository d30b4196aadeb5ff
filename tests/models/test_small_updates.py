"""Quantising a dequantised weight again keeps a small update to it, and changes nothing for other weights."""

import copy

import pytest
import torch

import fp4kit
from fp4kit.models import small_updates
from tests import tiny
from tests.models.test_adapters import ALL, ON_STACKS, adapted, pair
from tests.models.test_commands import IN, OUT, in_a_scratch_folder, run  # noqa: F401
from tests.models.test_nothing_lost import dense_from
from tests.models.test_save import assert_same_weights, stated_in
from tests.oracles import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning", "ignore:fan_in_fan_out")
SHAPE = 192, 320
RECIPES = [
    {"format": "nvfp4"},
    {"format": "nvfp4", "scale_rule": "absmax"},
    {"format": "nvfp4", "scale_rule": "four_over_six", "rotation": 64},
    {"format": "mxfp4"},
    {"format": "mxfp4", "scale_rule": "floor"},
    {"format": "fp8"},
]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda each: "-".join(map(str, each.values())))
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def rounded(weight, recipe, **more):
    """To nearest, and with any update kept."""
    nearest = fp4kit.quantize(weight, **recipe, **more)
    return nearest.dequantize(torch.float32), small_updates.keep(weight, nearest).dequantize(torch.float32)


def dequantised(recipe, device, dtype=torch.float32, shape=SHAPE):
    return fp4kit.quantize(torch.randn(shape).to(device, dtype) / 50, **recipe).dequantize()


def updated(weight, size):
    return (weight.float() + size / 50 * torch.randn(weight.shape).to(weight.device)).to(weight.dtype)


def share_kept(result, weight, base):
    """The result's change along the update, over the update."""
    change, update = (each.double().flatten() - base.double().flatten() for each in (result, weight))
    return float(change @ update / update.square().sum())


@each_recipe
@each_dtype
def test_a_small_update_is_kept(device, monkeypatch, recipe, dtype):
    monkeypatch.setattr(small_updates, "BAND_ELEMENTS", 10_000)
    weight, state = updated(base := dequantised(recipe, device, dtype), 0.006), torch.get_rng_state()
    nearest, kept = rounded(weight, recipe)
    by_nearest = share_kept(nearest, weight, base)
    assert by_nearest < 0.6
    # If a block's amax slips under 4, "floor" halves the scale and clips it to 3, however it is rounded.
    by_rule = by_nearest if recipe.get("scale_rule") == "floor" else 0
    # Up to a sixth of the values have the largest code, and are clipped.
    assert 0.8 < share_kept(kept, weight, base) - by_rule < 1.15
    assert (kept - weight).norm() < 0.1 * weight.float().norm()
    assert_same(rounded(weight.T.contiguous().T, recipe)[1], kept)
    assert torch.equal(torch.get_rng_state(), state)


@each_recipe
def test_most_of_an_update_of_any_size_is_kept(recipe):
    base = dequantised(recipe, "cpu", shape=(512, 512))
    for size in (0.001, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15):
        assert share_kept(rounded(weight := updated(base, size), recipe)[1], weight, base) > 0.6, size
    assert_same(*rounded(updated(base, 0.3), recipe))


@each_recipe
@each_dtype
def test_rows_and_experts_without_an_update_keep_their_codes(device, recipe, dtype):
    base = dequantised(recipe, device, dtype, (3, *SHAPE))
    weight = base.clone()
    weight[1, ::2], weight[2] = updated(base[1, ::2], 0.01), updated(base[2], 0.5)
    nearest, kept = rounded(weight, recipe)
    changed = (kept != nearest).any(-1)
    assert changed[1, ::2].float().mean() > 0.9
    assert changed.sum() == changed[1, ::2].sum()
    assert_same(rounded(weight[1], recipe)[1], kept[1])


@each_recipe
@each_dtype
@pytest.mark.parametrize("size", [0.01, 0.03, 0.08])
def test_rescaled_rows_are_kept(device, recipe, dtype, size):
    base = dequantised(recipe, device, dtype, (512, 320))
    weight = (base * (1 + size * torch.randn(512, 1).to(device))).to(dtype)
    assert share_kept(rounded(weight, recipe)[1], weight, base) > 0.6


@pytest.mark.parametrize("factor", [1, 1.01, 1.04, 1.2, 1.45])
def test_another_global_scale_is_no_update(factor):
    packed = fp4kit.quantize((torch.randn(SHAPE) * (1 + torch.rand(SHAPE[0], 1))).bfloat16())
    weight = packed.dequantize().float()
    assert_same(*rounded(weight, {"format": "nvfp4"}, global_scale=packed.global_scale * factor))


def integers(largest, group):
    blocks = torch.randn(SHAPE).view(-1, group)
    scales = blocks.abs().amax(1, keepdim=True) / largest
    return ((blocks / scales).round() * scales).view(SHAPE).bfloat16()


@each_recipe
def test_other_weights_are_rounded_to_nearest(recipe):
    weights = [
        *(torch.randn(shape) for shape in (SHAPE, (1, 64), (3, 64), (40, 2, 64), (0, 64))),
        *((torch.rand(SHAPE) * 2 - 1) * bound for bound in (0.999, 1.1, 1.5)),
        *(torch.randn(SHAPE) * (torch.rand(SHAPE) < density) for density in (0.3, 0.5, 0.9)),
        *(integers(largest, 64) for largest in (1, 3, 7, 127)),
        torch.distributions.StudentT(2.0).sample(SHAPE),
        fp4kit.quantize(torch.randn(SHAPE), "fp8").dequantize(),
        torch.zeros(SHAPE),
        torch.eye(64),
    ]
    for index, weight in enumerate(weights):
        nearest = fp4kit.quantize(weight, **recipe)
        assert small_updates.keep(weight, nearest) is nearest, index


# --- Models


def values_of(model):
    return torch.cat([each.flatten() for each in fp4kit.dequantize_model(copy.deepcopy(model)).parameters()])


@pytest.mark.filterwarnings("ignore:fp4kit. experts quantised without calibration")
@pytest.mark.parametrize(
    "calibration", [None, [tiny.TOKENS], [tiny.TOKENS[:1, :1]]], ids=["none", "some", "one"]
)
@pytest.mark.parametrize(
    ("kind", "options", "adapter"),
    [
        ("llama", {}, ALL),
        ("gpt2", {"format": "mxfp4", "rotation": 32}, ALL),
        ("gpt_oss", {}, ON_STACKS),
        ("llama", {"embeddings": "fp8"}, {"target_modules": ["lm_head"]}),
    ],
    ids=str,
)
def test_a_merged_adapter_is_kept(device, kind, options, adapter, calibration):
    """One token leaves half of the experts without calibration."""
    packed, dense = pair(kind, options, device)
    merged = adapted(packed, adapter | {"lora_alpha": 0.05}).merge_and_unload()
    before = values_of(merged)
    after = values_of(fp4kit.quantize_model(merged, calibration=calibration, **options))
    assert 0.8 < share_kept(after.detach(), before.detach(), values_of(dense).detach()) < 1.2


def trained(kind):
    """A dense model that was packed, and has since been trained a little."""
    model = fp4kit.dequantize_model(fp4kit.quantize_model(tiny.mixture(kind)))
    base = values_of(model)
    for each in model.parameters():
        each.data = updated(each.data, 0.03)
    return model, base.detach()


def by_each_route():
    run("quantize", IN, OUT, "--format", "nvfp4", "--device", "cpu")
    return [
        fp4kit.load_model(OUT, device="cpu"),
        fp4kit.quantize_model(dense_from(IN)),
        dense_from(IN, quantization_config=fp4kit.FP4Config()),
        fp4kit.load_model(IN, device="cpu", quantization_config=fp4kit.FP4Config()),
    ]


@pytest.mark.filterwarnings("ignore:fp4kit.*vLLM")
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss"])
def test_every_route_keeps_the_update_in_a_dense_checkpoint(kind):
    model, base = trained(kind)
    model.save_pretrained(IN)
    before = values_of(model).detach()
    assert 0.9 < share_kept(values_of(fp4kit.quantize_model(model)).detach(), before, base) < 1.1
    for each in by_each_route():
        assert_same_weights(each, model)


@pytest.mark.filterwarnings("ignore:fp4kit.*vLLM")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_every_route_gives_a_qat_checkpoint_the_weights_that_were_trained(kind):
    model = fp4kit.prepare_qat(trained(kind)[0])
    model.save_pretrained(IN)
    fp4kit.convert_qat(model)
    for each in (*by_each_route(), model):
        assert_same_weights(each, model)
        # An adapter that is merged into the packed model must be kept in its turn.
        assert not small_updates.is_marked_qat(each)
    assert small_updates.QAT_KEY not in stated_in(OUT)
