"""The kernels between a decoder's GEMMs, on each device and against fp64, and weights joined into one."""

import functools
from types import SimpleNamespace

import pytest
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.core.layouts import AITER, BLOCKED, FRAGMENT, PORTABLE
from fp4kit.dispatch import concat, fused_ops, get_backend, packing
from fp4kit.dispatch.moe import moe_kernels
from fp4kit.kernels.cpu import attention, decode, gemv, router
from fp4kit.kernels.cpu.graph import Graph
from fp4kit.reference import decode as reference
from fp4kit.reference import experts
from fp4kit.reference.decode import Heads, LayerCache, Norm, Update
from fp4kit.reference.experts import GATINGS, GELU_TANH
from tests.conftest import use_backend
from tests.oracles import gated, relative_error

TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 1e-5}


def cpu_kernels():
    graph = Graph(is_recording=False)

    def prefill_attention(qkv, heads, cache, length, is_padded):
        return attention.decode_attention(graph, qkv, heads, cache, torch.tensor([length], dtype=torch.int32))

    def topk_softmax(logits, *options):
        (rows, offsets, places), weights = router.topk_route(graph, logits, logits, *options)
        torch.testing.assert_close(rows[places], logits[:, None].expand(-1, options[0], -1), equal_nan=True)
        return torch.searchsorted(offsets, places, right=True), weights

    direct = attention.decode_attention, decode.add_rms_norm, decode.gate, gemv.dense_linear
    named = {each.__name__: functools.partial(each, graph) for each in direct}
    return SimpleNamespace(**named, prefill_attention=prefill_attention, topk_softmax=topk_softmax)


@pytest.fixture(params=["reference", "cpu", "interpreter-portable", "gpu-fragment"])
def kernels(request, monkeypatch):
    """The functions of `reference.decode`, with `gate` and their `device`."""
    if request.param == "reference":
        return SimpleNamespace(**vars(reference), gate=experts.gate, device="cpu")
    if request.param == "cpu":
        return SimpleNamespace(**vars(cpu_kernels()), device="cpu")
    if (
        request.param.startswith("interpreter")
        and request.node.callspec.params.get("dtype") == torch.bfloat16
    ):
        pytest.skip("the interpreter cannot compute in bf16")
    backend = get_backend(device := use_backend(request.param, monkeypatch).device)
    return SimpleNamespace(
        **vars(fused_ops.decode_kernels(backend)), gate=moe_kernels(backend).gate, device=device
    )


def rms_norm(x, norm):
    if norm is None:
        return x
    return (
        x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * (norm.weight.double() + norm.offset)
    )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("key_heads", "group", "size", "rotary", "length", "tokens", "has_norms", "window", "is_padded"),
    [
        (2, 4, 128, 128, 300, None, False, None, True),
        (2, 8, 64, 64, 300, None, False, 128, True),
        (1, 3, 80, 60, 64, None, True, None, True),
        (3, 1, 8, 8, 1, None, False, 5, True),
        (1, 16, 256, 256, 70, None, True, None, True),
        (1, 2, 128, 128, 0, 270, False, None, False),
        (1, 2, 128, 128, 75, 140, False, None, True),
        (1, 3, 80, 60, 131, 1, True, None, False),
        (1, 1, 8, 8, 9, 270, False, 130, False),
        (9, 1, 8, 8, 0, 20, False, 5, True),
        (1, 1, 256, 256, 0, 70, True, None, True),
    ],
)
def test_attention(
    kernels, dtype, key_heads, group, size, rotary, length, tokens, has_norms, window, is_padded
):
    """Without `tokens` it is a decode step. Those with a window have sinks too, as gpt-oss does."""

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=kernels.device)

    count, half = tokens or 1, rotary // 2
    end, capacity = length + count, length + count + length % 7
    qkv, cached = random(2 * count, (group + 2) * key_heads * size), random(2, 2, key_heads, capacity, size)
    cached[..., length:, :] = torch.nan
    turns, before = random(2, capacity, half).float(), cached.clone()
    # The second sequence is nearly all padding, so some splits, and some of a prompt's tokens, see nothing.
    slots = torch.arange(capacity, device=kernels.device)
    visible = slots >= torch.tensor([[0], [(end - 3) * is_padded]], device=kernels.device)
    norms = [Norm(random(size), 1e-3, offset) if has_norms else None for offset in (0.0, 1.0)]
    heads = Heads(size**-0.5, *norms, window and 3 * random(key_heads * group), window)
    cache = LayerCache(*cached, visible, torch.cat((turns.cos(), turns.sin()), -1))
    if tokens is None:
        filled = slots.new_full((2,), length, dtype=torch.int32)[:1]
        # As a GEMM does in a model, this launch keeps the writer of `filled` from being the one just before.
        out = kernels.decode_attention(qkv.clone(), heads, cache, filled)
    else:
        out = kernels.prefill_attention(qkv, heads, cache, length, is_padded)

    def turned(x, norm):
        low, high, rest = rms_norm(x, norm).tensor_split((half, rotary), -1)
        z = torch.complex(low, high) * torch.exp(1j * turns[:, None, length:end].double())
        return torch.cat((z.real, z.imag, rest), -1)

    q, k, v = (
        qkv.double()
        .view(2, count, -1, size)
        .transpose(1, 2)
        .split([group * key_heads, key_heads, key_heads], 1)
    )
    keys, values = before[..., :end, :].double()
    keys[:, :, length:], values[:, :, length:] = turned(k, norms[1]), v
    scores = turned(q, norms[0]) @ keys.repeat_interleave(group, 1).mT * size**-0.5
    is_seen = torch.ones(end, end, dtype=torch.bool, device=kernels.device).tril().triu(1 - (window or end))
    scores.masked_fill_(~(is_seen[length:] & visible[:, None, None, :end]), -torch.inf)
    if window:
        scores = torch.cat((scores, heads.sinks.view(-1, 1, 1).expand(2, -1, count, 1)), -1)
    exact = scores.softmax(-1).nan_to_num()[..., :end] @ values.repeat_interleave(group, 1)
    assert relative_error(out, exact.transpose(1, 2).reshape(out.shape)) < TOLERANCES[dtype]
    assert relative_error(cached[0, :, :, length:end], keys[:, :, length:]) < TOLERANCES[dtype]
    before[0, :, :, length:end], before[1, :, :, length:end] = cached[0, :, :, length:end], v
    torch.testing.assert_close(cached, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [24, 2880])
def test_the_residual_sum_and_its_norm(kernels, dtype, width):
    residual, rows, weights = torch.randn(3, 3, width, device=kernels.device).to(dtype)
    residual, rows, norm = 300 * residual, 300 * rows, Norm(weights[0], 1e-3)
    gemma, before = Norm(weights[1].float(), 1e4, 1.0), residual.clone()
    places = torch.tensor([[2, 0], [1, 1], [0, 1]], dtype=torch.int32, device=kernels.device)
    shares = torch.rand(3, 2, device=kernels.device)
    for update, added in (
        (None, 0),
        (Update(rows), rows.double()),
        (Update(rows, 200.0, gemma), 200 * rms_norm(rows.double(), gemma)),
        (Update(rows, places=places, weights=shares), (rows[places].double() * shares[..., None]).sum(1)),
    ):
        total, out = kernels.add_rms_norm(residual, update, norm)
        assert relative_error(total, residual.double() + added) < TOLERANCES[dtype]
        assert relative_error(out, rms_norm(total.double(), norm)) < TOLERANCES[dtype]
    assert torch.equal(kernels.add_rms_norm(residual, Update(rows), norm)[0], residual + rows)
    assert torch.equal(residual, before)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("gating", [*GATINGS.values(), GELU_TANH], ids=["silu", "gpt-oss", "gelu"])
def test_the_gate(kernels, dtype, gating):
    both = 5 * torch.randn(3, 2 * 2880, device=kernels.device).to(dtype)
    both[0, :3], both[1, 0], both[2, -1] = torch.tensor([-200.0, 1.0, 200.0]), torch.nan, torch.nan
    out, exact = kernels.gate(both, gating), gated(both, gating)
    torch.testing.assert_close(out.double(), exact, rtol=TOLERANCES[dtype], atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 5, 2880), (1, 199, 72), (1, 4099, 8), (1, 67, 14336), (2, 1031, 40), (1, 65, 16400)]
)
def test_dense_layers(kernels, dtype, m, n, k):
    x, weight, bias = (torch.randn(shape, device=kernels.device).to(dtype) for shape in ((m, k), (n, k), n))
    exact = x.double() @ weight.double().T
    assert relative_error(kernels.dense_linear(x, weight, None), exact) < TOLERANCES[dtype]
    assert relative_error(kernels.dense_linear(x, weight, 9 * bias), exact + 9 * bias) < TOLERANCES[dtype]


def test_a_dense_layer_past_32_bit_offsets(fragment_gpu):
    weight = torch.zeros(2**19 + 3, 4096, dtype=torch.bfloat16, device=fragment_gpu)
    weight[-3:].normal_()
    x = torch.randn_like(weight[:1])
    out = fused_ops.decode_kernels(get_backend(fragment_gpu)).dense_linear(x, weight, None)
    assert not out[:, :-3].any()
    assert relative_error(out[:, -3:], x.double() @ weight[-3:].double().T) < 2**-8


@pytest.mark.parametrize(("count", "top_k", "renormalises"), [(3, 3, False), (100, 8, False), (32, 4, True)])
def test_the_routers_choice(kernels, count, top_k, renormalises):
    logits = (torch.randn(5, count, device=kernels.device) * 3 - 2).half()
    logits[1], logits[2, 1:], logits[4] = logits[1].round(), -torch.inf, torch.nan
    chosen, shares = kernels.topk_softmax(logits, top_k, renormalises)
    expected = [sorted(range(count), key=lambda each: -row[each])[:top_k] for row in logits[:4].tolist()]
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
