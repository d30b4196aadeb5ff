"""Times W4A4, the rotation and the GPU MODE kernel, beside cuBLAS and W4A16.

python benchmarks/activations.py > activations.json
"""

from __future__ import annotations

import functools
import json
import os
import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fp4kit
from fp4kit.bench import cases, timing
from fp4kit.bench.measure import Options, check, operands, with_copies
from fp4kit.compat import gpumode, layouts
from fp4kit.core.environment import describe, find_device

Calls = list[Callable[[], Tensor]]

ROWS = (1, 16, 256, 1024, 4096)
ROTATION = 128
# The weight's format, the activations and the rotation.
MODES = (
    ("mxfp4", None, None),
    ("mxfp4", "mxfp4", None),
    ("nvfp4", None, None),
    ("nvfp4", "nvfp4", None),
    ("mxfp4", None, ROTATION),
    ("mxfp4", "mxfp4", ROTATION),
    ("nvfp4", "nvfp4", ROTATION),
)
# The contest fills 62.5 GiB. This too evicts L2, and lasts until the host has queued the call.
COLD_BYTES = 2 << 30
COLD_SAMPLES = 100


def contenders(case: cases.Case, device: torch.device) -> dict[str, Calls]:
    """Returns the calls to time, after checking each against fp64."""
    x, dense = operands(case, Options(device))
    copies = with_copies(dense, timing.copies_needed(dense.nbytes, device))
    calls = {"cuBLAS": [functools.partial(F.linear, x, copy) for copy in copies]}

    @functools.cache
    def weights(format: str, rotation: int | None) -> list[fp4kit.FP4Tensor]:
        w = fp4kit.quantize(dense, format, rotation=rotation)
        return with_copies(w, timing.copies_needed(w.nbytes, device))

    def add(name: str, some: Calls, w: fp4kit.FP4Tensor, activations: str | None) -> None:
        if not check(some[0](), x, w, activations).is_correct:
            raise RuntimeError(f"{name} is wrong at {case}")
        calls[name] = some

    for format, activations, rotation in MODES[:2] if case.group == "contest" else MODES:
        ws = weights(format, rotation)
        name = f"{format} x {activations or 'bf16'}" + (", rotated" if rotation else "")
        add(
            name,
            [functools.partial(fp4kit.linear, x, w, activations=activations) for w in ws],
            ws[0],
            activations,
        )
    if case.group == "contest":
        ws = weights("mxfp4", None)
        data = [
            (x, dense, w.codes, layouts.shuffle_weight(w.codes), layouts.shuffle_scales(w.scales)) for w in ws
        ]
        add(
            "custom_kernel", [functools.partial(gpumode.custom_kernel, each) for each in data], ws[0], "mxfp4"
        )
    return calls


def cold_microseconds(call: Callable[[], object], device: torch.device) -> float:
    """Times by the contest's own method: the mean of single calls between two events."""
    samples = []
    for _ in range(COLD_SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.randn(COLD_BYTES // 4, device=device)
        start.record()
        call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3)
    return statistics.mean(samples)


def fp8_errors(device: torch.device) -> dict[str, float]:
    """Returns the relative L2 errors of the FP8 tensor cores, and of rounding the exact result to fp16."""
    x, dense = operands(cases.Case("", 4096, 4096, 14336), Options(device, torch.float16))
    w = fp4kit.quantize(dense, "mxfp4")
    _, exact, error, _ = check(fp4kit.linear(x, w, activations="mxfp4"), x, w, "mxfp4")
    return {"mxfp4": error, "rounding": float((exact.half() - exact).norm() / exact.norm())}


def main() -> None:
    # fp4kit runs with its default configs, whatever has been tuned on this machine.
    os.environ["FP4KIT_CACHE_DIR"] = os.devnull
    device, rows = find_device("cuda"), []
    models = [cases.Case(f"M = {m}", m, n, k) for m in ROWS for n, k in cases.MODEL_WEIGHTS]
    for case in cases.named("contest", device) + models:
        calls = contenders(case, device)
        times = timing.time_all(calls, device)
        row = {"group": case.group, "shape": f"{case.m},{case.n},{case.k}"}
        row["us"] = {name: round(time.microseconds, 2) for name, time in times.items()}
        if case.group == "contest":
            row["cold_us"] = {
                name: round(cold_microseconds(some[0], device), 2) for name, some in calls.items()
            }
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    print(json.dumps({**describe(device), "fp8 units' error": fp8_errors(device), "results": rows}, indent=1))


if __name__ == "__main__":
    main()
