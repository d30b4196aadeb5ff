"""`quantize` and `dequantize`, on every back end."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor, reference
from fp4kit.core.formats import FORMATS
from tests import oracles
from tests.oracles import BLOCK, DTYPES, RULES, assert_same, values_of, without_minus_zero
from tests.samples import varied

FIXED_RULES = [pair for pair in RULES if pair[1] not in ("search", "four_over_six")]
PEERS = {
    **{("mxfp4", rule): f"mxfp4_torchao_{rule}" for rule in ("floor", "even", "ceil", "rceil")},
    ("nvfp4", "absmax"): "nvfp4_modelopt",
}


def peer_is_wrong(case, rule):
    """The faults that the golden files' README lists."""
    return (
        case.startswith(("subnormal", "huge"))
        or (case.startswith("all_zero") and rule == "absmax")
        or (case == "rule_edges_mx.fp32" and rule == "rceil")
    )


def block_errors(w, x):
    return (values_of(w).cpu().double() - x).square().unflatten(-1, (-1, BLOCK[w.format])).sum(-1)


@pytest.mark.parametrize(("format", "rule"), FIXED_RULES)
def test_fixed_rules_give_the_golden_bytes(backend, golden, format, rule):
    peer = golden(PEERS[format, rule])
    inputs = {name.removesuffix(".input"): x for name, x in golden("inputs").items()}
    cases = [case for case in inputs if not peer_is_wrong(case, rule)]
    assert len(cases) >= 20
    for case in cases:
        w = fp4kit.quantize(inputs[case].to(backend.device), format, scale_rule=rule)
        assert torch.equal(w.scales.cpu(), peer[f"{case}.scales"]), case
        assert torch.equal(without_minus_zero(w.codes), without_minus_zero(peer[f"{case}.codes"])), case
        assert torch.equal(w.dequantize(torch.float32).cpu(), peer[f"{case}.dequant"]), case
        if format == "nvfp4":
            assert w.global_scale.item() == peer[f"{case}.global_multiplier"].item(), case


@pytest.mark.parametrize("case", ["gaussian.bf16", "gaussian.fp32", "heavy.bf16", "heavy.fp32"])
def test_four_over_six_matches_its_authors(backend, golden, case):
    peer, x = golden("nvfp4_fouroversix_mse"), golden("inputs")[f"{case}.input"]
    w = fp4kit.quantize(x.to(backend.device), "nvfp4", scale_rule="four_over_six")
    theirs = (peer[f"{case}.dequant"].double() - x).square().unflatten(-1, (-1, 16)).sum(-1)
    torch.testing.assert_close(block_errors(w, x), theirs, rtol=1e-4, atol=0)
    assert_same(w.global_scale, peer[f"{case}.amax"] / 1536)


@pytest.mark.parametrize("rule", ["floor", "even", "ceil", "rceil"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mxfp4_equals_torchao(backend, rule, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = (torch.randn(48, 512) * torch.exp2(torch.randint(-100, 100, (48, 1)))).to(dtype)
    scales, codes = mx.to_mx(x, torch.float4_e2m1fn_x2, 32, mx.ScaleCalculationMode[rule.upper()])
    w = fp4kit.quantize(x.to(backend.device), "mxfp4", scale_rule=rule)
    assert_same(w.scales, scales.view(torch.uint8))
    assert_same(w.codes, codes.view(torch.uint8))


@pytest.mark.parametrize(("format", "rule"), FIXED_RULES)
@given(data=st.data())
def test_any_bits_quantise_as_in_the_reference(backend, format, rule, data):
    dtype = data.draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**31)))
    n, k = data.draw(st.integers(1, 20)), data.draw(st.integers(1, 9)) * BLOCK[format]
    x = torch.randint(0, 256, (n, k * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)
    x = (x.double() * 2.0 ** data.draw(st.sampled_from([0, -10, -130, -250]))).to(dtype)

    w = fp4kit.quantize(x.to(backend.device), format, scale_rule=rule)
    global_scale = (
        reference.global_scale_for(reference.finite_amax(x).max(), rule) if format == "nvfp4" else None
    )
    codes, scales = reference.quantize(x, FORMATS[format], rule, global_scale)
    assert_same(w.scales, scales)
    assert_same(w.codes, codes)
    assert_same(w.dequantize(), reference.dequantize(codes, scales, FORMATS[format], global_scale, dtype))


def test_elements_round_to_nearest_with_ties_to_even(backend):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    row = torch.cat([ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(9.0)), -ties])
    w = fp4kit.quantize(row.to(backend.device), "mxfp4", scale_rule="floor")
    assert w.dequantize()[:8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    assert_same(w.dequantize(), oracles.nearest_element(row))


SAMPLERS = {
    "normal": lambda: torch.randn(32, 256),
    "uniform": lambda: torch.rand(32, 256) * 2 - 1,
    "heavy": lambda: torch.distributions.StudentT(1.5).sample((32, 256)),
    "sparse": lambda: torch.randn(32, 256) * (torch.rand(32, 256) < 0.1),
    "wide": lambda: torch.randn(32, 256) * torch.exp2(-torch.arange(32.0))[:, None],
    "one above the rest": lambda: torch.where(torch.arange(256) % 16 == 0, 1 + 9 * torch.rand(32, 1), 1.0),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_search_finds_the_best_of_all_scales(backend, format, sampler):
    x = SAMPLERS[sampler]()
    w = fp4kit.quantize(x.to(backend.device), format)
    scales = oracles.SCALES[format][:253] if format == "mxfp4" else oracles.SCALES[format][1:127]
    scales = (scales if w.global_scale is None else scales * w.global_scale.cpu())[:, None, None, None]
    blocks = x.unflatten(-1, (-1, BLOCK[format]))
    every_error = ((oracles.nearest_element(blocks / scales) * scales).double() - blocks).square().sum(-1)
    rounding = 1e-12 * blocks.double().square().sum(-1)
    assert (block_errors(w, x) <= every_error.amin(0) * (1 + 1e-5) + rounding).all()


@pytest.mark.parametrize(("format", "bound"), [("nvfp4", 0.00665), ("mxfp4", 0.01248)])
def test_search_error_on_normal_values(device, format, bound):
    x = torch.randn(2048, 2048)
    assert block_errors(fp4kit.quantize(x.to(device), format), x).sum() / x.double().square().sum() <= bound


@pytest.mark.parametrize("power", [-90, 110])
def test_search_does_not_depend_on_magnitude(backend, format, power):
    x = varied(16, 128).to(backend.device)
    assert_same(fp4kit.quantize(x * 2.0**power, format).codes, fp4kit.quantize(x, format).codes)


@pytest.mark.parametrize(("format", "rule"), RULES)
def test_zeros_stay_zeros(backend, format, rule):
    x = torch.zeros(3, 64, device=backend.device)
    x[1] = -0.0
    w = fp4kit.quantize(x, format, scale_rule=rule)
    assert not w.codes.any()
    assert_same(w.dequantize(), torch.zeros(3, 64))
    assert w.global_scale is None if format == "mxfp4" else w.global_scale.item() == 1


@pytest.mark.parametrize(("format", "rule"), RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_finite_extremes_stay_finite(backend, format, rule, dtype):
    info = torch.finfo(dtype)
    for peak in (info.max, info.tiny * 16):
        x = (torch.linspace(-1, 1, 128, dtype=torch.float64) * peak).to(dtype).view(2, 64)
        w = fp4kit.quantize(x.to(backend.device), format, scale_rule=rule)
        for out_dtype in DTYPES:
            assert w.dequantize(out_dtype).isfinite().all()
        assert (w.dequantize().cpu().double() - x).abs().max() <= 0.26 * peak


@pytest.mark.parametrize(("format", "rule"), RULES)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_spoils_only_its_block(backend, format, rule, poison):
    x = varied(4, 128).to(backend.device)
    x[2, 70] = 0
    expected = fp4kit.quantize(x, format, scale_rule=rule).dequantize()
    expected[2, 64 : 64 + BLOCK[format]] = math.nan
    x[2, 70] = poison
    assert_same(fp4kit.quantize(x, format, scale_rule=rule).dequantize(), expected)


@pytest.mark.parametrize("rule", ["absmax", "four_over_six", "search"])
def test_a_given_global_scale_saturates(backend, rule):
    x = torch.full((2, 16), 1e30, device=backend.device)
    w = fp4kit.quantize(x, "nvfp4", scale_rule=rule, global_scale=2.0**-100)
    assert (w.dequantize() == 2688 * 2.0**-100).all()


@pytest.mark.parametrize("shape", [(), (3, 1, 1), (3, 5, 1), (5, 1)], ids=str)
def test_global_scales_broadcast(backend, shape):
    x, global_scale = varied(3, 5, 48), torch.rand(shape) * 0.1 + 0.01
    w = fp4kit.quantize(x.to(backend.device), "nvfp4", scale_rule="absmax", global_scale=global_scale)
    codes, scales = reference.quantize(x, FORMATS["nvfp4"], "absmax", global_scale)
    assert_same(w.global_scale, global_scale)
    assert_same(w.dequantize(), oracles.decode(codes, scales, "nvfp4", global_scale))


def test_each_matrix_is_quantised_alone(backend, format):
    x = (varied(2, 2, 19, 96) * torch.tensor([1e-3, 1, 50, 0]).view(2, 2, 1, 1)).to(backend.device)
    alone = [fp4kit.quantize(matrix, format).dequantize() for matrix in x.flatten(0, 1)]
    assert_same(fp4kit.quantize(x, format).dequantize(), torch.stack(alone).view(x.shape))


def test_strides_and_alignment_do_not_matter(backend, format):
    base = torch.randn(131, 131, dtype=torch.bfloat16).to(backend.device)
    for x in (base[1:20, 1:97], base.T[:33, :64], base[::7, :128:2], base[:1, :32].expand(5, 32)):
        strided, contiguous = fp4kit.quantize(x, format), fp4kit.quantize(x.contiguous(), format)
        assert_same(strided.dequantize(), contiguous.dequantize())


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (0, 4, 32), (2, 0, 32), (0,)], ids=str)
def test_empty_tensors(backend, format, shape):
    w = fp4kit.quantize(torch.zeros(shape, device=backend.device), format)
    assert w.shape == w.dequantize().shape == shape
    assert w.codes.shape == (*shape[:-1], shape[-1] // 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_scale_byte_with_every_code(backend, format, dtype):
    codes = (torch.arange(16, dtype=torch.uint8) * 15 + 15).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32 // BLOCK[format])
    w = FP4Tensor.from_packed(codes.to(backend.device), scales.to(backend.device), format)
    assert_same(w.codes, codes)
    assert_same(w.scales, scales)
    exact, limit = oracles.decode(codes, scales, format), torch.finfo(dtype).max
    assert_same(w.dequantize(dtype), torch.where(exact.isinf(), exact, exact.clamp(-limit, limit)).to(dtype))


def test_every_e8m0_byte_as_torchao_reads_it(backend, golden):
    layouts = golden("layouts")
    codes, scales = (layouts[f"every_e8m0.{part}"].to(backend.device) for part in ("codes", "scales"))
    assert_same(
        FP4Tensor.from_packed(codes, scales, "mxfp4").dequantize(torch.float32), layouts["every_e8m0.dequant"]
    )


@pytest.mark.parametrize("shape", [(32,), (1, 32), (17, 96), (2, 33, 288)], ids=str)
def test_stored_bytes_are_the_layouts_with_zero_padding(backend, format, shape):
    quantised = fp4kit.quantize(varied(*shape).to(backend.device), format)
    codes, scales = quantised.codes, quantised.scales
    for w in (quantised, FP4Tensor.from_packed(codes, scales, format)):
        expected = w._packed.layout.from_portable(codes.cpu(), scales.cpu(), FORMATS[format])
        assert_same(w._packed.codes, expected[0])
        assert_same(w._packed.scales, expected[1])


def test_bits_per_value(backend, format):
    n, k = 128, 256
    w = fp4kit.quantize(
        torch.randn(n, k, device=backend.device), format, scale_rule=FORMATS[format].activation_rule
    )
    blocks, global_scale = n * k * {"mxfp4": 4.25, "nvfp4": 4.5}[format] / 8, 4 * (format == "nvfp4")
    assert w.nbytes - blocks - global_scale in (0, n)
