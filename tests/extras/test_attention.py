"""Attention, against its definition in fp64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fp4kit.extras import attention
from tests.graphs import captured, compiled
from tests.oracles import DTYPES, assert_same, attended, relative_error

pytestmark = pytest.mark.usefixtures("clean_memory")
BF16 = torch.bfloat16
# Fused kernels round the probabilities as well as the result.
BOUND = {BF16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}
# Queries, keys, and whether they are causal.
LENGTHS = [(9, 9, True), (5, 70, True), (1, 33, True), (12, 7, False)]
each_length = pytest.mark.parametrize(("queries", "keys", "is_causal"), LENGTHS)


def inputs(device, dtype, queries, keys, heads=6, kv_heads=2, dim=32, v_dim=None):
    """With heads inside the sequence, as a model's projections leave them."""
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, v_dim or dim)
    return [torch.randn(2, *shape, device=device, dtype=dtype).transpose(1, 2) for shape in shapes]


@each_length
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [{"kv_heads": 6}, {}, {"kv_heads": 1, "dim": 20, "v_dim": 8}], ids=str)
def test_values(device, dtype, queries, keys, is_causal, sizes):
    qkv = inputs(device, dtype, queries, keys, **sizes)
    for scale in (None, 0.05):
        y, exact = attention(*qkv, scale=scale, is_causal=is_causal), attended(*qkv, scale, is_causal)
        assert (y.dtype, y.shape) == (dtype, exact.shape)
        assert relative_error(y, exact) < BOUND[dtype]


def test_decoding_in_pieces_gives_what_one_pass_does(device):
    q, k, v = inputs(device, torch.float32, 12, 12)
    pieces = [
        attention(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], is_causal=True)
        for start, stop in ((0, 7), (7, 7), (7, 8), (8, 12))
    ]
    assert relative_error(torch.cat(pieces, 2), attention(q, k, v, is_causal=True)) < 1e-5


class LargestNewStorage(TorchDispatchMode):
    def __init__(self, *known):
        super().__init__()
        self.nbytes, self.known = 0, {each.untyped_storage().data_ptr() for each in known}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, result if isinstance(result, (tuple, list)) else [result]):
            if tensor.untyped_storage().data_ptr() not in self.known:
                self.nbytes = max(self.nbytes, tensor.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(("queries", "is_causal"), [(1, True), (4, True), (4, False), (256, True)])
def test_k_and_v_are_not_copied(device, dtype, queries, is_causal):
    q, k, v = inputs(device, dtype, queries, 256 if queries == 256 else 2048, heads=8, dim=64)
    # With as many queries as keys, the result is as large as a copy. SDPA's would show in the profile.
    with (
        LargestNewStorage(q, k, v) as largest,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        attention(q, k, v, is_causal=is_causal)
    assert 0 < largest.nbytes < max(k.nbytes, q.nbytes + 1)
    assert not any("repeat_interleave" in event.name for event in profile.events())


@each_length
def test_the_plainest_back_end(device, queries, keys, is_causal):
    qkv = inputs(device, BF16, queries, keys)
    with sdpa_kernel(SDPBackend.MATH):
        y = attention(*qkv, is_causal=is_causal)
    assert relative_error(y, attended(*qkv, None, is_causal)) < BOUND[BF16]


@each_length
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_dropout_applies_without_gradients(device, dtype, queries, keys, is_causal):
    """With values of 1, a result is the sum of the probabilities that were kept, scaled up."""
    q, k, v = inputs(device, dtype, queries, keys, heads=64)
    with torch.no_grad():
        y = attention(q, k, torch.ones_like(v), is_causal=is_causal, dropout_p=0.5).float()
    assert y.std() > 0.1
    assert abs(y.mean() - 1) < 0.1


@each_length
def test_gradients_and_compiling(device, queries, keys, is_causal):
    def model(q, k, v):
        return attention(q, k, v, is_causal=is_causal)

    qkv = [each.requires_grad_() for each in inputs(device, BF16, queries, keys)]
    exact = [each.detach().double().requires_grad_() for each in qkv]
    y = attended(*exact, None, is_causal)
    dy = torch.randn_like(y, dtype=BF16)
    wanted = y.detach(), *torch.autograd.grad(y, exact, dy.double())
    for function in (model, compiled(model, device)):
        y = function(*qkv)
        assert max(map(relative_error, (y.detach(), *torch.autograd.grad(y, qkv, dy)), wanted)) < 1e-2


def test_a_compiled_call_follows_a_growing_cache(device):
    fast = compiled(lambda *qkv: attention(*qkv, is_causal=True), device)
    for queries, keys in ((8, 8), (1, 9), (1, 10), (3, 13), (4, 17)):
        qkv = inputs(device, BF16, queries, keys)
        assert relative_error(fast(*qkv), attended(*qkv, None, True)) < BOUND[BF16]


@each_length
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_in_a_graph(fragment_gpu, dtype, queries, keys, is_causal):
    qkv = inputs(fragment_gpu, dtype, queries, keys)
    graph, y = captured(lambda: attention(*qkv, is_causal=is_causal))
    qkv[0].normal_()
    graph.replay()
    assert_same(y, attention(*qkv, is_causal=is_causal))


@each_length
def test_autocast(device, queries, keys, is_causal):
    q, k, v = inputs(device, BF16, queries, keys)
    with torch.autocast(device.type, BF16):
        y = attention(q.float(), k, v, is_causal=is_causal)
    assert y.dtype == BF16
    assert relative_error(y, attended(q, k, v, None, is_causal)) < BOUND[BF16]
