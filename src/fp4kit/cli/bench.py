"""`fp4kit bench`: runs a benchmark suite, and shows the results as a table, as JSON or as a chart."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4kit import dispatch
from fp4kit.bench import cases, dense, experts, l2
from fp4kit.bench import model as whole_model
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, Peer, Result, measure
from fp4kit.cli import charts
from fp4kit.cli.common import STANDARD_OUTPUT, counting, note, progress_bar
from fp4kit.cli.options import Device, chart_type, check_outputs, dtype_named
from fp4kit.cli.report import (
    bench_json,
    dense_table,
    experts_table,
    gemm_table,
    l2_table,
    model_table,
    show_table,
)
from fp4kit.core import checks, files
from fp4kit.core.environment import find_device, require_transformers
from fp4kit.core.formats import FORMATS, NVFP4, RESIDUAL, Format, format_named

WEIGHT_ROWS = (1, 16)
# Each suite, with the options that do not apply to it.
_OF_FP4 = ("--format", "--activations", "--rotation")
_OF_WEIGHTS = ("--weights", "--rows", "--plot")
SUITES = {
    "fp4": ("--model",),
    "model": (*_OF_WEIGHTS, "--shapes", "--separated"),
    "experts": ("--rotation", "--dtype", *_OF_WEIGHTS, "--shapes", "--model"),
    "residual": (*_OF_FP4, "--model"),
    "matmul": (*_OF_FP4, *_OF_WEIGHTS, "--model"),
    "l2": (*_OF_FP4, *_OF_WEIGHTS, "--model", "--shapes", "--separated"),
}


def bench(
    suite: Annotated[
        str, typer.Option(metavar="NAME", help=f"What to measure: {', '.join(SUITES)}.")
    ] = "fp4",
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shapes",
            "--shape",
            metavar="SET|M,N,K",
            help=f"{', '.join(cases.SETS)}, or a shape of your own. Repeatable. Default: the suite's own.",
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use the matrices of this safetensors file.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            "--rows", "-m", metavar="M", help="With --weights, the rows of x. Repeatable. Default: 1 and 16."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="With --weights, the most matrices to take.")] = 8,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="With --suite model: a checkpoint's architecture, or gpt-oss-20b.",
        ),
    ] = None,
    format: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="mxfp4 or nvfp4. Repeatable. Default: both.")
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="The dtype of x and the dense weight: bf16, fp16 or fp32.")
    ] = "bf16",
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Quantise x too: auto, mxfp4, nvfp4 or fp8.")
    ] = None,
    rotation: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Use a Hadamard rotation: 16, 32, 64 or 128.")
    ] = None,
    separated: Annotated[
        bool, typer.Option("--separated", help="On a GPU, run a small torch kernel between calls.")
    ] = False,
    device: Device = None,
    json: Annotated[
        str | None,
        typer.Option(metavar="[FILE]", help="Write JSON to FILE, or print it in place of the table."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="[FILE]", help="Draw a chart (.png, .svg or .pdf). Default: fp4kit-bench.png."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
) -> None:
    """Quantise, multiply, check the result, and time it against the dense GEMM; or run another suite."""
    given = {"--shapes": shapes, "--weights": weights, "--rows": rows, "--format": format, "--plot": plot}
    flags = {"--activations": activations, "--rotation": rotation, "--separated": separated, "--model": model}
    _check_suite(suite, given | flags | {"--dtype": dtype != "bf16"})
    if activations is not None:
        checks.activations(activations, 0, "--activations")
    options = Options(
        find_device(device), dtype_named(dtype), activations, separated, checks.rotation(rotation, 0)
    )
    json_file = None if json in (None, STANDARD_OUTPUT) else Path(str(json))
    check_outputs(json_file, plot, overwrite)

    formats = [format_named(name, "--format").name for name in dict.fromkeys(format or FORMATS)]

    results: list[Any]
    if suite == "l2":
        results = run_l2(options)
        captioned = l2_table(results)
    elif suite == "model":
        results = run_models(model, formats, options)
        captioned = model_table(results, options)
    elif suite == "experts":
        results = run_experts(formats, options)
        captioned = experts_table(results, options)
    elif suite == "matmul":
        results = run_dense(_named_cases(suite, shapes, options), options)
        captioned = dense_table(results)
    else:
        formats = [RESIDUAL.name] if suite == "residual" else formats
        strictest = NVFP4 if suite == "residual" else _strictest(formats, activations)
        if weights is None and rows:
            raise ValueError("--rows goes with --weights; a shape given with --shape has its own M")
        if weights is not None and shapes:
            raise ValueError("give --weights or --shapes, not both")
        if weights is None:
            chosen = _named_cases(suite, shapes, options)
        else:
            chosen = _cases_in(weights, rows, max(strictest.block_size, rotation or 0), limit)
        for case in chosen:
            checks.whole_blocks(case.k, strictest)
            checks.rotation(rotation, case.k)
        results = run_gemms(chosen, formats, options)
        captioned = gemm_table(results, options)

    if json == STANDARD_OUTPUT:
        typer.echo(bench_json(results, options), nl=False)
    else:
        show_table(captioned, options)
    if json_file is not None:
        files.write(json_file, bench_json(results, options).encode(), overwrite)
    if plot is not None:
        files.write(plot, charts.speedups(results, options, chart_type(plot)), overwrite)
        note(f"Chart written to {plot}")
    if wrong := sum(not result.correct for result in results):
        note(f"Error: {wrong} of {len(results)} results are wrong.")
        raise typer.Exit(1)


def _check_suite(suite: str, given: Mapping[str, object]) -> None:
    if suite not in SUITES:
        raise ValueError(f"--suite must be one of {', '.join(SUITES)}, got {suite!r}")
    for option in SUITES[suite]:
        if given[option] not in (None, []) and given[option] is not False:
            raise ValueError(f"{option} does not go with --suite {suite}")


def _strictest(formats: list[str], activations: str | None) -> Format:
    """Returns the format in use that has the largest blocks."""
    used = [FORMATS[name] for name in formats]
    if activations in FORMATS:
        used.append(FORMATS[activations])
    return max(used, key=lambda format: format.block_size)


def _cases_in(weights: Path, rows: list[int] | None, multiple: int, limit: int) -> list[Case]:
    chosen, available = cases.from_file(weights, rows or WEIGHT_ROWS, multiple, limit)
    if available > limit:
        note(f"Taking {limit} of {available} matrices; --limit takes more.")
    return chosen


def _named_cases(suite: str, shapes: list[str] | None, options: Options) -> list[Case]:
    if not shapes:
        return cases.for_suite(suite, options.device)
    return [case for text in shapes for case in cases.named(text, options.device)]


# --- Running each suite behind a progress bar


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


def run_gemms(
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
