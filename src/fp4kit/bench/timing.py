"""Times calls so that neither the host nor a warm cache decides the result."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name")

GRAPH_CALLS = 20
MAX_COPIES = 2000
ROUNDS = 7
# A CPU gets fewer rounds once a product has taken this long in all.
CPU_SECONDS = 0.5


class Timing(NamedTuple):
    microseconds: float
    # The interquartile range over the median.
    spread: float


def copies_needed(weight_bytes: int, device: torch.device) -> int:
    """Enough that each has left the GPU's L2 by its next turn."""
    if device.type != "cuda":
        return 1
    return min(MAX_COPIES, 2 * torch.cuda.get_device_properties(device).L2_cache_size // weight_bytes + 2)


def time_all(
    contenders: Mapping[Name, Sequence[Call]],
    device: torch.device,
    separated: bool = False,
    stream: torch.cuda.Stream | None = None,
) -> dict[Name, Timing]:
    """One call's median time for each contender, which brings a call for each copy of its weight.

    Contenders take turns, so that a card that throttles slows them alike. `separated` puts a small
    torch kernel, whose time counts, after each call, so that no call overlaps the next. Calls are captured
    on `stream`, or else on a new one.
    """
    if device.type == "cuda":
        clocks = {name: _graph_clock(calls, device, separated, stream) for name, calls in contenders.items()}
        rounds = [{name: clock() for name, clock in clocks.items()} for _ in range(ROUNDS)]
        return {name: _summary([times[name] for times in rounds]) for name in clocks}
    return {name: _summary(_cpu_times(calls[0])) for name, calls in contenders.items()}


def time_once(calls: Sequence[Call], device: torch.device, separated: bool) -> float:
    """One round, which is enough to tell the contenders from the rest."""
    return _graph_clock(calls, device, separated)() if device.type == "cuda" else min(_cpu_times(calls[0]))


def _summary(microseconds: list[float]) -> Timing:
    median = statistics.median(microseconds)
    low, _, high = statistics.quantiles(microseconds, method="inclusive")
    return Timing(median, (high - low) / median)


def _cpu_times(call: Call) -> list[float]:
    call()
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < 3 * ROUNDS and sum(seconds) < CPU_SECONDS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return [value * 1e6 for value in seconds]


def _graph_clock(
    calls: Sequence[Call], device: torch.device, separated: bool, stream: torch.cuda.Stream | None = None
) -> Callable[[], float]:
    calls = list(calls) * -(-GRAPH_CALLS // len(calls))
    counter = torch.zeros(1, device=device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device) if stream is None else stream
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
            if separated:
                counter.add_(1)
        graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)

    def clock(_in_use: object = counter) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the card busy while the host queues the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return clock
