"""Times calls so that neither the host nor a warm cache decides the result."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

Call = Callable[[], object]
Name = TypeVar("Name")

GRAPH_CALLS = 20
MAX_COPIES = 2000
ROUNDS = 7
MAX_CPU_COPIES = 128
# On a CPU, a contender's turn ends after this many calls or seconds.
TURN_CALLS, TURN_SECONDS = 9, 0.02
# A contender gets fewer rounds once they have taken this long.
CPU_SECONDS = 2.0


class Timing(NamedTuple):
    microseconds: float
    # The interquartile range over the median.
    spread: float


def _last_cache_bytes() -> int:
    """Returns the size of the CPU's last-level cache on Linux, and a generous guess elsewhere."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().rstrip("K")) << 10 for size in sizes), default=64 << 20)


def copies_needed(weight_bytes: int, device: torch.device) -> int:
    """Returns how many copies of a weight ensure that each has left the last-level cache before its reuse."""
    if device.type != "cuda":
        return min(MAX_CPU_COPIES, 2 * _last_cache_bytes() // weight_bytes + 1)
    return min(MAX_COPIES, 2 * torch.cuda.get_device_properties(device).L2_cache_size // weight_bytes + 2)


def time_all(
    contenders: Mapping[Name, Sequence[Call]],
    device: torch.device,
    separated: bool = False,
    stream: torch.cuda.Stream | None = None,
) -> dict[Name, Timing]:
    """Returns each contender's median time per call. A contender has one call for each copy of its weight.

    Contenders take turns, so that a GPU that throttles slows them alike. `separated` puts a small torch
    kernel, whose time counts, after each call, so that PDL cannot overlap calls. Calls are captured on
    `stream`, or else on a new one.
    """
    clocks = {name: _clock(calls, device, separated, stream) for name, calls in contenders.items()}
    rounds: list[dict[Name, float]] = []
    deadline = math.inf if device.type == "cuda" else time.perf_counter() + CPU_SECONDS
    while len(rounds) < (ROUNDS if time.perf_counter() < deadline else 3):
        rounds.append({name: clock() for name, clock in clocks.items()})
    return {name: _summary([times[name] for times in rounds]) for name in clocks}


def time_once(calls: Sequence[Call], device: torch.device, separated: bool) -> float:
    """Times one round, which is enough to screen out slow configs."""
    return _clock(calls, device, separated)()


def _summary(microseconds: list[float]) -> Timing:
    median = statistics.median(microseconds)
    low, _, high = statistics.quantiles(microseconds, method="inclusive")
    return Timing(median, (high - low) / median)


def _clock(
    calls: Sequence[Call], device: torch.device, separated: bool, stream: torch.cuda.Stream | None = None
) -> Callable[[], float]:
    """Returns a function that measures one call's time in microseconds."""
    return _graph_clock(calls, device, separated, stream) if device.type == "cuda" else _cpu_clock(calls)


def _cpu_clock(calls: Sequence[Call]) -> Callable[[], float]:
    upcoming = itertools.cycle(calls)
    next(upcoming)()

    def clock() -> float:
        seconds: list[float] = []
        while len(seconds) < TURN_CALLS and sum(seconds) < TURN_SECONDS:
            call, start = next(upcoming), time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) * 1e6

    return clock


def _graph_clock(
    calls: Sequence[Call], device: torch.device, separated: bool, stream: torch.cuda.Stream | None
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
        # The first replay keeps the GPU busy while the host queues the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return clock
