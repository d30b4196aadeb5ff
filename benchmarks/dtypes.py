"""Times fp16 against bf16, taking turns so that a GPU that throttles slows both alike.

python benchmarks/dtypes.py > dtypes.json
"""

from __future__ import annotations

import functools
import json
import os
import statistics

import torch
import torch.nn.functional as F

import fp4kit
from fp4kit.bench import cases, timing
from fp4kit.bench.measure import Options, operands, with_copies
from fp4kit.core.environment import describe, find_device
from fp4kit.core.formats import FORMATS


def ratios(case: cases.Case, device: torch.device) -> dict[str, float]:
    """fp16's time over bf16's, for each format and for cuBLAS."""
    contenders = {}
    for dtype in (torch.bfloat16, torch.float16):
        x, dense = operands(case, Options(device, dtype))
        for name in (*FORMATS, "cuBLAS"):
            w, call = (dense, F.linear) if name == "cuBLAS" else (fp4kit.quantize(dense, name), fp4kit.linear)
            copies = with_copies(w, timing.copies_needed(w.nbytes, device))
            contenders[name, dtype] = [functools.partial(call, x, copy) for copy in copies]
    times = {key: result.microseconds for key, result in timing.time_all(contenders, device).items()}
    return {name: times[name, torch.float16] / times[name, torch.bfloat16] for name, _ in times}


def main() -> None:
    # fp4kit runs with its default configs, whatever has been tuned on this machine.
    os.environ["FP4KIT_CACHE_DIR"] = os.devnull
    device, groups = find_device("cuda"), {}
    for case in cases.named("all", device):
        for name, ratio in ratios(case, device).items():
            groups.setdefault(case.group, {}).setdefault(name, []).append(ratio)
    figures = {
        group: {name: round(statistics.geometric_mean(values), 3) for name, values in names.items()}
        for group, names in groups.items()
    }
    print(json.dumps({**describe(device), "fp16 over bf16": figures}, indent=1))


if __name__ == "__main__":
    main()
