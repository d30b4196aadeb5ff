"""The kernels between a decoder's GEMMs, against fp64, and weights joined into one."""

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.core.layouts import AITER, BLOCKED, FRAGMENT, PORTABLE
from fp4kit.dispatch import concat, get_backend, packing
from fp4kit.reference.decode import AttentionLayer, DecodeState
from tests.conftest import use_backend
from tests.oracles import relative_error

kernels = pytest.importorskip("fp4kit.kernels.decode")
TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}


@pytest.fixture(params=["interpreter-portable", "gpu-fragment"])
def on_device(request, monkeypatch):
    if (
        request.param.startswith("interpreter")
        and request.node.callspec.params.get("dtype") == torch.bfloat16
    ):
        pytest.skip("the interpreter cannot compute in bf16")
    return get_backend(use_backend(request.param, monkeypatch).device)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * weight.double()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("key_heads", "group", "size", "length", "capacity", "has_norms", "window"),
    [
        (2, 4, 128, 300, 333, False, None),
        (2, 8, 64, 300, 333, False, 128),
        (1, 3, 80, 64, 65, True, None),
        (3, 1, 8, 1, 200, False, 5),
        (1, 16, 256, 70, 71, True, None),
    ],
)
def test_attention(on_device, dtype, key_heads, group, size, length, capacity, has_norms, window):
    """Those with a window have sinks too, as gpt-oss does."""

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=on_device.device)

    q, k, v = random(2, (group + 2) * key_heads * size).split(
        [each * key_heads * size for each in (group, 1, 1)], 1
    )
    cache, norms = random(2, 2, key_heads, capacity, size), random(2, size) if has_norms else (None, None)
    cache[..., length:, :] = torch.nan
    angles, before = random(2, size // 2).float(), cache.clone()
    # The second sequence is nearly all padding, so some splits see nothing.
    visible = (torch.arange(capacity) >= torch.tensor([[0], [length - 2]])).to(on_device.device)
    filled = torch.tensor([length], dtype=torch.int32, device=on_device.device)
    context = DecodeState(filled, visible, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    sinks = window and 3 * random(key_heads * group)
    out = kernels.decode_attention(
        on_device.gpu, q, k, v, AttentionLayer(*cache, size**-0.5, *norms, 1e-3, sinks, window), context
    )

    def turned(rows, norm):
        x = rows.double().view(2, -1, size)
        z = torch.complex(*(x if norm is None else rms_norm(x, norm)).chunk(2, -1))
        z = z * torch.exp(1j * angles.double())[:, None]
        return torch.cat((z.real, z.imag), -1)

    keys, values = before[..., : length + 1, :].double()
    keys[:, :, length], values[:, :, length] = turned(k, norms[1]), v.view(2, -1, size)
    scores = turned(q, norms[0]).view(2, key_heads, group, size) @ keys.mT * size**-0.5
    scores.masked_fill_(~visible[:, None, None, : length + 1], -torch.inf)
    if window:
        scores[..., :-window] = -torch.inf
        scores = torch.cat((scores, sinks.view(key_heads, group, 1).expand(2, -1, -1, -1)), -1)
    exact = scores.softmax(-1)[..., : length + 1] @ values
    assert relative_error(out, exact.view(2, -1)) < TOLERANCES[dtype]
    assert relative_error(cache[0, :, :, length], keys[:, :, length]) < TOLERANCES[dtype]
    before[0, :, :, length], before[1, :, :, length] = cache[0, :, :, length], values[:, :, length]
    torch.testing.assert_close(cache, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [24, 2880])
def test_the_norm_and_the_gate(on_device, dtype, width):
    residual, update, (weight, *_) = 300 * torch.randn(3, 3, width, device=on_device.device).to(dtype)
    total, weight = residual + update, weight / 300
    for terms in ((residual, update), (total, None)):
        summed, out = kernels.fused_add_rms_norm(on_device.gpu, *terms, weight, 1e-3)
        assert torch.equal(summed, total)
        assert torch.equal(residual + update, total)
        assert relative_error(out, rms_norm(total.double(), weight)) < TOLERANCES[dtype]

    gates, ups = (5 * torch.randn(3, 2 * width, device=on_device.device).to(dtype)).chunk(2, 1)
    gates[0, :2] = torch.tensor([-200.0, 200.0])
    exact = gates.double() * gates.double().sigmoid() * ups.double()
    assert (
        relative_error(kernels.silu_and_mul(on_device.gpu, gates, ups.contiguous()), exact)
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_routers_logits(on_device, dtype):
    x, weight, bias = (
        torch.randn(shape, device=on_device.device).to(dtype) for shape in ((3, 2880), (5, 2880), 5)
    )
    exact = x.double() @ weight.double().T
    assert relative_error(kernels.router_logits(on_device.gpu, x, weight, None), exact) < TOLERANCES[dtype]
    assert (
        relative_error(kernels.router_logits(on_device.gpu, x, weight, 9 * bias), exact + 9 * bias)
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalises"), [(3, 3, False), (100, 8, False), (32, 4, True)]
)
def test_the_routers_choice(on_device, experts, top_k, renormalises):
    logits = (torch.randn(5, experts, device=on_device.device) * 3 - 2).half()
    logits[1], logits[2, 1:], logits[4] = logits[1].round(), -torch.inf, torch.nan
    chosen, shares = kernels.topk_softmax(on_device.gpu, logits, top_k, renormalises)
    expected = [sorted(range(experts), key=lambda each: -row[each])[:top_k] for row in logits[:4].tolist()]
    assert chosen.tolist() == [*expected, list(range(top_k))]
    exact = logits.double().softmax(-1).gather(-1, chosen)[:4]
    assert relative_error(shares[:4], exact / exact.sum(-1, keepdim=True) if renormalises else exact) < 1e-5


@pytest.mark.parametrize(
    ("layout", "tile"), [(PORTABLE, 1), (FRAGMENT, 16), (BLOCKED, 128), (AITER, 256)], ids=str
)
def test_joined_weights_share_their_bytes_in_every_layout(format, layout, tile):
    weights = [fp4kit.quantize(torch.randn(n, 96) * n, format) for n in (tile, 2 * tile, 7)]
    expected = torch.cat([weight.dequantize() for weight in weights])
    parts = [get_backend(torch.device("cpu")).repack(weight._packed, layout) for weight in weights]
    assert concat.can_concat(parts)
    assert concat.can_concat(parts[::-1]) == (tile == 1)
    whole = concat.concat_weights(parts)

    def values(packed):
        return FP4Tensor(packing.to_portable(packed), torch.float32).dequantize()

    assert torch.equal(values(whole), expected)
    assert torch.equal(torch.cat(list(map(values, parts))), expected)
    assert (
        concat.concat_weights(parts).codes.data_ptr() == whole.codes.data_ptr() == parts[0].codes.data_ptr()
    )
