"""`L2Cache`. On a GPU these read the driver themselves; elsewhere they run over a model of it."""

import contextlib
import ctypes
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4kit
from fp4kit.extras import L2Cache, Window, l2
from fp4kit.kernels.l2.ledger import Ledger
from fp4kit.kernels.l2.window import cover
from tests.oracles import assert_same

MB = 1 << 20
NORMAL, STREAMING, PERSISTING = range(3)


class ModelDriver:
    """As an H200's behaves, in small."""

    max_persisting, max_window, step = 10 * MB, 32 * MB, MB

    def __init__(self):
        self.bytes_set_aside, self.windows = 3 * MB, {}

    def is_capturing(self):
        return False

    def limit(self):
        return self.bytes_set_aside

    def set_limit(self, nbytes):
        assert nbytes <= self.max_persisting
        self.bytes_set_aside = nbytes + -nbytes % self.step

    def window(self, stream):
        return self.windows.get(stream, Window())

    def set_window(self, stream, window):
        assert window.nbytes <= self.max_window
        self.windows[stream] = window

    def synchronize(self, stream):
        pass

    def release_lines(self):
        pass


class Model:
    device = torch.device("cpu")

    def __init__(self, monkeypatch):
        self.driver, current = ModelDriver(), self.new_stream(0)
        ledger = Ledger(self.driver)
        monkeypatch.setattr(l2, "_ledger_of", lambda device: ledger)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "Stream", types.SimpleNamespace)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current)
        self.limit = self.driver.limit

    def new_stream(self, handle=1):
        return types.SimpleNamespace(cuda_stream=handle, device=self.device)

    def window(self, stream=None):
        found = self.driver.window(stream.cuda_stream if stream else 0)
        return (
            found.address,
            found.nbytes,
            found.hit_ratio,
            ("normal", "streaming", "persisting").index(found.policy),
        )


class Real:
    """Straight through libcuda, sharing nothing with fp4kit."""

    class Window(ctypes.Structure):
        _fields_ = (
            ("address", ctypes.c_size_t),
            ("nbytes", ctypes.c_size_t),
            ("hit_ratio", ctypes.c_float),
            ("hit", ctypes.c_int),
            ("rest", ctypes.c_char * 64),
        )

    def __init__(self, device):
        self.device, self.cuda, self.new_stream = device, ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream
        torch.zeros(1, device=device)

    def limit(self):
        nbytes = ctypes.c_size_t()
        assert self.cuda.cuCtxGetLimit(ctypes.byref(nbytes), 6) == 0
        return nbytes.value

    def _read(self, function, handle):
        found = self.Window()
        assert function(ctypes.c_void_p(handle), 1, ctypes.byref(found)) == 0
        return found.address, found.nbytes, found.hit_ratio, found.hit

    def window(self, stream=None):
        return self._read(self.cuda.cuStreamGetAttribute, (stream or torch.cuda.current_stream()).cuda_stream)

    def window_of_only_node(self, graph):
        node, count = ctypes.c_void_p(), ctypes.c_size_t(1)
        handle = ctypes.c_void_p(graph.raw_cuda_graph())
        assert self.cuda.cuGraphGetNodes(handle, ctypes.byref(node), ctypes.byref(count)) == 0
        return self._read(self.cuda.cuGraphKernelNodeGetAttribute, node.value)


@pytest.fixture
def driver_state(device, monkeypatch):
    """Whatever a test does, it must leave the limit and the window as it found them."""
    driver_state = Real(device) if device.type == "cuda" else Model(monkeypatch)
    before = driver_state.limit(), driver_state.window()
    yield driver_state
    assert (driver_state.limit(), driver_state.window()) == before


@pytest.fixture
def cache(driver_state):
    with L2Cache(driver_state.device) as cache:
        yield cache


def table(nbytes, driver_state):
    return torch.zeros(nbytes, dtype=torch.uint8, device=driver_state.device)


def test_sizes(fragment_gpu):
    cache = L2Cache()
    assert cache.size == torch.cuda.get_device_properties(fragment_gpu).L2_cache_size
    assert cache.size / 4 < cache.max_persisting < cache.size
    assert cache.max_window >= cache.max_persisting


@pytest.mark.parametrize("hit_ratio", [1.0, 0.25])
def test_pinning_sets_the_window_and_makes_room(driver_state, cache, hit_ratio):
    hot = table(cache.max_persisting - MB, driver_state)
    placement = cache.pin(hot, hit_ratio=hit_ratio)
    assert driver_state.window() == (hot.data_ptr(), hot.nbytes, hit_ratio, PERSISTING)
    assert (bool(placement), placement.shares, placement.reason) == (True, (hit_ratio,), "")
    assert placement.window == cache.window()
    assert driver_state.limit() >= placement.pinned_bytes == hot.nbytes * hit_ratio


@pytest.mark.parametrize("hit_ratio", [1.0, 0.5, 2.0**-5])
def test_a_tensor_too_large_is_pinned_in_part_and_says_so(driver_state, cache, hit_ratio):
    large = table(cache.max_window + MB, driver_state)
    placement, fits = (
        cache.pin(large, hit_ratio=hit_ratio),
        min(cache.max_window, cache.max_persisting / hit_ratio),
    )
    assert driver_state.window() == (large.data_ptr(), fits, hit_ratio, PERSISTING)
    assert placement.pinned_bytes == fits * hit_ratio <= driver_state.limit()
    assert placement.shares == pytest.approx((placement.pinned_bytes / large.nbytes,))
    assert placement.reason == f"only {int(fits)} bytes fit"


def test_streaming_takes_the_window_and_gives_the_room_back(driver_state, cache):
    hot, weights, limit = (
        table(cache.max_persisting, driver_state),
        table(2 * cache.max_persisting, driver_state),
        driver_state.limit(),
    )
    cache.pin(hot)
    placement = cache.set_streaming(weights)
    assert driver_state.window() == (weights.data_ptr(), weights.nbytes, 1, STREAMING)
    assert (bool(placement), placement.shares, placement.pinned_bytes, driver_state.limit()) == (
        True,
        (1,),
        0,
        limit,
    )


def test_the_highest_priority_wins_when_tensors_lie_apart(driver_state, cache):
    whole = table(4 * MB, driver_state)
    placement = cache.pin(whole[2 * MB : 3 * MB], whole[:MB])
    assert driver_state.window()[:2] == (whole.data_ptr() + 2 * MB, MB)
    assert placement.shares == (1, 0)
    assert "arena" in placement.reason


def test_an_arena_shares_the_window_in_order_of_priority(driver_state, cache):
    originals = (
        torch.randn(1000, 33).T,
        torch.arange(5),
        table(cache.max_persisting, driver_state),
        table(MB, driver_state),
    )
    copies = L2Cache.arena(*(each.to(driver_state.device) for each in originals))
    for pair in zip(copies, originals, strict=True):
        assert_same(*pair)
    placement = cache.pin(*copies)
    assert driver_state.window()[:2] == (copies[0].data_ptr(), cache.max_persisting)
    first, second, third, last = placement.shares
    assert first == second == 1 > third > 0.9 > last == 0


def test_a_packed_weight_in_an_arena(driver_state, cache, format):
    w, x = (
        fp4kit.quantize(torch.randn(64, 256, device=driver_state.device), format),
        torch.randn(1, 256).to(driver_state.device, torch.bfloat16),
    )
    (copy,) = L2Cache.arena(w)
    placement = cache.pin(copy)
    assert (placement.shares, placement.reason) == ((1,), "")
    assert w.nbytes <= driver_state.window()[1] < w.nbytes + 1024
    assert_same(fp4kit.linear(x, copy), fp4kit.linear(x, w))


def test_a_slice_is_covered_from_end_to_end(driver_state, cache):
    keys = table(4 * 1024 * 64, driver_state).view(4, 1024, 64)[:, 10:20]
    assert cache.pin(keys).shares == (1,)
    assert driver_state.window()[:2] == (keys.data_ptr(), 3 * 1024 * 64 + 640)


def test_streams_share_the_room(driver_state, cache):
    side, before = driver_state.new_stream(), driver_state.window()
    first, second = (table(cache.max_persisting * 3 // 4, driver_state) for _ in range(2))
    assert cache.pin(first, stream=side).shares == (1,)
    assert driver_state.window() == before
    with L2Cache(driver_state.device) as other:
        assert other.pin(second).pinned_bytes == cache.max_persisting - first.nbytes
    assert driver_state.limit() >= first.nbytes
    cache.pin(table(cache.max_persisting, driver_state), stream=side)
    assert not cache.pin(second)
    cache.reset()
    assert driver_state.window(side)[1] == 0


@pytest.mark.parametrize("order", [(1, 0), (0, 1)])
def test_two_caches_put_things_back_in_either_order(driver_state, order):
    caches = L2Cache(driver_state.device), L2Cache(driver_state.device)
    tables = [
        table(cache.max_persisting // divisor, driver_state)
        for cache, divisor in zip(caches, (2, 1), strict=True)
    ]
    limits = [cache.pin(hot) and driver_state.limit() for cache, hot in zip(caches, tables, strict=True)]
    leaves, stays = order
    caches[leaves].reset()
    assert (driver_state.window()[:2], driver_state.limit()) == (
        (tables[stays].data_ptr(), tables[stays].nbytes),
        limits[stays],
    )
    caches[stays].reset()


def test_an_exception_restores_too_and_tensors_are_held_until_then(driver_state):
    with contextlib.suppress(ZeroDivisionError), L2Cache(driver_state.device) as cache:
        hot = table(cache.max_persisting, driver_state)
        cache.pin(hot)
        held, hot = weakref.ref(hot), None
        gc.collect()
        assert held() is not None
        raise ZeroDivisionError
    assert held() is None


def test_what_cannot_be_pinned_changes_nothing(driver_state, cache):
    hot = table(MB, driver_state)
    cache.pin(hot)
    for placement in (cache.pin(hot.to("meta")), cache.pin(hot[:0]), cache.pin(hot, hit_ratio=0)):
        assert (bool(placement), placement.shares, placement.pinned_bytes) == (False, (0,), 0)
        assert placement.reason
    assert driver_state.window()[:2] == (hot.data_ptr(), MB)


def test_on_a_cpu_nothing_happens():
    with L2Cache("cpu") as cache:
        placements = cache.pin(torch.ones(4)), cache.set_streaming(torch.ones(4))
        assert (cache.size, cache.max_persisting, cache.window(), any(placements)) == (0, 0, Window(), False)
        assert "NVIDIA" in placements[0].reason


def test_a_graph_keeps_the_window_that_it_was_captured_under(fragment_gpu):
    driver_state, stream = Real(fragment_gpu), torch.cuda.Stream()
    w, x = (
        fp4kit.quantize(torch.randn(64, 256, device=fragment_gpu)),
        torch.randn(1, 256).to(fragment_gpu, torch.bfloat16),
    )
    expected, limit, graph = fp4kit.linear(x, w), driver_state.limit(), torch.cuda.CUDAGraph(keep_graph=True)
    with pytest.MonkeyPatch.context() as patch, L2Cache() as cache:
        # Dirty memory would add a node.
        patch.setattr(torch, "empty", torch._C._VariableFunctions.empty)
        hot = table(cache.max_persisting, driver_state)
        cache.pin(hot, stream=stream)
        with torch.cuda.graph(graph, stream=stream):
            y = fp4kit.linear(x, w)
            with pytest.raises(RuntimeError, match="being captured"):
                cache.reset()
        graph.replay()
    assert driver_state.window_of_only_node(graph) == (hot.data_ptr(), hot.nbytes, 1, PERSISTING)
    assert driver_state.limit() == limit
    assert_same(y, expected)


def test_pinning_inside_a_capture_makes_do_with_the_limit(fragment_gpu):
    driver_state, graph, cache = Real(fragment_gpu), torch.cuda.CUDAGraph(keep_graph=True), L2Cache()
    hot, limit = table(cache.max_persisting, driver_state), driver_state.limit()
    with torch.cuda.graph(graph), cache:
        placement = cache.pin(hot)
        hot.add_(1)
    graph.replay()
    assert (
        driver_state.window_of_only_node(graph)[1] == placement.pinned_bytes == limit == driver_state.limit()
    )
    assert hot.eq(1).all()


def test_from_a_new_thread(fragment_gpu):
    hot = torch.ones(1024, device=fragment_gpu)

    def pin():
        with L2Cache(fragment_gpu) as cache:
            return cache.pin(hot).pinned_bytes

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pin).result() == hot.nbytes


@given(
    st.lists(st.tuples(st.integers(0, 4000), st.integers(1, 2000)), min_size=1, max_size=5),
    st.integers(1, 6000),
)
def test_a_lower_priority_never_takes_from_a_higher(pieces, most_bytes):
    extents = [(start, start + size) for start, size in pieces]
    low, high = extents[0][0], extents[0][0]
    for count in range(1, len(extents) + 1):
        address, nbytes = cover(extents[:count], most_bytes)
        assert 0 < nbytes <= most_bytes
        assert address <= low <= high <= address + nbytes
        low, high = address, address + nbytes
