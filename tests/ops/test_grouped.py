"""`grouped_linear` as a part of PyTorch, its errors, and its check of itself."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.dispatch import get_backend
from tests.graphs import captured, compiled
from tests.oracles import assert_gemm, assert_grouped, values_of
from tests.samples import offsets_for, rows, stack

pytestmark = pytest.mark.filterwarnings("ignore::fp4kit.SlowPathWarning")
BF16 = torch.bfloat16


def test_errors():
    w, x, offsets = stack(3, 8, 32, "nvfp4", "cpu"), rows(5, 32, BF16, "cpu"), offsets_for([1, 2, 2], "cpu")
    many = fp4kit.quantize(torch.empty(4097, 1, 32, device="meta"))
    for changes, kind, message in (
        ({"w": w.dequantize()}, TypeError, "w must be an FP4Tensor"),
        ({"w": fp4kit.quantize(x)}, ValueError, r"stack of experts \[E, N, K\], got shape \[5, 32\]"),
        ({"w": many}, ValueError, r"at most 4096 experts .* \[4097, 1, 32\]"),
        ({"x": x[None]}, ValueError, r"x must be a matrix .* got \[1, 5, 32\]"),
        ({"x": x[:, :16]}, ValueError, r"\[..., 32\] to match w \[3, 8, 32\], got \[5, 16\]"),
        ({"x": fp4kit.quantize(x)}, TypeError, "x must not be quantised"),
        ({"offsets": [1, 3, 5]}, TypeError, "offsets must be a torch.Tensor, got list"),
        ({"offsets": offsets.long()}, TypeError, "torch.int32, got torch.int64"),
        ({"offsets": offsets[:2]}, ValueError, r"shape \[3\], one for each expert, got \[2\]"),
        ({"offsets": offsets.to("meta")}, ValueError, "offsets are on meta"),
        ({"bias": torch.ones(8)}, ValueError, r"bias must have shape \[3, 8\], got \[8\]"),
        ({"activations": "int4"}, ValueError, "got 'int4'"),
        ({"input_scale": 1.0}, ValueError, "needs activations='nvfp4'"),
        ({"activations": "nvfp4", "input_scale": torch.ones(5)}, ValueError, "each of 3 experts, got shape"),
        (
            {"activations": "nvfp4", "input_scale": torch.tensor([1, 0, 1.0])},
            ValueError,
            "positive, .* got 0",
        ),
    ):
        with pytest.raises(kind, match=message):
            fp4kit.grouped_linear(**{"x": x, "w": w, "offsets": offsets} | changes)


def test_explain(device):
    w, x = stack(3, 8, 32, "mxfp4", device), rows(5, 32, BF16, device)
    explanation = fp4kit.explain(x, w, activations="fp8")
    assert explanation.backend == get_backend(device).name
    assert explanation.kernel.startswith("quantise x to fp8, then ")
    assert fp4kit.explain(x[:0], w).kernel == "none"


def test_compiles_whole_with_gradients_of_both_orders(device, format, clean_memory):
    w, offsets = stack(3, 24, 32, format, device), offsets_for([4, 0, 3], device)
    x, bias = (
        rows(9, 32, BF16, device).requires_grad_(),
        torch.randn(3, 24, device=device, requires_grad=True),
    )
    dy = rows(9, 32, BF16, device)[:, :24].requires_grad_()
    results = []
    for call in (compiled(fp4kit.grouped_linear, device), fp4kit.grouped_linear):
        y = call(x, w, offsets, bias)
        results.append(
            (y, *torch.autograd.grad(y, (x, bias), dy, create_graph=call is fp4kit.grouped_linear))
        )
    torch.testing.assert_close(*results)
    assert_grouped(torch.autograd.grad(results[1][1], dy, x.detach())[0], x.detach(), values_of(w), offsets)


def bias_gradient(dy, offsets):
    w = stack(len(offsets), dy.shape[1], 32, "mxfp4", dy.device)
    bias = torch.zeros(w.shape[:2], device=dy.device, requires_grad=True)
    y = fp4kit.grouped_linear(dy.new_zeros(len(dy), 32), w, offsets, bias)
    return lambda: torch.autograd.grad(y, bias, dy, retain_graph=True)[0]


@pytest.mark.parametrize(
    ("m", "ends", "runs"),
    [
        (6, [2, 2, 5], [2, 0, 3, 1]),
        (6, [-1, 4, 3, 99], [0, 4, 0, 2, 0]),
        (0, [0, 0], [0, 0, 0]),
        (3, [], [3]),
    ],
)
def test_a_bias_gets_the_gradient_of_its_own_rows_alone(device, m, ends, runs):
    dy = torch.arange(m * 8.0, device=device).view(m, 8).bfloat16()
    dy[:1, 0], dy[5:, 1] = torch.inf, torch.nan
    sums = torch.stack([part.float().sum(0) for part in dy.split(runs)])
    gradient = bias_gradient(dy, torch.tensor(ends, dtype=torch.int32, device=device))()
    torch.testing.assert_close(gradient, sums[:-1], rtol=0, atol=0, equal_nan=True)


def test_the_bias_gradient_holds_nothing_the_size_of_experts_times_rows(device, clean_memory):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            results = func(*args, **(kwargs or {}))
            self.largest = max(self.largest, *(each.numel() for each in tree_leaves(results)))
            return results

    dy = rows(1024, 16, BF16, device)
    differentiate = bias_gradient(dy, offsets_for([2] * 512, device))
    with Sizes() as sizes:
        differentiate()
    assert sizes.largest == dy.numel()


@pytest.mark.parametrize("m", [8, 100, 3000])
def test_a_graph_follows_the_offsets(gpu, format, m):
    """They are written by the launch just ahead."""
    w, x = stack(6, 4000, 256, format, gpu), rows(m, 256, BF16, gpu)
    counts, values = torch.zeros(6, dtype=torch.int32, device=gpu), values_of(w)
    graph, y = captured(lambda: fp4kit.grouped_linear(x, w, counts.cumsum(0, dtype=torch.int32)))
    for loads in ([m // 6] * 6, [0, 0, 0, m, 0, 0], [0] * 6, [1, m - 6, 1, 0, 1, 1]):
        counts.copy_(torch.tensor(loads))
        graph.replay()
        assert_grouped(y, x, values, counts.cumsum(0))


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("m", [4, 300])
def test_a_stack_of_more_than_2_to_the_32_bytes(gpu, m):
    if torch.cuda.mem_get_info(gpu)[0] < 20e9:
        pytest.skip("needs 20 GB")
    last = stack(1, 8192, 8192, "mxfp4", gpu)
    w = FP4Tensor.from_packed(*(part.expand(136, -1, -1) for part in (last.codes, last.scales)), "mxfp4")
    for part in (w._packed.codes, w._packed.scales):
        part[:-1] = 0
    x = rows(m, 8192, BF16, gpu)
    assert_gemm(fp4kit.grouped_linear(x, w, offsets_for([0] * 135 + [m], gpu)), x, values_of(last)[0])


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_outputs(gpu):
    m, w = (1 << 19) + 700, stack(2, 4096, 32, "nvfp4", gpu)
    x = torch.randn(m, 32, dtype=BF16, device=gpu)
    y = fp4kit.grouped_linear(x, w, offsets_for([m - 500, 400], gpu))
    assert_grouped(y[-600:], x[-600:], values_of(w), torch.tensor([100, 500]))
