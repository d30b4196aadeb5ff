"""Results as JSON."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Any

import torch

from fp4kit.bench.dense import DenseResult
from fp4kit.bench.experts import ExpertsResult
from fp4kit.bench.l2 import L2Result
from fp4kit.bench.measure import Options, Result
from fp4kit.bench.model import ModelResult
from fp4kit.bench.trials import Outcome
from fp4kit.cli.options import DTYPE_NAMES
from fp4kit.core.environment import describe


def of_bench(
    results: Sequence[Result | DenseResult | ExpertsResult | L2Result | ModelResult], options: Options
) -> str:
    document: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        **describe(options.device),
        "dtype": DTYPE_NAMES[options.dtype],
        "activations": options.activations,
        "rotation": options.rotation,
        "separated": options.separated,
        "results": [dataclasses.asdict(result) for result in results],
    }
    return strict_json(document)


def strict_json(document: object) -> str:
    """JSON has no NaN, which a wrong result's error may be."""
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1) + "\n"


def of_tune(outcomes: Sequence[Outcome], device: torch.device, separated: bool) -> str:
    results = [
        {
            "format": outcome.problem.format.name,
            "dtype": DTYPE_NAMES[outcome.problem.dtype],
            "m": outcome.problem.m,
            "n": outcome.problem.n,
            "k": outcome.problem.k,
            "default": str(outcome.default),
            "best": outcome.best and str(outcome.best),
            "default_us": outcome.final.get(outcome.default),
            "best_us": min(outcome.final.values(), default=None),
            "screened_us": {str(config): round(time, 2) for config, time in outcome.screened.items()},
            "rejected": {str(config): failure for config, failure in outcome.failures.items()},
        }
        for outcome in outcomes
    ]
    document = {"date": datetime.date.today().isoformat(), **describe(device), "separated": separated}
    return json.dumps({**document, "results": results}, indent=1) + "\n"
