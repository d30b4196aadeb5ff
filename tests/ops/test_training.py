"""`fake_quantize` among torch's other machinery, and the grouped GEMM of adapters on experts."""

import pytest
import torch

import fp4kit
from tests.graphs import captured, compiled
from tests.oracles import assert_same, relative_error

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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_dense_grouped_gemm_and_its_gradients(backend, dtype):
    shapes = [(3, 40), (20, 1)] if backend.is_interpreted else [(3, 2880), (2888, 16), (199, 130), (1, 1)]
    # An empty expert, an offset that goes backwards, and rows past the last.
    offsets, spans = (
        torch.tensor([70, 70, 9, 71, 140], dtype=torch.int32),
        {0: (0, 70), 3: (70, 71), 4: (71, 140)},
    )
    for n, k in shapes:
        x, w, dy = (torch.randn(shape).to(dtype) for shape in ((150, k), (5, k, n), (150, n)))
        exact = [x.double().requires_grad_(), w.double().requires_grad_()]
        y = torch.cat(
            [*(exact[0][slice(*rows)] @ exact[1][e] for e, rows in spans.items()), torch.zeros(10, n)]
        )
        x[140:], dy[140:] = torch.nan, torch.nan
        ours = [each.to(backend.device).requires_grad_() for each in (x, w)]
        got = torch.ops.fp4kit.grouped_mm(ours[0], ours[1].mT, offsets.to(backend.device))
        results = got, *torch.autograd.grad(got, ours, dy.to(backend.device))
        for pair in zip(results, (y, *torch.autograd.grad(y, exact, dy.double())), strict=True):
            assert relative_error(pair[0].cpu(), pair[1]) < max(torch.finfo(dtype).eps / 2, 2e-6)


def test_the_dense_grouped_operators_keep_torchs_rules(device):
    offsets = torch.tensor([3, 7], dtype=torch.int32, device=device)
    x, w, dy = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((8, 5), (2, 3, 5), (8, 3))
    )
    torch.library.opcheck(torch.ops.fp4kit.grouped_mm, (x, w, offsets))
    torch.library.opcheck(torch.ops.fp4kit.grouped_outer, (dy, x, offsets))
    y, tangent = torch.func.jvp(lambda *pair: torch.ops.fp4kit.grouped_mm(*pair, offsets), (x, w), (x, w))
    assert_same(tangent, 2 * y)
