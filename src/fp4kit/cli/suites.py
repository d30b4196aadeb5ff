"""Runs each benchmark suite behind a progress bar."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from fp4kit import dispatch
from fp4kit.bench import dense, experts, l2
from fp4kit.bench import model as whole_model
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, Peer, Result, measure
from fp4kit.cli.progress import counting, progress_bar
from fp4kit.core.environment import require_transformers

# A measurement, and its label.
Job = tuple[str, Callable[[], Any]]


def _label(case: Case) -> str:
    return f"{case.m},{case.n},{case.k}"


def _run_all(jobs: list[Job], options: Options) -> list[Any]:
    results = []
    with progress_bar() as progress, dispatch.get_backend(options.device).current():
        task = progress.add_task("", total=len(jobs))
        for label, job in jobs:
            progress.update(task, description=label.ljust(24), refresh=True)
            results.append(job())
            progress.advance(task)
        progress.update(task, description="measured")
    return results


def run_products(
    chosen: list[Case], formats: list[str], options: Options, peer: Peer | None = None
) -> list[Result]:
    """Measures every case in every format."""
    pairs = [(case, format) for format in formats for case in chosen]
    return _run_all(
        [
            (f"{format} {_label(case)}", partial(measure, case, format, options, peer))
            for case, format in pairs
        ],
        options,
    )


def run_experts(formats: list[str], options: Options, peer: experts.GroupedPeer | None = None) -> list[Any]:
    layers, counts = experts.LAYERS[options.device.type], experts.TOKENS[options.device.type]
    jobs: list[Job] = [
        (f"{layer.name} {tokens}", partial(experts.measure, layer, tokens, format, options, peer))
        for layer, format, tokens in itertools.product(layers, formats, counts)
    ]
    return _run_all(jobs, options)


def run_models(source: str | None, formats: list[str], options: Options) -> list[Any]:
    require_transformers("--suite model")
    subject = whole_model.subject(source, options.device)
    with counting("Measuring", whole_model.STAGES) as advance, dispatch.get_backend(options.device).current():
        return whole_model.measure(subject, formats, options, advance)


def run_dense(chosen: list[Case], options: Options) -> list[Any]:
    return _run_all([(_label(case), partial(dense.measure, case, options)) for case in chosen], options)


def run_l2(options: Options) -> list[Any]:
    tables = l2.table_cases(options.device)
    return _run_all([(case.access, partial(l2.measure, case, options)) for case in tables], options)
