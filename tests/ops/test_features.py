"""torch's own features give on our tensors and operators what they give on dense ones, or raise."""

import copy
import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad

import fp4kit
from fp4kit import extras
from fp4kit.core.packed import ExactDtype
from fp4kit.dispatch import cuda_graphs
from tests.graphs import captured
from tests.oracles import assert_same, relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore::fp4kit.SlowPathWarning", "ignore:There is a performance drop"
)


@pytest.fixture(params=["linear", "rotated", "residual", "grouped", "experts", "matmul", "packed x"])
def pair(request, device):
    """A function of x [4, 32] and a bias [32], and the same in dense torch."""
    weight, name = torch.randn(2, 64, 32, device=device) / 4, request.param
    if name == "matmul":
        return (
            lambda x, bias: extras.matmul(x, weight[0, :32] * bias, alpha=0.5, beta=2, c=bias),
            lambda x, bias: 0.5 * x @ (weight[0, :32] * bias) + 2 * bias,
        )
    if name in ("grouped", "experts"):
        first, second = fp4kit.quantize(weight), fp4kit.quantize(weight[:, :32])
        wide, narrow = first.dequantize(), second.dequantize()
        offsets, chosen = torch.tensor([[1, 4], [1, 1]], dtype=torch.int32, device=device)
        if name == "grouped":
            return (
                lambda x, bias: fp4kit.grouped_linear(x, second, offsets, bias.expand(2, -1)),
                lambda x, bias: torch.cat((x[:1] @ narrow[0].T, x[1:] @ narrow[1].T)) + bias,
            )
        module = fp4kit.nn.Experts(first, second)
        return (
            lambda x, bias: module(x, chosen[:1].expand(4, 1), bias[:4, None]),
            lambda x, bias: (
                (F.silu(x @ wide[1, :32].T) * (x @ wide[1, 32:].T)) @ narrow[1].T * bias[:4, None]
            ),
        )
    if name == "residual":
        w = extras.quantize_residual(weight[0, :32])
    else:
        w = fp4kit.quantize(weight[0, :32], rotation=16 if name == "rotated" else None)
    values = w.dequantize()
    if name == "packed x":
        return (
            lambda x, bias: x * fp4kit.linear(w, w, bias)[:4],
            lambda x, bias: x * F.linear(values, values, bias)[:4],
        )
    return lambda x, bias: F.linear(x, w, bias), lambda x, bias: F.linear(x, values, bias)


def by_duals(function, x, bias):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), bias)).tangent


def over_backward(function, x, bias):
    with forward_ad.dual_level():
        y = function(x := x.clone().requires_grad_(), bias)
        (dx,) = torch.autograd.grad(y, x, forward_ad.make_dual(torch.ones_like(y), y.detach().cos()))
        return forward_ad.unpack_dual(dx).tangent


def twice(function, x, bias):
    def inner(x):
        return func.jvp(lambda x: function(x, bias).sin(), (x,), (x.cos(),))[1]

    return func.jvp(inner, (x,), (x.sin(),))[1]


def negated(tensor):
    return torch.complex(tensor, tensor).conj().imag


FEATURES = {
    "jvp": lambda function, x, bias: func.jvp(function, (x, bias), (x.cos(), bias.sin()))[1],
    "jvp of the bias": lambda function, x, bias: func.jvp(
        lambda bias: function(x, bias), (bias,), (bias.sin(),)
    )[1],
    "jacfwd": lambda function, x, bias: func.jacfwd(function)(x, bias),
    "duals": by_duals,
    "forward over backward": over_backward,
    "jvp of jvp": twice,
    "a negated x": lambda function, x, bias: function(negated(x), bias),
    "a negated bias": lambda function, x, bias: function(x, torch._neg_view(bias)),
    "lazy zeros": lambda function, x, bias: (
        1 + function(torch._efficientzerotensor(4, 32, device=x.device), bias)
    ),
}


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_as_on_dense_weights(device, pair, feature, request):
    if "experts" in request.node.name and feature is over_backward:
        pytest.skip("torch has no forward rule for the gradient of its own SiLU")
    x, bias = torch.randn(4, 32, device=device), torch.randn(32, device=device)
    ours, theirs = (feature(function, x, bias) for function in pair)
    assert relative_error(ours, theirs.double()) < 1e-4


@pytest.mark.parametrize("rotation", [None, 16])
def test_fake_quantize_has_the_same_tangent_as_gradient(device, rotation):
    def function(x):
        return fp4kit.fake_quantize(x, "nvfp4", global_scale=2.0**-11, rotation=rotation)

    x, direction = torch.randn(2, 8, 64, device=device)
    (gradient,) = torch.autograd.grad(function(leaf := x.clone().requires_grad_()), leaf, direction)
    assert 0.1 < relative_error(gradient, direction.double()) < 0.9
    assert_same(func.jvp(function, (x,), (direction,))[1], gradient)


def test_lazy_views_are_quantised_by_their_values(device):
    x, scale = torch.randn(8, 64, device=device), torch.full((), 0.01, device=device)
    w = fp4kit.quantize(-x)
    assert_same(fp4kit.quantize(negated(x)).dequantize(), w.dequantize())
    assert_same(fp4kit.fake_quantize(negated(x), "nvfp4"), w.dequantize())
    results = (
        fp4kit.linear(x, w, activations="nvfp4", input_scale=each) for each in (scale, negated(-scale))
    )
    assert_same(*results)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_a_weight_that_changed_after_the_forward_pass_is_an_error(device, format, is_grouped):
    def module():
        stacks = (fp4kit.quantize(torch.randn(1, n, 32, device=device), format) for n in (64, 32))
        return (
            fp4kit.nn.Experts(*stacks)
            if is_grouped
            else fp4kit.nn.Linear(32, 8, device=device, format=format)
        )

    layer, x = module(), torch.randn(2, 32, device=device, requires_grad=True)
    y = layer(x, x.new_zeros(2, 1, dtype=torch.long), x.new_ones(2, 1)) if is_grouped else layer(x)
    layer.load_state_dict(module().state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_shared_memory_is_shared_whole(format):
    layer, x = fp4kit.nn.Linear(128, 64, format=format), torch.randn(3, 128)
    before = layer(x)
    assert not layer.weight.is_shared()
    assert layer.share_memory().weight.is_shared()
    assert_same(layer(x), before)
    other = pickle.loads(ForkingPickler.dumps(layer))
    other.weight.copy_(fp4kit.quantize(50 * torch.randn(64, 128), format))
    assert_same(layer(x), other(x))
    if format == "nvfp4":
        with pytest.raises(RuntimeError, match="no room for more global scales"):
            other.weight.copy_(fp4kit.quantize(torch.randn(64, 128), global_scale=torch.rand(64, 1) + 1))


def test_a_shallow_copy_never_has_new_codes_under_an_old_scale(device):
    w, new = (fp4kit.quantize(size * torch.randn(4, 32, device=device)) for size in (1, 50))
    before, twin = w.dequantize(), copy.copy(w)
    w.copy_(new)
    assert any(torch.equal(twin.dequantize(), each) for each in (before, new.dequantize()))


@pytest.mark.parametrize("call", [lambda w: w.apply_(abs), torch.from_dlpack, lambda w: w.__dlpack__()])
def test_its_empty_storage_is_never_read(call):
    with pytest.raises(NotImplementedError, match="dequantize"):
        call(fp4kit.quantize(torch.randn(4, 32)))


def spread(weight, bits):
    return fp4kit.quantize(torch.cat((weight[:, :32] * 2.0**-bits, weight[:, 32:]), 1), "mxfp4")


@pytest.mark.usefixtures("clean_memory")
@pytest.mark.parametrize("kind", ["scales", "global scales"])
def test_a_copy_that_a_captured_graph_would_misread_is_refused(fragment_gpu, kind, monkeypatch):
    # An earlier test may have left a graph alive, which must not count as the user's.
    earlier = [each for each in gc.get_objects() if type(each) is torch.cuda.CUDAGraph]
    monkeypatch.setattr(cuda_graphs, "own", set(earlier))
    weight, x = torch.randn(2, 64, 128, device=fragment_gpu, dtype=torch.float16)
    w, harmless, harmful = (
        (spread(weight.float(), bits) for bits in (0, 18, 40))
        if kind == "scales"
        else (fp4kit.quantize(weight, global_scale=each) for each in (1, 0.1, torch.rand(64, 1) + 1))
    )
    graph, y = captured(lambda: fp4kit.linear(x, w))
    w.copy_(harmless)
    with pytest.raises(RuntimeError, match="delete the graph first"):
        w.copy_(harmful)
    graph.replay()
    assert_same(y, fp4kit.linear(x, harmless))
    del graph
    gc.collect()
    assert_same(w.copy_(harmful).dequantize(), harmful.dequantize())


def test_that_refusal_needs_a_capture_and_a_live_graph(monkeypatch):
    w, by_row = (fp4kit.quantize(torch.randn(4, 32), global_scale=each) for each in (1, torch.ones(4, 1)))
    monkeypatch.setattr(cuda_graphs, "any_alive", lambda: True)
    w.clone().copy_(by_row)
    cuda_graphs.record_capture(w._packed, ExactDtype.UNKNOWN)
    with pytest.raises(RuntimeError, match="more global scales than it reads"):
        w.copy_(by_row)
    monkeypatch.setattr(cuda_graphs, "any_alive", lambda: False)
    assert_same(w.copy_(by_row).dequantize(), by_row.dequantize())
