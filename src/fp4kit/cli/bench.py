"""`fp4kit bench`."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from fp4kit import checks, dispatch, files
from fp4kit.bench import cases, report
from fp4kit.bench.cases import Case
from fp4kit.bench.measure import Options, Peer, Result, measure
from fp4kit.cli.command import BARE_OPTIONS, STANDARD_OUTPUT
from fp4kit.cli.progress import progress_bar
from fp4kit.environment import describe, find_device
from fp4kit.formats import FORMATS, format_named

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CHART_TYPES = ("png", "svg", "pdf")
WEIGHT_ROWS = (1, 16)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shapes",
            "--shape",
            metavar="SET|M,N,K",
            help=f"{', '.join(cases.SETS)}, or a shape of your own. Repeatable. Default: quick.",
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
    format: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="mxfp4 or nvfp4. Repeatable. Default: both.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="Of x and of the dense weight: bf16, fp16 or fp32.")] = "bf16",
    activations: Annotated[
        str | None, typer.Option(metavar="NAME", help="Quantise x too: mxfp4, nvfp4 or fp8.")
    ] = None,
    rotation: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Use a Hadamard rotation: 16, 32, 64 or 128.")
    ] = None,
    separated: Annotated[
        bool, typer.Option("--separated", help="On a GPU, run a small torch kernel between calls.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:INDEX. Default: the GPU, if any.")
    ] = None,
    json: Annotated[
        str | None,
        typer.Option(metavar="[FILE]", help="Write JSON to FILE, or print it in place of the table."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="[FILE]", help=f"Draw a chart (.png, .svg or .pdf). Default: {BARE_OPTIONS['--plot']}."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
) -> None:
    """Quantise, multiply, check the result, and time it against the dense product."""
    if dtype not in DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    options = Options(
        find_device(device), DTYPES[dtype], activations, separated, checks.rotation(rotation, 0)
    )
    formats = list(dict.fromkeys(format or FORMATS))
    used = [format_named(name, "--format") for name in formats]
    if activations is not None:
        checks.activations(activations, 0, "--activations")
    if activations in FORMATS:
        used.append(FORMATS[activations])
    strictest = max(used, key=lambda spec: spec.block_size)
    json_file = None if json in (None, STANDARD_OUTPUT) else Path(str(json))
    _check_outputs(json_file, plot, overwrite)

    notes = Console(stderr=True, soft_wrap=True, highlight=False)
    if weights is None:
        if rows:
            raise ValueError("--rows goes with --weights; a shape given with --shape has its own M")
        chosen = [case for text in shapes or ["quick"] for case in cases.named(text, options.device)]
    elif shapes:
        raise ValueError("give --weights or --shapes, not both")
    else:
        multiple = max(strictest.block_size, rotation or 0)
        chosen, available = cases.from_file(weights, rows or WEIGHT_ROWS, multiple, limit)
        if available > limit:
            notes.print(f"Taking {limit} of {available} matrices; --limit takes more.")
    for case in chosen:
        checks.whole_blocks(case.k, strictest)
        checks.rotation(rotation, case.k)

    results = run(chosen, formats, options)
    if json == STANDARD_OUTPUT:
        typer.echo(report.as_json(results, options), nl=False)
    else:
        show(results, options)
    if json_file is not None:
        files.write(json_file, report.as_json(results, options).encode(), overwrite)
    if plot is not None:
        files.write(plot, report.chart(results, options, plot.suffix[1:].lower()), overwrite)
        notes.print(report.printable(f"Chart written to {plot}"))
    if wrong := sum(not result.correct for result in results):
        notes.print(f"Error: {wrong} of {len(results)} results are wrong.")
        raise typer.Exit(1)


def _check_outputs(json_file: Path | None, plot: Path | None, overwrite: bool) -> None:
    paths = [path for path in (json_file, plot) if path is not None]
    for path in paths:
        files.check_writable(path, overwrite)
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError(f"--json and --plot both name {plot}")
    if plot is not None and plot.suffix[1:].lower() not in CHART_TYPES:
        raise ValueError(f"--plot takes a .png, .svg or .pdf file, got {plot}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def run(chosen: list[Case], formats: list[str], options: Options, peer: Peer | None = None) -> list[Result]:
    """Measures every case in every format, behind a progress bar."""
    results = []
    with progress_bar() as progress, dispatch.platform_of(options.device).current():
        task = progress.add_task("", total=len(chosen) * len(formats))
        for format in formats:
            for case in chosen:
                progress.update(
                    task, description=f"{format} {case.m},{case.n},{case.k}".ljust(24), refresh=True
                )
                results.append(measure(case, format, options, peer))
                progress.advance(task)
        progress.update(task, description="measured")
    return results


def show(results: list[Result], options: Options) -> None:
    console, table = Console(highlight=False), report.table(results, options)
    # Figures are never cut short: a narrow terminal wraps the lines instead.
    console.width = max(
        console.width, console.measure(table, options=console.options.update(max_width=1000)).maximum
    )
    family = dispatch.platform_of(options.device).family
    console.print(report.printable(f"{describe(options.device)['device']}; {family} family\n"))
    console.print(table)
    console.print("\n" + report.summary(results, options), markup=False, soft_wrap=True)
