"""The scaled backend's source, run as each architecture would run it. None of them is here."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.core.activations import ActQuant
from fp4kit.core.formats import FORMATS
from fp4kit.core.packed import ExactDtype
from fp4kit.dispatch import get_backend, select
from fp4kit.kernels.problem import GemmProblem
from tests.conftest import FP4_ARCHITECTURES
from tests.kernels.compiler import GPUS
from tests.kernels.emulation import as_python
from tests.oracles import BLOCK, assert_gemm, assert_same, rounded_activations, values_of
from tests.samples import rows, varied, weight

gemm_scaled = pytest.importorskip("fp4kit.kernels.gemm_scaled")
ARCH_SPECS = gemm_scaled.ARCH_SPECS
pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def info(fp4_units, format):
    info = get_backend(fp4_units.device).gpu
    if FORMATS[format] not in ARCH_SPECS[info.architecture].formats:
        pytest.skip("these units do not take the format")
    return info


def test_every_architecture_is_emulated():
    assert tuple(ARCH_SPECS) == FP4_ARCHITECTURES


@pytest.mark.parametrize("x_kind", ["fused_quant", "codes", "values"])
def test_each_tile_whole_and_split_on_a_ragged_shape(fp4_units, info, format, x_kind):
    device, scale = fp4_units.device, 0.01 if (x_kind, format) == ("fused_quant", "nvfp4") else None
    act_quant = ActQuant(None if x_kind == "values" else format, None, scale is not None)
    for tile in ARCH_SPECS[info.architecture].tiles[x_kind]:
        m, n, k = tile.block_m + 3, tile.block_n + 7, 2 * tile.block_k + BLOCK[format]
        w, bias = weight(n, k, format, device), torch.randn(n, device=device)
        for splits, dtype in ((2, FP16), (1, BF16))[: 1 if fp4_units.is_interpreted else 2]:
            x, y = rows(m, k, dtype, device), torch.empty(m, n, dtype=dtype, device=device)
            weight_fields = None, w._packed.layout, ExactDtype.FP16
            problem = GemmProblem(FORMATS[format], dtype, m, n, k, *weight_fields, dtype, FP32, act_quant)
            plan = get_backend(device).plan_with(gemm_scaled.ScaledConfig(x_kind, tile, splits), problem)
            plan.run(x, scale and torch.tensor(scale, device=device), w._packed, bias, y)
            assert_gemm(
                y, x if x_kind == "values" else rounded_activations(x, format, scale), values_of(w), bias
            )


@pytest.mark.parametrize("case", ["gaussian.bf16", "heavy.bf16"])
def test_golden_tensors_multiply_exactly(fp4_units, info, golden, format, case):
    peer = golden("mxfp4_torchao_even" if format == "mxfp4" else "nvfp4_modelopt")
    codes, scales, values = (
        peer[f"{case}.{part}"].to(fp4_units.device) for part in ("codes", "scales", "dequant")
    )
    multiplier = peer[f"{case}.global_multiplier"].item() if format == "nvfp4" else None
    w, x = (
        FP4Tensor.from_packed(codes, scales, format, global_scale=multiplier),
        golden("inputs")[f"{case}.input"],
    )
    assert fp4kit.explain(w, w).backend == "scaled"
    assert_gemm(fp4kit.linear(w, w, out_dtype=FP32), values, values)
    for some in (slice(5), slice(None)):
        options = {"activations": format, "input_scale": multiplier, "out_dtype": FP32}
        assert_gemm(fp4kit.linear(x[some].to(w.device), w, **options), values[some], values)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_scale_byte_with_16_bit_x(fp4_units, info, format, dtype):
    count = 253 if format == "mxfp4" else 127
    scales = torch.arange(count)[:, None] - torch.arange(64 // BLOCK[format]) * 20
    codes = torch.randint(0, 256, (count, 32), dtype=torch.uint8)
    w = FP4Tensor.from_packed(codes, scales.clamp(min=0).to(torch.uint8), format).to(fp4_units.device)
    x = torch.eye(64, dtype=dtype, device=w.device)
    assert fp4kit.explain(x, w).backend == "scaled"
    assert_same(fp4kit.linear(x, w, out_dtype=FP32), values_of(w).T)


def test_the_stored_layout_serves_the_general_kernel_too(fp4_units, format):
    dense = varied(2, 37, 96)
    w = fp4kit.quantize(dense.to(fp4_units.device), format, scale_rule=FORMATS[format].activation_rule)
    stored = w._packed.layout.from_portable(w.codes.cpu(), w.scales.cpu(), FORMATS[format])
    assert_same(w._packed.codes, stored[0])
    assert_same(w._packed.scales, stored[1])
    w, x = weight(37, 96, format, w.device), rows(3, 96, FP32, w.device)
    assert fp4kit.explain(x, w).backend == "general"
    assert_gemm(fp4kit.linear(x, w), x, values_of(w))


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_self_test_finds_a_wrong_convert(fp4_units, monkeypatch, is_sound):
    device, encode = fp4_units.device, gemm_scaled.encode_activations
    w, x = weight(40, 288, "mxfp4", device), rows(40, 288, BF16, device)
    monkeypatch.setitem(select._backends, device, replace(get_backend(device), is_tested=False))

    def with_nibbles_swapped(*arguments):
        codes, *scales = encode(*arguments)
        return codes << 4 | codes >> 4, *scales

    monkeypatch.setattr(gemm_scaled, "encode_activations", encode if is_sound else with_nibbles_swapped)
    with nullcontext() if is_sound else pytest.warns(fp4kit.SlowPathWarning, match="scaled GEMM failed"):
        y = fp4kit.linear(x, w, activations="mxfp4")
    assert_gemm(y, rounded_activations(x, "mxfp4"), values_of(w))
    assert fp4kit.explain(x, w, activations="mxfp4").backend == ("scaled" if is_sound else "general")


@given(tiles_m=st.integers(1, 20), tiles_n=st.integers(1, 20), splits=st.integers(1, 5))
def test_each_chiplet_gets_an_unbroken_run_of_the_work(tiles_m, tiles_n, splits):
    from fp4kit.kernels import gemm_scaled

    locate = as_python(gemm_scaled, tl=type("tl", (), {"minimum": min})).locate_cta
    blocks = tiles_m * tiles_n * splits
    in_order = [locate(block, blocks, tiles_m, tiles_n, 1) for block in range(blocks)]
    assert set(in_order) == {(s, i, j) for s in range(splits) for i in range(tiles_m) for j in range(tiles_n)}
    by_chiplet = sorted(range(blocks), key=lambda block: block % 8)
    assert [locate(block, blocks, tiles_m, tiles_n, 8) for block in by_chiplet] == in_order


@pytest.mark.parametrize("architecture", ARCH_SPECS)
@pytest.mark.parametrize("rounding", [None, "mxfp4"])
@given(m=st.integers(1, 5000), n=st.integers(1, 30000), blocks=st.integers(1, 1000))
def test_any_shape_gets_a_listed_tile_and_no_empty_part(architecture, rounding, m, n, blocks):
    units, info, k = ARCH_SPECS[architecture], GPUS[architecture], 32 * blocks
    request = GemmProblem(
        FORMATS["mxfp4"], BF16, m, n, k, None, units.layout, ExactDtype.FP8, BF16, None, ActQuant(rounding)
    )
    choice = gemm_scaled.choose_config(request, info)
    steps = -(-k // choice.tile.block_k)
    assert choice.tile in units.tiles[choice.x_kind]
    assert -(-steps // choice.split_k) * (choice.split_k - 1) < steps
    assert choice.split_k == 1 or choice.split_k * choice.tile.num_tiles(m, n) <= info.num_sms
