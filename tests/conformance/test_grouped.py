"""`grouped_linear`, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4kit
from fp4kit import FP4Tensor
from tests.kernels import cpus
from tests.oracles import (
    BLOCK,
    DTYPES,
    assert_grouped,
    assert_same,
    relative_error,
    rotated,
    rounded_activations,
    values_of,
)
from tests.samples import offsets_for, rows, stack

MORE_BACKENDS = cpus.as_parameters(cpus.BACKENDS)
pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("counts", "tail", "n", "k"),
    [([1], 0, 1, 16), ([0, 3, 0, 0, 1, 0], 2, 24, 48), ([70, 0, 1, 33], 0, 72, 160), ([0, 0], 5, 33, 64)],
    ids=str,
)
def test_awkward_groups(backend, format, dtype, counts, tail, n, k):
    k += k % BLOCK[format]
    w, offsets = stack(len(counts), n, k, format, backend.device), offsets_for(counts, backend.device)
    x, bias = (
        rows(sum(counts) + tail, k, dtype, backend.device),
        torch.randn(len(counts), n).to(w.device, dtype),
    )
    x[sum(counts) :] = torch.nan
    y = fp4kit.grouped_linear(x, w, offsets, bias)
    assert (y.dtype, y.device, y.is_contiguous()) == (dtype, x.device, True)
    assert_grouped(y, x, values_of(w), offsets, bias)


@settings(max_examples=8)
@given(offsets=st.lists(st.integers(-3, 24) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=5, max_size=5))
def test_any_offsets_stay_within_x(backend, offsets):
    """x and the result's neighbours in memory are NaN, so a row from outside would show."""
    w, around = stack(5, 24, 32, "mxfp4", backend.device), torch.full((60, 32), torch.nan, dtype=BF16)
    x = around.to(backend.device)[20:40].copy_(rows(20, 32, BF16, backend.device))
    y = fp4kit.grouped_linear(x, w, torch.tensor(offsets, dtype=torch.int32, device=x.device))
    meant = [min(max(0, *offsets[: expert + 1]), 20) for expert in range(5)]
    assert_grouped(y, x, values_of(w), torch.tensor(meant))


@pytest.mark.parametrize("shape", [(1,), (3, 1, 1), (3, 24, 1), (24, 1)], ids=str)
def test_each_kind_of_global_scale(backend, shape):
    w, x = stack(3, 24, 32, "nvfp4", backend.device, shape), rows(9, 32, BF16, backend.device)
    offsets = offsets_for([2, 3, 4], backend.device)
    assert_grouped(fp4kit.grouped_linear(x, w, offsets), x, values_of(w), offsets)


def test_more_experts_than_a_window(backend):
    counts = [0] * 140
    counts[3], counts[127], counts[128], counts[139] = 1, 2, 1, 3
    w, x = stack(140, 8, 32, "nvfp4", backend.device), rows(7, 32, BF16, backend.device)
    offsets = offsets_for(counts, backend.device)
    assert_grouped(fp4kit.grouped_linear(x, w, offsets), x, values_of(w), offsets)


def test_strided_operands(backend):
    w, x = stack(3, 24, 64, "mxfp4", backend.device), rows(64, 16, BF16, backend.device).T[1:8]
    offsets = offsets_for([2, 0, 1, 0, 4, 0], backend.device)[::2]
    bias = torch.randn(24, 3, device=backend.device).T
    assert_grouped(fp4kit.grouped_linear(x, w, offsets, bias), x, values_of(w), offsets, bias)


def test_a_row_that_is_not_finite_stays_its_own(backend, format):
    w, x = stack(2, 24, 32, format, backend.device), rows(6, 32, BF16, backend.device)
    offsets = offsets_for([3, 3], backend.device)
    clean = fp4kit.grouped_linear(x, w, offsets)
    x[3, 5] = torch.nan
    clean[3] = torch.nan
    assert_same(fp4kit.grouped_linear(x, w, offsets), clean)


def test_scales_beyond_the_fast_kernels(backend):
    w = stack(2, 16, 32, "nvfp4", backend.device)
    w = FP4Tensor.from_packed(w.codes, w.scales | 0x80, "nvfp4", global_scale=w.global_scale)
    x, offsets = rows(5, 32, BF16, backend.device), offsets_for([2, 3], backend.device)
    assert fp4kit.explain(x, w).backend != "fragment"
    assert_grouped(fp4kit.grouped_linear(x, w, offsets), x, values_of(w), offsets)


@pytest.mark.parametrize("activations", ["mxfp4", "nvfp4", "fp8"])
def test_quantised_activations(backend, activations):
    w, x = stack(3, 24, 64, "nvfp4", backend.device), rows(9, 64, torch.float16, backend.device)
    offsets = offsets_for([5, 0, 3], backend.device)
    y = fp4kit.grouped_linear(x, w, offsets, activations=activations)
    assert y.dtype == x.dtype
    assert_grouped(y, rounded_activations(x, activations), values_of(w), offsets)


@pytest.mark.parametrize("scales", [[0.002], [0.0003, 1.0, 0.01]], ids=str)
def test_an_input_scale_for_all_experts_or_for_each(backend, scales):
    w, x = stack(3, 24, 64, "nvfp4", backend.device), rows(9, 64, BF16, backend.device)
    offsets, given = offsets_for([5, 0, 3], backend.device), torch.tensor(scales, device=backend.device)
    y = fp4kit.grouped_linear(x, w, offsets, activations="nvfp4", input_scale=given)
    rounded = [
        rounded_activations(x[:5], "nvfp4", scales[0]),
        rounded_activations(x[5:], "nvfp4", scales[-1]),
    ]
    assert_grouped(y, torch.cat(rounded), values_of(w), offsets)


def test_rotation(backend, format):
    w = fp4kit.quantize(torch.randn(2, 24, 64, device=backend.device), format, rotation=32)
    x, offsets = rows(7, 64, torch.float32, backend.device), offsets_for([3, 4], backend.device)
    weights = rotated(values_of(w), 32)
    exact = torch.cat((x[:3].double() @ weights[0].T, x[3:].double() @ weights[1].T))
    assert relative_error(fp4kit.grouped_linear(x, w, offsets), exact) < 1e-4


@pytest.mark.parametrize(
    ("experts", "m", "n", "k"), [(2, 0, 8, 32), (0, 3, 8, 32), (2, 3, 0, 32), (2, 3, 8, 0)]
)
def test_empty_gemms(backend, experts, m, n, k):
    w = fp4kit.quantize(torch.zeros(experts, n, k, device=backend.device), "mxfp4")
    offsets, bias = offsets_for([1] * experts, backend.device), torch.randn(experts, n, device=backend.device)
    y = fp4kit.grouped_linear(torch.ones(m, k, device=backend.device), w, offsets, bias)
    expected = torch.zeros(m, n)
    expected[:experts] = bias[:m]
    assert_same(y, expected)


@pytest.mark.parametrize(
    ("dtype", "rotation", "bound"),
    [(BF16, None, 4e-3), (torch.float16, None, 5e-4), (torch.float32, 16, 1e-5)],
    ids=str,
)
@pytest.mark.parametrize("first", [18, 70])
def test_gradients(backend, format, dtype, rotation, bound, first):
    if backend.is_interpreted and first > 18:
        pytest.skip("it has one tile for all sizes")
    end = first + 2
    w = fp4kit.quantize(torch.randn(3, 72, 96, device=backend.device), format, rotation=rotation)
    x, bias = (
        rows(end + 1, 96, dtype, w.device).requires_grad_(),
        torch.randn(3, 72, device=w.device, requires_grad=True),
    )
    offsets, dy = offsets_for([first, 0, 2], w.device), rows(end + 1, 80, dtype, w.device)[:, :72]
    dy[end] = torch.nan
    fp4kit.grouped_linear(x, w, offsets, bias).backward(dy)

    weights, dy = rotated(values_of(w), rotation) if rotation else values_of(w).double(), dy.double()
    assert (
        relative_error(x.grad[:end], torch.cat((dy[:first] @ weights[0], dy[first:end] @ weights[2]))) < bound
    )
    assert not x.grad[end].any()
    assert (
        relative_error(bias.grad, torch.stack([part.sum(0) for part in dy[:end].split([first, 0, 2])])) < 1e-6
    )
