"""`fp4kit tune`: times the candidate configs for each GEMM, and saves the fastest in the tuning file."""

from __future__ import annotations

import contextlib
import os
import statistics
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from fp4kit import dispatch
from fp4kit.bench import cases, trials
from fp4kit.bench.measure import Options
from fp4kit.bench.trials import Outcome
from fp4kit.cli.common import STANDARD_OUTPUT, note, printable, progress_bar
from fp4kit.cli.options import dtype_named
from fp4kit.cli.report import tune_json
from fp4kit.core import checks, files
from fp4kit.core.activations import AUTO
from fp4kit.core.environment import find_device
from fp4kit.core.formats import FORMATS, Format, format_named
from fp4kit.dispatch import tuning
from fp4kit.kernels.fragment import heuristics
from fp4kit.kernels.problem import DeviceInfo, GemmProblem

DTYPES = ("bf16", "fp16")
DEFAULT_ROWS = (1, 16, 64, 256)
MAX_PROBLEMS = 10_000
# Each process imports its own copy of torch.
DEFAULT_JOBS = min(16, os.cpu_count() or 1)


def tune(
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shapes",
            "--shape",
            metavar="SET|M,N,K|N,K",
            help=f"{', '.join(cases.SETS)}, a GEMM M,N,K, or a weight N,K. Repeatable.",
        ),
    ] = None,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the weights' shapes from this safetensors file.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            "--rows",
            "-m",
            metavar="M",
            help="The rows of x for each weight. Repeatable. Default: 1, 16, 64, 256.",
        ),
    ] = None,
    format: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="mxfp4 or nvfp4. Repeatable. Default: both.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Of x: bf16 or fp16. Repeatable. Default: bf16.")
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="auto or fp8: tune the FP8 tensor cores' configs as well."),
    ] = None,
    separated: Annotated[
        bool, typer.Option("--separated", help="Time with a small torch kernel between calls.")
    ] = False,
    device: Annotated[str | None, typer.Option(help="cuda or cuda:INDEX. Default: the current GPU.")] = None,
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Processes that compile.")] = DEFAULT_JOBS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Leave the tuning file as it is.")] = False,
    json: Annotated[
        str | None,
        typer.Option(
            metavar="[FILE]", help="Write every timing to FILE, or print them in place of the table."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Let --json replace a file.")] = False,
) -> None:
    """Time the kernel configs for your shapes on this GPU, and save the fastest for `linear` to use."""
    formats = [format_named(name, "--format") for name in format or FORMATS]
    target = find_device(device)
    dtypes = [dtype_named(name, DTYPES) for name in dtype or ["bf16"]]
    problems = _problems(shapes or [], weights, rows, formats, dtypes, target)
    if activations not in (None, AUTO, "fp8"):
        raise ValueError(f"--activations, if given, must be 'auto' or 'fp8', got {activations!r}")
    json_file = None if json in (None, STANDARD_OUTPUT) else Path(str(json))
    if json_file is not None:
        files.check_writable(json_file, overwrite)
        if json_file.resolve() == tuning.path().resolve():
            raise ValueError(f"--json names the tuning file itself, {json_file}")
    backend = dispatch.get_backend(target)
    if backend.name != "fragment" or backend.gpu is None:
        reason = "only a GPU's kernels have configs to choose" if target.type == "cpu" else backend.reason
        raise ValueError(f"there is nothing to tune on {target}: {reason}")
    if activations is not None:
        problems += _in_fp8(problems, backend.gpu)
    file = None if dry_run else _usable_tuning_file()

    with backend.current():
        outcomes = _search(problems, backend.gpu, target, separated, jobs, file)

    record = tune_json(outcomes, target, separated)
    if json == STANDARD_OUTPUT:
        typer.echo(record, nl=False)
    else:
        _show(outcomes)
    if json_file is not None:
        files.write(json_file, record.encode(), overwrite)
    winners = sum(outcome.best is not None for outcome in outcomes)
    if file is not None and winners:
        note(f"Saved {winners} of {len(outcomes)} to {file}")
    if winners < len(outcomes):
        note(f"Error: no config gave the right result for {len(outcomes) - winners} of {len(outcomes)}.")
        raise typer.Exit(1)


def _problems(
    shapes: list[str],
    weights: Path | None,
    rows: list[int] | None,
    formats: list[Format],
    dtypes: list[torch.dtype],
    device: torch.device,
) -> list[GemmProblem]:
    if not shapes and weights is None:
        raise ValueError("say what to tune, with --shape M,N,K, --shape N,K or --weights FILE")
    if rows and weights is None and not any(map(cases.is_weight, shapes)):
        raise ValueError("--rows goes with --weights or --shape N,K; the shapes given have their own M")

    strictest = max(formats, key=lambda format: format.block_size)
    chosen = [case for text in shapes for case in cases.named(text, device, rows or DEFAULT_ROWS)]
    if weights is not None:
        chosen += cases.from_file(weights, rows or DEFAULT_ROWS, strictest.block_size, None)[0]
    for case in chosen:
        checks.whole_blocks(case.k, strictest)
    problems = dict.fromkeys(
        GemmProblem(format, dtype, case.m, case.n, case.k)
        for format in formats
        for dtype in dtypes
        for case in chosen
    )
    if len(problems) > MAX_PROBLEMS:
        raise ValueError(f"one run tunes at most {MAX_PROBLEMS} GEMMs, got {len(problems)}")
    return list(problems)


def _in_fp8(problems: list[GemmProblem], gpu: DeviceInfo) -> list[GemmProblem]:
    """Returns the same GEMMs with FP8 x. Its dtype before that hardly matters, so they share one entry."""
    if not heuristics.fp8_tiles_for(gpu):
        raise ValueError(f"--activations needs the FP8 tensor cores of Hopper or Ada, got {gpu.name}")
    return list({tuning.entry_name(each): each for each in map(GemmProblem.as_w4a8, problems)}.values())


def _usable_tuning_file() -> Path:
    """Returns the tuning file's path. Raises now if the results could not be saved later."""
    file = tuning.path()
    file.parent.mkdir(parents=True, exist_ok=True)
    files.check_writable(file, overwrite=True)
    with contextlib.suppress(tuning.DamagedError):
        tuning.read(file)
    return file


def _search(
    problems: list[GemmProblem],
    gpu: DeviceInfo,
    device: torch.device,
    separated: bool,
    jobs: int,
    file: Path | None,
) -> list[Outcome]:
    candidates_by_problem = {problem: heuristics.tuning_candidates(problem, gpu) for problem in problems}
    outcomes = []
    with progress_bar() as progress:
        compiling = progress.add_task("compiling", total=None)
        for done, total in trials.compile_all(candidates_by_problem, gpu, jobs):
            progress.update(compiling, completed=done, total=total, refresh=True)

        timing = progress.add_task("timing", total=len(problems))
        for problem, candidates in candidates_by_problem.items():
            outcome = trials.run(problem, candidates, gpu, Options(device, problem.dtype, None, separated))
            outcomes.append(outcome)
            for config, failure in outcome.failures.items():
                progress.print(printable(f"Rejected {config} for {tuning.entry_name(problem)}: {failure}"))
            # Save each result at once, so that an interrupted run keeps what it has found.
            if file is not None and (set_aside := _save(outcome, gpu, file)):
                progress.print(printable(f"The tuning file was damaged. It is now {set_aside}"))
            progress.update(timing, advance=1, refresh=True)
    return outcomes


def _save(outcome: Outcome, gpu: DeviceInfo, file: Path) -> Path | None:
    if outcome.best is None:
        return None
    entry = {
        "settings": tuning.serialize_config(outcome.best),
        "microseconds": round(outcome.final[outcome.best], 2),
    }
    return tuning.update(file, tuning.section_name(gpu), {tuning.entry_name(outcome.problem): entry})


def _show(outcomes: list[Outcome]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("GEMM", no_wrap=True)
    for heading in ("tried", "default\nµs", "best\nµs"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("config", overflow="fold")
    for outcome in outcomes:
        times = [outcome.final.get(each) if each else None for each in (outcome.default, outcome.best)]
        table.add_row(
            tuning.entry_name(outcome.problem),
            str(len(outcome.screened) + len(outcome.failures)),
            *("none" if time is None else f"{time:.1f}" for time in times),
            str(outcome.best or "none"),
        )
    console = Console(highlight=False)
    console.print(table)
    if gains := [outcome.gain for outcome in outcomes if outcome.gain is not None]:
        mean, most = statistics.geometric_mean(gains) - 1, max(gains) - 1
        console.print(f"\nThe default configs take {mean:.1%} longer on average, and {most:.1%} at worst.")
