"""Fits the constants in `kernels/fragment/cost_model.py` to timings from this Hopper GPU.

python benchmarks/fit_cost_model.py timings.json > cost-model.json

It times every plausible config over a grid of shapes and saves the timings, or reuses the file if it exists,
which needs no GPU. It then minimises the squared log error of the estimates, starting from rough guesses and
not from the current values. It prints both sets of constants, and how well each predicts and chooses.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import os
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from fp4kit.bench import timing, trials
from fp4kit.core import files
from fp4kit.core.activations import ActQuant
from fp4kit.core.environment import describe, find_device
from fp4kit.core.formats import FP8, MXFP4, NVFP4, RESIDUAL, stored_format
from fp4kit.core.layouts import AITER, FRAGMENT, LAYOUTS, PORTABLE
from fp4kit.dispatch import get_backend, quantize
from fp4kit.kernels.fragment import cost_model, heuristics
from fp4kit.kernels.fragment.config import Config, MmaTile, Tile
from fp4kit.kernels.problem import DeviceInfo, GemmProblem

# (N, K) of layers from Llama, Qwen, Mistral, DeepSeek and gpt-oss, fused and not.
WEIGHTS = (
    *((1024, 4096), (4096, 4096), (6144, 4096), (14336, 4096), (28672, 4096), (4096, 14336), (8192, 8192)),
    *((10240, 8192), (8192, 28672), (2048, 2048), (3072, 2048), (8192, 2048), (2048, 8192), (3072, 3072)),
    *((3584, 3584), (4608, 3584), (18944, 3584), (3584, 18944), (5120, 5120), (5120, 13824), (2880, 2880)),
    *((5760, 2880), (2112, 7168), (7168, 2048), (3072, 1536), (4096, 512), (2880, 512), (1536, 8960)),
)
ROWS = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 4096)
MIN_FP8_ROWS = 48
# The special, residual and W8A16 tiles are timed on every third weight.
RARE = 3
# A tile is timed where its estimate is within this factor of its competitors' best.
PLAUSIBLE = 1.6
SHARED_CONSTANTS = (
    *("MMA_LAUNCH", "MMA_WAVE", "MMA_PREFETCH_GAIN", "MMA_PREFETCH_CONTENTION"),
    *("REDUCE_LAUNCH", "REDUCE_PER_ELEMENT", "WGMMA_LAUNCH", "WGMMA_NO_PREFETCH", "REFILL_LATENCY"),
    *("CLUSTER_REDUCE", "CLUSTER_REDUCE_PER_MB", "STREAM_K_REDUCE", "STREAM_K_REDUCE_PER_PEER"),
    *("STREAM_K_REDUCE_PER_MB", "IDLE_SM_REFUND", "CLUSTER_CROWDING", "STREAM_K_L2_MISSES"),
    *("FP8_STREAM_K_WORK_TILES", "FP8_QUANT_LAUNCH", "FP8_QUANT_PER_ELEMENT"),
    *("UPCONVERT_LAUNCHES", "UPCONVERT_COLUMN"),
)
FIRST_GUESS = 0.2
ITERATIONS = 25
UPCONVERT, ACT_QUANT = "upconverting", "quantising x"

# Keyed by a shared constant's name, or by a tile and the index of one of its three costs.
Constants = dict[Any, float]


class Sample(NamedTuple):
    problem: GemmProblem
    # None stands for the upconverting GEMM.
    config: Config | None
    microseconds: float


# --- Measuring


def contests(
    gpu: DeviceInfo, weights: Sequence[tuple[int, int]] = WEIGHTS, rows: Sequence[int] = ROWS
) -> Iterator[tuple[GemmProblem, list[Config]]]:
    """Yields each problem with a set of configs that compete for it. Hopper runs Ampere's tiles too."""
    without_wgmma, special = dataclasses.replace(gpu, architecture="sm_80"), heuristics.special_tiles_for(gpu)
    for (index, (n, k)), m in itertools.product(enumerate(weights), rows):
        format = (NVFP4, MXFP4)[index % 2]
        groups = [(format, FRAGMENT, heuristics.tiles_for(gpu))]
        if m >= MIN_FP8_ROWS:
            groups.append((format, FRAGMENT, heuristics.fp8_tiles_for(gpu)))
        if index % RARE == 0:
            groups += [
                (format, FRAGMENT, list(cost_model.MMA_WIDE_TILES)),
                (RESIDUAL, FRAGMENT, heuristics.residual_tiles_for(gpu)),
                (RESIDUAL, FRAGMENT, heuristics.residual_tiles_for(without_wgmma)),
                (FP8, PORTABLE, heuristics.w8a16_tiles_for(FP8)),
                (MXFP4, AITER, [tile for tile in special if tile.layout == "aiter" and not tile.quantizes_x]),
            ]
        if index % RARE == 0 and m <= 64:
            for layout in FRAGMENT, AITER:
                groups.append(
                    (MXFP4, layout, [t for t in special if t.quantizes_x and t.layout == layout.name])
                )
        for format, layout, tiles in groups:
            problem = GemmProblem(format, torch.bfloat16, m, n, k, layout=layout)
            problem = problem.as_w4a8() if tiles[0].is_fp8 else problem
            estimates = heuristics.estimates(tiles, problem, gpu)
            limit = PLAUSIBLE * min(estimates.values())
            yield problem, [config for config, time in estimates.items() if time <= limit]


def key_of(problem: GemmProblem) -> str:
    return f"{problem.format} {problem.layout}{' FP8' * problem.is_w4a8} {problem.m},{problem.n},{problem.k}"


@functools.lru_cache(maxsize=4)
def cold_weights(format: str, layout: str, n: int, k: int, device: torch.device) -> list[Any]:
    """Returns enough copies of a random weight that each has left the L2 by its next turn."""
    backend, spec, dense = get_backend(device), stored_format(format), torch.randn(n, k, device=device)
    options = dense, spec, spec.activation_rule, None, None
    w = quantize(*options) if spec.is_fp8 else backend.scan(backend.quantize(*options, LAYOUTS[layout]))
    nbytes = sum(part.nbytes for part in w.tensors.values())
    return [w.with_parts(torch.clone) for _ in range(timing.copies_needed(nbytes, device))]


def measure(device: torch.device) -> dict[str, Any]:
    from fp4kit.dispatch.fragment import FragmentBackend

    backend = get_backend(device)
    if not isinstance(backend, FragmentBackend) or not (gpu := backend.gpu).has_wgmma:
        raise SystemExit(f"the cost model is fitted on Hopper's fragment backend, but {backend.reason}")
    grid: dict[GemmProblem, dict[Config, None]] = {}
    for problem, configs in contests(gpu):
        grid.setdefault(problem, {}).update(dict.fromkeys(configs))
    for _ in trials.compile_all(grid, gpu, min(16, os.cpu_count() or 1)):
        pass

    times: dict[str, dict[str, float]] = {}
    for done, (problem, configs) in enumerate(grid.items(), 1):
        x = torch.randn(problem.m, problem.k, device=device, dtype=problem.dtype)
        out = x.new_empty(problem.m, problem.n)
        weights = cold_weights(problem.format.name, problem.layout.name, problem.n, problem.k, device)

        def time(run: Any, x: torch.Tensor = x, out: torch.Tensor = out, weights: Any = weights) -> float:
            calls = [functools.partial(run, x, None, w, None, out) for w in weights]
            return round(timing.time_once(calls, device, separated=False), 3)

        own = times[key_of(problem)] = {
            str(each): time(trials.launcher_for(each, problem, gpu)) for each in configs
        }
        if (
            problem.format is MXFP4
            and not problem.is_w4a8
            and problem.layout is FRAGMENT
            and str(best := heuristics.best_config(problem, gpu)) in own
        ):
            quantised = problem._replace(act_quant=ActQuant("mxfp4"))
            own[ACT_QUANT] = time(backend.plan_with(best, quantised).run) - own[str(best)]
            if problem.m >= 512:
                own[UPCONVERT] = time(backend.plan_upconvert(quantised).run) - own[ACT_QUANT]
        # Each graph had a memory pool of its own, and torch cannot free those during the next capture.
        torch.cuda.empty_cache()
        print(f"\r{done} of {len(grid)} problems", end="", file=sys.stderr)
    print(file=sys.stderr)
    return {"environment": describe(device), "gpu": dataclasses.asdict(gpu), "microseconds": times}


# --- Fitting


def fitted_tiles() -> dict[Any, Any]:
    """Returns the tiles' costs, less those of Ada's FP8 tile, whose MMA Hopper only emulates."""
    costs = cost_model.MMA_COSTS | cost_model.WGMMA_COSTS
    return {tile: cost for tile, cost in costs.items() if tile not in cost_model.MMA_FP8_TILES}


def current_constants() -> Constants:
    tiles = fitted_tiles()
    by_tile = {(tile, index): value for tile, cost in tiles.items() for index, value in enumerate(cost)}
    return {name: getattr(cost_model, name) for name in SHARED_CONSTANTS} | by_tile


@contextlib.contextmanager
def using(constants: Constants) -> Iterator[None]:
    """Makes the cost model use these constants, and leave out the host's time, which a CUDA graph hides."""

    def refitted(table: Mapping[Any, Any]) -> dict[Any, Any]:
        return {
            tile: cost._make(constants.get((tile, index), cost[index]) for index in range(3))
            for tile, cost in table.items()
        }

    shared = {name: constants[name] for name in SHARED_CONSTANTS}
    tables = {name: refitted(getattr(cost_model, name)) for name in ("MMA_COSTS", "WGMMA_COSTS")}
    with mock.patch.multiple(cost_model, REDUCE_HOST_TIME=0.0, **shared, **tables):
        yield


def log_errors(constants: Constants, samples: Sequence[Sample], gpu: DeviceInfo) -> np.ndarray:
    with using(constants):
        estimates = [
            cost_model.estimate(config, problem, gpu) if config else cost_model.upconvert_time(problem, gpu)
            for problem, config, _ in samples
        ]
    return np.log(np.maximum(estimates, 1e-3) / [sample.microseconds for sample in samples])


def jacobian(constants: Constants, samples: Sequence[Sample], gpu: DeviceInfo) -> np.ndarray:
    """Differentiates by the constants' logs. A sample has one tile, so all tiles can be nudged at once."""
    step, columns = 1e-4, {key: column for column, key in enumerate(constants)}
    base, result = log_errors(constants, samples, gpu), np.zeros((len(samples), len(constants)))

    def slopes(keys: Sequence[Any]) -> np.ndarray:
        nudged = constants | {key: constants[key] * math.exp(step) for key in keys}
        return (log_errors(nudged, samples, gpu) - base) / step

    for name in SHARED_CONSTANTS:
        result[:, columns[name]] = slopes([name])
    for index in range(3):
        own = slopes([key for key in constants if isinstance(key, tuple) and key[1] == index])
        for row, sample in enumerate(samples):
            if sample.config:
                result[row, columns[sample.config.tile, index]] = own[row]
    return result


def fit(samples: Sequence[Sample], gpu: DeviceInfo) -> Constants:
    """Runs Levenberg-Marquardt on the constants' logs, which keeps the constants positive."""
    # Shared constants differ in their units, so each starts at its order of magnitude.
    constants = {
        key: 10.0 ** math.floor(math.log10(value)) if isinstance(key, str) else FIRST_GUESS
        for key, value in current_constants().items()
    }
    errors, damping = log_errors(constants, samples, gpu), 1.0
    for _ in range(ITERATIONS):
        slopes = jacobian(constants, samples, gpu)
        while damping < 1e6:
            step = np.linalg.solve(slopes.T @ slopes + damping * np.eye(len(constants)), -slopes.T @ errors)
            moves = zip(constants.items(), np.exp(step.clip(-1, 1)).tolist(), strict=True)
            tried = {key: value * factor for (key, value), factor in moves}
            if (tried_errors := log_errors(tried, samples, gpu)) @ tried_errors < errors @ errors:
                constants, errors, damping = tried, tried_errors, damping / 4
                break
            damping *= 4
    return constants


# --- Reporting


def samples_by_contest(times: Mapping[str, Mapping[str, float]], gpu: DeviceInfo) -> list[list[Sample]]:
    found = []
    for problem, configs in contests(gpu):
        own = times[key_of(problem)]
        found.append([Sample(problem, each, own[str(each)]) for each in configs if str(each) in own])
        found += [[Sample(problem, None, own[UPCONVERT])]] if UPCONVERT in own else []
    return found


def quality(
    constants: Constants, by_contest: Sequence[Sequence[Sample]], gpu: DeviceInfo
) -> dict[str, float]:
    """Returns the estimates' RMS error, and how much slower than the fastest config the chosen one is."""
    errors, losses = [], []
    for samples in by_contest:
        own, times = log_errors(constants, samples, gpu), np.array([each.microseconds for each in samples])
        errors += own.tolist()
        losses += [times[np.argmin(np.exp(own) * times)] / times.min()] if len(samples) > 1 else []
    return {
        "RMS log error": round(math.sqrt(statistics.fmean(error**2 for error in errors)), 4),
        "chosen over fastest": round(statistics.geometric_mean(losses), 4),
    }


def costs_of(constants: Constants, tile: Tile) -> list[float]:
    costs = [round(constants[tile, index], 3) for index in range(3)]
    # Such a tile never shares an SM, so no timing depends on its second cost.
    return costs if isinstance(tile, MmaTile) or tile.ctas_per_sm > 1 else [costs[0], costs[0], costs[2]]


def report(saved: Mapping[str, Any]) -> dict[str, Any]:
    gpu, times = DeviceInfo(**saved["gpu"]), saved["microseconds"]
    by_contest = samples_by_contest(times, gpu)
    samples = list(dict.fromkeys(itertools.chain.from_iterable(by_contest)))
    both = {"current": current_constants(), "fitted": fit(samples, gpu)}

    shared = {name: [float(f"{each[name]:.3g}") for each in both.values()] for name in SHARED_CONSTANTS}
    few_rows = [own[ACT_QUANT] for key, own in times.items() if ACT_QUANT in own and " 16," in key]
    shared["ACT_QUANT_LAUNCH"] = [cost_model.ACT_QUANT_LAUNCH, round(statistics.median(few_rows), 2)]
    tiles = fitted_tiles()
    return {
        **saved["environment"],
        "timings": len(samples),
        **{name: quality(constants, by_contest, gpu) for name, constants in both.items()},
        "constants, current and fitted": shared,
        "tiles, current and fitted": {
            str(t): " ".join(str(costs_of(c, t)) for c in both.values()) for t in tiles
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="read if it exists, and otherwise measured and written")
    path = parser.parse_args().timings
    if not path.exists():
        files.check_writable(path, overwrite=False)
        files.write(path, json.dumps(measure(find_device("cuda"))).encode(), overwrite=False)
    print(json.dumps(report(json.loads(path.read_bytes())), indent=1))


if __name__ == "__main__":
    main()
