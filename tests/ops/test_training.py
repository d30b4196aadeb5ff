"""`fake_quantize` among torch's other machinery."""

import pytest
import torch

import fp4kit
from tests.graphs import captured, compiled
from tests.oracles import assert_same

pytestmark = pytest.mark.usefixtures("clean_memory")
OPTIONS = [
    {"format": "mxfp4", "scale_rule": "floor", "rotation": 32},
    {"format": "nvfp4"},
    {"format": "nvfp4", "global_scale": 0.001},
]
each_way = pytest.mark.parametrize("options", OPTIONS, ids=str)


def with_gradient(function, x):
    y = function(x)
    return torch.stack((y, torch.autograd.grad(y.square().sum(), x)[0])).detach()


@each_way
def test_it_compiles(device, options):
    def model(x):
        return fp4kit.fake_quantize(x * 2, **options)

    fast = compiled(model, device)
    for m in (9, 12, 40):
        x = torch.randn(m, 64, device=device, requires_grad=True)
        assert_same(with_gradient(fast, x), with_gradient(model, x))


@each_way
def test_forward_and_backward_in_a_graph(fragment_gpu, options):
    x = torch.randn(40, 256, device=fragment_gpu, dtype=torch.bfloat16)

    def step():
        return with_gradient(lambda x: fp4kit.fake_quantize(x, **options), x.detach().requires_grad_())

    graph, result = captured(step)
    x.normal_(std=3)
    graph.replay()
    assert_same(result, step())


def test_the_operators_keep_torchs_rules(device):
    x = torch.randn(8, 64, device=device).T.contiguous().T.requires_grad_()
    clipped = torch.randint(256, (8, 8), dtype=torch.uint8, device=device)
    torch.library.opcheck(torch.ops.fp4kit.fake_quantize, (x, "nvfp4", "absmax", None, None))
    torch.library.opcheck(torch.ops.fp4kit.drop_clipped, (x, clipped, 32))


def test_second_derivatives(device):
    x = torch.randn(16, 64, device=device, requires_grad=True)
    y = fp4kit.fake_quantize(x, "mxfp4", scale_rule="floor")
    (kept,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), x)[0], 2 * kept)


def test_autocast_and_inference_mode_change_nothing(device, format):
    x = torch.randn(16, 64, device=device)
    expected = fp4kit.fake_quantize(x, format, rotation=32)
    with torch.autocast(device.type), torch.inference_mode():
        assert_same(fp4kit.fake_quantize(x, format, rotation=32), expected)
    assert fp4kit.fake_quantize(x.to("meta"), format).shape == x.shape


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(fragment_gpu):
    if torch.cuda.get_device_properties(fragment_gpu).total_memory < 32e9:
        pytest.skip("needs 32 GB")
    x = torch.zeros(2**20 + 40, 2048, dtype=torch.bfloat16, device=fragment_gpu)
    tail = x[-40:].normal_().clone().requires_grad_()
    x.requires_grad_()
    for each in (x, tail):
        y = fp4kit.fake_quantize(each, "mxfp4", scale_rule="floor")
        y.backward(y.detach())
    assert_same(x.grad[-40:], tail.grad)
